"""A dataset's plans: the episodes that their rows hold, and how much of a pass each source makes up."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from turnmill.core.arrays import Ints, offsets_of, ranges, split_by, values
from turnmill.core.errors import UsageError
from turnmill.dataset.blocks import COUNT_COLUMNS, count_outcomes, load_block, load_tables
from turnmill.dataset.catalog import BlockRecord, Catalog, Measures, SourceCounts, top_up_file
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import in_parallel
from turnmill.dataset.tables import decode_tables, encode_tables
from turnmill.episodes.outcomes import Outcome
from turnmill.planning import Plan, Share
from turnmill.planning.rows import Gaps, Retirement, RowTable
from turnmill.planning.segment import Segment, TopUp
from turnmill.planning.top_ups import TopUpRows

# Every task that counts showings goes through all of a plan's top-ups in order, so a process keeps them. When
# they do not fit, the latest goes: to drop the oldest would lose each one just before its next use.
_LOADED_ROWS = 1 << 23
_loaded: dict[str, TopUpRows] = {}
_loading = threading.Lock()


class RowIndex(NamedTuple):
    """The episodes of some blocks and their rows, both counted from the first."""

    first_id: int
    first_row: int
    ids: Ints  # ascending
    rows: Ints  # of each id
    ids_by_row: Ints
    sorted_rows: Ints

    @staticmethod
    def columns(ids: Ints, rows: Ints) -> dict[str, Ints]:
        order = np.argsort(rows, kind="stable")
        return {"ids": ids, "rows": rows, "ids_by_row": ids[order], "sorted_rows": rows[order]}

    def rows_of(self, ids: Ints) -> Ints:
        return self.first_row + self.rows[np.searchsorted(self.ids, ids - self.first_id)]

    def episodes_of(self, rows: Ints) -> tuple[Ints, Ints]:
        first, stop = (
            np.searchsorted(self.sorted_rows, rows - self.first_row, side) for side in ("left", "right")
        )
        return stop - first, self.first_id + self.ids_by_row[ranges(first, stop - first)]


class PackedRows(RowTable):
    """The table of a packed dataset, in parts that are loaded one at a time."""

    is_packed = True

    def __init__(
        self,
        catalog: Catalog,
        retired: Iterable[Retirement],
        parts: Sequence[tuple[BlockRecord, Callable[[], RowIndex]]],
    ) -> None:
        """A part is given as its first block, and its index. That may list retired episodes too."""
        super().__init__(retired)
        self._loaders = [load for _, load in parts]
        self._first_ids = [record.first_id for record, _ in parts]
        self._first_rows = [record.first_row for record, _ in parts]
        self._episodes, self._rows = catalog.episodes("train"), catalog.next_row("train")
        self.episodes_per_row = max(1, self._episodes // max(self._rows, 1))

    def rows_of(self, episode_ids: Ints) -> Ints:
        rows = np.empty(len(episode_ids), np.int64)
        for index, own in self._by_part(self._first_ids, episode_ids):
            rows[own] = index.rows_of(episode_ids[own])
        return rows

    def episodes_of(self, rows: Ints) -> tuple[Ints, Ints]:
        owners, ids = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for index, own in self._by_part(self._first_rows, rows):
            sizes, held = index.episodes_of(rows[own])
            is_live = ~self.retired_ids.holds(held)
            owners.append(np.repeat(own, sizes)[is_live])
            ids.append(held[is_live])
        owner = np.concatenate(owners)
        return np.bincount(owner, minlength=len(rows)), np.concatenate(ids)[np.argsort(owner, kind="stable")]

    def sizes(self, stop: int) -> Iterator[tuple[Ints, Ints]]:
        for first, after in pairwise([0, *(first for first in self._first_rows[1:] if first < stop), stop]):
            rows = np.arange(first, after)
            yield rows, self.episodes_of(rows)[0]

    def episodes(self, stop: int) -> int:
        return self._episodes if stop >= self._rows else sum(int(each.sum()) for _, each in self.sizes(stop))

    def _by_part(self, firsts: Sequence[int], numbers: Ints) -> Iterator[tuple[RowIndex, Ints]]:
        parts = np.searchsorted(firsts[1:], numbers, "right")
        return ((self._loaders[part](), own) for part, own in split_by(np.arange(len(numbers)), parts))


def encode_top_up(listed: TopUpRows) -> pa.Buffer:
    # Distances compress far better than the numbers of the rows.
    tables = {
        "rows": {"distance": np.diff(listed.rows, prepend=0), "count": listed.counts},
        "padding": {"place": listed.pads},
        "runs": {"start": listed.run_starts, "sightings": listed.run_sightings},
    }
    return encode_tables({name: pa.table(columns) for name, columns in tables.items()})


class TopUpFiles:
    """Loads the lists of a dataset's top-ups."""

    def __init__(self, store: Store) -> None:
        self._store, self._held = store, dict[str, bytes]()

    def hold(self, segment: Segment) -> None:
        """Keep the segment's file in memory, so that it outlasts a commit that replaces the dataset."""
        if (top_up := segment.top_up) and top_up.checksum not in self._held:
            self._held[top_up.checksum] = self._store.get(top_up_file(top_up))

    def __call__(self, top_up: TopUp) -> TopUpRows:
        with _loading:
            if (listed := _loaded.get(top_up.checksum)) is None:
                data = self._held.get(top_up.checksum) or self._store.get(top_up_file(top_up))
                rows, padding, runs = map(decode_tables(data).__getitem__, ("rows", "padding", "runs"))
                columns = rows["count"], padding["place"], runs["start"], runs["sightings"]
                listed = TopUpRows(np.cumsum(values(rows["distance"])), *map(values, columns))
                while _loaded and sum(len(each.rows) for each in _loaded.values()) > _LOADED_ROWS:
                    _loaded.popitem()
                _loaded[top_up.checksum] = listed
            return listed


def load_measures(store: Store, catalog: Catalog, plan_id: str | None = None) -> Measures | None:
    """What was measured when this plan was last the current one."""
    record = catalog.plan(plan_id)
    stored = next(entry.measures_file for entry in catalog.plans if entry.id == record.id)
    return msgspec.json.decode(store.get(stored), type=Measures) if stored else record.measures


def retirements(catalog: Catalog) -> list[Retirement]:
    return [each for record in catalog.blocks for each in record.retired]


def load_plan(store: Store, catalog: Catalog, plan_id: str | None = None) -> Plan:
    """The plan with this id, or the current one. With packing, it reads the blocks that a question needs."""
    plan = plan_of_rows(store, catalog, plan_id)
    parts = [(each, partial(_load_index, store, each)) for each in catalog.blocks_of("train") if each.kept]
    return (
        replace(plan, table=PackedRows(catalog, plan.table.retired, parts)) if catalog.settings.pack else plan
    )


def load_whole_plan(store: Store, catalog: Catalog) -> Plan:
    """The current plan, for going through all its steps, of which any few thousand touch every block.

    It reads each block once, into a temporary file that is mapped, so memory does not grow with the dataset.
    """
    records = [record for record in catalog.blocks_of("train") if record.kept]
    if not (catalog.settings.pack and records):
        return plan_of_rows(store, catalog)
    with tempfile.TemporaryFile(prefix="turnmill-") as file:
        for _, _, *columns in in_parallel(partial(_load_index, store), records, lambda each: each.weight):
            file.write(np.array(columns, np.int64).tobytes())
        file.flush()
        mapped = np.memmap(file, np.int64, "r")
    bounds = len(columns) * offsets_of(np.array([record.kept for record in records]))
    parts = [
        (record, partial(RowIndex, record.first_id, record.first_row, *own.reshape(-1, record.kept)))
        for record, own in zip(records, np.split(mapped, bounds[1:-1]), strict=True)
    ]
    return Plan(
        catalog.plan().plan.segments, PackedRows(catalog, retirements(catalog), parts), TopUpFiles(store)
    )


def plan_of_rows(store: Store, catalog: Catalog, plan_id: str | None = None) -> Plan:
    """The plan for whoever knows the rows already. It reads no block, and is small enough to send about."""
    return Plan(catalog.plan(plan_id).plan.segments, RowTable(retirements(catalog)), TopUpFiles(store))


def live_rows(catalog: Catalog) -> list[tuple[str, int]]:
    """The training rows that hold an episode, as runs of one source in order."""
    records = catalog.blocks_of("train")
    if not catalog.settings.pack:
        return [(tally.source, tally.kept) for record in records for tally in record.tallies]
    gaps, runs = Gaps(each.rows for each in retirements(catalog)), list[tuple[str, int]]()
    for record in records:
        bounds = record.first_row + offsets_of(np.array([tally.rows for tally in record.tallies], np.int64))
        runs += zip(
            (tally.source for tally in record.tallies), np.diff(gaps.places(bounds)).tolist(), strict=True
        )
    return runs


def _load_index(store: Store, record: BlockRecord) -> RowIndex:
    turns = load_tables(store, record.outcomes or record.conversations, ("outcome", "row"))["turns"]
    rows = values(turns["row"].filter(values(turns["outcome"]) == Outcome.KEPT.value))
    columns = RowIndex.columns(record.ids() - record.first_id, rows.astype(np.int64))
    return RowIndex(record.first_id, record.first_row, **columns)


class Taught(NamedTuple):
    """What the training episodes of each source teach, with each counted once."""

    amounts: Counter[str]
    is_in_tokens: bool  # with loss; or else in the bytes of continuations


def taught(store: Store, catalog: Catalog) -> Taught:
    def counts(record: BlockRecord) -> tuple[SourceCounts, ...]:
        if record.counts_what_it_teaches:
            return record.tallies
        return count_outcomes(load_block(store, record, COUNT_COLUMNS))

    by_block = in_parallel(counts, catalog.blocks_of("train"), lambda record: record.weight)
    tallies = [tally for own in by_block for tally in own if tally.kept]
    is_in_tokens, amounts = all(tally.loss_tokens for tally in tallies), Counter[str]()
    for tally in tallies:
        amounts[tally.source] += tally.loss_tokens if is_in_tokens else tally.continuation_bytes
    return Taught(amounts, is_in_tokens)


def source_repeats(store: Store, catalog: Catalog) -> dict[str, float]:
    """The `repeat` of each source: its own, or the one that gives it its `share`."""
    sources = {name: record.source for name, record in catalog.sources.items()}
    repeats = {name: source.repeat for name, source in sources.items()}
    if not any(source.share for source in sources.values()):
        return repeats
    amounts = taught(store, catalog).amounts
    shares = {name: share for name in amounts if (share := sources[name].share)}
    others = sum(repeats[name] * amount for name, amount in amounts.items() if name not in shares)
    left = 1 - sum(shares.values())
    if others and round(left, 9) <= 0:
        names = ", ".join(name for name in amounts if name not in shares)
        raise UsageError(f"The shares add up to {1 - left:g}, and leave none for {names}. Lower them.")
    # Where every source has a share, a pass teaches as much as it would with no repeats.
    whole = others / left if others else amounts.total() / (sum(shares.values()) or 1)
    return repeats | {name: float(f"{share * whole / amounts[name]:.6g}") for name, share in shares.items()}


def showings_in_a_pass(store: Store, catalog: Catalog) -> dict[str, float]:
    """How often a whole pass shows a row of each training source, on average and without padding."""
    rows, repeats = Counter[str](), source_repeats(store, catalog)
    for name, count in live_rows(catalog):
        rows[name] += count
    return {name: Share(repeats[name], ((0, count),)).slots / count for name, count in rows.items() if count}
