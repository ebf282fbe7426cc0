"""Masking an array of plain strings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.masking.kinds import DETECTORS, Detector, KindName
from turnmill.core.arrays import Flags, changed_where
from turnmill.core.patterns import matching

# While users' patterns run, each placeholder is one private-use character, so that none matches inside it.
_FIRST_STAND_IN = 0x10F000


@dataclass(frozen=True)
class Masker:
    """A user's function, then the built-in kinds, and then a user's patterns by name."""

    kinds: tuple[KindName, ...] = tuple(DETECTORS)
    patterns: Mapping[str, str] = field(default_factory=dict)
    function: Callable[[str], str] | None = None

    def __call__(self, strings: pa.Array) -> pa.Array:
        if function := self.function:
            distinct = strings.dictionary_encode()
            masked = [text and function(text) for text in distinct.dictionary.to_pylist()]
            strings = pa.array(masked, pa.string()).take(distinct.indices)
        if self.kinds:
            strings = changed_where(strings, self.suspects(strings), self._without_kinds)
        for name, pattern in self.patterns.items():
            found = matching(strings, pattern)
            strings = changed_where(strings, found, self._without_pattern, name)
        return strings

    def suspects(self, strings: pa.Array) -> Flags:
        """The strings that may hold one of the kinds. It takes one pass."""
        hints = dict.fromkeys(each.hint for kind in self.kinds for each in DETECTORS[kind])
        return matching(strings, "|".join(hints))

    def _without_kinds(self, strings: pa.Array) -> pa.Array:
        for kind, detectors in DETECTORS.items():
            for detector in detectors if kind in self.kinds else ():
                found = matching(strings, detector.hint)
                strings = changed_where(strings, found, _without_spans, detector, placeholder(kind.upper()))
        return strings

    def _without_pattern(self, strings: pa.Array, name: str) -> pa.Array:
        names = (*map(str.upper, DETECTORS), *self.patterns)
        stand_ins = {each: chr(_FIRST_STAND_IN + number) for number, each in enumerate(names)}
        for each, stand_in in stand_ins.items():
            strings = pc.replace_substring(strings, placeholder(each), stand_in)
        strings = pc.replace_substring_regex(strings, self.patterns[name], stand_ins[name])
        for each, stand_in in stand_ins.items():
            strings = pc.replace_substring(strings, stand_in, placeholder(each))
        return strings


def placeholder(name: str) -> str:
    return f"<{name}>"


def _without_spans(strings: pa.Array, detector: Detector, written: str) -> pa.Array:
    masked = []
    for text in strings.to_pylist():
        edges = [0, *(edge for span in detector.spans(text) for edge in span), len(text)]
        masked.append(
            written.join(text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        )
    return pa.array(masked, pa.string())
