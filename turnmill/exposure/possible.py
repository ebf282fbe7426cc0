"""Reading the table that `exposure.possible` names, in any format that a source may have."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from turnmill.config import Source
from turnmill.core.errors import UsageError
from turnmill.reading import Shard, Span
from turnmill.reading.detection.formats import detect_format
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import RecordError, blaming
from turnmill.reading.values import as_text, at, path_to, trimmed
from turnmill.storage.files import Files


def possible_columns(path: str, names: Sequence[str], files: Files) -> Iterator[list[pa.Array]]:
    """The named columns as LABELs, a batch at a time. Any row that lacks one is an error."""

    def row_of(record: Any, number: int) -> list[str]:
        if isinstance(record, RecordError):
            raise _bad_row(path, number, f"{record.reason} ({record.detail})", names)
        row = [trimmed(as_text(at(record, path_to(name, [record]))) or "") for name in names]
        if "" in row:
            raise _bad_row(path, number, f"no value for {names[row.index('')]!r}", names)
        return row

    if (info := files.stat(path)) is None:
        raise UsageError(f"exposure.possible names {path}, which is not a file. Correct the path.")
    shard = Shard(path, path, info.size, info.modified)
    with blaming(path):
        found = detect_format(ShardFile(shard, files, "utf-8"), Source(path=(path,)))
        for batch in found.batches(Span(shard, 0, shard.size, 1)) if found else ():
            for reject in batch.rejects:
                raise _bad_row(path, reject.line, f"{reject.reason} ({reject.detail})", names)
            if rows := list(map(row_of, batch.values(), batch.numbers.tolist())):
                yield [
                    pa.array(column, pa.string()).dictionary_encode() for column in zip(*rows, strict=True)
                ]


def _bad_row(path: str, number: int, problem: str, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{path}, line {number}: {problem}. The table of exposure.possible needs a row for each possible "
        f"pair, with the columns {', '.join(names)}."
    )
