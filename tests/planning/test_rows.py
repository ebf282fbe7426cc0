"""A plan over rows with gaps and several episodes answers as a replay of its own manifest does."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from turnmill.core.errors import UsageError
from turnmill.planning import Plan, Segment, Share
from turnmill.planning.rows import Gaps, Retirement, RowTable, as_runs


class ListedRows(RowTable):
    is_packed = True

    def __init__(self, rows, retired):
        super().__init__(retired)
        self.rows = rows

    def rows_of(self, episode_ids):
        return self.rows[episode_ids]

    def episodes_of(self, rows):
        is_live = ~self.retired_ids.holds(np.arange(len(self.rows)))
        held = [np.flatnonzero((self.rows == row) & is_live) for row in rows]
        return np.array([*map(len, held)], np.int64), np.concatenate(held)

    def episodes(self, stop):
        return len(self.episodes_of(np.arange(stop))[1])


def random_plan(seed):
    """Three commits, each of which adds rows, retires episodes and continues the plan."""
    rng, is_packed = random.Random(seed), seed % 2
    rows, live, retired, segments, live_rows = [], set(), [], [], []
    for commit in range(3):
        first, count = len(set(rows)), rng.randint(4, 12)
        new = [*range(first, first + count)]
        if is_packed:
            new = rng.sample(new * 3, 2 * count) + new
        gone = set(rng.sample(sorted(live), len(live) * rng.randint(1, 3) // 4))
        live = (live - gone) | set(range(len(rows), len(rows) + len(new)))
        rows += new
        live_rows.append(sorted({rows[each] for each in live}))
        if gone:
            emptied = {rows[each] for each in gone} - {*live_rows[-1]}
            retired.append(Retirement(commit, as_runs(np.array([*gone])), as_runs(np.array([*emptied]))))
        size = len(live_rows[-1])
        shares = (Share(2.5, ((0, 2),)), Share(0.6, ((2, size),))) if seed % 3 == 0 else ()
        step = segments[-1].first_step + rng.randint(1, segments[-1].steps) if segments else 0
        segments.append(Segment(step, size, 4, 2, 1, seed, shares, commit))
    table = ListedRows(np.array(rows), retired) if is_packed else RowTable(retired)
    return Plan(tuple(segments), table), rows, sorted(live), live_rows


@pytest.mark.parametrize("seed", range(24))
def test_every_answer_equals_a_replay(seed):
    plan, rows, live, live_rows = random_plan(seed)
    bare, expected = Plan(plan.segments), []
    for step in range(plan.total_steps):
        # A segment shuffles the rows that were live then, as it would any list of that length.
        places, is_padding = bare.batch(step)
        for slot, place in enumerate(places):
            row = live_rows[plan.segment_at(step).as_of][place]
            expected += [(step, slot, each, is_padding[slot]) for each in live if rows[each] == row]
        halves = [each for rank in range(2) for each in plan.batch(step, rank, 2).episode_ids]
        assert halves == [line[2] for line in expected if line[0] == step]
    manifest = plan.manifest(0, plan.total_steps).drop_columns("epoch").to_pylist()
    assert [tuple(line.values()) for line in manifest] == expected
    assert plan.episodes == len(live)

    steps = range(0, plan.total_steps + 1, 2)
    seen = [Counter(line[2] for line in expected if line[0] < step) for step in steps]
    assert plan.coverage(steps).tolist() == [*map(len, seen)]
    for step, times in zip(steps, seen, strict=True):
        assert plan.times(live, step).tolist() == [times[each] for each in live]
        assert plan.shown(step) == Counter(times[each] for each in live)
        found = plan.showings_of(live[::2], step)
        assert [*zip(found.steps, found.slots, found.episode_ids, found.is_padding, strict=True)] == [
            line for line in expected if line[0] < step and line[2] in live[::2]
        ]
    with pytest.raises(UsageError, match="has been retired"):
        plan.times(plan.table.retired[0].ids[0][:1], 0)


def test_gaps_number_the_rest_in_order():
    gaps = Gaps([((0, 2), (5, 6)), ((5, 8), (8, 9), (11, 12))])
    in_use = np.array([2, 3, 4, 9, 10, 12, 13])
    assert gaps.listed().tolist() == [0, 1, 5, 6, 7, 8, 11]
    assert np.flatnonzero(~gaps.holds(np.arange(14))).tolist() == in_use.tolist()
    assert gaps.numbers(np.arange(7)).tolist() == in_use.tolist()
    assert gaps.places(np.arange(14)).tolist() == np.searchsorted(in_use, np.arange(14)).tolist()


def test_a_plan_keeps_its_released_id_until_something_is_retired():
    segment = Segment(0, 10_124, 64, 3, 1, 0)
    assert Plan((segment,)).id == Plan((segment,), RowTable()).id == "ca85b4d25ccc"
    assert Plan((replace(segment, as_of=2),)).id != "ca85b4d25ccc"


@pytest.mark.parametrize("gaps", [0, 3, 200])
@pytest.mark.parametrize("span", [(0, 50), (0, 20_000), (9_000, 12_000)])
def test_gaps_answer_alike_for_few_numbers_and_many(gaps, span):
    rng = np.random.default_rng(gaps)
    unused = rng.choice(20_000, gaps, replace=False)
    used, found = np.setdiff1d(np.arange(30_000), unused), Gaps([as_runs(unused)])
    numbers = rng.permutation(np.arange(*span))
    assert found.holds(numbers).tolist() == np.isin(numbers, unused).tolist()
    assert found.places(numbers).tolist() == np.searchsorted(used, numbers).tolist()
    assert found.numbers(numbers).tolist() == used[numbers].tolist()
