"""Settling the layouts of many shards, without studying each where they look alike."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from turnmill.config import Source
from turnmill.reading import names
from turnmill.reading.detection.layouts import detect_layout
from turnmill.reading.detection.rows import day_comes_first
from turnmill.reading.formats.batches import Batch
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import has_year_last
from turnmill.reading.layouts.rows import order_column, order_text
from turnmill.reading.problems import FileError, RecordError
from turnmill.reading.values import at

_SAMPLE_RECORDS = 100
_SAMPLE_BATCHES = 8
# How far to look for a day above 12.
_DATED_BATCHES = 128
_REMEMBERED_OUTLINES = 1024


class Detector:
    def __init__(self, source: Source, wanted: Sequence[str]) -> None:
        self._source, self._wanted = source, wanted
        self._by_outline: dict[Hashable, Layout | None] = {}

    def layout_of(self, batches: Iterator[Batch]) -> Layout:
        """The layout of the shard whose first batches these are. Raises FileError."""
        seen: list[Batch] = []
        records = _readable(islice(batches, _SAMPLE_BATCHES), seen)
        sample = list(islice(records, 1))
        if sample and (layout := self.own_layout(sample[0])) and self._is_settled(layout, sample[0]):
            return layout
        layout = detect_layout([*sample, *islice(records, _SAMPLE_RECORDS - 1)], self._source, self._wanted)
        if not layout.order:
            return layout
        if self._source.dates:
            return replace(layout, day_first=self._source.dates == "day_first")
        return replace(layout, day_first=_day_first([seen, islice(batches, _DATED_BATCHES)], layout))

    def own_layout(self, record: Any) -> Layout | None:
        """The layout that the names in one record show, if they show a list of messages or a pair."""
        if not isinstance(record, dict):
            return None
        outline = _outline(record, 3)
        if outline not in self._by_outline:
            if len(self._by_outline) >= _REMEMBERED_OUTLINES:
                self._by_outline.clear()
            self._by_outline[outline] = self._judge(_example(outline, "v"))
        return self._by_outline[outline]

    def _judge(self, example: Any) -> Layout | None:
        try:
            layout = detect_layout([example], self._source, self._wanted)
        except FileError:
            return None
        is_chat = layout.name == "turns" and layout.speaker is not None
        return layout if is_chat or (layout.name == "pairs" and layout.turns is None) else None

    def _is_settled(self, layout: Layout, record: dict[str, Any]) -> bool:
        """Whether further records could not change the layout."""
        if layout.name != "turns" or any(names.plain_name(key) in names.CONTINUATION for key in record):
            return False
        first = at(record, (*(layout.turns or ()), "1"))
        is_usual = layout.speaker is not None and (
            self._source.fields.speaker or layout.speaker[-1] in names.USUAL_SPEAKERS
        )
        has_wanted = all(
            at(record, each.in_record) is not None or at(first, each.in_turn) is not None
            for each in layout.wanted
        )
        return bool(is_usual) and has_wanted and self._lists(record) == 1

    def _lists(self, record: dict[str, Any]) -> int:
        """How many fields could be lists of turns, given values that an outline does not show."""
        if self._source.fields.turns:
            return 1
        return sum(isinstance(value, list) and key not in names.TOOLS for key, value in record.items())


def _readable(batches: Iterable[Batch], seen: list[Batch]) -> Iterator[Any]:
    for batch in batches:
        seen.append(batch)
        yield from (
            value
            for value in islice(batch.values(), 10 * _SAMPLE_RECORDS)
            if not isinstance(value, RecordError)
        )


def _day_first(groups: Iterable[Iterable[Batch]], layout: Layout) -> bool | None:
    for batch in (batch for group in groups for batch in group):
        if (records := batch.columns(layout.order)) is not None:
            texts = order_column(records, layout.order)
        else:
            texts = pa.array([order_text(row, layout.order) for row in batch.values()], pa.string())
        if len(texts) and not has_year_last(texts):
            return None
        if (found := day_comes_first(texts)) is not None:
            return found
    return None


def _outline(value: Any, depth: int) -> Hashable:
    """The keys and types of a value, with the first item standing for a list."""
    if isinstance(value, dict) and depth:
        return (dict, *((key, _outline(inner, depth - 1)) for key, inner in value.items()))
    if isinstance(value, list) and depth:
        return (list, *(_outline(inner, depth - 1) for inner in value[:1]))
    return type(value) if value is None or isinstance(value, str | dict | list) else int


def _example(outline: Any, text: str) -> Any:
    """A value with this outline, in which no two strings are equal and none looks like prose."""
    if not isinstance(outline, tuple):
        return {str: text, int: 1, dict: {"": 1}, list: [text]}.get(outline)
    if outline[0] is list:
        return [_example(inner, text) for inner in outline[1:]]
    return {key: _example(inner, f"{text}_{index}") for index, (key, inner) in enumerate(outline[1:])}
