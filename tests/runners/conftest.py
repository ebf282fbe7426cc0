import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.building import chat, write_messages
from tests.training.samples import save_tokenizer
from turnmill.config import load_config
from turnmill.storage.files import Files

ROOT = Path(__file__).parents[2]


@pytest.fixture
def turnmill(tmp_path):
    """Runs the command outside the checkout, and checks its exit code."""

    def run(*arguments, code=0):
        command = [sys.executable, "-m", "turnmill", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=900)
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture
def published():
    """Reads a dataset's rows, ids and manifests. File names hold a checksum, so they are compared too."""

    def read(output):
        files, root = Files(), f"{output}/"
        names = [info.path.removeprefix(root) for info in files.walk(root)]
        wanted = [name for name in names if name.startswith(("episodes/", "manifests/", "exposure/"))]
        assert {name.rsplit("/", 1)[0] for name in wanted} >= {
            "episodes/train",
            "episodes/validation",
            "manifests",
        }
        return {name: files.read(root + name) for name in wanted}

    return read


@pytest.fixture
def save_config(tmp_path):
    def save(**settings):
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump({"output": "out", "split": {"validation": 0.2}, **settings}))
        return path

    return save


@pytest.fixture
def corpus_config(request, save_config):
    """Taskmaster-4 and BConTrasT, or the example corpus where they are absent."""
    try:
        corpora = request.getfixturevalue("corpora")
    except pytest.skip.Exception:
        demo = load_config(str(ROOT / "configs/demo.yaml"))
        return save_config(sources=[source.model_dump(mode="json") for source in demo.sources])
    sources = [
        {"path": f"{corpora}/taskmaster4/*.json.gz"},
        {"path": f"{corpora}/bcontrast/*.json*", "fields": {"text": "source"}},
    ]
    return save_config(sources=sources, batches={"epochs": 2})


@pytest.fixture
def shard():
    """A day's log, one utterance a line. Each day extends some of the last one's conversations."""

    def make(day):
        chance = random.Random(day)
        rows = [
            {
                "id": f"c{number}",
                "at": 4 * day + turn,
                "speaker": "ab"[turn % 2],
                "text": f"{chance.randrange(12)}",
            }
            for number in range(40 * day, 40 * day + 60)
            for turn in range(4)
        ]
        chance.shuffle(rows)
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    return make


@pytest.fixture
def every_stage_config(save_config, tmp_path):
    """Settings for `shard` logs that bring in the gathering of rows, a budget, feedback and a cap."""
    # Some of these conversations grow on the second day, and some only begin then.
    ratings = [f"c{number},{number % 3 // 2},{'Better.' * (number % 2)}\n" for number in range(0, 100, 5)]
    (tmp_path / "ratings.csv").write_text("".join(["id,score,correction\n", *ratings]))

    def make(logs, **settings):
        fields = {"id": "id", "order": "at", "speaker": "speaker", "text": "text"}
        source = {
            "path": str(logs),
            "name": "logs",
            "layout": "rows",
            "fields": fields,
            "max_conversations": 90,
            "feedback": {"path": str(tmp_path / "ratings.csv"), "key": "id"},
        }
        episodes = {"max_per_continuation": 20}
        return save_config(sources=[source], episodes=episodes, batches={"size": 8}, **settings)

    return make


@pytest.fixture
def cleaned_config(save_config, tmp_path):
    """A user's step in two files, masking, near-duplicates, a protected set and packing."""
    (tmp_path / "words.py").write_text("UNWANTED = 'word7 '")
    (tmp_path / "clean.py").write_text(
        "import words\ndef tidy(chat):\n    return None if words.UNWANTED in chat['turns'][0]['text'] else "
        "chat"
    )
    chance = random.Random(0)
    texts = [" ".join(f"word{chance.randrange(200)}" for _ in range(40)) for _ in range(60)]
    for day in range(2):
        chats = [
            chat(text + " again" * day, f"Write to u{n}@example.com.", "ok", "bye")
            for n, text in enumerate(texts)
        ]
        write_messages(tmp_path / f"logs/{day}.jsonl", chats[20 * day : 40 + 20 * day])
    (tmp_path / "test.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in texts[:5]))
    return save_config(
        sources=[{"path": "logs"}],
        steps=[{"python": "clean.py:tidy"}, {"mask": {}}],
        near_duplicates=0.8,
        protect=[{"path": "test.jsonl", "fields": {"text": "question"}}],
        episodes={
            "format": "chat",
            "tokenizer": save_tokenizer(tmp_path / "tokenizer"),
            "max_tokens": 1024,
            "pack": True,
        },
        batches={"size": 2},
    )


@pytest.fixture
def cleans_and_packs_alike(turnmill, cleaned_config, published, tmp_path):
    def check(runner):
        turnmill("run", cleaned_config, "--output", "here")
        turnmill("run", cleaned_config, "--output", "there", *runner)
        assert published(tmp_path / "there") == published(tmp_path / "here")
        here, there = (
            json.loads((tmp_path / name / "dataset.json").read_text()) for name in ("here", "there")
        )
        assert there["blocks"] == here["blocks"]  # they have the checksums of the tokens
        assert all(there["counts"][name] for name in ("dropped by tidy", "near_duplicate", "protected"))

    return check
