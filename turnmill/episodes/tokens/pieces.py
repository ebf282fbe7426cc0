"""Cutting a text where the tokenizer always cuts, so that each piece can be tokenized on its own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import compress, pairwise, product
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.core import tuning
from turnmill.episodes.tokenizer import PROBE, Encoder
from turnmill.episodes.tokens.escaping import BREAK
from turnmill.episodes.tokens.template import AGENT_RUN, TOOLS, Refused

TOKEN_IDS = pa.large_list(pa.int32())

# Some tokenizers join one of these to the newline before it.
JOINS_A_NEWLINE = r"\s/<\["
_NEW_LINE = rf"(?<=\S\n)(?=[^{JOINS_A_NEWLINE}])"
# In a vocabulary, where Ċ is a newline, and the other odd letters begin white space.
_SPANS_LINES = re.compile(rf"[\nĊ][^{JOINS_A_NEWLINE}ĊĠĉčċČÂ▁]")
_NOWHERE = "(?!)"
_AWKWARD = ("a", "It's 12345", "'s THE END.", "e\u0301 ﬁ Ⅷ ²", "漢字。", "😀!?", "-\t \r\n\n  x\xa0)", "7")

_building = Lock()


class Pieces:
    """An encoder's tokens, a piece at a time and many pieces in a call."""

    def __init__(self, encoder: Encoder, is_chat: bool) -> None:
        self._encoder = encoder
        self.opens_specially = not is_chat  # the tokenizer adds its special tokens to a text's first piece
        self._cuts = re.compile(_NOWHERE)
        if encoder.tokenizer.is_fast:
            self._cuts = re.compile(_before_markers(encoder) if is_chat else _at_new_lines(encoder))
        self._characters = 0  # of all the texts so far

    def speed_up(self) -> None:
        """Set `fastokens` up now, which otherwise waits until there has been enough text to repay it."""
        self._characters = tuning.CHARACTERS_BEFORE_FASTOKENS
        self._fast()

    def cut(self, text: str) -> list[str]:
        starts = [0, *(each.start() for each in self._cuts.finditer(text)), len(text)]
        return [text[start:stop] for start, stop in pairwise(starts)]

    def tokenize(self, texts: list[str], special: bool = False) -> pa.Array:
        """The token ids of each text."""
        is_broken = np.array([BREAK in text for text in texts], np.bool_)
        if is_broken.any() and not is_broken.all():
            # `fastokens` cannot take the breaks out, and should still get all the other texts.
            parts = [self.tokenize([*compress(texts, is_broken == each)], special) for each in (False, True)]
            return pa.concat_arrays(parts).take(np.argsort(np.argsort(is_broken, kind="stable")))
        self._characters += sum(map(len, texts))
        if not is_broken.any() and (fast := self._fast()):
            try:
                return _flat_lists(*fast.encode_batch_flat(texts, special))
            except ValueError:
                # It refuses a byte that the vocabulary lacks. Halving finds the few texts that have one.
                if (half := len(texts) // 2) > 8:
                    return pa.concat_arrays(
                        [self.tokenize(each, special) for each in (texts[:half], texts[half:])]
                    )
        return pa.array(self._encoder.ids(texts, special) if texts else [], TOKEN_IDS)

    def _fast(self) -> Any:
        if self._characters < tuning.CHARACTERS_BEFORE_FASTOKENS:
            return None
        with _building:
            return _fast_tokenizer(self._encoder)


def _flat_lists(ids: bytes, offsets: bytes) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.frombuffer(offsets, np.int64), np.frombuffer(ids, np.int32))


@cache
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
    """A pattern for the markers of messages, which a tokenizer takes out of a text first."""
    added = list(encoder.tokenizer.added_tokens_decoder.values())
    rendered = ""
    for messages, tools in ((PROBE, None), (AGENT_RUN, TOOLS)):
        with suppress(Refused):
            rendered += encoder.template.apply(messages, tools)
    markers = [
        re.escape(token.content)
        for token in added
        if token.content in rendered
        and not (token.lstrip or token.single_word or token.normalized or token.content[0].isspace())
        and not _can_be_hidden(token.content, [other.content for other in added])
    ]
    return "|".join(markers) or _NOWHERE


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
