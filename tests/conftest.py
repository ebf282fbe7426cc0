"""Keeps every test on this machine, and finds the optional real corpora."""

import compileall
import gc
import ipaddress
import json
import os
import socket
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from turnmill.core import tuning

NOWHERE = "127.0.0.1:9"

# Child processes and native clients are out of the audit hook's reach, so their environment holds them in.
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://{os.environ.get('TURNMILL_TEST_S3', NOWHERE)}",
    STORAGE_EMULATOR_HOST=f"http://{os.environ.get('TURNMILL_TEST_GCS', NOWHERE)}",
    GCE_METADATA_HOST=NOWHERE,
    GCE_METADATA_IP=NOWHERE,
    NO_GCE_CHECK="true",
    HF_HUB_OFFLINE="1",
)
for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"):
    os.environ.pop(name, None)

# Beam asks this function, whatever --no_auth says, and it would ask the cloud's metadata address.
with suppress(ImportError):
    import google.auth
    from google.auth.credentials import AnonymousCredentials

    google.auth.default = lambda *args, **kwargs: (AnonymousCredentials(), "test-project")


def is_loopback(host):
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        if arguments[0].family not in (socket.AF_INET, socket.AF_INET6):
            return
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] or "localhost"
    else:
        return
    if not is_loopback(os.fsdecode(host)):
        # Not an OSError, which clients would retry.
        raise RuntimeError(f"Tests reach loopback only, and this one asked for {host!r}.")


sys.addaudithook(refuse_other_hosts)

# No test outlives a power cut, and waiting for the disk would leave the cores idle for much of the time.
os.fsync = lambda descriptor: None


def pytest_sessionstart(session):
    """With PYTHONDONTWRITEBYTECODE, each command that a test starts would compile all the source again."""
    for package in ("turnmill", "transforms", "pipelines"):
        compileall.compile_dir(session.config.rootpath / package, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # or each pipeline would have the collector search all that the tests import


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session", autouse=True)
def reader_cache(tmp_path_factory):
    """Keeps what `open_dataset` copies out of the user's own cache."""
    os.environ["TURNMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def fastokens_from_the_start():
    """Small inputs are tokenized as large ones are."""
    tuning.CHARACTERS_BEFORE_FASTOKENS = 0


@pytest.fixture(scope="session")
def corpora():
    """The folder of real corpora beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpora"
    if not folder.is_dir():
        pytest.skip("no ../shared/corpora")
    return folder


@pytest.fixture(scope="session")
def service():
    """Looks up what a script in .ci/suites has started or built, such as service("GCS")."""
    return lambda name: os.environ.get(f"TURNMILL_TEST_{name}") or pytest.skip(f"no {name}: use .ci/run")


@pytest.fixture(scope="session")
def new_bucket(service):
    """Makes an empty bucket on the emulator of "gs" or "s3", and returns its URL."""

    def make(scheme):
        name = f"test-{uuid.uuid4().hex}"
        if scheme == "gs":
            url, body = f"http://{service('GCS')}/storage/v1/b", json.dumps({"name": name}).encode()
            request = Request(url, body, {"Content-Type": "application/json"})
        else:
            request = Request(f"http://{service('S3')}/{name}", method="PUT")
        urlopen(request).close()
        return f"{scheme}://{name}"

    return make


@pytest.fixture(params=["gs", "s3"])
def bucket(request, new_bucket):
    """A new, empty bucket on each emulator."""
    return new_bucket(request.param)


@pytest.fixture
def tune(monkeypatch):
    """Sets values of `turnmill.core.tuning` for one test, as in tune(PART_BYTES=900)."""

    def set_values(**values):
        for name, value in values.items():
            monkeypatch.setattr(tuning, name, value)

    return set_values
