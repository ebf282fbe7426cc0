import subprocess
import sys

FAILING_THREADS = """
import threading
from turnmill.pipelines.process import set_up_logging

set_up_logging()
for name in ("read_grpc_client_inputs", "turnmill-lease"):
    threading.Thread(target=int, args=[name], name=name).start()
"""


def test_a_thread_of_beams_that_fails_after_its_job_prints_nothing(monkeypatch):
    monkeypatch.delenv("TURNMILL_DEBUG", raising=False)
    printed = subprocess.run([sys.executable, "-c", FAILING_THREADS], capture_output=True, text=True).stderr
    assert "turnmill-lease" in printed
    assert "read_grpc_client_inputs" not in printed
