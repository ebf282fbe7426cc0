"""Reading the parts of feedback files into the rows that a dataset stores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.cleaning.turns import is_said, trim_columns
from turnmill.config import Source
from turnmill.core.arrays import Hashes, offsets_of, values
from turnmill.core.blocks import FIELD_PREFIX, Rows, with_columns
from turnmill.core.fingerprints import combine
from turnmill.core.ledger import Count, Reject
from turnmill.core.marks import field_marks, id_marks
from turnmill.core.terminal import excerpt
from turnmill.dataset.feedback import has_mark, with_hashed_corrections, without_corrections
from turnmill.reading import Span, open_shard
from turnmill.reading.feedback import FEEDBACK_SCHEMA, KEY_PREFIX, read_feedback
from turnmill.reading.problems import FileError, blaming
from turnmill.reading.reply_keys import id_column, key_digests, keys_of
from turnmill.reading.spans import joined_blocks
from turnmill.sources.tombstones import Tombstones
from turnmill.storage.files import Files

# Fewer unreadable rows say little about an append, which may be a single line.
_FEWEST_TO_FAIL = 10


def feedback_rows(
    spans: Sequence[Span], source: Source, wanted: Sequence[str], files: Files, tombstones: Tombstones | None
) -> Iterator[Rows]:
    """The source's feedback in these spans, with hashes for its keys. It has yet to be masked."""
    fields = dict.fromkeys((*wanted, *(tombstones.record.fields if tombstones else ())))
    for rows in joined_blocks(each for span in spans for each in _read(span, source, [*fields], files)):
        assert isinstance(rows, Rows)
        table = _as_stored(rows.table, source, [*fields])
        if tombstones:
            table = without_corrections(table, has_mark(table, tombstones.marks))
        yield replace(rows, table=table)


def _read(span: Span, source: Source, fields: Sequence[str], files: Files) -> Iterator[Rows]:
    assert source.feedback_files
    opened = open_shard(span.shard, source.feedback_files, files)
    counts, rejects = Counter[str](), list[Reject]()
    with blaming(span.shard.path):
        for batch in opened.batches(span) if opened else ():
            yield (rows := read_feedback(batch, source, fields, is_first=not (span.start or counts)))
            counts.update(rows.ledger.counts)
            rejects += rows.ledger.rejects[:1]
        unreadable, total = counts[Count.FEEDBACK_UNREADABLE], counts[Count.FEEDBACK_ROWS]
        if unreadable > source.max_rejected * total and (unreadable >= _FEWEST_TO_FAIL or not span.start):
            raise FileError(
                f"{unreadable:,} of {total:,} rows of feedback cannot be read, such as line "
                f"{rejects[0].line}: {excerpt(rejects[0].detail, 200)}. Mend the file, or raise the "
                "source's max_rejected."
            )


def _as_stored(read: pa.Table, source: Source, fields: Sequence[str]) -> pa.Table:
    assert source.feedback
    parts = [name for name in read.column_names if name.startswith(KEY_PREFIX)]
    digests = [key_digests(read, name) for name in parts]
    table = with_columns(trim_columns(read.select(FEEDBACK_SCHEMA.names)), key=keys_of(source.name, digests))
    table = with_hashed_corrections(table)

    # A correction is erased with its own text, with its key, and with any id or field that its row has.
    chosen, log_fields = is_said(table), [*source.feedback.key.values()]
    keys, own = values(table["key"])[chosen], read.filter(chosen)
    own = with_columns(
        own, **{FIELD_PREFIX + name: own[part] for name, part in zip(log_fields, parts, strict=False)}
    )
    marks: list[Hashes] = [combine(keys, values(table["correction"])[chosen]), keys]
    marks += [field_marks(own, name) for name in dict.fromkeys((*fields, *log_fields))]
    are_ids = [bool(id_column(name, source)) for name in log_fields] or [True]
    marks += [id_marks(each[chosen]) for each, is_id in zip(digests, are_ids, strict=True) if is_id]
    offsets = offsets_of(chosen * len(marks)).astype(np.int32)
    return with_columns(table, marks=pa.ListArray.from_arrays(offsets, np.stack(marks, axis=1).ravel()))
