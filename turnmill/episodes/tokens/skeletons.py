"""Rendering once for all the episodes whose messages have the same roles.

A skeleton is such an episode with a placeholder for each text. It suits the texts that the template only
copies. Those that it may look into, such as one with `</think>` in it, are rendered as they are.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment

from turnmill.core.arrays import Flags, Ints, values
from turnmill.core.blocks import Role
from turnmill.episodes.chat import Message
from turnmill.episodes.tokenizer import Encoder
from turnmill.episodes.tokens.escaping import arrow_literal
from turnmill.episodes.tokens.pieces import JOINS_A_NEWLINE, Pieces
from turnmill.episodes.tokens.template import Refused, Rendered, shared_start

# Escaping, a change of case or of white space, and splitting all leave a placeholder broken.
_FILLING = " \"'\\<&>é\t  \r\n\n\n.,:_-"
_PLACEHOLDER = re.compile(rf"Zq9a(\d+){re.escape(_FILLING)}Zq9b")
_SLOT = "\ue000"
_MARKUP = re.compile(r"[<\[/].*\w")
_SKELETONS_KEPT = 2048
_PROBED_ROLES = (bytes([Role.SYSTEM]), b"")


class Frame(NamedTuple):
    """A piece: the template's own words, with the text of a message between each two."""

    words: tuple[str, ...]
    is_special: bool  # the tokenizer adds its special tokens to it


class Skeleton(NamedTuple):
    """The pieces of an episode, and then those of its prompt that differ."""

    frames: list[Frame]  # each once
    pieces: Ints  # a line for each: its frame, and the messages in its two slots
    size: int  # how many are the episode's
    shared: int  # how many of those the prompt starts with


class Skeletons:
    def __init__(self, encoder: Encoder, pieces: Pieces, is_chat: bool) -> None:
        self._encoder, self._pieces, self._is_chat = encoder, pieces, is_chat
        self.of_roles = lru_cache(_SKELETONS_KEPT)(self._of_roles)
        # Python's `strip` takes a few more characters than were trimmed from the turns.
        suspects = [r"^$", r"^[\s\x1c-\x1f]", r"[\s\x1c-\x1f]$"]
        if is_chat:
            suspects += self._looked_for()
        else:
            suspects.append(f"^[{JOINS_A_NEWLINE}]")
        self._suspect = "|".join(suspects)

    def suit(self, texts: pa.Array) -> Flags:
        """The texts that can take the place of a placeholder."""
        return ~values(pc.match_substring_regex(texts, self._suspect))

    def _of_roles(self, roles: bytes) -> Skeleton | None:
        """None if the template refuses these roles, or does more with a text than copy it."""
        try:
            rendered = self._render(roles, [*map(_placeholder, range(len(roles)))])
        except Refused:
            return None
        prompt, text = (self._cut(each) for each in rendered)
        is_answered = _placeholder(len(roles) - 1) in rendered.text[len(rendered.prompt) :]
        if prompt is None or text is None or not is_answered:
            return None
        shared = shared_start(prompt, text)
        frames: dict[Frame, int] = {}
        pieces = [(frames.setdefault(frame, len(frames)), *slots) for frame, slots in text + prompt[shared:]]
        return Skeleton(list(frames), np.array(pieces), len(text), shared)

    def _cut(self, text: str) -> list[tuple[Frame, tuple[int, int]]] | None:
        messages = map(int, _PLACEHOLDER.findall(text))
        bare = _PLACEHOLDER.sub(_SLOT, text)
        pieces = [tuple(piece.split(_SLOT)) for piece in self._pieces.cut(bare)]
        if _SLOT in text or "zq9" in bare.lower() or max(map(len, pieces)) > 3:
            return None
        cut = []
        for number, words in enumerate(pieces):
            slots = [next(messages) for _ in words[1:]] or [0]
            cut.append((Frame(words, not self._is_chat and not number), (slots[0], slots[-1])))
        return cut

    def _render(self, roles: bytes, texts: list[str]) -> Rendered:
        if not self._is_chat:
            return self._encoder.render_text("\n".join(texts[:-1]) or None, texts[-1])
        messages: list[Message] = [
            {"role": Role(role).name.lower(), "content": text}
            for role, text in zip(roles, texts, strict=True)
        ]
        return self._encoder.template.render(messages, None)

    def _looked_for(self) -> Iterator[str]:
        """Patterns for the strings in the template's source that it may seek in a text."""
        source = self._encoder.template.source or ""
        sources = source.values() if isinstance(source, dict) else [source]
        lexer = Environment().lexer
        strings = {
            token.value.strip() for each in sources for token in lexer.tokenize(each) if token.test("string")
        }
        for string in sorted(strings - {""}):
            if _MARKUP.search(string) or not self._copies(f"{string} a {string} b {string}"):
                yield arrow_literal(string)
            elif not self._copies(string):
                yield f"^{arrow_literal(string)}$"

    def _copies(self, text: str) -> bool:
        """Whether short chats in which everyone says this come out as their skeletons do."""
        for opening in _PROBED_ROLES:
            roles = opening + bytes([Role.USER, Role.ASSISTANT] * 2)
            if not self.of_roles(roles):
                continue
            skeleton = self._render(roles, [*map(_placeholder, range(len(roles)))])
            try:
                if self._render(roles, [text] * len(roles)) != tuple(
                    _PLACEHOLDER.sub(lambda _: text, each) for each in skeleton
                ):
                    return False
            except Refused:
                return False
        return True


def _placeholder(message: int) -> str:
    return f"Zq9a{message}{_FILLING}Zq9b"
