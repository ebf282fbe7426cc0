"""Ruling out the text in which no kind can be, so that Python's exact patterns see little of it.

Arrow compiles a pattern anew at each call, and RE2 then builds its states anew. Together they take as long as
a pass over a few megabytes. So all the hints of words share one pass, and no call is made for nothing.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.cleaning.escapes import ANY_ESCAPE, decoded_for_hints
from turnmill.cleaning.masking.kinds import FEWEST_DIGITS, ZEROS, Span
from turnmill.core.arrays import Flags, Ints, offsets_of, string_offsets, values
from turnmill.core.strings import matching

_LONG_NUMBER = re.compile(rf"\d(?:\D{{0,4}}+\d){{{FEWEST_DIGITS - 1},}}+")
# The digits of a number are at most this many bytes apart, even at full width and with three dashes between.
_WIDEST_GAP = 12
# A stretch of this size stays in the processor's cache from one operation to the next.
_BYTES_AT_ONCE = 1 << 16
_IS_DIGIT = np.zeros(1 << 16, np.bool_)  # by code point
_IS_DIGIT[np.add.outer(ZEROS, range(10))] = True


class Hints(NamedTuple):
    of_words: Sequence[str]  # each is found within a line
    of_numbers: Sequence[str]  # each is found only in a text with a long number

    def with_words(self, *more: str) -> "Hints":
        return self._replace(of_words=[*self.of_words, *more])

    def suspects(self, strings: pa.Array) -> Flags:
        """The strings in which one of the hints is found, escaped or not."""
        found = _matching_any(strings, [*self.of_words, ANY_ESCAPE])
        escaped = _matching_any(strings, [ANY_ESCAPE], found)
        found |= _matching_any(strings, self.of_numbers, ~found & _has_long_number(strings))
        if escaped.any():
            decoded = decoded_for_hints(strings.filter(escaped))
            has_number = _matching_any(decoded, self.of_numbers, _has_long_number(decoded))
            found[escaped] = has_number | _matching_any(decoded, self.of_words)
        return found

    def stretches(self, texts: Sequence[str]) -> list[dict[str, list[Span]]]:
        """For each decoded text, and each hint that is found in it, the lines or numbers to look at."""
        found: list[dict[str, list[Span]]] = [defaultdict(list) for _ in texts]
        # A command goes on after a backslash, and after a line that was wrapped right behind its name.
        joined = [text.replace("\\\n", "  ").replace("curl\n", "curl ") for text in texts]
        strings = pa.array(joined, pa.string())
        split = pc.split_pattern(strings, "\n")
        lines, owners = split.flatten(), values(split.value_parent_indices())
        edges = offsets_of(values(pc.utf8_length(lines)) + 1)
        origins = edges[values(split.offsets)][owners]
        starts, stops = edges[:-1] - origins, edges[1:] - 1 - origins
        has_word, has_number = _matching_any(lines, self.of_words), _has_long_number(strings)
        for hint in self.of_words:
            for line in np.flatnonzero(_matching_any(lines, [hint], has_word)):
                found[owners[line]][hint].append((int(starts[line]), int(stops[line])))
        numbers: dict[int, list[Span]] = {}
        for hint in self.of_numbers:
            for index in np.flatnonzero(_matching_any(strings, [hint], has_number)).tolist():
                found[index][hint] = numbers[index] = numbers.get(index) or _long_numbers(texts[index])
        return found


def _matching_any(strings: pa.Array, hints: Sequence[str], among: Flags | None = None) -> Flags:
    found = np.zeros(len(strings), np.bool_)
    among = ~found if among is None else among
    if hints and among.any():
        found[among] = matching(strings if among.all() else strings.filter(among), "|".join(hints))
    return found


def _long_numbers(text: str) -> list[Span]:
    return [(max(found.start() - len("(+"), 0), found.end()) for found in _LONG_NUMBER.finditer(text)]


def _has_long_number(strings: pa.Array) -> Flags:
    """The strings with enough digits that no word parts. NumPy finds them several times as fast as RE2."""
    offsets, found = string_offsets(strings), np.zeros(len(strings), np.bool_)
    data = np.frombuffer(strings.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    digits = [np.zeros(0, np.int64)]
    for start in range(offsets[0], len(data), _BYTES_AT_ONCE):
        some = data[start : start + _BYTES_AT_ONCE]
        # The digits beyond ASCII start with a byte from D9 to E0, or with EF.
        digits.append(start + np.flatnonzero((some - ord("0") < 10) | (some - 0xD9 < 8) | (some == 0xEF)))
    places = np.concatenate(digits)
    is_digit = data[places] < 0x80
    is_digit[~is_digit] = _IS_DIGIT[_code_points(data, places[~is_digit])]
    places = places[is_digit]
    firsts, lasts = places[:-1], places[1:]
    is_apart = lasts - firsts > _WIDEST_GAP
    for after in (firsts + 1, np.minimum(firsts + 2, lasts)):
        is_apart |= (data[after] | 0x20) - ord("a") < 26
    numbers = offsets_of(is_apart)
    is_long = numbers[: 1 - FEWEST_DIGITS] == numbers[FEWEST_DIGITS - 1 :]
    found[np.searchsorted(offsets, places[: 1 - FEWEST_DIGITS][is_long], "right") - 1] = True
    return found


def _code_points(data: NDArray[np.uint8], places: Ints) -> NDArray[np.uint16]:
    """Of the characters of two or three bytes that start at these places of UTF-8."""
    first, second, third = (data.take(places + each, mode="clip").astype(np.uint16) for each in range(3))
    start = (first & 0x1F) << 6 | second & 0x3F
    return np.where(first < 0xE0, start, start << 6 | third & 0x3F)
