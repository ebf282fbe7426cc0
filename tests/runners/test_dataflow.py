"""Dataflow's own runner, up to the point where it would submit the job."""

import json
import re
import runpy
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.io.gcp.gcsio import GcsIO
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.runners.dataflow.internal import apiclient
from typer.testing import CliRunner

from turnmill.commit import transaction
from turnmill.config import load_config
from turnmill.dataset.folder import JOB
from turnmill.pipelines import cli, commit
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.runners.dataflow import IMAGE_BEAM, IMAGE_PYTHON
from turnmill.storage.files import FileInfo, Files
from turnmill.storage.lock import writer_lock

ROOT = Path(__file__).parents[2]
CONFIG = str(ROOT / "configs/dataflow-batch.yaml")
# Listing the launcher's packages takes a second.
QUICK = "--experiments=disable_logging_submission_environment"
command_line = runpy.run_path(str(ROOT / "flex/launcher.py"))["command_line"]


@pytest.fixture
def submitted(monkeypatch):
    """The jobs that would have gone to the service, each with the names in the wheel that it stages."""
    jobs = []

    class Client:
        def __init__(self, *args):
            pass

        def create_job(self, job):
            (wheel,) = job.options.get_all_options()["extra_packages"]
            with zipfile.ZipFile(wheel) as archive:
                jobs.append(SimpleNamespace(graph=job.proto_pipeline, staged=archive.namelist()))

    monkeypatch.setattr(apiclient, "DataflowApplicationClient", Client)
    monkeypatch.setattr(GcsIO, "is_soft_delete_enabled", lambda *args: False)
    return jobs


@pytest.fixture
def bucket_on_disk(monkeypatch, tmp_path):
    """Stands in for gs://my-bucket, which holds as many shards as the test sets."""

    def local(path):
        return path.replace("gs://my-bucket", str(tmp_path))

    class Bucket(Files):
        shards = 1

        def __reduce__(self):
            return Files, ()

        def open(self, path):
            return super().open(local(path))

        def read(self, path):
            return super().read(local(path))

        def write(self, path, data, **options):
            super().write(local(path), data, **options)

        def stat(self, path):
            return Files().stat(local(path))

        def delete(self, paths):
            super().delete(map(local, paths))

        def walk(self, folder):
            if "logs" in folder:
                return [
                    FileInfo(f"gs://my-bucket/logs/{n:06}.jsonl", 1 << 20, 0.0) for n in range(self.shards)
                ]
            return [
                info._replace(path=info.path.replace(local(folder), folder))
                for info in super().walk(local(folder))
            ]

    monkeypatch.setattr(commit, "Files", Bucket)
    monkeypatch.setattr(transaction, "writer_lock", lambda output, files: writer_lock(local(output), files))
    return Bucket


def test_a_dry_run_prints_the_graph_and_touches_nothing(submitted):
    result = CliRunner().invoke(cli.app, ["run", CONFIG, "--dry_run", QUICK], catch_exceptions=False)
    for stage in (
        "DedupeEpisodes",
        "WriteEpisodes",
        "PlanBatches",
        "MeasureExposure",
        "Dry run for DataflowRunner",
    ):
        assert stage in result.stdout
    assert submitted == []


def test_a_template_launch_over_100_000_shards_submits_a_small_graph_and_returns(
    submitted, bucket_on_disk, tmp_path
):
    bucket_on_disk.shards = 100_000
    from_dataflow = [
        f"--config={CONFIG}",
        "--overwrite=false",
        "--template_location=gs://my-bucket/job",
        QUICK,
    ]
    result = CliRunner().invoke(cli.app, command_line(from_dataflow), catch_exceptions=False)
    assert result.exit_code == 0
    (job,) = submitted
    assert job.graph.ByteSize() < 1_000_000  # Dataflow takes 10 MB
    assert "turnmill/transforms/_beam_internals.py" in job.staged
    assert b"099999.jsonl" in (tmp_path / "dataset" / JOB).read_bytes()


def test_the_streaming_flag_follows_the_job_and_not_the_config():
    config = load_config(CONFIG)
    for streaming in (False, True):
        seen = []
        runner = choose_runner(config, ["--dry_run", "--streaming", QUICK], streaming=streaming)
        runner.run(
            lambda p, seen=seen: (
                seen.append(p.options.view_as(StandardOptions).streaming) or p | beam.Impulse()
            )
        )
        assert seen == [streaming]


def test_the_launcher_passes_on_every_parameter_of_the_template():
    values = {
        "config": "gs://b/c.yaml",
        "input": "gs://b/in",
        "output": "gs://b/out",
        "overwrite": "true",
        "from_step": "0",
    }
    parameters = json.loads((ROOT / "flex/metadata.json").read_text())["parameters"]
    assert [
        each["name"] for each in parameters if re.fullmatch(*each["regexes"], values[each["name"]])
    ] == list(values)
    assert command_line(["--region=r", *(f"--{name}={value}" for name, value in values.items())]) == [
        "run", "gs://b/c.yaml", "--overwrite", "--from-step=0", "--region=r", "--input=gs://b/in", "--output=gs://b/out",
    ]  # fmt: skip


def test_the_image_has_the_pinned_beam_and_copies_what_exists():
    dockerfile = (ROOT / "Dockerfile").read_text()
    pinned = re.search(r"^apache-beam==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert f"ARG PYTHON={IMAGE_PYTHON}\nARG BEAM={IMAGE_BEAM}\n" in dockerfile
    assert pinned == IMAGE_BEAM
    copied = [
        name
        for line in re.findall(r"^COPY (?!--)(.*)", dockerfile, re.MULTILINE)
        for name in line.split()[:-1]
    ]
    assert "flex/launcher.py" in copied
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_cloud_build_is_sent_what_the_image_needs_and_no_data(tmp_path):
    (tmp_path / ".gitignore").write_text((ROOT / ".gcloudignore").read_text())  # they have one syntax
    sent = ["Dockerfile", "constraints.txt", "flex/launcher.py", "turnmill/dataset/folder.py"]
    for name in (*sent, "chats.jsonl", "logs/a.jsonl", "out/README.md", "turnmill/__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    listing = "git init -q && git ls-files --others --exclude-standard"
    assert subprocess.check_output(listing, shell=True, cwd=tmp_path, text=True).split() == sent
