"""What the real clients make of credentials and refusals, which the emulators never check or give."""

import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
from google.oauth2.credentials import Credentials

import turnmill.transforms  # noqa: F401 - a pipeline's options reach the buckets through it
from turnmill.core.errors import TurnmillError, pack_error, unpack_error
from turnmill.storage import buckets
from turnmill.storage.files import Files

files = Files()


class Handler(BaseHTTPRequestHandler):
    """Gives the server's `answers` in turn, and the last one for ever."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked.append(self.headers)
        answers = self.server.answers
        status, body = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", "v2")
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()


@pytest.fixture
def server(monkeypatch, tune):
    tune(BUCKET_RETRY_SECONDS=0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        # New options bring new clients.
        monkeypatch.setattr(FileSystems, "_pipeline_options", PipelineOptions([]))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "advice"), [("gs://bucket/a", "gcloud auth"), ("s3://bucket/a", "AWS cred")]
)
def test_denied_access_is_never_taken_for_a_missing_file(server, path, advice):
    server.answers = [(403, b"")]
    for attempt in (files.open, files.read, files.stat, files.walk, lambda path: files.write(path, b"x")):
        with pytest.raises(TurnmillError, match=f"Access to {path} was denied.* .*{advice}"):
            attempt(path)


def test_a_write_that_meets_another_is_sent_again_with_its_condition(server):
    server.answers = [refusal(409, "ConditionalRequestConflict"), (200, b"")]
    assert files.replace_version("s3://bucket/a", b"x", "v1") == "v2"
    assert [each["If-Match"] for each in server.asked] == ["v1", "v1"]
    server.answers = [refusal(409, "OperationAborted"), (200, b"")]
    files.write("s3://bucket/a", b"x")
    assert len(server.asked) == 4


def test_a_write_that_is_refused_because_of_its_own_lost_answer_has_succeeded(server):
    server.answers = [refusal(412, "PreconditionFailed"), (200, b"ours")]
    assert files.replace_version("s3://bucket/a", b"ours", "v1") == "v2"


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([refusal(412, "PreconditionFailed"), (200, b"theirs")], "s3://bucket/a was changed .* Run again"),
        ([refusal(409, "OperationAborted")], "Cannot write s3://bucket/a: .*OperationAborted.* run again"),
        ([refusal(400, "ExpiredToken")], "s3://bucket/a was denied.*ExpiredToken.* AWS credentials"),
    ],
)
def test_a_workers_failure_says_what_where_and_what_to_do(server, answers, message):
    server.answers = list(answers)
    with pytest.raises(TurnmillError) as caught:
        files.replace_version("s3://bucket/a", b"ours", "v1")
    with pytest.raises(TurnmillError, match=message):
        raise unpack_error(pack_error(caught.value))


def test_the_keys_in_a_pipelines_options_serve_all_that_a_worker_reads(server, monkeypatch):
    server.answers = [(200, b"x")]
    options = PipelineOptions(["--s3_access_key_id=from-options", "--s3_secret_access_key=s"])
    monkeypatch.setattr(FileSystems, "_pipeline_options", options)
    Files().read("s3://bucket/tokenizer.json")
    assert "Credential=from-options/" in server.asked[-1]["Authorization"]


def test_an_upload_is_sent_again_whole_and_never_has_a_name_on_disk(server, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    server.answers = [refusal(409, "OperationAborted"), (200, b"")]
    with files.writing("s3://bucket/a") as file:
        file.write(b"text")
        assert list(tmp_path.iterdir()) == []  # or a kill would leave the text there
    assert [each["Content-Length"] for each in server.asked] == ["4", "4"]


@pytest.fixture
def outside_a_pipeline(server, monkeypatch):
    """As on a trainer's machine, which has no Beam options and none of the tests' own keys."""
    server.answers = [(200, b"x")]
    monkeypatch.setattr(FileSystems, "_pipeline_options", None)
    monkeypatch.setattr(buckets, "_default_client", buckets._default_client.__wrapped__)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)


@pytest.mark.usefixtures("outside_a_pipeline")
def test_a_reader_uses_an_aws_profile_and_without_one_reads_a_public_bucket(server, monkeypatch, tmp_path):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert files.read("s3://bucket/a") == b"x"
    assert "Authorization" not in server.asked[-1]
    profile = "[work]\naws_access_key_id = from-profile\naws_secret_access_key = s\n"
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(profile)
    monkeypatch.setenv("AWS_PROFILE", "work")
    files.read("s3://bucket/a")
    assert "Credential=from-profile/" in server.asked[-1]["Authorization"]


@pytest.mark.usefixtures("outside_a_pipeline")
def test_a_reader_uses_a_google_login_that_names_no_project(server, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr("google.auth.default", lambda *args, **kwargs: (Credentials("from-login"), None))
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", f"http://127.0.0.1:{server.server_port}")
    assert files.read("gs://bucket/a") == b"x"
    assert "Bearer from-login" in [each["Authorization"] for each in server.asked]
