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
    gather_buckets,
    reconcile_rows,
    refuse_overlong,
    stamp_rows,
)
from turnmill.config import Source
from turnmill.core.arrays import buckets_of, split_by
from turnmill.core.blocks import Conversations, Rows, stacked
from turnmill.dataset.folder import Store
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.transforms._common import flat_map, record_metrics
from turnmill.transforms._exchange import Exchange, Group


class OrderRows(beam.PTransform):
    """In: `RowShare`s. Out: rows for `assemble`, keyed by the block where their conversation begins."""

    def __init__(self, sources: Mapping[str, Source], commit: int, store: Store | None) -> None:
        super().__init__()
        self._sources, self._commit, self._store = sources, commit, store

    def expand(self, shares: beam.PCollection) -> beam.PCollection:
        split = shares | "Split" >> flat_map(_by_conversation).with_outputs("history", main="rows")
        return (
            {"rows": split.rows, "history": split.history}
            | "By conversation"
            >> Exchange(self._store, tuple[str, int], partial(_check_lengths, self._sources))
            | "Reconcile" >> flat_map(_reconcile, self._sources, self._commit)
        )


def rows_apart(items: Iterable[Any], sources: Mapping[str, Source], weight: int) -> Iterator[Any]:
    """Sends `Rows` that have no earlier ones to meet to the output "rows". Their ledger stays in their place.

    `weight` is the size of all the input.
    """
    for item in items:
        if isinstance(item, Rows):
            source = sources[item.source]
            share = RowShare(source.name, gather_buckets(weight), stamp_rows(item, source, commit=1))
            yield beam.pvalue.TaggedOutput("rows", share)
            item = Conversations.empty(
                source=source.name, ledger=item.ledger, place=item.place, origin=source
            )
        yield item


def _by_conversation(share: RowShare) -> Iterator[Any]:
    rows = share.rows
    for bucket, some in split_by(rows, buckets_of(np.asarray(rows["identity"]), share.buckets)):
        key = share.source, bucket
        yield (
            (key, _packed(some))
            if isinstance(some, pa.Table)
            else beam.pvalue.TaggedOutput("history", (key, some))
        )


def _check_lengths(sources: Mapping[str, Source], bucket: Group) -> None:
    if not sources[bucket.key[0]].pubsub:  # no one conversation may stop a stream
        refuse_overlong([decode_tables(data)["rows"] for data in bucket.values["rows"]])


def _reconcile(bucket: Group, sources: Mapping[str, Source], commit: int) -> Iterator[Any]:
    source = sources[bucket.key[0]]
    if bucket.values["rows"]:
        for home, rows in reconcile_rows(
            _unpacked(bucket), bucket.records(HISTORY, "history"), source, commit
        ):
            yield (source.name, home), _packed(rows)


def assemble(home: Group, sources: Mapping[str, Source]) -> Conversations:
    source, place = home.key
    block = assemble_conversations(place, _unpacked(home), sources[source])
    record_metrics(block.ledger.counts)
    return block


def _packed(rows: pa.Table) -> pa.Buffer:
    return encode_tables({"rows": rows}, compressed=False)


def _unpacked(group: Group) -> pa.Table:
    # The order of arrival would otherwise show in dictionaries, and so in the files' bytes and names.
    return stacked([decode_tables(data)["rows"] for data in sorted(group.values.pop("rows"))])
