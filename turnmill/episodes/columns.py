"""Episodes as the rows that users see."""

from collections.abc import Sequence

import pyarrow as pa

from turnmill.arrays import Ints, whole
from turnmill.blocks import FIELD_PREFIX, LABEL, Kind, labels
from turnmill.episodes.block import Episodes, Fate
from turnmill.episodes.transcript import Transcript, turn_texts
from turnmill.episodes.windows import Windows

_KINDS = [kind.name.lower() for kind in Kind]


class EpisodeColumns:
    """Builds the columns of any of a block's episodes, sharing its text between them."""

    def __init__(self, block: Episodes, kept: Sequence[str]) -> None:
        self._block = block
        self._kept = kept
        self._transcript = Transcript(turn_texts(block.turns))

    def table(self, windows: Windows, sizes: Ints, ids: Ints | None = None) -> pa.Table:
        """One row for each window. Text may be views or dictionaries: `plain` makes it strings."""
        block, rows = self._block, windows.target
        owner = block.owner[rows]
        about = block.conversations.select(["source", "id", "shard", "record"]).take(owner)
        columns = {
            **({} if ids is None else {"episode_id": ids}),
            "context": self._transcript.contexts(windows),
            "continuation": self._transcript.texts.take(rows),
            "kind": labels(block.per_conversation("kind")[owner], _KINDS),
            "bytes": sizes,
            **(
                {"tokens": block.per_turn("tokens")[rows].astype("int64")} if block.settings.tokenizer else {}
            ),
            "source": about["source"],
            "conversation_id": about["id"],
            "turn": rows - windows.start,
            "shard": about["shard"],
            "record": about["record"],
        }
        return pa.table(columns | {name: self._field(name, rows) for name in self._kept})

    def _field(self, name: str, rows: Ints) -> pa.Array:
        if name not in self._block.fields:
            return pa.nulls(len(rows), LABEL)
        return whole(self._block.turns[FIELD_PREFIX + name]).take(rows)


def plain(table: pa.Table) -> pa.Table:
    """The table with the types that its Parquet file reads back as."""
    return table.cast(pa.schema([each.with_type(_plain_type(each.type)) for each in table.schema]))


def episode_table(block: Episodes) -> pa.Table:
    """The episodes that the block still keeps, with their `split` and all fields that were read."""
    windows = block.windows(block.rows(Fate.KEPT))
    table = EpisodeColumns(block, block.fields).table(windows, block.sizes(windows))
    in_validation = block.per_conversation("validation")[block.owner[windows.target]]
    return plain(table.append_column("split", labels(in_validation, ["train", "validation"])))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    return pa.string() if kind in (LABEL, pa.string_view()) else kind
