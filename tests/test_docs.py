"""The docs' commands, code and configs work as they are written.

Each page runs in a folder where `make demo` has run: its `sh` and `console` blocks in order, and then its
`python` blocks as one program.

- In a `console` block, a `$` command must print the lines below it. `…` stands for anything, and spacing
  does not count.
- A Python expression with a value as its comment must have that value.
- `watch`, and a run that names `my-bucket` or `my-project`, are dry runs. Python that names them is compiled.
- A command anywhere else is parsed. `pip`, `make`, `gcloud` and the benchmarks are not run.
- A page that needs torch or the tutorial's tokenizer runs in the `trainer` suite, with a tiny model.
"""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer
import yaml

from tests.training.samples import save_model, save_tokenizer
from turnmill.config import Config, Source, load_config
from turnmill.config.source import Feedback, Fields, PubSub, Watch
from turnmill.config.steps import STEPS
from turnmill.pipelines.cli import app
from turnmill.pipelines.commit import commit
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.runners.choice import read_options
from turnmill.reading.presets import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIGS = sorted(ROOT.glob("configs/*.yaml"))
COMMANDS = typer.main.get_command(app).commands

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each has a page, and a folder of examples with the same name.
GUIDES = ("tutorial", "agents", "gateway")
NEEDS_TORCH = re.compile(r"torch|trl|finetune\.py|tutorial/job\.yaml")
CLOUD = re.compile("my-bucket|my-project")
# They install, need a cloud, or take minutes.
NOT_RUN = ("pip ", "make ", "gcloud ", "python -m benchmarks", "python benchmarks/")


def blocks(page, language):
    found = re.findall(rf"^( *)```(?:{language})\n(.*?)^ *```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [re.sub(rf"(?m)^{indent}", "", text) for indent, text in found]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_shipped_configs_are_valid(path):
    assert load_config(str(path)).sources


def test_configs_in_the_docs_are_valid():
    references = [page for page in PAGES if page.stem not in GUIDES]
    fragments = [yaml.safe_load(text) for page in references for text in blocks(page, "yaml")]
    assert len(fragments) > 8
    for fragment in fragments:
        if set(fragment) <= set(Config.model_fields):
            Config.parse(
                {"sources": [{"path": "a"}], "output": "out", **fragment}, folder=str(ROOT / "examples")
            )
        else:
            Source.parse({"path": "a", **fragment}, folder=str(ROOT / "examples"))


def test_every_setting_is_in_the_reference():
    page = (ROOT / "docs/configuration.md").read_text()
    sections = [Config.model_fields[name].annotation for name in ("episodes", "split", "batches", "exposure")]
    models = (Config, Source, Fields, Feedback, PubSub, Watch, *sections, *map(resolve_name, STEPS.values()))
    names = {field.alias or name for model in models for name, field in model.model_fields.items()}
    assert {name for name in {*names, *STEPS} if not re.search(rf"[`.]{name}[`.]", page)} == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_reference(name):
    sections = (ROOT / "docs/configuration.md").read_text().split("\n### ")
    own = "".join(each for each in sections if re.match(f"Options of .*`{name}`", each))
    flags = {flag for each in COMMANDS[name].params for flag in each.opts if flag.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", own))


@pytest.mark.parametrize(
    ("page", "model"),
    [("reading", Fields), ("feedback", Feedback), ("streaming", PubSub), ("streaming", Watch)],
)
def test_nested_settings_are_on_their_pages(page, model):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert {name for name in model.model_fields if not re.search(rf"[`. ]{name}[`:]", text)} == set()


def test_every_preset_and_command_is_listed():
    presets, reference = ((ROOT / f"docs/{name}.md").read_text() for name in ("presets", "configuration"))
    assert set(re.findall(r"(?m)^\| `(\w+)`", presets)) == set(PRESETS)
    assert set(re.findall(r"(?m)^\| `turnmill (\w+)", reference)) == set(COMMANDS)


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_shows_its_own_config(guide):
    assert blocks(ROOT / f"docs/{guide}.md", "yaml") == [(ROOT / f"examples/{guide}/job.yaml").read_text()]
    assert load_config(str(ROOT / f"examples/{guide}/job.yaml")).sources


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("path", [*PAGES, *CONFIGS], ids=lambda path: path.name)
def test_every_command_parses(path):
    for command in re.findall(r"(?m)(?:^[#$ ]*|`|: )turnmill ([a-z][^`\n]*)", joined(path.read_text())):
        name, *words = shlex.split(command, comments=True)
        assert name in COMMANDS, command
        # A synopsis, such as `batch DIR --step S` or `exposure --json`, has only names to check.
        if not words or words[0].isupper() or words[0].startswith("-"):
            own = {flag for each in COMMANDS[name].params for flag in each.opts}
            assert set(re.findall(r"--[\w-]+", command)) <= own | {"--dry_run", "--runner"}, command
            continue
        with COMMANDS[name].make_context(name, words) as context:
            given = context.params.get("words") or context.params.get("paths") or ()
        assert all((ROOT / each).exists() for each in given if each.startswith("configs/")), command
        read_options({}, [*dropwhile(lambda word: not word.startswith("-"), given)])


def test_named_make_targets_and_extras_exist():
    text = "".join(page.read_text() for page in PAGES)
    targets = re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"demo"} <= set(re.findall(r"(?m)(?:^|`)make (\w+)", text)) <= set(targets)
    assert {"gcp"} <= set(re.findall(r"pip install '\.\[(\w+)\]'", text)) <= set(extras)


def joined(text):
    return re.sub(r"\\\n *", "", text)


def offline(line):
    """A line of shell as it is typed, or the nearest to it that ends and needs no cloud."""
    if line.startswith(NOT_RUN):
        return ""
    if not line.startswith("turnmill "):
        return line
    _, command, *words = shlex.split(line, comments=True)
    configs = [(ROOT / word).read_text() for word in words if word.startswith("configs/")]
    needs_cloud = CLOUD.search(line if "--output" in words else "".join([line, *configs]))
    if command == "watch" or (command == "run" and needs_cloud):
        return shlex.join(["turnmill", command, *words, "--dry_run"])
    return "" if needs_cloud else line


def asserting(line):
    """`expression  # value` as an assertion."""
    code, _, comment = line.partition("  # ")
    with suppress(SyntaxError, ValueError):
        ast.parse(code, mode="eval")
        return f"assert (found := {code}) == {ast.literal_eval(comment)!r}, found"
    return line


def commands(page):
    """Each script with the output that the page shows, which an `sh` block leaves open."""
    for text in map(joined, blocks(page, "sh|console")):
        if text.startswith("$ "):
            yield from re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text)
        else:
            yield "\n".join(map(offline, text.splitlines())), "…"


def shows(shown, printed):
    pattern = "".join(
        ".*" if word == "…" else re.escape(f"{word} ").replace("…", ".*") for word in shown.split()
    )
    return re.fullmatch(pattern, "".join(f"{word} " for word in printed.split())) is not None


def test_only_what_is_left_out_may_differ():
    assert shows("a 1\n…\nc\n", " a   1 \n\nb\nc")
    assert not any(shows("a 1\n…\nc\n", each) for each in ("a 2 b c", "a 12 b c", "a 1 b c d", "b a 1 c"))


def runnable_pages():
    for page in PAGES:
        if code := "".join(blocks(page, "sh|console|python")):
            mark = pytest.mark.torch if NEEDS_TORCH.search(code) else pytest.mark.slow
            yield pytest.param(page, marks=mark, id=page.name)


@pytest.fixture
def checkout(tmp_path, tmp_path_factory, request):
    """Runs a program in a stand-in for a clone in which `make demo` has run."""
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("out"))
    demo = load_config(str(tmp_path / "configs/demo.yaml"))
    commit(demo, runner=choose_runner(demo, []))
    # Hugging Face takes a name for a folder where there is one.
    if request.node.get_closest_marker("torch"):
        pytest.importorskip("torch")
        save_model(tmp_path / MODEL, request.getfixturevalue("service")("TOKENIZER"))
    else:
        save_tokenizer(tmp_path / MODEL)
    for guide in GUIDES:
        shutil.copytree(tmp_path / MODEL, tmp_path / "examples" / guide / MODEL)

    # Every Python that starts here is held to loopback, as the tests are.
    (tmp_path / "sitecustomize.py").write_text("import tests.conftest")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}",
        "COLUMNS": "80",
    }
    # Without stored bytecode, each training script would spend most of its time compiling torch.
    if request.node.get_closest_marker("torch") and environment.pop("PYTHONDONTWRITEBYTECODE", None):
        environment.setdefault("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))

    def run(*command, folder="."):
        done = subprocess.run(
            command,
            cwd=tmp_path / folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        assert not re.search("Traceback|Error in sitecustomize", done.stderr), done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", [*runnable_pages()])
def test_commands_and_code_run(checkout, page):
    folder = "."
    for script, shown in commands(page):
        printed = checkout("bash", "-exc", script, folder=folder)
        assert shows(shown, printed), f"$ {script}\n{printed}"
        if moved := re.search("(?m)^cd (.*)", script):
            folder = moved[1]
    programs = blocks(page, "python")
    for text in programs:
        compile(text, page.name, "exec")
    if program := "".join(text for text in programs if not CLOUD.search(text)):
        checkout("python", "-c", "\n".join(map(asserting, program.splitlines())), folder=folder)
