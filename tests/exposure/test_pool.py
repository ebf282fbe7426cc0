"""The pool table by fields, with possible pairs, and as a public transform."""

import json
import random
import runpy
from collections import Counter, defaultdict
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.util import assert_that, equal_to

from tests.building import build, chat, message_lines, read_summary
from tests.reference import pool_histogram
from turnmill.config import ExposureSettings
from turnmill.core.arrays import in_order
from turnmill.core.errors import UsageError
from turnmill.exposure.pool import PAIR, PairRouter, Pairs, add_pools, count_partition, possible_pairs
from turnmill.storage.files import Files
from turnmill.transforms import CountPool

FIELDS = {"cell": ["domain"], "candidate": ["intent"]}
POSSIBLE = [("bank", "pay"), ("bank", "close"), ("bank", "close"), ("shop", "7"), ("taxi", "book")]


def brute_force(pairs, possible=(), passes=1):
    counts = Counter(dict.fromkeys(possible, 0))
    counts.update(pairs)
    cells = defaultdict(list)
    for (cell, _), count in counts.items():
        cells[cell].append(count)
    pooled = [each for each in cells.values() if len(each) > 1]
    carried = [count for each in pooled for count in each]
    rows = [[count for count in carried if min(count, 7) == c] for c in range(8)]
    return {
        "cells": len(pooled),
        "mean_candidates": len(carried) / max(len(pooled), 1),
        "histogram": pool_histogram(counts),
        "mean_count": sum(carried) / max(len(carried), 1),
        "never_shown_share": carried.count(0) / max(len(carried), 1),
        "sightings": [passes * sum(row) / max(len(row), 1) for row in rows],
    }


@pytest.fixture
def logs(tmp_path):
    rows = [("bank", "pay")] * 3 + [("bank ", "open"), ("shop", "buy"), ("shop", ""), (None, "pay")]
    lines = (
        message_lines([chat(f"q{n}", "a")], domain=domain, intent=intent)
        for n, (domain, intent) in enumerate(rows)
    )
    (tmp_path / "logs.jsonl").write_text("".join(lines))
    return tmp_path / "logs.jsonl"


def pool_of(logs, **exposure):
    build([{"path": logs, "repeat": 2}], logs.parent / "out", exposure=exposure, batches={"size": 2})
    pool = read_summary(logs.parent / "out")["pool"]
    assert pool.pop("sightings_by_epoch_end") == pool["sightings"]
    return pool


def test_possible_pairs_that_the_data_lacks_are_never_shown(logs):
    path = logs.with_name("possible.csv")
    path.write_text("domain,intent\n" + "".join(f"{a},{b}\n" for a, b in POSSIBLE))
    carried = [("bank", "pay")] * 3 + [("bank", "open"), ("shop", "buy")]
    assert pool_of(logs, **FIELDS) == brute_force(carried, passes=2)
    assert pool_of(logs, **FIELDS, possible=str(path)) == brute_force(carried, POSSIBLE, passes=2)


def pairs_in(path):
    batches = possible_pairs(ExposureSettings(**FIELDS, possible=str(path)), Files())
    return [pair for batch in batches for pair in batch.pair.tolist()]


def test_the_table_reads_the_same_however_it_is_saved(tmp_path):
    records = [{"domain": a, "intent": b} for a, b in POSSIBLE]
    (tmp_path / "a.csv").write_text("\ufeffdomain,intent\r\n" + "".join(f"{a}, {b}\r\n" for a, b in POSSIBLE))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)).replace('"7"', "7.0"))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    first, *others = (pairs_in(tmp_path / f"a.{suffix}") for suffix in ("csv", "jsonl", "parquet"))
    assert (len(set(first)), others) == (4, [first, first])


@pytest.mark.slow
def test_possible_texts_and_a_table_that_changes(logs):
    path = logs.with_name("possible.csv")
    path.write_text("cell,candidate\nq0,a\nq0,b\n")
    assert pool_of(logs, possible=str(path))["histogram"][:2] == [1, 1]
    path.write_text("cell,candidate\nq0,b\nq0,c\nq1,b\n")
    assert pool_of(logs, possible=str(path))["histogram"][:2] == [3, 2]


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "is not a file"), ("domain,goal\nbank,pay\n", "line 2: no value for 'intent'")],
)
def test_a_wrong_table_is_named(tmp_path, content, problem):
    path = tmp_path / "possible.csv"
    if content:
        path.write_text(content)
    with pytest.raises(UsageError, match=problem):
        pairs_in(path)


@pytest.mark.parametrize("count", [0, 3000])
def test_the_transform_counts_plain_pairs(count):
    rng = random.Random(count)
    pairs = [((int(rng.expovariate(0.02)), "x"), int(rng.expovariate(0.5))) for _ in range(count)]
    possible = [((rng.randrange(200), "x"), rng.randrange(9)) for _ in range(count // 10)]
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner"])) as pipeline:
        carried = pipeline | "Pairs" >> beam.Create([(cell, np.int8(each)) for cell, each in pairs])
        both = {"pairs": carried, "possible": pipeline | "Possible" >> beam.Create(possible)}
        assert_that(carried | CountPool(), equal_to([brute_force(pairs)]))
        expected = equal_to([brute_force(pairs, possible, 3)])
        assert_that(both | "Both" >> CountPool(passes=3), expected, label="With possible")


def test_the_puzzle_example_equals_a_brute_force_count(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/puzzles.py"))
    example["main"]()
    printed = capsys.readouterr().out

    def pairs(which):
        # A clue has one digit, so it is left out of the pool without being told apart.
        puzzles = enumerate(example["make_puzzles"]())
        return [((n, at), grid[at]) for n, puzzle in puzzles for grid in puzzle[which] for at in range(16)]

    expected = brute_force(pairs("stored"), pairs("solutions"), passes=5)
    assert min(expected["histogram"]) > 0
    example["print_table"](expected)
    assert printed == capsys.readouterr().out


@pytest.mark.parametrize("candidates", [1_000_000, 2], ids=["a hot cell", "repeated pairs"])
def test_no_partition_is_hot(candidates):
    hashes = np.random.default_rng(0).integers(1, 2**64, candidates, np.uint64)
    blocks = [
        Pairs.of(np.full(len(some), hashes[0]), some, True)
        for some in np.split(np.resize(hashes, 1_000_000), 10)
    ]
    router, partitions = PairRouter.merged(map(PairRouter.of, blocks)), defaultdict(list)
    for block in blocks:
        for partition, pairs in router.to_partitions(block, 0).by_destination():
            partitions[partition].append(pairs)
    joined = [np.concatenate(parts, dtype=PAIR) for parts in partitions.values()]
    assert max(map(len, joined)) <= min(10 * candidates, 200_000)
    pool = router.with_hot_cells(add_pools(count_partition(each, router) for each in joined))
    assert (pool.cells, sum(pool.histogram), np.sum(pool.carriers)) == (1, candidates, 1_000_000)


def test_hashes_that_differ_in_their_low_bits_alone_are_ordered():
    hashes = np.array([7, 3, 2**63, 7, 1, 3], np.uint64)
    order, ordered = in_order(hashes)
    assert (order.tolist(), ordered.tolist()) == ([4, 1, 5, 0, 3, 2], sorted(hashes.tolist()))
