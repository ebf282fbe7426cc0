"""Episodes as the tables that users see."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.turns import turn_texts
from turnmill.core.arrays import Ints, offsets_of, slices_by_weight, values, whole
from turnmill.core.blocks import FIELD_PREFIX, LABEL, Kind, labels, with_columns, without_unused_labels
from turnmill.core.errors import UsageError
from turnmill.episodes.block import TOOL_COLUMNS, Episodes, tools_of
from turnmill.episodes.chat import message_indices, message_lists, message_table
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.views import Transcript, plain_table
from turnmill.episodes.windows import Windows

# The stored columns, beside the fields, that `EpisodeColumns.of` reads.
READ_COLUMNS = (
    "source", "id", "shard", "record", "kind", *TOOL_COLUMNS,
    "role", "name", "text", "reasoning", "calls", "call_id", "skipped", "length", "tokens",
)  # fmt: skip

_KINDS = [kind.name.lower() for kind in Kind]
# What a message costs a reader beyond its text: offsets for its nine fields.
_MESSAGE_BYTES = 40
_BYTES_AT_ONCE = 16 << 20


class EpisodeColumns:
    """Builds a table of any of a block's kept episodes.

    It needs only its `tables`, which hold each turn once and may be mapped from a file: `episodes`,
    `conversations`, `fields`, and either `lines` or `messages`. Joined chats also have `calls`.
    """

    def __init__(self, tables: dict[str, pa.Table]) -> None:
        self.tables = tables
        self._numbers = {name: values(tables["episodes"][name]) for name in tables["episodes"].column_names}

    @classmethod
    def of(cls, block: Episodes, kept: Sequence[str], shown: int | None = None) -> Self:
        """With `shown`, a context has only as many of its last turns as exceed that many characters."""
        targets = block.turns_with(Outcome.KEPT)
        windows = block.windows(targets)
        numbers = {"owner": block.owner[targets], "target": targets, "bytes": block.sizes(windows)}
        if shown is not None:
            windows = windows.ending(values(pc.utf8_length(block.turns["text"])), shown)
        if (windows.first > windows.lead).any():
            numbers |= {"lead": windows.lead, "first": windows.first}
        if block.settings.tokenizer:
            numbers["tokens"] = block.per_turn("tokens")[targets]
        about = block.conversations.select(["source", "id", "shard", "record", "kind"])
        about = about.append_column("start", [block.offsets[:-1].astype(np.int32)])

        if block.settings.format == "chat":
            about = about.append_column("tools", tools_of(block))
            text = {"messages": message_table(block)}
        else:
            text = {"lines": pa.table({"line": Transcript.of(turn_texts(block.turns)).lines})}
        episodes = pa.table({name: column.astype(np.int32) for name, column in numbers.items()})
        fields = pa.table({name: _field(block, name, targets) for name in kept})
        if "record" in block.turns.column_names:
            text["calls"] = block.origins(targets)
        return cls({"episodes": episodes, "conversations": about, "fields": fields, **text})

    def __len__(self) -> int:
        return len(self.tables["episodes"])

    def weights(self) -> Ints:
        """About how many bytes each episode takes once it is decoded."""
        sizes = self._numbers["bytes"].astype(np.int64)
        if "messages" not in self.tables:
            return sizes
        windows = self.windows(np.arange(len(self)))
        tools = whole(self.tables["conversations"]["tools"])
        tool_sizes = values(pc.binary_length(tools.dictionary).take(tools.indices).fill_null(0))
        messages = windows.total(np.ones(len(self.tables["messages"]), np.int64)) + 1
        weights: Ints = sizes + _MESSAGE_BYTES * messages + tool_sizes[self._numbers["owner"]]
        return weights

    def table(self, places: Ints, ids: Ints) -> pa.Table:
        """The episodes at these places among the kept ones, with the types that Parquet reads back as."""
        return plain_table([self.uncopied(places, ids)])

    def uncopied(self, places: Ints, ids: Ints, *, shared: bool = False) -> pa.Table:
        """`table` with strings as views and dictionaries. With `shared`, as Parquet takes them."""
        numbers, windows = self._numbers, self.windows(places)
        about = self.tables["conversations"]
        if shared:
            about = with_columns(about, id=whole(about["id"]).dictionary_encode())
        about = about.drop_columns("start").take(numbers["owner"][places])
        if "calls" in self.tables:
            own = self.tables["calls"].take(places)
            ids_of_calls = whole(own["id"]).dictionary_encode() if shared else own["id"]
            about = with_columns(about, id=ids_of_calls, shard=own["shard"], record=own["record"])
        sides = self._chat(windows, about, shared) if "messages" in self.tables else self._text(windows)
        columns: dict[str, Any] = {
            "episode_id": ids,
            **sides,
            "kind": labels(values(about["kind"]), _KINDS),
            **{
                name: numbers[name][places].astype(np.int64)
                for name in ("bytes", "tokens")
                if name in numbers
            },
            "source": about["source"],
            "conversation_id": about["id"],
            "turn": windows.target - windows.start,
            "shard": about["shard"],
            "record": about["record"],
            **{name: self.tables["fields"][name].take(places) for name in self.tables["fields"].column_names},
        }
        table = pa.table(columns)
        if not shared:
            return table
        # Parquet stores a dictionary whole, and a file must hold no value of an episode that is in another.
        return pa.table([without_unused_labels(whole(each)) for each in table.columns], table.column_names)

    def windows(self, places: Ints) -> Windows:
        owner = self._numbers["owner"][places]
        start = values(self.tables["conversations"]["start"])[owner]
        lead, first = (
            self._numbers[name][places] if name in self._numbers else start for name in ("lead", "first")
        )
        return Windows(
            *(turns.astype(np.int64) for turns in (start, lead, first, self._numbers["target"][places]))
        )

    def _text(self, windows: Windows) -> dict[str, pa.Array]:
        lines = Transcript(whole(self.tables["lines"]["line"]))
        return {"context": lines.contexts(windows), "continuation": lines.take(windows.target)}

    def _chat(self, windows: Windows, about: pa.Table, shared: bool) -> dict[str, pa.Array]:
        messages, one_each = self.tables["messages"], offsets_of(np.ones(len(about), np.int64))
        return {
            "prompt": message_lists(messages, *message_indices(windows, len(messages) - 1), shared=shared),
            "completion": message_lists(messages, windows.target, one_each, shared=shared),
            "tools": about["tools"],
        }


def episode_table(block: Episodes) -> pa.Table:
    """The episodes that the block still keeps, with their `split` and all fields that were read."""
    return pa.concat_tables(episode_tables(block))


def episode_tables(block: Episodes) -> Iterator[pa.Table]:
    """`episode_table` a few MB at a time, since a block's contexts can be a hundred times its size."""
    if "split" in block.fields:
        raise UsageError(f"Source {block.source!r} keeps 'split', a name that rows use. Remove it from keep.")
    columns = EpisodeColumns.of(block, block.fields)
    in_validation = block.per_conversation("validation")[block.owner[block.turns_with(Outcome.KEPT)]]
    for some in list(slices_by_weight(columns.weights(), _BYTES_AT_ONCE)) or [slice(0, 0)]:
        places = np.arange(some.start, some.stop)
        table = columns.table(places, places).drop_columns("episode_id")
        yield table.append_column(
            "split", labels(in_validation[some], ["train", "validation"]).dictionary_decode()
        )


def _field(block: Episodes, name: str, targets: Ints) -> pa.Array:
    if name not in block.fields:
        return pa.nulls(len(targets), LABEL)
    return whole(block.turns[FIELD_PREFIX + name]).take(targets)
