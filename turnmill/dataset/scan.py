"""The one loop over a commit's stored files: several at a time, in order, and in bounded memory.

Stored files never change, so a catalog is a snapshot. Threads suffice, because reading, decompressing and
Arrow's kernels all release the interpreter's lock.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints
from turnmill.core.blocks import with_columns
from turnmill.dataset.blocks import load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, Catalog
from turnmill.dataset.folder import Store
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

Item = TypeVar("Item")
Result = TypeVar("Result")
Choice = Callable[[BlockRecord], object] | Iterable[int] | None
Location = tuple[int, int]  # a block's number, and the index of a conversation or a turn in it

# Beyond this many threads, the Python between the kernels is the limit.
_MOST_THREADS = 8
# The weight of the files that are being read, or whose results wait for the caller.
_WEIGHT_IN_FLIGHT = 64 << 20


@dataclass(frozen=True)
class ScannedBlock:
    """A stored block, with the columns that a scan asked for."""

    number: int  # its index among the catalog's blocks
    record: BlockRecord
    block: Episodes

    @cached_property
    def ends(self) -> Ints:
        """The turns in which the episodes with an id end: the kept ones, and retired ones that have text."""
        return self.block.turns_with(Outcome.KEPT, Outcome.RETIRED)

    @cached_property
    def ids(self) -> Ints:
        """The id of the episode at each of the `ends`."""
        return self.record.unerased_ids()

    @cached_property
    def rows(self) -> Ints:
        """The row that holds each of those episodes. With packing, this needs the column `row`."""
        if not (self.record.rows and len(self.ends)):
            return self.ids
        return self.record.first_row + self.block.per_turn("row")[self.ends].astype(np.int64)

    def as_numbered(self) -> Episodes:
        """The block in which retired episodes count as kept, so that its kept ones are those of `ids`."""
        outcomes = self.block.per_turn("outcome").copy()
        outcomes[self.ends] = Outcome.KEPT
        return replace(self.block, turns=with_columns(self.block.turns, outcome=outcomes))


def scan(
    store: Store,
    catalog: Catalog,
    work: Callable[[ScannedBlock], Result],
    columns: Collection[str] | None = None,
    *,
    only: Choice = None,
) -> Iterator[Result]:
    """What `work` makes of each block, in the catalog's order. It is called from several threads at once.

    A block has the named columns, or all of them. `only` chooses blocks, by a test of their records or by
    their numbers, and no other block is read. A caller that has found what it sought may just stop.
    """
    records, settings = catalog.blocks, catalog.settings
    if callable(only):
        only = [number for number, record in enumerate(records) if only(record)]

    def visit(number: int) -> Result:
        record = records[number]
        return work(ScannedBlock(number, record, load_block(store, record, columns, settings)))

    numbers = range(len(records)) if only is None else sorted(set(only))
    return in_parallel(visit, numbers, lambda number: records[number].weight)


def scan_at(
    store: Store,
    catalog: Catalog,
    work: Callable[[ScannedBlock, int], Result],
    columns: Collection[str] | None,
    locations: Iterable[Location],
) -> dict[Location, Result]:
    """What `work` makes of a few conversations or turns. Each block that has one is read once."""
    indices = defaultdict(set)
    for number, index in locations:
        indices[number].add(index)

    def visit(each: ScannedBlock) -> list[tuple[Location, Result]]:
        return [((each.number, index), work(each, index)) for index in sorted(indices[each.number])]

    return dict(chain.from_iterable(scan(store, catalog, visit, columns, only=indices)))


def scan_rows(
    store: Store,
    catalog: Catalog,
    work: Callable[[int, pa.Table], Result],
    columns: Collection[str] | None = None,
    *,
    only: Iterable[int] | None = None,
) -> Iterator[Result]:
    """Like `scan`, for the files of ordered rows. `work` is given each file's number and its table."""

    def visit(number: int) -> Result:
        return work(number, load_tables(store, catalog.rows[number].file, columns)["rows"])

    numbers = range(len(catalog.rows)) if only is None else sorted(only)
    return in_parallel(visit, numbers, lambda number: catalog.rows[number].bytes)


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], weight: Callable[[Item], int]
) -> Iterator[Result]:
    """`map` in threads, for stored files of any kind. An item's `weight` is about the bytes that it loads."""
    items = list(items)
    if (threads := min(pa.cpu_count(), _MOST_THREADS, len(items))) < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, "turnmill-scan")
    pending: deque[tuple[Future[Result], int]] = deque()
    try:
        for item in items:
            own = weight(item)
            while pending and (
                len(pending) > threads or own + sum(each for _, each in pending) > _WEIGHT_IN_FLIGHT
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(work, item), own))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
