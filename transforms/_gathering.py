"""Putting conversations together from ordered rows and logged calls, which may lie anywhere in the input.

A reader reads those first, and sets them apart. A shard's other parts wait as descriptions, and are read in
the step that assembles the conversations. So all blocks leave through one step, and pass no Flatten, at which
some runners would hold every one of them.
"""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.pvalue import AsList, AsSingleton, TaggedOutput

from turnmill.cleaning.calls import RESENT_START, join_calls, link_calls, share_calls
from turnmill.cleaning.gather import (
    HISTORY,
    RowShare,
    assemble_conversations,
    gather_partitions,
    reconcile_rows,
    refuse_overlong,
    stamp_rows,
)
from turnmill.commit.late_rows import load_earlier_rows, row_load_tasks
from turnmill.commit.staging import stage_rows
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.core.blocks import Block, Conversations, Rows, has_calls
from turnmill.core.partitions import Parcel, partitions_of
from turnmill.sources.part_reader import PartReader
from turnmill.sources.parts import Part
from turnmill.transforms._common import (
    FanOut,
    flat_map,
    record_metrics,
    started,
)
from turnmill.transforms._exchange import Exchange, Group


class Gather(beam.PTransform):
    """In: the `rows` and `calls` of `set_apart`, and any `tasks`: parts to read and blocks to pass on.

    Out: blocks. With a transaction, the rows meet those that earlier commits have stored.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        reader: PartReader | AsSingleton,
        transaction: Transaction | None,
        is_small: bool = False,
    ) -> None:
        super().__init__()
        self._sources, self._reader, self._transaction = sources, reader, transaction
        self._exchange = partial(Exchange, transaction.store if transaction else None, is_small=is_small)

    def expand(self, inputs: Any) -> beam.PCollection:
        shares, calls, transaction = inputs["rows"], inputs["calls"], self._transaction
        if transaction:
            shares = (
                shares.pipeline
                | beam.Create([transaction])
                | FanOut("Gathering rows", row_load_tasks, AsList(shares))
                | "Load rows" >> flat_map(load_earlier_rows)
            )
        shares.element_type = calls.element_type = Block
        split = shares | "Split" >> flat_map(_by_conversation).with_outputs("history", main="rows")
        shared = calls | "Fingerprint calls" >> flat_map(_by_link).with_outputs(
            "added", "starts", main="waiting"
        )
        # These are ordered rows, or the turns of continued calls.
        rows = (
            {"rows": split.rows, "history": split.history, "added": shared.added, "starts": shared.starts}
            | "By conversation" >> self._exchange(partial(_check_lengths, self._sources))
            | "Reconcile" >> flat_map(_reconcile, self._sources, transaction.commit if transaction else 1)
        )
        tasks = {"tasks": inputs["tasks"]} if "tasks" in inputs else {}
        return (
            {"rows": rows, "waiting": shared.waiting, **tasks}
            | "By block" >> self._exchange()
            | "Read" >> flat_map(_blocks, self._reader).with_output_types(Conversations)
        )


def set_apart(item: Any, source: Source, weight: int, transaction: Transaction | None) -> Iterator[Any]:
    """Sends calls to the output "calls" and ordered rows to "rows", and passes any other item on.

    A transaction stores the rows, and sends their receipt. `weight` is the size of all the input.
    """
    if has_calls(item):
        # Of a call, little more than its id and its reasoning is shuffled.
        yield TaggedOutput("calls", _Calls(item, gather_partitions(weight // 4)))
    elif not isinstance(item, Rows):
        yield item
    elif transaction:
        record_metrics(item.ledger.counts)
        rows = transaction.with_blank_rejects(item)
        yield TaggedOutput("rows", stage_rows(rows, source, transaction.store, transaction.commit))
    else:
        number, stamped = item.place.part + item.place.block, stamp_rows(item, source, commit=1)
        yield TaggedOutput("rows", RowShare(source.name, number, gather_partitions(weight), stamped))
        yield Conversations.empty(source=source.name, ledger=item.ledger, place=item.place, origin=source)


@dataclass(frozen=True)
class _Calls(Block):
    block: Conversations
    partitions: int


def _by_link(calls: _Calls) -> Iterator[Any]:
    # The chats of a part depend on the other parts, so a rerun must not take up one part alone.
    place, source = calls.block.place._replace(part_name=""), calls.block.source
    waiting, added, starts = share_calls(replace(calls.block, place=place))
    for name, records in (("added", added), ("starts", starts)):
        to = partitions_of(np.asarray(records["link"]), calls.partitions)
        yield TaggedOutput(name, Parcel(records, to, place.part + place.block, source))
    # As a parcel it waits on disk, where a runner would hold it in memory.
    packed = pa.table({"block": pa.array([pickle.dumps(waiting)], pa.large_binary())})
    yield Parcel(packed, np.array([place.number]), place.part + place.block, source)


def _chats(home: Group) -> Conversations:
    waiting = pickle.loads(home.table("waiting")["block"][0].as_buffer())
    block = join_calls(waiting, home.table("rows") if home.values["rows"] else None)
    record_metrics(block.ledger.counts)
    return block


def _by_conversation(share: RowShare) -> Iterator[Any]:
    to = partitions_of(np.asarray(share.rows["identity"]), share.partitions)
    parcel = Parcel(share.rows, to, share.number, share.source)
    yield parcel if isinstance(share.rows, pa.Table) else TaggedOutput("history", parcel)


def _check_lengths(sources: Mapping[str, Source], partition: Group) -> None:
    # No one conversation may stop a stream.
    if partition.values["rows"] and not sources[partition.channel].pubsub:
        refuse_overlong(partition.tables("rows"))


def _reconcile(partition: Group, sources: Mapping[str, Source], commit: int) -> Iterator[Parcel]:
    source = sources[partition.channel]
    if partition.values["rows"]:
        rows, history = partition.table("rows"), partition.records(HISTORY, "history")
        yield Parcel(*reconcile_rows(rows, history, source, commit), partition.key, source.name)
    if partition.values["added"]:
        added, starts = partition.table("added"), partition.records(RESENT_START, "starts")
        yield Parcel(*link_calls(added, starts), partition.key, source.name)


def _assembled(home: Group, sources: Mapping[str, Source]) -> Conversations:
    block = assemble_conversations(home.key, home.table("rows"), sources[home.channel])
    record_metrics(block.ledger.counts)
    return block


def _blocks(group: Group, reader: PartReader) -> Iterator[Conversations]:
    if group.values["waiting"]:
        yield _chats(group)
    elif group.values["rows"]:
        yield reader.as_gathered(_assembled(group, reader.sources))
    for task in started((0, group.values.get("tasks", ())), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block
