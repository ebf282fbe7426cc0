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
    ARRIVAL,
    HISTORY,
    RowShare,
    find_homes,
    gather_conversations,
    gather_partitions,
    refuse_overlong,
)
from turnmill.commit.late_rows import StoredRows, row_load_tasks
from turnmill.commit.staging import stage_rows
from turnmill.commit.transaction import Transaction
from turnmill.config import Source
from turnmill.core.blocks import BLOCK_BITS, Block, Conversations, Rows, has_calls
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
                | "Load identities" >> flat_map(StoredRows.shares)
            )
        shares.element_type = calls.element_type = Block
        asked = shares | "Send identities" >> flat_map(_by_conversation).with_outputs(
            "shares", main="arrivals"
        )
        shared = calls | "Fingerprint calls" >> flat_map(_by_link).with_outputs(
            "added", "starts", main="waiting"
        )
        linked = (
            {"arrivals": asked.arrivals, "added": shared.added, "starts": shared.starts}
            | "By conversation" >> self._exchange()
            | "Link" >> flat_map(_link).with_outputs("continued", main="homes")
        )
        sent = (
            {"waiting": asked.shares, "homes": linked.homes}
            | "By share" >> self._exchange()
            | "Send rows" >> flat_map(_to_homes).with_outputs("history", main="rows")
        )
        of_calls = {"waiting": shared.waiting, "continued": linked.continued}
        tasks = {"tasks": inputs["tasks"]} if "tasks" in inputs else {}
        read = flat_map(_blocks, self._reader, transaction.commit if transaction else 1)
        return (
            {"rows": sent.rows, "history": sent.history, **of_calls, **tasks}
            | "By block" >> self._exchange(partial(_check_lengths, self._sources), apart="tasks")
            | "Read" >> read.with_output_types(Conversations)
        )


def set_apart(item: Any, source: Source, weight: int, transaction: Transaction | None) -> Iterator[Any]:
    """Sends calls to the output "calls" and ordered rows to "rows", and passes any other item on.

    A transaction stores the rows, and sends their receipt. `weight` is the size of all the input.
    """
    if has_calls(item):
        yield TaggedOutput("calls", _Calls(item, gather_partitions(weight)))
    elif not isinstance(item, Rows):
        yield item
    elif transaction:
        record_metrics(item.ledger.counts)
        rows = transaction.with_blank_rejects(item)
        yield TaggedOutput("rows", stage_rows(rows, source, transaction.store, transaction.commit))
    else:
        yield TaggedOutput("rows", RowShare.of(item, source, gather_partitions(weight)))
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
        yield TaggedOutput(name, Parcel(records, to, _sender(place.number), source))
    yield _waiting(waiting, place.number, source)


def _by_conversation(share: RowShare) -> Iterator[Any]:
    to = partitions_of(share.arrivals["identity"], share.partitions)
    yield Parcel(share.arrivals, to, _sender(share.number), share.source)
    yield TaggedOutput(
        "shares", _waiting(replace(share, arrivals=share.arrivals[:0]), share.number, share.source)
    )


def _sender(number: int) -> int:
    """The number of a block or a share, without the gaps that would leave the relays little to join."""
    return sum(divmod(number, 1 << BLOCK_BITS))


def _waiting(block: Block, number: int, source: str) -> Parcel:
    """As a parcel it waits on disk, where a runner would hold it in memory."""
    packed = pa.table({"block": pa.array([pickle.dumps(block)], pa.large_binary())})
    return Parcel(packed, np.array([number]), _sender(number), source)


def _waited(group: Group) -> Any:
    return pickle.loads(group.table("waiting")["block"][0].as_buffer())


def _link(partition: Group) -> Iterator[Any]:
    if partition.values["arrivals"]:
        homes = find_homes(partition.records(ARRIVAL, "arrivals"))
        yield Parcel(homes, homes["share"], partition.key, partition.channel)
    if partition.values["added"]:
        links = link_calls(partition.table("added"), partition.records(RESENT_START, "starts"))
        yield TaggedOutput("continued", Parcel(*links, partition.key, partition.channel))


def _to_homes(share: Group) -> Iterator[Any]:
    if len(homes := share.records(ARRIVAL, "homes")):
        rows, to = _waited(share).to_homes(homes)
        parcel = Parcel(rows, to, _sender(share.key), share.channel)
        yield parcel if isinstance(rows, pa.Table) else TaggedOutput("history", parcel)


def _check_lengths(sources: Mapping[str, Source], home: Group) -> None:
    # No one conversation may stop a stream.
    if home.values["rows"] and not sources[home.channel].pubsub:
        refuse_overlong(home.tables("rows"))


def _chats(home: Group) -> Conversations:
    block = join_calls(_waited(home), home.table("continued") if home.values["continued"] else None)
    record_metrics(block.ledger.counts)
    return block


def _assembled(home: Group, source: Source, commit: int) -> Conversations:
    block = gather_conversations(home.table("rows"), home.records(HISTORY, "history"), source, commit)
    record_metrics(block.ledger.counts)
    return block


def _blocks(group: Group, reader: PartReader, commit: int) -> Iterator[Conversations]:
    if group.values["waiting"]:
        yield _chats(group)
    elif group.values["rows"]:
        yield reader.as_gathered(_assembled(group, reader.sources[group.channel], commit))
    for task in started((0, group.values.get("tasks", ())), "Reading"):
        for block in reader.conversations(task) if isinstance(task, Part) else [task]:
            record_metrics(block.ledger.counts)
            yield block
