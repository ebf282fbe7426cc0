import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

from turnmill.pipelines.runners.runner import build_wheel


def requirements(path):
    metadata = zipfile.Path(path, f"turnmill-{version('turnmill')}.dist-info/METADATA")
    return [line.split(": ")[1] for line in metadata.read_text().splitlines() if line.startswith("Requires")]


def test_pip_installs_every_folder_of_the_package(tmp_path):
    wheel = build_wheel(str(tmp_path), (), pinned=True)
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, wheel], check=True)

    root = Path(__file__).parents[2]
    for name in ("transforms/_beam_internals.py", "pipelines/runners/runner.py"):
        assert (site / "turnmill" / name).read_bytes() == (root / name).read_bytes()
    assert not list(site.rglob("*.pyc"))


def test_workers_get_the_launchers_versions_of_what_the_job_needs(tmp_path):
    plain = requirements(build_wheel(str(tmp_path), (), pinned=True))
    assert f"pyarrow=={version('pyarrow')}" in plain
    assert not [name for name in plain if name.startswith(("apache-beam", "boto3", "torch", "pytest"))]

    with_s3 = requirements(build_wheel(str(tmp_path), ("aws", "gcp"), pinned=True))
    assert set(with_s3) - set(plain) == {f"boto3=={version('boto3')}"}


def test_a_custom_container_keeps_its_own_versions(tmp_path):
    assert not [name for name in requirements(build_wheel(str(tmp_path), (), pinned=False)) if "==" in name]
