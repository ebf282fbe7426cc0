"""Gathering ordered rows into conversations."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from turnmill.cleaning.gather import (
    HISTORY,
    RowShare,
    assemble_conversations,
    gather_partitions,
    reconcile_rows,
    refuse_overlong,
    stamp_rows,
)
from turnmill.config import Source
from turnmill.core.blocks import Conversations, Rows
from turnmill.core.partitions import Parcel, partitions_of
from turnmill.dataset.folder import Store
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._exchange import Exchange, Group


class OrderRows(beam.PTransform):
    """In: `RowShare`s. Out: rows for `assemble`, addressed to the block where their conversation begins."""

    def __init__(self, sources: Mapping[str, Source], commit: int, store: Store | None) -> None:
        super().__init__()
        self._sources, self._commit, self._store = sources, commit, store

    def expand(self, shares: beam.PCollection) -> beam.PCollection:
        split = shares | "Split" >> flat_map(_by_conversation).with_outputs("history", main="rows")
        return (
            {"rows": split.rows, "history": split.history}
            | "By conversation" >> Exchange(self._store, partial(_check_lengths, self._sources))
            | "Reconcile" >> flat_map(_reconcile, self._sources, self._commit)
        )


def rows_apart(items: Iterable[Any], sources: Mapping[str, Source], weight: int) -> Iterator[Any]:
    """Sends `Rows` that have no earlier ones to meet to the output "rows". Their ledger stays in their place.

    `weight` is the size of all the input.
    """
    for item in items:
        if isinstance(item, Rows):
            source = sources[item.source]
            number, stamped = item.place.part + item.place.block, stamp_rows(item, source, commit=1)
            share = RowShare(source.name, number, gather_partitions(weight), stamped)
            yield beam.pvalue.TaggedOutput("rows", share)
            item = Conversations.empty(
                source=source.name, ledger=item.ledger, place=item.place, origin=source
            )
        yield item


def _by_conversation(share: RowShare) -> Iterator[Any]:
    to = partitions_of(np.asarray(share.rows["identity"]), share.partitions)
    parcel = Parcel(share.rows, to, share.number, share.source)
    yield parcel if isinstance(share.rows, pa.Table) else beam.pvalue.TaggedOutput("history", parcel)


def _check_lengths(sources: Mapping[str, Source], partition: Group) -> None:
    if not sources[partition.channel].pubsub:  # no one conversation may stop a stream
        refuse_overlong(partition.tables("rows"))


def _reconcile(partition: Group, sources: Mapping[str, Source], commit: int) -> Iterator[Parcel]:
    source = sources[partition.channel]
    if partition.values["rows"]:
        rows, history = partition.table("rows"), partition.records(HISTORY, "history")
        yield Parcel(*reconcile_rows(rows, history, source, commit), partition.key, source.name)


def assemble(home: Group, sources: Mapping[str, Source]) -> Conversations:
    block = assemble_conversations(home.key, home.table("rows"), sources[home.channel])
    record_metrics(block.ledger.counts)
    return block
