"""Flink, whose workers start as in Beam's container, with no Turnmill until the job brings it."""

import shutil
from pathlib import Path

import pytest

from turnmill.storage.files import Files

pytestmark = pytest.mark.services
ROOT = Path(__file__).parents[2]


@pytest.fixture
def flink(service):
    return (
        "--runner=PortableRunner",
        f"--job_endpoint={service('FLINK')}",
        "--parallelism=2",
        "--sdk_worker_parallelism=2",
        "--environment_type=PROCESS",
        f"--environment_option=process_command={ROOT}/.ci/flink/worker",
        # Otherwise the workers are stopped, and set up again, between stages.
        "--environment_cache_millis=60000",
    )


def test_the_corpus_gives_the_embedded_runners_dataset(turnmill, flink, corpus_config, published, tmp_path):
    turnmill("run", corpus_config, "--output", "here")
    turnmill("run", corpus_config, "--output", "there", *flink)
    assert published(tmp_path / "there") == published(tmp_path / "here")


def test_so_does_an_append_in_a_bucket_with_a_setup_file(
    turnmill, flink, new_bucket, every_stage_config, shard, published, tmp_path
):
    # Building a source archive writes beside setup.py.
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, symlinks=True, ignore=shutil.ignore_patterns(".*", "out", "*.egg-info"))
    bucket = new_bucket("gs")
    config = every_stage_config(f"{bucket}/logs")
    for day, flags in enumerate([(), (*flink, "--setup_file=project/setup.py")]):
        Files().write(f"{bucket}/logs/{day}.jsonl", shard(day))
        turnmill("run", config, "--output", "here")
        turnmill("run", config, "--output", f"{bucket}/there", *flags)
    assert published(f"{bucket}/there") == published(tmp_path / "here")


def test_so_do_steps_cleaning_and_packing(cleans_and_packs_alike, flink):
    cleans_and_packs_alike(flink)


def test_a_workers_error_arrives_as_one_plain_message(turnmill, flink, tmp_path):
    (tmp_path / "cut.json").write_text('[{"messages": [')
    here = turnmill("run", "cut.json", "--output", "here", code=1)
    assert "cut.json" in here.stderr
    assert turnmill("run", "cut.json", "--output", "there", *flink, code=1).stderr == here.stderr
