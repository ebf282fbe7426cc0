"""How a source is read: a short list of layouts, of which each record takes the first that it fits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from turnmill.config import Reading, Source
from turnmill.reading.detection.layouts import detect_layout
from turnmill.reading.detection.sample import Sample
from turnmill.reading.layouts.building import Conversation
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.records import read_record
from turnmill.reading.names import plain_name
from turnmill.reading.preset_reader import gives_calls, layout_of_preset, read_by_preset, record_preset
from turnmill.reading.problems import FileError, LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.values import is_blank

# This many of a source's first records decide how it is read.
SAMPLE_RECORDS = 200
# The keys that a record fills, or the type of one that has none.
_Shape = frozenset[str] | type
_MOST_LAYOUTS = 16
_MOST_ATTEMPTS = 32
# Beside conversations, a lone `message` is more likely a line of a program's log.
_STATEMENTS = ("text", "sentence", "statement")
_OR_A_READER = " Any other shape can be converted by a function of your own, with `reader: FILE:FUNCTION`."


class Attempt(NamedTuple):
    """What a layout makes of a record."""

    layout: Layout
    found: Iterable[Conversation | LeftOut] | RecordError | FileError

    @property
    def is_fit(self) -> bool:
        return not isinstance(self.found, MismatchError)


class Decision:
    """The layouts by which a source is read, starting with those that were stored for it.

    Workers use these as they are. `_detect_unfit` is the one fallback, for records that fit none of them.
    `in_files` is false for records that have no order. Those of a stream are each judged alone.
    """

    def __init__(
        self, source: Source, wanted: Sequence[str] = (), *, in_files: bool = True, is_stream: bool = False
    ) -> None:
        self.source, self._wanted = source, tuple(wanted)
        self.is_stream = is_stream or source.pubsub is not None
        self._in_files = in_files and not self.is_stream
        self.layouts: list[Layout] = []
        self.can_gather = True
        self._fitted: dict[_Shape, Layout] = {}
        self.placeholder = Layout("turns", source, self._wanted)  # until there is a layout
        named = [Reading(preset=source.preset)] if source.preset not in (None, "none") else []
        for reading in (*source.decided, *named, *source.readings):
            if reading.preset:
                self.add(layout_of_preset(reading.preset, self.placeholder))
            else:
                self.add(Layout.of(reading, source, self._wanted))

    @property
    def readings(self) -> tuple[Reading, ...]:
        return tuple(layout.reading for layout in self.layouts)

    def add(self, layout: Layout) -> None:
        """A preset knows more about its records than the general layouts do, so it comes before them."""
        if layout not in self.layouts:
            self.layouts = sorted([*self.layouts, layout], key=lambda each: not each.preset)

    def attempt(self, record: Any) -> Attempt:
        return attempt(record, self.layouts, self.placeholder)

    def layout_of(self, record: Any) -> Layout | None:
        """The layout that the first record with these keys has fitted, if it has fitted any."""
        if (shape := _shape_of(record)) not in self._fitted:
            tried = self.attempt(record)
            if not tried.is_fit or isinstance(record, LeftOut):
                return None
            self._fitted[shape] = tried.layout
        return self._fitted[shape]

    def attempts(self, records: Sequence[Any], later: Iterable[Any] = ()) -> list[Attempt]:
        """What becomes of each record. Raises FileError if the source has no layout, and none is found."""
        if self.is_stream and len(records) > 1:
            return [self.attempts([record])[0] for record in records]
        found = [*map(self.attempt, records)]
        return found if all(each.is_fit for each in found) else self._detect_unfit(records, found, later)

    def _detect_unfit(
        self, records: Sequence[Any], found: list[Attempt], later: Iterable[Any]
    ) -> list[Attempt]:
        """Add a layout for each shape that fits none, and try its records again."""
        is_new = not self.layouts
        refusals: dict[_Shape, tuple[int, FileError]] = {}
        for _ in range(_MOST_ATTEMPTS):
            shapes: dict[_Shape, list[int]] = defaultdict(list)
            for index, each in enumerate(found):
                if not each.is_fit and isinstance(records[index], dict | list | str):
                    shapes[_shape_of(records[index])].append(index)
            if not (left := [keys for keys in shapes if keys not in refusals]):
                break
            keys = max(left, key=lambda each: _rank(shapes[each], records))
            alike = sorted(index for other in left if _are_alike(keys, other) for index in shapes[other])
            sample, own = ([records[at] for at in some[:SAMPLE_RECORDS]] for some in (alike, shapes[keys]))
            try:
                self.add(self._detected(sample, own, records, later))
            except FileError as error:
                refusals[keys] = len(shapes[keys]), error
                continue
            for index in chain.from_iterable(shapes.values()):
                found[index] = self.attempt(records[index])
        if is_new and not self.is_stream and 2 * sum(count for count, _ in refusals.values()) > len(records):
            worst = max(refusals.values(), key=itemgetter(0))[1]
            raise type(worst)(f"{worst}{_OR_A_READER * ('`reader' not in str(worst))}")
        for keys, (_, refusal) in refusals.items():
            for index in shapes.get(keys, ()):
                if isinstance(mismatch := found[index].found, MismatchError):
                    detail = f"{mismatch.detail.rstrip('.')}. A file of such records {refusal}"
                    found[index] = Attempt(found[index].layout, MismatchError(mismatch.reason, detail))
        return found

    def _detected(
        self, alike: list[Any], own: list[Any], among: Sequence[Any], later: Iterable[Any]
    ) -> Layout:
        """A layout for records of one shape, judged with those like them or else alone."""
        if alike != own:
            with suppress(FileError):
                return self._layout_for(Sample(alike, self.source, among), own, later)
        return self._layout_for(Sample(own, self.source, among), own, later)

    def _layout_for(self, sample: Sample, own: list[Any], later: Iterable[Any]) -> Layout:
        if preset := record_preset(sample.records, self.source):
            layout = layout_of_preset(preset.name, self.placeholder)
        else:
            layout = detect_layout(sample, self._wanted, later)
        if layout.name == "rows" and layout.continuation and not (layout.order or self._in_files):
            layout = replace(layout, name="pairs")
        if layout.needs_whole_file and not self._in_files:
            raise FileError("has utterances with no order. Name a counter or a time in `fields.order`.")
        if layout.is_gathered and not self.can_gather:
            raise FileError(
                "has one utterance a row, unlike the rest of its source. Give it a source of its own."
            )
        is_statement = layout.name == "text" and self.source.layout != "text"
        is_named = not layout.text or plain_name(layout.text[-1]) in _STATEMENTS
        if is_statement and (self.is_stream or (self.layouts and not is_named)):
            raise FileError(
                "has a text with no speaker and no turns. If it is a statement, set `layout: text`."
            )
        is_fit = any(attempt(record, [layout], layout).is_fit for record in own)
        if len(self.layouts) >= _MOST_LAYOUTS or not is_fit:
            first = attempt(own[0], [layout], layout).found
            problem = getattr(first, "detail", "there are too many shapes").rstrip(".")
            raise FileError(f"has records that fit no layout. Of the first, {problem}.")
        return layout


def may_have_rows(source: Source) -> bool:
    """Whether reading may give rows that have to be gathered, which a job must know before it reads."""
    is_undecided = not source.decided or source.pubsub is not None
    return is_undecided or any(each.is_gathered for each in Decision(source).layouts)


def has_calls_to_join(source: Source) -> bool:
    """Whether the source is known to be a log of calls, whose chats may lie in any of its parts."""
    return any(map(gives_calls, Decision(source).layouts))


def attempt(record: Any, layouts: Sequence[Layout], placeholder: Layout) -> Attempt:
    """Read a record by the first layout that it fits."""
    first = layouts[0] if layouts else placeholder
    if isinstance(record, RecordError | LeftOut):
        return Attempt(first, record) if isinstance(record, RecordError) else Attempt(placeholder, [record])
    mismatch = None
    for layout in layouts:
        try:
            return Attempt(layout, (read_by_preset if layout.preset else read_record)(record, layout))
        except MismatchError as error:
            mismatch = mismatch or error
        except (RecordError, FileError) as error:
            return Attempt(layout, error)
    return Attempt(first, mismatch or MismatchError(Reason.MISSING_FIELD, "it is of no known shape"))


def _shape_of(record: Any) -> _Shape:
    if not isinstance(record, dict):
        return type(record)
    return frozenset(key for key in record if not is_blank(record[key]))


def _rank(indices: list[int], records: Sequence[Any]) -> tuple[bool, int]:
    """The commonest shape goes first. Nested ones go before flat ones, which may be the lines of a log."""
    first = records[indices[0]]
    return isinstance(first, dict) and any(isinstance(each, list) for each in first.values()), len(indices)


def _are_alike(keys: _Shape, other: _Shape) -> bool:
    """Whether two shapes could be rows of one table, of which some leave a cell empty."""
    if keys == other or isinstance(keys, type) or isinstance(other, type):
        return keys == other
    return 2 * len(keys & other) > len(keys)
