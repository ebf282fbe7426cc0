"""Masking an array of plain strings, with labels such as <EMAIL> or with fake values."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from turnmill.cleaning.escapes import Decoded, decodings
from turnmill.cleaning.masking.hints import Hints
from turnmill.cleaning.masking.kinds import (
    DETECTORS,
    PASSWORD_NAME,
    Detector,
    KindName,
    Span,
    could_be_password,
    digits_of,
    passes_luhn,
)
from turnmill.cleaning.masking.lists import (
    LIST_HINT,
    NUMBER_LIST_HINT,
    SECRET_LIST_HINT,
    Item,
    labelled_items,
)
from turnmill.config.private_names import tag
from turnmill.core.arrays import Flags, changed_where
from turnmill.core.strings import matching

Style = Literal["label", "fake"]

# These IPv4 networks are reserved for documentation, as are 2001:db8::, example.com and 555-0100 to 555-0199.
_EXAMPLE_NETWORKS = ("192.0.2", "198.51.100", "203.0.113")
# Text may be masked twice, so a fake must be known for one. Both Python and RE2 run these patterns.
FAKES: dict[KindName, str] = {
    "secret": "sk-EXAMPLE[g-v]{12}",
    "email": r"\b[g-v]{12}@example\.com\b",
    "card": r"\b400000[0-9]{10}\b",
    "ip": rf"\b(?:{'|'.join(map(re.escape, _EXAMPLE_NETWORKS))})\.[0-9]{{1,3}}\b"
    r"|\b2001:db8:fa4e::[0-9a-f:]{9}",
    "phone": r"\+1-[2-9][0-9]{2}-555-01[0-9]{2}",
}
_ANY_FAKE = "|".join(FAKES.values())
# RE2 marks the matches of a user's pattern with these private-use characters.
_STAND_IN, _OPEN, _CLOSE = "\U0010f000", "\U0010f001", "\U0010f002"
# In "call 5550123 or 5550124", the cue reaches the second number once the first is hidden. No cue reaches
# past this many values.
_MOST_ROUNDS = 6
_NEAR = re.compile(r"\D{0,48}+\d")
# Only closing signs, or a remark.
_ITEM_END = re.compile(r"[^\w:]*+$|\W{0,3} (?:\(|[#\u2013\u2014-] )")
_ONE_WORD = re.compile(r"""[ "`]*+([^\s"`]++)[ "`]*+""")


class Hit(NamedTuple):
    """A private value, decoded, and where it is written."""

    start: int
    stop: int
    name: str  # of its kind or pattern
    value: str


@dataclass(frozen=True)
class Masker:
    """Applies a user's function, then the built-in kinds, and then a user's patterns by name."""

    kinds: tuple[KindName, ...] = tuple(DETECTORS)
    patterns: Mapping[str, str] = field(default_factory=dict)
    function: Callable[[str], str] | None = None
    style: Style = "label"
    allow: tuple[str, ...] = ()

    def __call__(self, strings: pa.Array) -> pa.Array:
        if function := self.function:
            distinct = strings.dictionary_encode()
            masked = [text and function(text) for text in distinct.dictionary.to_pylist()]
            strings = pa.array(masked, pa.string()).take(distinct.indices)
        if self.kinds:
            strings = changed_where(strings, self.suspects(strings), self.without_kinds)
        for name, pattern in self.patterns.items():
            strings = changed_where(strings, matching(strings, pattern), self._without_pattern, name)
        return strings

    def suspects(self, strings: pa.Array) -> Flags:
        """The strings that may hold one of the kinds, escaped or not."""
        words, numbers = self._hints
        secret_lists = [SECRET_LIST_HINT] if "secret" in self.kinds else []
        number_lists = [NUMBER_LIST_HINT] if numbers else []
        return Hints([*words, *secret_lists], [*numbers, *number_lists]).suspects(strings)

    def without_kinds(self, suspects: pa.Array, rounds: int = _MOST_ROUNDS) -> pa.Array:
        """Masks the built-in kinds alone. It reads each string in Python, so rule out most of them before.

        Where a number follows a hidden value, it reads again, so that a second masking would find no more.
        """
        texts = suspects.to_pylist()
        readings = [(index, each) for index, text in enumerate(texts) for each in decodings(text)]
        stretches = self._hints.with_words(LIST_HINT).stretches([decoded.text for _, decoded in readings])
        hits: dict[int, list[Hit]] = defaultdict(list)
        for (index, decoded), own in zip(readings, stretches, strict=True):
            hits[index] += self._hits(decoded, own)
        has_more = np.zeros(len(texts), np.bool_)
        for index, found in hits.items():
            if found:
                text = texts[index]
                texts[index] = self._replaced(text, _without_overlaps(found, len(text)))
                has_more[index] = texts[index] != text and any(_NEAR.match(text, hit.stop) for hit in found)
        masked = pa.array(texts, pa.string())
        return changed_where(masked, has_more & (rounds > 1), self.without_kinds, rounds - 1)

    def replacement(self, name: str, value: str) -> str | None:
        """What is written for a value of a built-in kind, or of a pattern in <>. None means that it stays."""
        if self._written.fullmatch(value):
            return None
        value = _canonical(name, value)
        if any(value == _canonical(name, each) for each in self.allow):
            return None
        if self.style == "label":
            return placeholder(name.upper()) if name in DETECTORS else name
        return _fake(name, value)

    def pattern_hits(self, strings: pa.Array, name: str) -> Iterator[list[Hit]]:
        """The matches of a user's pattern in each string. None lies inside what masking wrote."""
        texts, written = strings.to_pylist(), self._written
        # Each replacement is one character while the pattern runs.
        shortened = pa.array([written.sub(_STAND_IN, text) for text in texts], pa.string())
        marked = pc.replace_substring_regex(shortened, self.patterns[name], rf"{_OPEN}\0{_CLOSE}")
        for text, each in zip(texts, marked.to_pylist(), strict=True):
            lengths, edges = (len(found[0]) for found in written.finditer(text)), [0]
            for piece in re.split(f"[{_OPEN}{_CLOSE}]", each):
                edges.append(
                    edges[-1] + len(piece) + sum(next(lengths) - 1 for _ in range(piece.count(_STAND_IN)))
                )
            spans = zip(edges[1::2], edges[2::2], strict=False)
            yield [Hit(start, stop, placeholder(name), text[start:stop]) for start, stop in spans]

    @cached_property
    def _detectors(self) -> list[tuple[KindName, Detector]]:
        return [(kind, each) for kind, own in DETECTORS.items() if kind in self.kinds for each in own]

    @cached_property
    def _hints(self) -> Hints:
        numbers = {each.hint for kind, each in self._detectors if kind in ("card", "phone")}
        return Hints(sorted({each.hint for _, each in self._detectors} - numbers), sorted(numbers))

    @cached_property
    def _written(self) -> re.Pattern[str]:
        """Matches all that masking writes, and its marks where a text has them already."""
        names = "|".join((*map(str.upper, DETECTORS), *self.patterns))
        fakes = f"|(?:{names})-[g-v]{{12}}|{_ANY_FAKE}" if self.style == "fake" else ""
        return re.compile(f"<(?:{names})>|[{_STAND_IN}-{_CLOSE}]{fakes}", re.ASCII)

    def _written_spans(self, text: str) -> list[Span]:
        """What masking wrote is neither a value nor a cue. But in XML, <PHONE> is the tag before a number."""
        written = list(self._written.finditer(text))
        placeholders = {each[0] for each in written if each[0].startswith("<")}
        tags = {each for each in placeholders if each.replace("<", "</") in text}
        spans = (each.span() for each in written if each[0] not in tags)
        return [(start, stop) for start, stop in spans if not text[stop : stop + 1].isdigit()]

    def _hits(self, decoded: Decoded, stretches: Mapping[str, Sequence[Span]]) -> Iterator[Hit]:
        text = _blanked(decoded.text, self._written_spans(decoded.text) if stretches else ())
        searches = [
            (kind, each, stretches[each.hint]) for kind, each in self._detectors if each.hint in stretches
        ]
        for kind, detector, own in searches:
            spans = list(detector.spans(text, own))
            yield from (_hit(decoded, kind, *span) for span in spans)
            text = _blanked(text, spans)
        for item in labelled_items(text, stretches.get(LIST_HINT, ())):
            yield from self._hits_after_label(decoded, item, text[item.start : item.stop])

    def _hits_after_label(self, decoded: Decoded, item: Item, value: str) -> Iterator[Hit]:
        line = f"{item.label}: {value}"
        shift = item.stop - len(line)
        is_password = item.is_cell and "secret" in self.kinds and re.search(PASSWORD_NAME, item.label)
        if is_password and (word := _ONE_WORD.fullmatch(value)) and could_be_password(word[1]):
            yield _hit(decoded, "secret", item.start + word.start(1), item.start + word.end(1))
        for kind, detector in self._detectors:
            for start, stop in detector.spans(line, [(0, len(line))]):
                # A secret has no form to tell it by, so it must be all that its item says.
                if start + shift >= item.start and (kind != "secret" or _ITEM_END.match(line, stop)):
                    yield _hit(decoded, kind, start + shift, stop + shift)

    def _without_pattern(self, strings: pa.Array, name: str) -> pa.Array:
        masked = map(self._replaced, strings.to_pylist(), self.pattern_hits(strings, name))
        return pa.array(list(masked), pa.string())

    def _replaced(self, text: str, hits: Sequence[Hit]) -> str:
        edits = ((hit.start, hit.stop, self.replacement(hit.name, hit.value)) for hit in hits)
        return _spliced(text, [(start, stop, new) for start, stop, new in edits if new is not None])


def placeholder(name: str) -> str:
    return f"<{name}>"


def _hit(decoded: Decoded, kind: KindName, start: int, stop: int) -> Hit:
    return Hit(decoded.written_at(start), decoded.written_at(stop), kind, decoded.text[start:stop])


def _spliced(text: str, edits: Sequence[tuple[int, int, str]]) -> str:
    """The text with something else between each start and stop. The edits are in order."""
    pieces, end = [], 0
    for start, stop, new in edits:
        pieces += [text[end:start], new]
        end = stop
    return "".join([*pieces, text[end:]])


def _blanked(text: str, spans: Sequence[Span]) -> str:
    """The text with nothing in these spans for a later detector to find, and all else in its place."""
    return _spliced(text, [(start, stop, "<" * (stop - start)) for start, stop in spans])


def _without_overlaps(hits: Sequence[Hit], length: int) -> list[Hit]:
    """The hits in the order of the text. Of two that overlap, the longer secret stays, or else the first."""
    is_taken, kept = bytearray(length), []
    for hit in sorted(hits, key=lambda hit: (hit.start - hit.stop) * (hit.name == "secret")):
        if not any(is_taken[hit.start : hit.stop]):
            is_taken[hit.start : hit.stop] = b"\1" * (hit.stop - hit.start)
            kept.append(hit)
    return sorted(kept)


def _canonical(name: str, value: str) -> str:
    """One spelling for each value. A phone's last ten digits leave out the code of its country."""
    if name in ("card", "phone"):
        return digits_of(value)[-10 if name == "phone" else 0 :]
    return value.casefold() if name in ("email", "ip") else value


def _fake(name: str, value: str) -> str:
    """A value that matches `FAKES`. Appends rely on a value's fake staying the same."""
    number = xxhash.xxh3_64_intdigest(value.encode())
    match name:
        case "email":
            return f"{tag(value)}@example.com"
        case "phone":
            return f"+1-{200 + number // 100 % 800}-555-01{number % 100:02}"
        case "card":  # payment services keep this range for tests
            return next(filter(passes_luhn, (f"400000{number % 10**9:09}{check}" for check in range(10))))
        case "ip" if ":" in value:
            return f"2001:db8:fa4e::{number >> 48:04x}:{number & 0xFFFF:04x}"
        case "ip":
            return f"{_EXAMPLE_NETWORKS[number % 3]}.{1 + number // 3 % 254}"
        case "secret":
            return f"sk-EXAMPLE{tag(value)}"
    return f"{name.strip('<>')}-{tag(value)}"
