"""The two shortcuts that spare an episode from being tokenized and rendered whole.

`Pieces` cuts a text where the tokenizer always cuts, so that each piece can be tokenized on its own.

`Skeletons` renders once for all the episodes whose messages have the same roles. A skeleton is such an
episode with a placeholder for each text. It suits the texts that the template only copies. Those that it may
look into, such as one with `</think>` in it, are rendered as they are.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress, product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment

from turnmill.core.arrays import Flags, Ints, values
from turnmill.core.blocks import Role
from turnmill.episodes.chat import Message
from turnmill.episodes.tokenizer import PROBE, Encoder
from turnmill.episodes.tokens.escaping import BREAK, arrow_literal
from turnmill.episodes.tokens.template import Refused, Rendered, shared_start

TOKEN_IDS = pa.large_list(pa.int32())

# Some tokenizers join one of these to the newline before it.
JOINS_A_NEWLINE = r"\s/<\["
_NEW_LINE = rf"(?<=\S\n)(?=[^{JOINS_A_NEWLINE}])"
# In a vocabulary, where Ċ is a newline, and the other odd letters begin white space.
_SPANS_LINES = re.compile(rf"[\nĊ][^{JOINS_A_NEWLINE}ĊĠĉčċČÂ▁]")
_NOWHERE = "(?!)"
_AWKWARD = ("a", "It's 12345", "'s THE END.", "e\u0301 ﬁ Ⅷ ²", "漢字。", "😀!?", "-\t \r\n\n  x\xa0)", "7")

# Escaping, a change of case or of white space, and splitting all leave a placeholder broken.
_FILLING = " \"'\\<&>é\t  \r\n\n\n.,:_-"
_PLACEHOLDER = re.compile(rf"Zq9a(\d+){re.escape(_FILLING)}Zq9b")
_SLOT = "\ue000"
_MARKUP = re.compile(r"[<\[/].*\w")
_SKELETONS_KEPT = 2048
_PROBED_ROLES = (bytes([Role.SYSTEM]), b"")


class Pieces:
    """An encoder's tokens, a piece at a time and many pieces in a call."""

    def __init__(self, encoder: Encoder, is_chat: bool) -> None:
        self._encoder = encoder
        self._cuts = re.compile(_NOWHERE)
        if encoder.tokenizer.is_fast:
            self._cuts = re.compile(_before_markers(encoder) if is_chat else _at_new_lines(encoder))
        self._fast = _fast_tokenizer(encoder)

    def cut(self, text: str) -> list[str]:
        return self._cuts.split(text)

    def tokenize(self, texts: list[str], special: bool = False) -> pa.Array:
        """The token ids of each text."""
        is_broken = np.array([BREAK in text for text in texts], np.bool_)
        if is_broken.any() and not is_broken.all():
            # `fastokens` cannot take the breaks out, and should still get all the other texts.
            parts = [self.tokenize([*compress(texts, is_broken == each)], special) for each in (False, True)]
            return pa.concat_arrays(parts).take(np.argsort(np.argsort(is_broken, kind="stable")))
        if self._fast and not is_broken.any():
            try:
                return _flat_lists(*self._fast.encode_batch_flat(texts, special))
            except ValueError:
                # It refuses a byte that the vocabulary lacks. Halving finds the few texts that have one.
                if (half := len(texts) // 2) > 8:
                    return pa.concat_arrays(
                        [self.tokenize(each, special) for each in (texts[:half], texts[half:])]
                    )
        return pa.array(self._encoder.ids(texts, special) if texts else [], TOKEN_IDS)


def _flat_lists(ids: bytes, offsets: bytes) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.frombuffer(offsets, np.int64), np.frombuffer(ids, np.int32))


def _fast_tokenizer(encoder: Encoder) -> Any:
    """The same tokenizer in `fastokens`, which is many times as fast, if that gets it right."""
    if not encoder.tokenizer.is_fast:
        return None
    added = [token.content for token in encoder.tokenizer.added_tokens_decoder.values()]
    probes = ["", *_AWKWARD, *(f"{token} a {token}b\n{token}\n\nc" for token in added)]
    # It has no build for some platforms, and knows only some kinds of tokenizer.
    with suppress(ImportError, ValueError):
        import fastokens

        fast = fastokens.Tokenizer.from_json_str(encoder.tokenizer.backend_tokenizer.to_str())
        if all(
            _flat_lists(*fast.encode_batch_flat(probes, special)).to_pylist() == encoder.ids(probes, special)
            for special in (False, True)
        ):
            return fast
    return None


def _before_markers(encoder: Encoder) -> str:
    """A pattern that cuts before the markers of messages, which a tokenizer takes out of a text first."""
    added = list(encoder.tokenizer.added_tokens_decoder.values())
    try:
        rendered = encoder.template.apply(PROBE, None)
    except Refused:
        return _NOWHERE
    markers = [
        re.escape(token.content)
        for token in added
        if token.content in rendered
        and not (token.lstrip or token.single_word or token.normalized or token.content[0].isspace())
        and not _can_be_hidden(token.content, [other.content for other in added])
    ]
    return f"(?={'|'.join(markers)})" if markers else _NOWHERE


def _can_be_hidden(marker: str, added: Sequence[str]) -> bool:
    """Whether a match of an added token could start before the marker and run into it."""
    beginnings = tuple(marker[:size] for size in range(1, len(marker)))
    return any(marker in token[1:] or token[1:].endswith(beginnings) for token in added)


def _at_new_lines(encoder: Encoder) -> str:
    """A pattern that cuts at new lines, if the tokenizer starts afresh there, as most do."""
    if any(map(_SPANS_LINES.search, encoder.tokenizer.get_vocab())):
        return _NOWHERE
    pairs = list(product((f"{each}\n" for each in _AWKWARD), _AWKWARD))
    lines, following = (
        encoder.ids([line for line, _ in pairs], True),
        encoder.ids([b for _, b in pairs], False),
    )
    together = encoder.ids([*map("".join, pairs)], True)
    return _NEW_LINE if together == [a + b for a, b in zip(lines, following, strict=True)] else _NOWHERE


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
        """The skeleton of these roles. None if the template refuses them, or does not just copy a text."""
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
