import hashlib
import pickle
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from turnmill.config import BatchSettings
from turnmill.core.errors import UsageError
from turnmill.planning import MANIFEST_SCHEMA, Plan, Progress, Segment, Share, segment_for


def plan_of(episodes, size, epochs=1, passes=1, seed=0):
    return Plan((Segment(0, episodes, size, epochs, passes, seed),))


def mixed(runs, repeats, first_step=0, **settings):
    return segment_for(BatchSettings(**settings), runs, repeats, first_step)


def digest(plan):
    return hashlib.sha256(plan.batches(0, plan.total_steps).episode_ids.astype("<i8")).hexdigest()[:16]


def test_a_seed_keeps_its_order():
    """Stored plans and running trainers rely on these values. No release may change them."""
    large = plan_of(10_124, 64, epochs=3)
    runs, repeats = [("a", 9000), ("b", 50), ("c", 5000), ("a", 77)], {"a": 0.25, "b": 2.5}
    grown = large.continued(mixed(runs, repeats, 200, epochs=5, seed=-7))
    small = plan_of(7, 3, epochs=2).batches(0, 6).episode_ids
    assert small.tolist() == [0, 6, 3, 5, 2, 1, 4, 3, 1, 3, 4, 6, 2, 0, 1, 5, 0, 6]
    huge = plan_of(10**10, 4).batch(2 * 10**9).episode_ids
    assert huge.tolist() == [966173584, 1698100068, 6353937655, 3434336725]
    assert digest(large) == "1817d12baf482a96"
    assert digest(grown) == "16db7eba55e1751b"
    assert grown.id == "6eb0037d874a"


@pytest.mark.parametrize("seed", [0, -1, 2**64, -(10**40)])
def test_a_plan_survives_json_and_pickle(seed):
    plan = plan_of(10, 4, seed=seed).continued(mixed([("a", 10), ("b", 9)], {"b": 0.3}, 2, seed=seed))
    expected = plan.manifest(0, plan.total_steps)
    stored = msgspec.json.decode(msgspec.json.encode(plan.segments), type=tuple[Segment, ...])
    for copy in (Plan(stored), pickle.loads(pickle.dumps(plan))):
        assert (copy, copy.id, hash(copy)) == (plan, plan.id, hash(plan))
        assert copy.manifest(0, plan.total_steps) == expected


def test_each_setting_changes_the_id():
    plans = [plan_of(9, 4), plan_of(8, 4), plan_of(9, 3), plan_of(9, 4, 2), plan_of(9, 4, 1, 2)]
    plans += [plan_of(9, 4, seed=1), Plan((mixed([("a", 9)], {"a": 2}, size=4),))]
    assert len({plan.id for plan in plans}) == len(plans)


def test_the_order_ignores_sources_and_epochs_when_nothing_repeats():
    segment = mixed([("a", 4), ("empty", 0), ("b", 6)], {"a": 1.0, "empty": 3.0}, size=4, epochs=6)
    assert segment.shares == ()
    assert digest(Plan((segment,))) == digest(plan_of(10, 4, epochs=2, passes=3))


def test_a_source_gathers_its_runs():
    segment = mixed([("a", 2), ("b", 0), ("a", 3), ("b", 4), ("a", 1)], {"b": 2.5})
    assert segment.shares == (Share(1.0, ((0, 5), (9, 10))), Share(2.5, ((5, 9),)))
    assert (segment.episodes, segment.slots) == (10, 16)


@pytest.mark.parametrize(
    ("repeat", "episodes", "slots"),
    [(0.29, 100, 29), (1.1, 50, 55), (0.25, 10, 2), (0.25, 14, 4), (1e-9, 5, 1), (2.5, 4, 10)],
)
def test_slots_are_rounded(repeat, episodes, slots):
    assert Share(repeat, ((0, episodes),)).slots == slots


def test_fractions_take_turns():
    plan = Plan((mixed([("often", 4), ("seldom", 8)], {"often": 2.5, "seldom": 0.25}, size=4, epochs=4),))
    often, seldom = range(4), range(4, 12)
    assert sorted(plan.times(often, 3)) == [2, 2, 3, 3]
    assert plan.times(often, 6).tolist() == [5] * 4
    assert plan.times(seldom, 12).tolist() == [1] * 8
    assert plan.sightings([0, 4], 4) == pytest.approx([2.5 * 4 / 3, 0.25 * 4 / 3])


def test_padding_keeps_the_mix():
    plan = Plan((mixed([("a", 30), ("b", 40)], {"b": 0.25}, size=32, epochs=50),))
    ids, is_padding = plan.batches(0, plan.total_steps)
    assert np.mean(ids[is_padding] < 30) == 0.75


def test_a_continued_plan_keeps_its_past_and_reshuffles():
    plan = plan_of(100, 10, epochs=3)
    grown = plan.continued(Segment(15, 100, 10, 2, 1, 0))
    assert grown.total_steps == 35
    assert grown.manifest(0, 15) == plan.manifest(0, 15)
    assert grown.manifest(0, 35)["epoch"].to_pylist()[::10] == [0] * 10 + [1] * 5 + [2] * 10 + [3] * 10
    earlier = {tuple(plan.batch(step).episode_ids) for step in range(30)}
    assert earlier.isdisjoint(tuple(grown.batch(step).episode_ids) for step in range(15, 35))
    assert [grown.segment_at(step).first_step for step in (0, 14, 15, 35)] == [0, 0, 15, 15]


@pytest.mark.parametrize(("step", "starts"), [(0, [0]), (9, [0, 9]), (15, [0, 15]), (35, [0, 15, 35])])
def test_continuing_drops_the_segments_that_it_replaces(step, starts):
    plan = plan_of(100, 10, epochs=3).continued(Segment(15, 100, 10, 2, 1, 0))
    grown = plan.continued(Segment(step, 120, 10, 1, 1, 0))
    assert [segment.first_step for segment in grown.segments] == starts
    assert (grown.total_steps, grown.episodes) == (step + 12, 120)


def test_progress():
    plan = plan_of(10_124, 64, epochs=3)
    assert plan.progress(0) == Progress(0, 0, 0, 159, 159, 159)
    assert plan.progress(100) == Progress(100 / 159, 0, 100 / 159, 159, 159, 159)
    assert plan.progress(159) == Progress(1, 0, 1, 159, 159, 159)
    assert plan.progress(477) == Progress(3, 2, 1, 477, 159, 159)
    assert plan.shown(100) == {0: 3724, 1: 6400}


def test_progress_across_segments():
    plan = plan_of(100, 10, epochs=2, passes=2).continued(Segment(25, 200, 10, 1, 2, 0))
    assert plan.progress(25) == Progress(2.5, 1, 1, 25, 10, 20)
    assert plan.progress(35) == Progress(3, 2, 0.25, 65, 20, 40)
    assert plan.sightings([99, 100], 35).tolist() == [3, 0.5]


def test_ten_billion_episodes_and_a_million_passes():
    episodes = 10**10 + 1
    plan = plan_of(episodes, 64, epochs=10**6)
    steps = plan.segments[0].steps_per_pass
    ids, is_padding = plan.batch(steps - 1)
    assert (len(set(ids.tolist())), is_padding.sum()) == (64, 63)
    assert [column[-1] for column in plan.showings_of(ids[-1:], steps)] == [ids[-1], steps - 1, 63, True]
    assert plan.coverage([1, steps]).tolist() == [64, episodes]
    assert plan.shown(plan.total_steps) == {10**6: episodes - 63 * 10**6, 10**6 + 1: 63 * 10**6}
    step = plan.total_steps - 1000
    ids = plan.batch(step).episode_ids
    assert (plan.times(ids, step + 1) - plan.times(ids, step) == 1).all()


def test_a_very_large_repeat():
    plan = Plan((mixed([("a", 2), ("b", 5)], {"a": 50_000.5}, size=1000),))
    ids = plan.batches(0, 70).episode_ids
    assert np.array_equal(plan.times(range(7), 70), np.bincount(ids, minlength=7))


def test_changing_a_batch_does_not_change_the_plan():
    plan = plan_of(10, 4)
    before = plan.batch(2).episode_ids.tolist()
    plan.batch(2).episode_ids[:] = -1
    plan.batches(2, 3).episode_ids[:] = -1
    assert plan.batch(2).episode_ids.tolist() == plan.batches(2, 3).episode_ids.tolist() == before


def test_empty_questions_have_empty_answers():
    plan = plan_of(10, 4)
    assert plan.manifest(3, 3) == MANIFEST_SCHEMA.empty_table()
    assert len(plan.batches(1, 1).episode_ids) == len(plan.times([], 2)) == len(plan.coverage([])) == 0
    assert [len(column) for column in plan.showings_of([0], 0)] == [0] * 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: plan_of(0, 4), "no training episodes"),
        (lambda _: mixed([("a", 0)], {"a": 2}), "no training episodes"),
        (lambda _: plan_of(4, 0), "batch_size is 0"),
        (lambda _: plan_of(4, 10**9), "at most 10,000,000"),
        (lambda _: plan_of(4, 1, epochs=0), "epochs is 0"),
        (lambda _: plan_of(10**13, 1), "at most 1,000,000,000,000 episodes"),
        (lambda _: plan_of(4, 1, epochs=10**19), "Lower batches.epochs"),
        (lambda _: mixed([("a", 3)], {"a": float("inf")}), "repeat is inf"),
        (lambda _: mixed([("a", 3)], {"a": float("nan")}), "repeat is nan"),
        (lambda _: Segment(0, 4, 1, 1, 1, 0, (Share(2, ((0, 3),)),)), "each episode id"),
        (lambda _: Plan(()), "starts at step 0"),
        (lambda plan: plan.batch(3), "Step 3 is out of range.* 0 to 2"),
        (lambda plan: plan.batch(-1), "Step -1 is out of range"),
        (lambda plan: plan.shown(4), "Step 4 is out of range.* 0 to 3"),
        (lambda plan: plan.manifest(2, 1), "Step 2 is out of range"),
        (lambda plan: plan.batch(0, 2, 2), "Rank 2 is not in a world of 2"),
        (lambda plan: plan.batch(0, -1, 2), "Rank -1"),
        (lambda plan: plan.batch(0, 0, 0), "world size is 0"),
        (lambda plan: plan.batch(0, 0, 3), "3 does not divide the batch size of 4"),
        (lambda plan: plan.times([0, 10], 1), "no episode 10"),
        (lambda plan: plan.showings_of([-1], 1), "no episode -1"),
        (lambda plan: plan.showings_of([10**30], 1), "no episode 1000"),
        (lambda plan: plan.continued(Segment(4, 10, 4, 1, 1, 0)), "from step 4: it has 3 steps"),
        (lambda plan: plan.continued(Segment(-1, 10, 4, 1, 1, 0)), "Steps count from 0"),
        (lambda plan: plan.continued(Segment(1, 9, 4, 1, 1, 0)), "cannot go on with 9"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, message):
    with pytest.raises(UsageError, match=message):
        call(plan_of(10, 4))


def test_planning_is_light_to_import():
    code = "import sys, turnmill.planning; print({'apache_beam', 'pydantic', 'gepa'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
