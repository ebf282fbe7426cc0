"""The docs' commands, code and configs work as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from turnmill.config import Config, Source, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^ *```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [re.sub(rf"(?m)^{indent}", "", text) for indent, text in found]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert load_config(str(path)).sources


def test_configs_in_the_docs_are_valid():
    fragments = [yaml.safe_load(text) for page in PAGES for text in blocks(page, "yaml")]
    assert len(fragments) > 8
    for fragment in fragments:
        if set(fragment) <= set(Config.model_fields):
            Config.parse({"sources": [{"path": "a"}], "output": "out", **fragment})
        else:
            Source.parse({"path": "a", **fragment})


def test_every_setting_is_in_the_reference():
    page = (ROOT / "docs/configuration.md").read_text()
    sections = [Config.model_fields[name].annotation for name in ("episodes", "split", "batches", "exposure")]
    names = {name for model in (Config, Source, *sections) for name in model.model_fields}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", page)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Runs a program in a stand-in for a clone in which `make demo` has run."""
    folder = tmp_path_factory.mktemp("checkout")
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "TURNMILL_CACHE": str(folder / "cache")}

    def run(*command):
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("turnmill", "run", ROOT / "configs/demo.yaml", "--output", "out/demo")
    return run


# The other pages need a cloud, torch, or the reader's own data. Their suites test what they describe.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("README.md", "Wrote"),
        ("docs/beam.md", "'continuation': 'Hello'"),
        ("docs/exposure.md", "chat-01"),
    ],
)
def test_commands_and_code_run(checkout, name, printed):
    page = ROOT / name
    # A snippet that pipes into a transform of its own goes on from the reader's pipeline.
    programs = [text for text in blocks(page, "python") if "pairs |" not in text]
    output = [checkout("bash", "-ec", text) for text in blocks(page, "sh")]
    output += [checkout("python", "-c", text) for text in programs]
    assert printed in "".join(output)
