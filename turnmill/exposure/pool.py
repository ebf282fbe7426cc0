"""The pool table: how many training episodes carry each (cell, candidate) pair.

Pairs come from episodes, from a table of possible pairs, or from plain values.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from turnmill.config import ExposureSettings, Source
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    in_order,
    is_among,
    run_offsets,
    run_sums,
    string_offsets,
    values,
    where_frequent,
    whole,
)
from turnmill.core.blocks import FIELD_PREFIX, Kind
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import combine, text_digests
from turnmill.core.partitions import Parcel, partition_count, partitions_of
from turnmill.core.strings import trim
from turnmill.dataset.catalog import Pool
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.view import BlockExposure
from turnmill.planning import Plan
from turnmill.reading import Shard, Span
from turnmill.reading.detection.formats import detect_format
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.problems import RecordError, blaming
from turnmill.reading.values import as_text, at, path_to, trimmed
from turnmill.storage.files import Files

BINS = 8  # c = 0 to 6, and 7 or more

# `carriers` are training episodes of one cohort. A pair that is only possible has none.
PAIR = np.dtype([("cell", "<u8"), ("pair", "<u8"), ("carriers", "<u4"), ("cohort", "<u4")])

_HOT_CELLS = 4096
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Cohorts(NamedTuple):
    """Groups of rows that a plan expects to show equally often: one source's, of one age."""

    starts: Ints  # of the runs of rows
    of_run: Ints
    examples: Ints  # a row of each cohort

    @classmethod
    def of(cls, plan: Plan) -> "Cohorts":
        last = plan.parts[-1]
        bounds = [np.append(part.run_starts(), part.row_stop) for part in plan.parts]
        # Each run starts at a row that the last segment has, since the others have histories of their own.
        firsts = np.unique(last.gaps.places(np.concatenate(bounds)))
        starts = last.gaps.numbers(firsts[firsts < last.segment.episodes])
        passes = [(part, (part.stop - part.start) / part.steps_per_pass) for part in plan.parts]
        histories = np.column_stack([part.sightings(starts) * count for part, count in passes]).cumsum(axis=1)
        _, first, of_run = np.unique(histories, axis=0, return_index=True, return_inverse=True)
        return cls(starts, of_run.ravel(), starts[first])

    def of_rows(self, rows: Ints) -> Ints:
        return self.of_run[np.searchsorted(self.starts, rows, "right") - 1]


class Pairs(NamedTuple):
    """Pairs as a column for each field of PAIR."""

    cell: Hashes
    pair: Hashes
    carriers: NDArray[Any]
    cohort: NDArray[Any]

    @classmethod
    def of(
        cls, cells: Hashes, candidates: Hashes, is_carried: Flags | bool, cohorts: NDArray[Any] | int = 0
    ) -> "Pairs":
        carriers, cohort = (np.broadcast_to(each, len(cells)) for each in (is_carried, cohorts))
        return cls(cells, cells * _ODD + candidates, carriers, cohort)

    def take(self, chosen: Ints | Flags) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))


class PairRouter(NamedTuple):
    """Pairs go to partitions by cell. Those of a hot cell go by pair, so that no partition gets them all."""

    pairs: int = 0
    cohorts: int = 1
    hot_cells: Hashes = np.zeros(0, np.uint64)  # sorted; each is known to have two or more candidates
    weights: Ints = np.zeros(0, np.int64)

    @classmethod
    def of(cls, pairs: Pairs) -> "PairRouter":
        busy = where_frequent(pairs.cell)
        _, cells, sizes, is_varied = _by_cell(pairs.cell[busy], pairs.pair[busy])
        return cls(len(pairs.cell), int(pairs.cohort.max(initial=0)) + 1, cells[is_varied], sizes[is_varied])

    @classmethod
    def merged(cls, parts: Iterable["PairRouter"]) -> "PairRouter":
        every = [cls(), *parts]
        cells, inverse = np.unique(np.concatenate([each.hot_cells for each in every]), return_inverse=True)
        weights = np.bincount(inverse, np.concatenate([each.weights for each in every])).astype(np.int64)
        heaviest = np.sort(np.argsort(-weights, kind="stable")[:_HOT_CELLS])
        pairs, cohorts = sum(each.pairs for each in every), max(each.cohorts for each in every)
        return cls(pairs, cohorts, cells[heaviest], weights[heaviest])

    @property
    def partitions(self) -> int:
        return partition_count(self.pairs)

    def to_partitions(self, pairs: Pairs, sender: int) -> Parcel:
        pairs = _totalled(pairs)
        keys = np.where(is_among(pairs.cell, self.hot_cells), pairs.pair, pairs.cell)
        partitions = partitions_of(keys, self.partitions)
        order = np.argsort(partitions, kind="stable")
        # Columns are gathered faster than records of this size.
        records = np.empty(len(order), PAIR)
        for name, column in zip(pairs._fields, pairs, strict=True):
            records[name] = column.take(order)
        return Parcel(records, partitions.take(order), sender)

    def with_hot_cells(self, partitions: Pool) -> Pool:
        """The whole table, from the sum of all its partitions."""
        return Pool(partitions.cells + len(self.hot_cells), partitions.histogram, partitions.carriers)


def count_partition(records: Records, router: PairRouter) -> Pool:
    """The table of one partition's pairs. It leaves the hot cells for `with_hot_cells` to count."""
    pairs = Pairs(*(records[name].copy() for name in Pairs._fields))
    order, cells, sizes, is_varied = _by_cell(pairs.cell, pairs.pair)
    is_hot = is_among(cells, router.hot_cells)
    pooled = order.compress(np.repeat(is_varied | is_hot, sizes))

    order, ordered = in_order(pairs.pair.take(pooled))
    pooled, offsets = pooled.take(order), run_offsets(changes(ordered))
    counts = pairs.carriers.take(pooled).astype(np.int64)
    bins = np.minimum(run_sums(counts, offsets), BINS - 1)
    slots = np.repeat(bins * router.cohorts, np.diff(offsets)) + pairs.cohort.take(pooled)
    carriers = np.zeros(BINS * router.cohorts, np.int64)
    np.add.at(carriers, slots, counts)
    return _pool(np.count_nonzero(is_varied & ~is_hot), np.bincount(bins, minlength=BINS), carriers)


def add_pools(parts: Iterable[Pool]) -> Pool:
    """The sum of some partitions' tables, or an empty table."""
    every = [part for part in parts if any(part.histogram)] or [Pool(0, (0,) * BINS, ((0,),) * BINS)]
    return _pool(*(np.sum(each, axis=0) for each in zip(*map(astuple, every), strict=True)))


def _pool(cells: int | np.integer, histogram: Ints, carriers: Ints) -> Pool:
    return Pool(int(cells), tuple(histogram.tolist()), tuple(map(tuple, carriers.reshape(BINS, -1).tolist())))


def _by_cell(cells: Hashes, pairs: Hashes) -> tuple[Ints, Hashes, Ints, Flags]:
    """An order by cell. Then each cell, its number of pairs, and whether it has two or more candidates."""
    order, cells = in_order(cells)
    opens = changes(cells)
    starts = np.flatnonzero(opens)
    others = np.flatnonzero(changes(pairs.take(order)) & ~opens)
    is_varied = np.zeros(len(starts), np.bool_)
    is_varied[np.cumsum(opens, dtype=np.int32)[others] - 1] = True
    return order, cells[starts], np.diff(starts, append=len(cells)), is_varied


def _totalled(pairs: Pairs) -> Pairs:
    """One record for each frequent pair and cohort, so that a pair repeated a million times sends few."""
    busy = where_frequent(pairs.pair)
    if not len(busy):
        return pairs
    order, keys = in_order(pairs.pair[busy] + pairs.cohort[busy].astype(np.uint64) * _ODD)
    busy, opens = busy[order], changes(keys)
    carriers, stays = pairs.carriers.astype(np.uint32), np.ones(len(pairs.pair), np.bool_)
    carriers[busy[opens]] = np.add.reduceat(carriers[busy], np.flatnonzero(opens))
    stays[busy] = opens
    return pairs._replace(carriers=carriers).take(stays)


def pair_columns(settings: ExposureSettings) -> list[str]:
    """What `episode_pairs` reads."""
    return ["digest", "kind", *(FIELD_PREFIX + name for name in (*settings.cell, *settings.candidate))]


def episode_pairs(shown: BlockExposure, settings: ExposureSettings, cohorts: Cohorts) -> Pairs:
    """A pair for each refined, deduped episode that has one. Only training episodes carry theirs."""
    block, ends = shown.block, shown.ends
    if shown.record.split != "train":
        ends = block.turns_with(Outcome.KEPT)
    elif shown.record.has_outcome(Outcome.CAPPED):
        ends = np.concatenate([ends, block.turns_with(Outcome.CAPPED)])
    cells = _field_hashes(block, settings.cell, ends) if settings.cell else _last_turns(block)[ends]
    digests = block.per_turn("digest")
    candidates = _field_hashes(block, settings.candidate, ends) if settings.candidate else digests[ends]

    is_trained, cohort = np.zeros(len(ends), np.bool_), np.zeros(len(ends), np.uint32)
    is_trained[: len(shown.ends)] = True
    if len(cohorts.examples) > 1:
        cohort[: len(shown.ends)] = cohorts.of_rows(shown.rows)
    pairs, is_whole = Pairs.of(cells, candidates, is_trained, cohort), (cells != 0) & (candidates != 0)
    return pairs if is_whole.all() else pairs.take(is_whole)


def possible_pairs(settings: ExposureSettings, files: Files) -> Iterator[Pairs]:
    """The pairs that `exposure.possible` lists, a batch at a time."""
    cell, candidate = settings.cell or ("cell",), settings.candidate or ("candidate",)
    for columns in _possible_columns(str(settings.possible), [*cell, *candidate], files):
        cells = _value_hashes(columns[: len(cell)]) if settings.cell else text_digests(columns[0])
        candidates = _value_hashes(columns[len(cell) :]) if settings.candidate else text_digests(columns[-1])
        yield Pairs.of(cells, candidates, False)


def plain_pairs(pairs: Sequence[tuple[Any, Any]], is_carried: bool) -> Pairs:
    """Pairs of values that JSON can hold. Two values are equal where their JSON is."""
    encode = msgspec.json.Encoder(order="sorted", enc_hook=_numpy_value).encode
    hashes = [(xxh3_64_intdigest(encode(cell)), xxh3_64_intdigest(encode(each))) for cell, each in pairs]
    cells, candidates = np.array(hashes, np.uint64).T.copy()
    return Pairs.of(cells, candidates, is_carried)


def _numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A cell or candidate must be text, a number or a tuple of those, not {type(value)}.")


def _last_turns(block: Episodes) -> Hashes:
    """Each turn's default cell: the turn before, a fact's whole context, and zero for an experience."""
    digests, sizes = block.per_turn("digest"), block.per_conversation("size")
    cells = np.roll(digests, 1)
    cells[block.offsets[:-1][sizes > 0]] = 0
    prompted = block.offsets[1:][(sizes > 2) & (block.per_conversation("kind") == Kind.FACT)] - 1
    cells[prompted] = combine(digests[prompted - 2], cells[prompted])
    return cells


def _field_hashes(block: Episodes, names: Sequence[str], turns: Ints) -> Hashes:
    if not set(names) <= set(block.fields):
        return np.zeros(len(turns), np.uint64)
    return _value_hashes([whole(block.turns[FIELD_PREFIX + name]).take(turns) for name in names])


def _value_hashes(columns: Sequence[pa.Array]) -> Hashes:
    """A hash of each record of some LABEL columns, and zero where a value is missing or blank.

    Values compare trimmed, and with 12.0 the same as 12.
    """
    parts = []
    for column in columns:
        texts = trim(pa.concat_arrays([column.dictionary.fill_null(""), pa.array([""])]))
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")
        digests = np.where(np.diff(string_offsets(texts)) > 0, text_digests(texts), np.uint64(0))
        parts.append(digests[values(column.indices.fill_null(-1))])
    return np.where(np.all(parts, axis=0), combine(*parts), np.uint64(0))


def _possible_columns(path: str, names: Sequence[str], files: Files) -> Iterator[list[pa.Array]]:
    """The named columns as LABELs, a batch at a time. Any record that lacks one is an error."""

    def values_of(record: Any, number: int) -> list[str]:
        if isinstance(record, RecordError):
            raise _bad_record(path, number, f"{record.reason} ({record.detail})", names)
        found = [trimmed(as_text(at(record, path_to(name, [record]))) or "") for name in names]
        if "" in found:
            raise _bad_record(path, number, f"no value for {names[found.index('')]!r}", names)
        return found

    if (info := files.stat(path)) is None:
        raise UsageError(f"exposure.possible names {path}, which is not a file. Correct the path.")
    shard = Shard(path, path, info.size, info.modified)
    with blaming(path):
        found = detect_format(ShardFile(shard, files, "utf-8"), Source(path=(path,)))
        for batch in found.batches(Span(shard, 0, shard.size, 1)) if found else ():
            for reject in batch.rejects:
                raise _bad_record(path, reject.line, f"{reject.reason} ({reject.detail})", names)
            if listed := list(map(values_of, batch.values(), batch.numbers.tolist())):
                yield [
                    pa.array(column, pa.string()).dictionary_encode() for column in zip(*listed, strict=True)
                ]


def _bad_record(path: str, number: int, problem: str, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{path}, line {number}: {problem}. The table of exposure.possible needs a row for each possible "
        f"pair, with the columns {', '.join(names)}."
    )
