from types import SimpleNamespace

import gepa
import pytest
from gepa.strategies.proposal_sampling import SameParentSampling

from turnmill.core.errors import UsageError
from turnmill.planning import EpochShuffledSampler, Plan, Segment


@pytest.mark.parametrize("count", [1, 2, 3, 10, 5000])
def test_the_order_is_that_of_a_plan(count):
    ids = [f"id{number}" for number in range(count)]
    plan, sampler = Plan((Segment(0, count, 3, 10**9, 1, 7),)), EpochShuffledSampler(3, seed=7)
    for step in (999_999_999, *range(12), 1666, 0):
        assert sampler.next_batch_ids(ids, step) == [ids[row] for row in plan.batch(step).episode_ids]


def test_there_is_no_last_step():
    sampler = EpochShuffledSampler(3)
    ids = [i for step in range(4) for i in sampler.next_batch_ids(range(10), 4 * 10**30 + step)]
    assert sorted(ids[:10]) == list(range(10))


def test_a_list_of_another_size_is_reshuffled():
    sampler = EpochShuffledSampler(50)
    before = sampler.next_batch_ids(range(100), 0)
    assert sum(a == b for a, b in zip(before, sampler.next_batch_ids(range(101), 0), strict=True)) < 6
    assert sampler.next_batch_ids(range(100), 0) == before


def test_wrong_calls():
    with pytest.raises(UsageError, match="batch_size is 0"):
        EpochShuffledSampler(0)
    with pytest.raises(UsageError, match="empty"):
        EpochShuffledSampler(3).next_batch_ids([], 0)
    with pytest.raises(UsageError, match="step is -1"):
        EpochShuffledSampler(3).next_batch_ids([1], -1)


@pytest.mark.parametrize(
    ("trace", "first"),
    [([], 0), ([{"n_tasks": 3}, {"merged": True}, {"selected_program_candidate": 0}, {"i": 3}], 4)],
)
def test_minibatches_count_on_from_the_state(trace, first):
    sampler, loader = EpochShuffledSampler(3), SimpleNamespace(all_ids=lambda: "abcdefghij")
    state = SimpleNamespace(full_program_trace=trace)
    for step in range(first, first + 6):
        assert sampler.next_minibatch_ids(loader, state) == sampler.next_batch_ids("abcdefghij", step)


class LongerIsBetter:
    """A gepa adapter that needs no model, and a callback that notes the minibatches."""

    def __init__(self):
        self.minibatches = []

    def evaluate(self, batch, candidate, capture_traces=False):
        scores = [len(candidate["prompt"]) / 100] * len(batch)
        return gepa.EvaluationBatch(list(batch), scores, list(batch) if capture_traces else None)

    def make_reflective_dataset(self, candidate, evaluation, components):
        return {name: [{"Feedback": "Say more."}] for name in components}

    def propose_new_texts(self, candidate, dataset, components):
        return {name: candidate[name] + "!" for name in components}

    def on_minibatch_sampled(self, event):
        self.minibatches.append(event["minibatch_ids"])


@pytest.mark.parametrize("tasks", [1, 3])
def test_gepa_follows_the_order_across_a_resume(tmp_path, tasks):
    adapter = LongerIsBetter()
    for iterations in (3, 7):
        result = gepa.optimize(
            seed_candidate={"prompt": "Go"},
            trainset=list("abcdefghij"),
            adapter=adapter,
            batch_sampler=EpochShuffledSampler(3, seed=5),
            sampling_strategy=SameParentSampling(tasks),
            stop_callbacks=lambda state, last=iterations - 1: state.i >= last,
            callbacks=[adapter],
            run_dir=str(tmp_path),
        )
        assert len(adapter.minibatches) == iterations * tasks
    sampler = EpochShuffledSampler(3, seed=5)
    assert adapter.minibatches == [sampler.next_batch_ids(range(10), step) for step in range(7 * tasks)]
    assert result.best_candidate["prompt"].startswith("Go!")
