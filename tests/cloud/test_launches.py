"""Launches, through Beam's own client, against a fake of Dataflow's REST API."""

import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
import yaml
from apache_beam.options import pipeline_options
from typer.testing import CliRunner

from tests.building import chat, message_lines
from turnmill.config import load_config
from turnmill.core.errors import ShardError, TurnmillError, UsageError, pack_error
from turnmill.dataset.folder import JOB
from turnmill.pipelines import cli
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.runners.dataflow import DataflowJob
from turnmill.storage.files import Files

ROOT = Path(__file__).parents[2]
QUOTA = "Startup of the worker pool in zone us-central1-a failed. QUOTA_EXCEEDED: Quota 'CPUS' exceeded."
command_line = runpy.run_path(str(ROOT / "flex/launcher.py"))["command_line"]


class FakeDataflow(ThreadingHTTPServer):
    """A job goes through `states`, one for each look at it. Any other request gets `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://localhost:{self.server_port}"
        self.states, self.messages, self.jobs, self.status = ["RUNNING"], [], [], 404

    def answer(self, method, path, body):
        if not path.startswith("/v1b3/") or self.states is None:
            return self.status, {"error": {"code": self.status, "message": "Refused."}}
        if method == "POST":
            self.jobs.append(body | {"id": f"job-{len(self.jobs)}", "states": list(self.states)})
            return 200, {"id": self.jobs[-1]["id"], "name": body["name"]}
        if path.endswith("/messages"):
            listed = [
                {"messageImportance": f"JOB_MESSAGE_{kind}", "messageText": text}
                for kind, text in self.messages
            ]
            return 200, {"jobMessages": listed}
        if path.endswith("/jobs"):
            return 200, {
                "jobs": [{"name": job["name"]} for job in self.jobs if job["states"][0] == "RUNNING"]
            }
        states = self.jobs[int(path.rpartition("-")[2])]["states"]
        state = states.pop(0) if len(states) > 1 else states[0]
        return (503, {}) if state == "OUTAGE" else (200, {"currentState": f"JOB_STATE_{state}"})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, answer = self.server.answer(self.command, urlsplit(self.path).path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() * (self.command != "HEAD"))

    do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def dataflow(tune):
    tune(DATAFLOW_POLL_SECONDS=0)
    with FakeDataflow() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def launch(dataflow, tmp_path):
    def run(bucket, *flags, **settings):
        beam = {
            "runner": "DataflowRunner",
            "project": "my-project",
            "region": "us-central1",
            "temp_location": f"{bucket}/tmp",
            "dataflow_endpoint": dataflow.url,
            "no_auth": True,
            "experiments": "disable_logging_submission_environment",
        }
        config = {"sources": [{"path": f"{bucket}/logs"}], "output": f"{bucket}/out", "beam": beam} | settings
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
        words = command_line([f"--config={tmp_path}/job.yaml", *flags])
        return CliRunner().invoke(cli.app, words, catch_exceptions=False)

    return run


@pytest.fixture
def gs(new_bucket):
    bucket = new_bucket("gs")
    Files().write(f"{bucket}/logs/a.jsonl", message_lines([chat("a", "b")]).encode())
    return bucket


def subscriptions(bucket, *names):
    return [
        {"name": name, "path": f"{bucket}/{n}", "pubsub": f"projects/my-project/subscriptions/chats{n}"}
        for n, name in enumerate(names)
    ]


@pytest.mark.services
@pytest.mark.parametrize(
    ("states", "errors", "message"),
    [
        (
            ["PENDING", "OUTAGE", "FAILED"],
            [QUOTA, "Workflow failed."],
            f"job-0 failed.\n  {QUOTA}\n  Workflow",
        ),
        (
            ["FAILED"],
            ["Traceback (most recent call last):\n  x\nMemoryError: no"],
            "failed.\n  MemoryError: no\n",
        ),
        (
            ["FAILED"],
            [f"Traceback: {pack_error(ShardError('a.jsonl', 'it is cut'))}"],
            r"^a\.jsonl: it is cut$",
        ),
        (["RUNNING", "CANCELLING"], [], "job-0 was cancelled"),
        (["RUNNING", "OUTAGE"], [], "Lost contact with Dataflow job job-0"),
    ],
)
def test_the_end_of_a_job_is_told_with_its_cause(dataflow, launch, gs, states, errors, message):
    dataflow.states, dataflow.messages = states, [("ERROR", text) for text in errors]
    with pytest.raises(TurnmillError, match=message):
        launch(gs)
    assert bool(Files().stat(f"{gs}/out/{JOB}")) == message.startswith(
        "Lost"
    )  # only that job may still commit


@pytest.mark.services
def test_a_refused_job_names_the_roles_and_no_secret_is_sent(dataflow, launch, gs, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    launch(gs, "--no_wait_until_finish")
    staged = [Files().read(info.path) for info in Files().walk(gs)]
    assert "hunter2" not in str([dataflow.jobs, staged])
    dataflow.states, dataflow.status = None, 403
    with pytest.raises(TurnmillError, match="Dataflow Developer"):
        launch(gs)


@pytest.mark.services
def test_a_template_launch_with_nothing_new_still_writes_a_job(launch, gs):
    launch(gs, "--runner=DirectRunner")
    launch(gs, f"--template_location={gs}/job.json")
    assert json.loads(Files().read(f"{gs}/job.json"))["name"]


@pytest.mark.services
def test_a_stream_is_reported_once_it_runs_or_fails(dataflow, launch, gs):
    dataflow.states, dataflow.messages = ["PENDING", "FAILED"], [("ERROR", QUOTA)]
    with pytest.raises(TurnmillError, match="QUOTA_EXCEEDED"):
        launch(gs, sources=subscriptions(gs, "chats"))
    assert Files().walk(f"{gs}/0") == []  # so a local watch may pull
    dataflow.states, dataflow.messages = (
        ["QUEUED", "PENDING", "RUNNING"],
        [("WARNING", "Autoscaling is slow.")],
    )
    said = launch(gs, sources=subscriptions(gs, "chats")).stderr
    assert (said.count("Autoscaling is slow."), dataflow.jobs[1]["states"]) == (1, ["RUNNING"])
    assert "The job lands messages" in said


@pytest.mark.services
@pytest.mark.parametrize("first_is_template", [False, True])
def test_a_subscription_gets_no_second_job(dataflow, launch, gs, first_is_template):
    template = [f"--template_location={gs}/job.json"]
    launch(gs, "--job_name=first", *template * first_is_template, sources=subscriptions(gs, "chats"))
    if first_is_template:
        dataflow.jobs.append({"name": "first", "states": ["RUNNING"]})
    for flags, names in (
        ([], ["renamed"]),
        ([], ["chats", "more"]),
        ([*template, "--job_name=b"], ["chats"]),
    ):
        with pytest.raises(UsageError, match=r"job (job-0|first) lands messages .* drain it first"):
            launch(gs, *flags, sources=subscriptions(gs, *names))
    dataflow.jobs[0]["states"] = ["DRAINED"]
    launch(gs, sources=subscriptions(gs, "renamed", "more"))
    assert len(dataflow.jobs) == 2


def test_the_permission_that_staging_needs_is_named_at_once(dataflow, launch, monkeypatch):
    dataflow.status = 403
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", dataflow.url)
    with pytest.raises(TurnmillError, match=r"storage\.buckets\.get on gs://my-bucket"):
        launch("gs://my-bucket")


def test_what_the_workers_could_not_do_is_refused_before_anything_is_sent(dataflow, launch, monkeypatch):
    with pytest.raises(UsageError, match="no AWS credentials for s3://logs/a"):
        launch("gs://my-bucket", sources=[{"path": "s3://logs/a"}])
    python = "{}.{}".format(*sys.version_info)
    for image in ("images/turnmill:py3.99-beam2.79.0", f"apache/beam_python{python}_sdk:2.1.0"):
        with pytest.raises(UsageError, match=f"This launcher has Python {python} and Beam"):
            launch("gs://my-bucket", f"--sdk_container_image={image}")
    dataflow.status = 401
    monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda name, file: f"{dataflow.url}/{name}/{file}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(UsageError, match="owner/gated is gated or private"):
        launch("gs://my-bucket", episodes={"tokenizer": "owner/gated"})
    assert dataflow.jobs == []


@pytest.mark.parametrize(
    ("flags", "universe", "host"),
    [
        ([], "", "dataflow.googleapis.com"),
        ([], "cloud.example", "dataflow.cloud.example"),
        (["--dataflow_endpoint=https://dataflow.example/"], "", "dataflow.example"),
    ],
)
def test_a_job_is_followed_where_beam_submitted_it(monkeypatch, flags, universe, host):
    """With the config that the docs show. The request is answered in this process, and never sent."""
    asked, own_thread = [], threading.current_thread()

    def answer(session, request, **_):
        # A thread that an earlier test gave up on may still be retrying its bucket.
        if threading.current_thread() is not own_thread:
            raise requests.ConnectionError
        asked.append(request.url)
        response = requests.Response()
        response.status_code, response._content = 200, b'{"currentState": "JOB_STATE_RUNNING"}'
        return response

    monkeypatch.setattr(requests.Session, "send", answer)
    if universe:
        monkeypatch.setenv("GOOGLE_CLOUD_UNIVERSE_DOMAIN", universe)
    launcher = choose_runner(load_config(str(ROOT / "configs/dataflow-batch.yaml")), ["--dry_run", *flags])
    assert launcher.is_active(DataflowJob("p", "r", "name", "job-0"))
    assert asked == [f"https://{host}/v1b3/projects/p/locations/r/jobs/job-0"]


def test_workers_may_get_aws_keys_by_any_of_beams_options(capsys):
    config = load_config(str(ROOT / "configs/dataflow-batch.yaml")).model_copy(update={"output": "s3://a/b"})
    if not hasattr(pipeline_options, "AwsOptions"):
        pytest.skip("this Beam has only the s3_ options")
    keys = ["--dry_run", "--aws_access_key_id=a", "--aws_secret_access_key=b"]
    choose_runner(config, keys)
    assert "aws_secret_access_key goes into the job's options" in capsys.readouterr().err
    choose_runner(config, [*keys, "--aws_credentials_secret_manager=GoogleCloudSecretManager"])
    assert "goes into" not in capsys.readouterr().err
