"""What the commands say about tokens."""

import json

import pytest

from tests.building import build, chat, write_messages
from tests.report.reading import Page
from tests.training.samples import TEMPLATE, save_tokenizer
from turnmill import open_dataset

CHATS = [
    chat("tea", "yes", "more", "no"),
    chat("tea", "yes", "a\x1b⟧b", "ready"),
    chat("a", "2024 " * 9, "b", "c"),
]
REWRITES = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role != 'user' }}")


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Settings with a token for each byte."""
    return {"format": "chat", "tokenizer": save_tokenizer(tmp_path_factory.mktemp("bytes"), size=0)}


def write_config(folder, episodes, **sources):
    listed = [
        {"path": str(write_messages(folder / f"{name}.jsonl", chats))} for name, chats in sources.items()
    ]
    config = {"sources": listed, "output": "out", "episodes": episodes, "batches": {"size": 2, "epochs": 2}}
    (folder / "job.yaml").write_text(json.dumps(config))
    return "job.yaml"


def one_line(text):
    return " ".join(text.split())


def test_the_counts_are_those_of_the_rows_that_are_fed(turnmill, tmp_path, episodes):
    config = write_config(
        tmp_path, episodes | {"max_tokens": 80, "pack": True, "overflow": "window"}, logs=CHATS
    )
    closing = one_line(turnmill("run", config).out)
    totals = json.loads(turnmill("exposure", "out", "--totals", "--json").out)
    data, use = open_dataset("out"), totals["tokens"]["sources"]["logs"]
    shown = [row for step in range(totals["total_steps"]) for row in data.token_batch(step).to_pylist()]
    once = {tuple(row["episode_ids"]): row for row in shown}.values()

    def sums(rows):
        return sum(len(row["labels"]) for row in rows), sum(n != -100 for row in rows for n in row["labels"])

    assert (use["fed"], use["with_loss"], use["fed_shown"], use["with_loss_shown"]) == sums(once) + sums(
        shown
    )
    assert (use["rows"], use["shortened"], use["fill"]) == (len(once), 1, use["fed"] / len(once) / 80)
    lengths = sorted(data.episodes(range(5))["tokens"].to_pylist())
    assert totals["tokens"]["lengths"] == {"p50": lengths[2]} | dict.fromkeys(
        ["p90", "p99", "max"], lengths[4]
    )

    line = f"logs {use['fed']} {use['with_loss']} {len(once)} {use['fill']:.1%} 1"
    assert line in closing
    assert f"p50 {lengths[2]}, p90" in closing
    assert line in one_line(turnmill("exposure", "out", "--totals").out)
    assert line in " ".join(Page(tmp_path / "out").tables["tokens"][0][1])


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "Packing would save 34% of the tokens fed"),
        ({"tokenizer": None}, "Packing would save about"),
        (
            {"chat_template": REWRITES, "max_tokens": 999, "pack": True},
            "rewrites history, which costs 1.5 times",
        ),
    ],
    ids=range(3),
)
def test_a_run_says_what_would_save_tokens(turnmill, tmp_path, episodes, settings, advice):
    config = write_config(tmp_path, episodes | settings, logs=[chat("tea", "yes", "tea", "no")])
    assert advice in one_line(turnmill("run", config).out)
    assert advice in Page(tmp_path / "out").text["findings"]


def test_show_marks_what_gets_loss_and_keeps_text_as_text(turnmill, tmp_path, episodes):
    turnmill("run", write_config(tmp_path, episodes, logs=CHATS, more=[chat("one", "two")]))
    assert turnmill("show", "out", "--episode", 2).out.splitlines()[:9] == [
        "Episode 2: logs, conversation c1, turn 3; 59 tokens, 7 with loss",
        "<|start|>user",
        "tea<|end|>",
        "<|start|>assistant",
        "yes<|end|>",
        "<|start|>user",
        "a\\x1b\\u27e7b<|end|>",
        "<|start|>assistant",
        "⟦ready<|end|>",
    ]
    sample = turnmill("show", "out", "--count", 4).out
    assert sample.count("Episode ") == 4
    assert turnmill("show", "out", "--count", 4).out == sample != turnmill("show", "out", "--seed", 1).out
    assert turnmill("show", "out", "--source", "more").out.startswith("Episode 5: more")
    for words, message in [(("--episode", 6), "ids run from 0 to 5"), (("--source", "x"), "are: logs, more")]:
        code, _, error = turnmill("show", "out", *words)
        assert (code, message in error) == (2, True)


@pytest.mark.parametrize(
    ("format", "text"), [("text", "tea\n⟦yes⟧"), ("chat", "user: tea\nassistant: ⟦yes⟧")]
)
def test_show_needs_no_tokenizer(turnmill, tmp_path, format, text):
    shard = write_messages(tmp_path / "logs.jsonl", [chat("tea", "yes")])
    build([shard], tmp_path / "out", workers=1, episodes={"format": format})
    assert text in turnmill("show", "out").out


@pytest.mark.parametrize(
    ("chats", "cause"),
    [
        (
            [[("system", "x" * 200), *chat("tea", "yes")]],
            "1 of 1 episodes are too long: the system prompt: 230 tokens",
        ),
        ([chat("tea", "x" * 200)], "1 of 1 episodes are too long: the continuation: 200 tokens"),
        ([[("system", "s"), ("user", "tea")]] * 10, "10 of 10 conversations have no turn to train on"),
    ],
    ids=range(3),
)
def test_a_source_that_gives_nothing_stops_its_first_commit(turnmill, tmp_path, episodes, chats, cause):
    config = write_config(tmp_path, episodes | {"max_tokens": 80}, logs=CHATS, barren=chats)
    assert f"A run would stop, unless later records give some. {cause}" in turnmill("preview", config).out
    code, _, error = turnmill("run", config)
    assert (code, (tmp_path / "out/dataset.json").exists()) == (1, False)
    assert f"Source 'barren' gives no episode, so nothing was committed. {cause}" in error


def test_the_report_names_the_part_that_is_too_long(turnmill, tmp_path, episodes):
    chats = [*CHATS, [("system", "x" * 200), *chat("tea", "yes")]]
    config = write_config(tmp_path, episodes | {"max_tokens": 120}, logs=chats)
    assert "1 too long: the system prompt: 230 tokens" in turnmill("preview", config).out
    assert turnmill("run", config).code == 0
    assert "the system prompt: 230 tokens" in Page(tmp_path / "out").text["findings"]
