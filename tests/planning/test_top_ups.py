"""Plans that are continued with `replay`, against a plain replay of their manifests."""

import random
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from msgspec.structs import replace

from tests.planning.test_replay import REPEATS, check_counts, sources_of
from turnmill.config import BatchSettings
from turnmill.exposure.pool import Cohorts
from turnmill.planning import Plan, segment_for
from turnmill.planning.rows import RowTable
from turnmill.planning.segment import TopUp
from turnmill.planning.shuffle import LISTED


class Growing:
    """A plan whose lists are kept in memory."""

    def __init__(self, settings, runs, repeats=None):
        self.runs, self.repeats, self.lists = runs, repeats or {}, {}
        self.plan = Plan((segment_for(settings, runs, self.repeats),), RowTable(), self.lists.get)

    def go_on(self, settings, step, more=()):
        """Returns the ordinary segment that the top-up stands for."""
        self.runs = [*self.runs, *more]
        asked = segment_for(settings, self.runs, self.repeats, step)
        listed = self.plan.top_up(asked, settings.replay)
        self.lists[top_up := TopUp(int(listed.counts.sum()), "", str(len(self.lists)), 0)] = listed
        self.plan = self.plan.continued(
            replace(asked, epochs=1, passes_per_epoch=1, shares=(), top_up=top_up)
        )
        return asked


def lines_of(plan):
    return plan.manifest(0, plan.total_steps).to_pylist()


def check_top_up(before, after, asked, replay):
    """`before` and `after` are the lines up to the top-up, and its own."""
    shown = Counter(line["episode_id"] for line in before)
    given = Counter(line["episode_id"] for line in after if not line["is_padding"])
    passes, rows = asked.epochs * asked.passes_per_epoch, range(asked.episodes)
    if all(repeat == int(repeat) for repeat, _ in sources_of(asked)):
        lacking = {
            i: max(int(repeat) * passes - shown[i], 0) for repeat, ids in sources_of(asked) for i in ids
        }
        assert all(given[i] == count for i, count in lacking.items() if count)
        if others := [i for i in rows if not lacking[i]]:
            assert sum(given[i] for i in others) == round(replay * sum(lacking.values()))
            least = min(shown[i] + given[i] for i in others)
            assert all(shown[i] + given[i] - 1 <= least for i in others if given[i])

    total, size = shown + given, asked.batch_size
    for repeat, ids in sources_of(asked):
        assert sum(total[i] for i in ids) >= passes * max(1, round(repeat * len(ids)))
    assert len(after) == -(-given.total() // size) * size
    last = {line["episode_id"] for line in after[-size:] if not line["is_padding"]}
    if (pads := [line["episode_id"] for line in after if line["is_padding"]]) and len(rows) >= size:
        assert len(set(pads) - last) == len(pads)
        assert [total[i] for i in pads] == sorted(total[i] for i in rows if i not in last)[: len(pads)]


@pytest.mark.parametrize("seed", range(120))
def test_rules_and_counts_hold_wherever_a_plan_is_continued(seed):
    rng = random.Random(seed)
    scale = 2 * LISTED if seed == 0 else 12
    repeats = {name: rng.choice(rng.choice([[1], [1, 2], REPEATS])) for name in "ab"}

    def settings():
        order = {
            "size": rng.randint(1, 9),
            "epochs": rng.randint(1, 3),
            "passes_per_epoch": rng.randint(1, 2),
        }
        return BatchSettings(**order, seed=seed, replay=rng.choice([0, 0.25, 1, 7]))

    growing = Growing(settings(), [("a", rng.randint(1, scale))], repeats)
    for _ in range(1 if seed == 0 else 4):
        earlier, own = growing.plan, settings()
        step = rng.choice([earlier.total_steps, rng.randint(1, earlier.total_steps)])
        asked = growing.go_on(
            own, step, [(name, rng.randint(0, scale)) for name in "ba" if rng.random() < 0.7]
        )
        before, lines = earlier.manifest(0, step).to_pylist(), lines_of(growing.plan)
        assert lines[: len(before)] == before
        assert growing.plan.keeps(earlier, step)
        check_top_up(before, lines[len(before) :], asked, own.replay)

    plan = growing.plan
    check_counts(plan, rng, points=2)
    for step, own in [*((step, [*own]) for step, own in groupby(lines, lambda line: line["step"]))][-20:]:
        assert plan.batch(step).episode_ids.tolist() == [line["episode_id"] for line in own]
        assert plan.progress(step + 1).epoch == own[0]["epoch"]


@pytest.mark.parametrize("seed", range(20))
def test_without_replay_one_epoch_shows_every_episode_once(seed):
    rng = random.Random(seed)
    settings = BatchSettings(size=rng.randint(1, 9), seed=seed, replay=0)
    growing = Growing(settings, [("a", 30)])
    for _ in range(25):
        last = growing.plan.total_steps
        growing.go_on(settings, rng.randint(max(1, last - 6), last), [("a", rng.randint(0, 12))])
    shown = [line["episode_id"] for line in lines_of(growing.plan) if not line["is_padding"]]
    assert sorted(shown) == [*range(growing.plan.episodes)]


def test_new_rows_get_their_own_part_of_a_fractional_repeat():
    settings = BatchSettings(size=5, replay=0)
    growing = Growing(settings, [("a", 1000)], {"a": 0.25})
    growing.go_on(settings, 50)
    assert growing.plan.total_steps == 50
    growing.go_on(settings, 50, [("a", 100)])
    assert np.bincount(growing.plan.batches(50, growing.plan.total_steps).episode_ids >= 1000).tolist() == [
        0,
        25,
    ]


def test_expected_showings_add_up_over_a_pass_that_was_cut_short():
    settings = BatchSettings(size=10, replay=0)
    growing = Growing(settings, [("a", 100)])
    growing.go_on(settings, 6, [("a", 20)])
    assert growing.plan.sightings([0, 99, 119], 9) == pytest.approx([0.8, 0.8, 0.5])
    assert growing.plan.sightings([0, 99, 119], 12) == pytest.approx([1, 1, 1])
    assert Cohorts.of(growing.plan).starts.tolist() == [0, 100]


def test_a_seed_keeps_the_order_of_its_top_ups():
    settings = BatchSettings(size=4, replay=0.5)
    growing = Growing(settings, [("a", 8)])
    growing.go_on(settings, 1, [("a", 2)])
    assert growing.plan.batches(0, 4).episode_ids.tolist() == [7, 4, 1, 3, 8, 2, 7, 0, 4, 9, 5, 6, 3, 5, 9, 2]


def test_a_plan_keeps_only_steps_that_both_have():
    short, long = (Plan((segment_for(BatchSettings(size=2, epochs=n), [("a", 4)], {}),)) for n in (1, 2))
    assert (long.keeps(short, 2), short.keeps(long, 2), short.keeps(long, 3)) == (True, True, False)
    continued = long.continued(segment_for(BatchSettings(size=2), [("a", 6)], {}, 3))
    assert (continued.keeps(long, 3), continued.keeps(long, 4)) == (True, False)
