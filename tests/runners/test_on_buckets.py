"""The commands, with input and output on the emulators of Cloud Storage and S3."""

import subprocess
import sys
from pathlib import Path

import pytest

from turnmill import open_dataset
from turnmill.storage.files import Files
from turnmill.storage.lock import writer_lock

pytestmark = pytest.mark.services
files = Files()


def test_a_bucket_ends_up_like_a_folder(turnmill, bucket, every_stage_config, shard, published, tmp_path):
    config, here, there = every_stage_config(f"{bucket}/logs/*.jsonl"), tmp_path / "here", f"{bucket}/out"
    for day in range(2):
        for logs in (tmp_path / "logs", f"{bucket}/logs"):
            files.write(f"{logs}/day[{day}].jsonl", shard(day))
        turnmill("run", config, "--input", "logs/*.jsonl", "--output", here)
        turnmill("run", config, "--output", there)
        assert published(there) == published(here)

    before = files.walk(there)
    assert "Nothing is new" in turnmill("run", config, "--output", there).stdout
    assert files.walk(there) == before

    for command, *flags in (["batch", "--step=3", "--json"], ["exposure", "--step=3", "--json"]):
        assert turnmill(command, there, *flags).stdout == turnmill(command, here, *flags).stdout
    turnmill("verify", there)
    assert open_dataset(there).batch(3) == open_dataset(str(here)).batch(3)


def test_removing_and_rebuilding_in_a_bucket(
    turnmill, bucket, every_stage_config, shard, published, tmp_path
):
    config, here, there = every_stage_config(f"{bucket}/logs/*.jsonl"), tmp_path / "here", f"{bucket}/out"
    for day in range(2):
        files.write(f"{bucket}/logs/{day}.jsonl", shard(day))
    for output in (here, there):
        turnmill("run", config, "--output", output)
        assert "Removed" in turnmill("remove", output, "--shard", "0.jsonl", "--yes").stdout
    assert published(there) == published(here)
    files.delete([f"{bucket}/logs/0.jsonl", f"{bucket}/logs/1.jsonl", f"{there}/dataset.json"])
    for output in (here, there):
        turnmill("run", config, "--output", output, "--rebuild")
    turnmill("verify", there)
    assert published(there) == published(here)


def test_a_run_is_refused_while_another_holds_the_output(turnmill, bucket, every_stage_config, shard):
    config, output = every_stage_config(f"{bucket}/logs"), f"{bucket}/out"
    files.write(f"{bucket}/logs/0.jsonl", shard(0))
    turnmill("run", config, "--output", output)
    with writer_lock(output, files):
        assert "Another run is writing" in turnmill("run", config, "--output", output, code=1).stderr


def test_someone_elses_folder_is_left_alone(turnmill, bucket, every_stage_config, shard):
    files.write(f"{bucket}/logs/0.jsonl", shard(0))
    files.write(f"{bucket}/out/notes.txt", b"mine")
    refusal = turnmill("run", every_stage_config(f"{bucket}/logs"), "--output", f"{bucket}/out", code=2)
    assert "notes.txt" in refusal.stderr
    assert len(files.walk(bucket)) == 2


def test_the_flex_launcher_runs_a_config_in_a_bucket(new_bucket, every_stage_config, shard):
    bucket = new_bucket("gs")
    files.write(f"{bucket}/logs/0.jsonl", shard(0))
    files.write(f"{bucket}/job.yaml", every_stage_config("logs").read_bytes())
    launcher = Path(__file__).parents[2] / "flex/launcher.py"
    subprocess.run([sys.executable, launcher, f"--config={bucket}/job.yaml", "--overwrite=true"], check=True)
    assert len(open_dataset(f"{bucket}/out").batch(0)) == 8
