"""The shape of the job's graph on a distributed runner. No job is run."""

from functools import cache

import apache_beam as beam
import pytest
from apache_beam.pipeline import PipelineVisitor

from turnmill.commit.plans import NO_RESUME
from turnmill.config import load_config
from turnmill.pipelines.batch import add_to_dataset
from turnmill.pipelines.commit import commit
from turnmill.pipelines.runners import choose_runner
from turnmill.transforms import append_config


class Steps(PipelineVisitor):
    """The primitive transforms of a pipeline."""

    def __init__(self, pipeline):
        self.nodes = []
        pipeline.visit(self)

    def visit_transform(self, node):
        self.nodes.append(node)


@cache
def paths_to(node):
    inputs = [*node.inputs, *(each.pvalue for each in node.side_inputs)]
    return sum(paths_to(each.producer) for each in inputs if each.producer) or 1


@pytest.fixture
def steps_of_an_append(every_stage_config, shard, tmp_path):
    """With rows, a budget, feedback, a protected set, near-duplicates, validation and a cap."""
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/0.jsonl").write_bytes(shard(0))
    (tmp_path / "test.txt").write_text("A question that no log has, in as many words as a passage needs.\n")
    path = every_stage_config(tmp_path / "logs", near_duplicates=0.8, protect=[{"path": "test.txt"}])
    config = load_config(str(path))
    commit(config, runner=choose_runner(config, []))
    (tmp_path / "logs/1.jsonl").write_bytes(shard(1))

    def steps():
        with append_config(config) as dataset:
            add_to_dataset(pipeline := beam.Pipeline("PortableRunner"), dataset, NO_RESUME)
        return Steps(pipeline).nodes

    return steps


def test_the_paths_stay_few_enough_for_flink_and_only_a_large_job_has_relays(steps_of_an_append, tune):
    """Flink's optimizer walks every path. It has planned a job with 2e8, and never finished one with 4e12."""
    small = steps_of_an_append()
    tune(PART_BYTES=100)
    large = steps_of_an_append()
    for steps in (small, large):
        assert any("MatchFeedback" in each.full_label for each in steps)
        assert max(map(paths_to, steps)) < 10_000_000
    assert [any("By relay" in each.full_label for each in steps) for steps in (small, large)] == [False, True]
