"""Opening one file: its format, its layout, and the batches of a span of it."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from turnmill.config import Source
from turnmill.config.source import FeedbackFiles
from turnmill.reading.detection.decision import SAMPLE_RECORDS, Decision
from turnmill.reading.detection.formats import DELIMITERS, detect_format, refuse_as_statements
from turnmill.reading.detection.rows import refuse_contrary_order
from turnmill.reading.detection.sample import Sample
from turnmill.reading.formats.batches import Batch, Format, Splitting, ValueBatch
from turnmill.reading.formats.columnar import Parquet
from turnmill.reading.formats.delimited import Delimited
from turnmill.reading.formats.plain_text import TextLines, WholeText
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.names import KNOWN, plain_name
from turnmill.reading.preset_reader import PresetFile, file_preset, is_side_file, layout_of_preset
from turnmill.reading.problems import FileError, LeftOut, RecordError, blaming
from turnmill.reading.shards import Shard, Span
from turnmill.reading.user_records import converted
from turnmill.reading.values import path_of
from turnmill.storage.files import Files

# About 32 MB, which is as far as one file is searched for what its first records do not show.
_SEARCHED_BATCHES = 128
_OUTPUT_EXTENSIONS = ("out", "err", "log")


class OpenShard(NamedTuple):
    file: ShardFile
    format: Format
    layout: Layout

    @property
    def splitting(self) -> Splitting:
        """How it may be cut into spans: at any line, between row groups, where it grew, or not at all."""
        return "whole" if self.layout.needs_whole_file else self.format.splitting

    @property
    def has_stretches(self) -> bool:
        """Whether workers can share a span of it that cannot be cut."""
        return self.format.is_streamed and not (self.layout.needs_whole_file or self.file.is_small)

    def batches(self, span: Span) -> Iterator[Batch]:
        layout, form = self.layout, self.format
        needs_all = layout.name in ("rows", "tree") or layout.preset or layout.source.reader
        if isinstance(form, Parquet) and not (needs_all or isinstance(layout.source, FeedbackFiles)):
            return form.batches(span, self._is_needed)
        found = (
            batches_in_stretch(self.file, form, span, layout.source) if span.stretch else form.batches(span)
        )
        return (converted(batch, layout.source.reader) for batch in found)

    def _is_needed(self, column: str) -> bool:
        """Whether it could change the result."""
        named = (path_of(name)[0] for name in (*self.layout.reading.fields.names(), *self.layout.wanted))
        is_known = plain_name(column) in KNOWN.union(map(plain_name, named))
        return (
            is_known
            or "." in column
            or bool(self.layout.record_extras([column]) or self.layout.beside_pair([column]))
        )


class SideFile(Format):
    """A file among the data that holds none. It counts as one record, which is left out."""

    name, splitting = "not data", "appended"

    def __init__(self, reason: LeftOut) -> None:
        self._reason = reason

    def batches(self, span: Span) -> Iterator[Batch]:
        return iter([] if span.start else [ValueBatch.numbered(span.shard, [(1, self._reason)])])


def open_shard(shard: Shard, source: Source, files: Files) -> OpenShard | None:
    """The shard with its format and layout, or None if it is empty."""
    return open_with(Decision(source, source.wanted), shard, files)


def open_with(decision: Decision, shard: Shard, files: Files, checks_order: bool = False) -> OpenShard | None:
    """`checks_order` refuses a file whose first rows go against the decided order. Once a file is enough."""
    with blaming(shard.path):
        file = ShardFile(shard, files, decision.source.encoding)
        found = format_of(file, decision)
        return OpenShard(file, found, _layout_of(file, found, decision, checks_order)) if found else None


def format_of(file: ShardFile, decision: Decision) -> Format | None:
    source, shard = decision.source, file.shard
    if isinstance(source, FeedbackFiles):
        return detect_format(file, source)
    is_named = shard.path in source.path
    if not is_named and is_side_file(shard.name, decision.layouts):
        return SideFile(LeftOut.SIDE_FILE)
    if preset := file_preset(file, source):
        decision.add(layout_of_preset(preset.name, decision.placeholder))
        return PresetFile(file, preset)
    # The columns of a text with tabs go by their numbers.
    named = (name for layout in decision.layouts for name in layout.reading.fields.names())
    has_records = any(layout.preset for layout in decision.layouts) or not all(map(str.isdecimal, named))
    may_be_output = file.extension in _OUTPUT_EXTENSIONS and not is_named
    try:
        found = detect_format(file, source)
    except FileError:
        # A program prints any bytes at all. But JSON in another encoding is data.
        if has_records and may_be_output and b"{" not in file.head[:4]:
            return SideFile(LeftOut.STRAY_FILE)
        raise
    is_asked = source.reader or source.delimiter or source.layout in ("text", "transcript")
    if is_asked or not is_plain_text(file, found):
        return found
    # Any text would pass for statements, the output of a program too.
    is_data = file.extension == "txt" and (is_named or isinstance(found, WholeText))
    is_output = may_be_output and not isinstance(found, WholeText)
    if is_output or (has_records and not is_data):
        return SideFile(LeftOut.STRAY_FILE)
    if isinstance(found, TextLines):
        refuse_as_statements(file)
    return found


def is_plain_text(file: ShardFile, found: Format | None) -> bool:
    """Lines with tabs in them are, unless a header or the file's name says that they are a table."""
    is_tabbed = isinstance(found, Delimited) and not found.dialect.header
    return isinstance(found, TextLines | WholeText) or (is_tabbed and file.extension not in DELIMITERS)


def records_of(file: ShardFile, found: Format, source: Source) -> Iterator[Any]:
    """The readable records at the start of a file."""
    for batch in islice(found.first_batches(file.shard), _SEARCHED_BATCHES):
        records = converted(batch, source.reader).values()
        yield from (each for each in records if not isinstance(each, RecordError))


def _layout_of(file: ShardFile, found: Format, decision: Decision, checks_order: bool) -> Layout:
    """The decided layout that the file's first record fits."""
    if isinstance(found, PresetFile):
        return layout_of_preset(found.preset.name, decision.placeholder)
    if isinstance(found, SideFile) or decision.is_stream or isinstance(decision.source, FeedbackFiles):
        return decision.placeholder
    records = records_of(file, found, decision.source)
    first = list(islice(records, 1))
    layout = decision.layout_of(first[0]) if first else None
    # Among several layouts, a row that has an order may open a file of rows that have none.
    needs_more = layout and layout.name == "rows" and (checks_order or len(decision.layouts) > 1)
    if layout and not (needs_more or layout.needs_whole_file):
        return layout
    return _layout_of_most(chain(first, records), decision)


def _layout_of_most(records: Iterator[Any], decision: Decision) -> Layout:
    """Where one record cannot speak for its file. The decision grows if it lacks the shape of the others."""
    sample = list(islice(records, SAMPLE_RECORDS))
    tried = decision.attempts(sample, records)
    used = Counter(each.layout for each in tried if not isinstance(each.found, RecordError))
    layout = max(used, key=used.__getitem__, default=next(iter(decision.layouts), decision.placeholder))
    if layout.name == "rows":
        rows = [row for row, each in zip(sample, tried, strict=True) if each.layout is layout]
        refuse_contrary_order(Sample(rows, decision.source), layout)
    return layout


# Workers share in stretches a file that can only be read from its start, such as a gzip file or a JSON array.
# Each goes through the file, and takes only the batches of its own stretch. Passing over a batch costs far
# less than making episodes of it, and no copy of the text, which is not yet masked, is stored anywhere.


class _Pass:
    """One reading of a span from its start. A batch lies at the offset up to which it took the file."""

    def __init__(self, key: object, file: ShardFile, batches: Iterator[Callable[[], Batch]]) -> None:
        self.key, self.passed = key, 0
        self._placed = ((file.read_to, batch) for batch in batches)
        self._next = next(self._placed, None)

    def between(self, start: int, stop: int | None) -> Iterator[Batch]:
        while self._next and (stop is None or self._next[0] <= stop):
            self.passed, batch = self._next
            if self.passed > start:
                yield batch()
            self._next = next(self._placed, None)


# Stretches are handed out in order, so a process that goes on from its last one reads the file only once.
_paused = deque[_Pass](maxlen=4)
_lock = threading.Lock()


def batches_in_stretch(file: ShardFile, form: Format, span: Span, settings: object) -> Iterator[Batch]:
    """The batches of the span's stretch. `settings` are those by which the file was opened."""
    assert span.stretch
    (start, stop), key = span.stretch, (span._replace(stretch=None), settings)
    with _lock:
        if reading := next((each for each in _paused if each.key == key and each.passed <= start), None):
            _paused.remove(reading)
    reading, is_last = reading or _Pass(key, file, form.deferred_batches(span)), stop >= span.stop
    yield from reading.between(start, None if is_last else stop)
    if not is_last:
        with _lock:
            _paused.append(reading)
