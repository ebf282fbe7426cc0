import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

from turnmill.core.errors import TurnmillError
from turnmill.transforms._files import BeamFiles


class Deny(BaseHTTPRequestHandler):
    def deny(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(403)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = deny
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass


@pytest.fixture
def denying_buckets(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Deny) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        # New options bring new clients.
        monkeypatch.setattr(FileSystems, "_pipeline_options", PipelineOptions([]))
        yield
        server.shutdown()


@pytest.mark.usefixtures("denying_buckets")
@pytest.mark.parametrize(
    ("path", "advice"), [("gs://bucket/a", "gcloud auth"), ("s3://bucket/a", "AWS cred")]
)
def test_denied_access_is_never_taken_for_a_missing_file(path, advice):
    files = BeamFiles()
    for attempt in (files.open, files.read, files.stat, files.walk, lambda path: files.write(path, b"x")):
        with pytest.raises(TurnmillError, match=f"Access to {path} was denied. .*{advice}"):
            attempt(path)
