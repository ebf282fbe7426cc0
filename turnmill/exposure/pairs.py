"""Where (cell, candidate) pairs come from: episodes, a table of possible pairs, or plain values."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from turnmill.config import ExposureSettings
from turnmill.core.arrays import Hashes, Ints, string_offsets, values, whole
from turnmill.core.blocks import FIELD_PREFIX, Kind
from turnmill.core.fingerprints import combine, text_digests
from turnmill.core.strings import trim
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.block import BlockExposure
from turnmill.exposure.pool import Cohorts, Pairs
from turnmill.exposure.possible import possible_columns
from turnmill.storage.files import Files


def pair_columns(settings: ExposureSettings) -> list[str]:
    """What `episode_pairs` reads."""
    return ["digest", "kind", *(FIELD_PREFIX + name for name in (*settings.cell, *settings.candidate))]


def episode_pairs(shown: BlockExposure, settings: ExposureSettings, cohorts: Cohorts) -> Pairs:
    """A pair for each refined, deduped episode that has one. Only training episodes carry theirs."""
    block, rows = shown.block, shown.rows
    if shown.record.split != "train":
        rows = block.rows(Outcome.KEPT)
    elif shown.record.has_outcome(Outcome.CAPPED):
        rows = np.concatenate([rows, block.rows(Outcome.CAPPED)])
    cells = _field_hashes(block, settings.cell, rows) if settings.cell else _last_turns(block)[rows]
    digests = block.per_turn("digest")
    candidates = _field_hashes(block, settings.candidate, rows) if settings.candidate else digests[rows]

    is_trained, cohort = np.zeros(len(rows), np.bool_), np.zeros(len(rows), np.uint32)
    is_trained[: len(shown.rows)] = True
    if len(cohorts.examples) > 1:
        cohort[: len(shown.rows)] = cohorts.of_rows(shown.plan_rows)
    pairs, is_whole = Pairs.of(cells, candidates, is_trained, cohort), (cells != 0) & (candidates != 0)
    return pairs if is_whole.all() else pairs.take(is_whole)


def possible_pairs(settings: ExposureSettings, files: Files) -> Iterator[Pairs]:
    """The pairs that `exposure.possible` lists, a batch at a time."""
    cell, candidate = settings.cell or ("cell",), settings.candidate or ("candidate",)
    for columns in possible_columns(str(settings.possible), [*cell, *candidate], files):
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


def _field_hashes(block: Episodes, names: Sequence[str], rows: Ints) -> Hashes:
    if not set(names) <= set(block.fields):
        return np.zeros(len(rows), np.uint64)
    return _value_hashes([whole(block.turns[FIELD_PREFIX + name]).take(rows) for name in names])


def _value_hashes(columns: Sequence[pa.Array]) -> Hashes:
    """A hash of each row of some LABEL columns, and zero where a value is missing or blank.

    Values compare trimmed, and with 12.0 the same as 12.
    """
    parts = []
    for column in columns:
        texts = trim(pa.concat_arrays([column.dictionary.fill_null(""), pa.array([""])]))
        texts = pc.replace_substring_regex(texts, r"^(-?\d+)\.0$", r"\1")
        digests = np.where(np.diff(string_offsets(texts)) > 0, text_digests(texts), np.uint64(0))
        parts.append(digests[values(column.indices.fill_null(-1))])
    return np.where(np.all(parts, axis=0), combine(*parts), np.uint64(0))
