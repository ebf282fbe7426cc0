"""What the commands say about tokens."""

import json
import re

import pytest

from tests.building import build, chat, write_messages
from tests.report.reading import Page
from tests.training.samples import TEMPLATE, save_tokenizer
from turnmill import open_dataset
from turnmill.episodes.prefix_tree import prefix_tree, sequences_of, tree_size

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

    assert use["computed"] == sum(tree_size(sequences_of(row)) for row in once)
    assert use["computed_shown"] == sum(tree_size(sequences_of(row)) for row in shown)
    tokens = f"{use['computed']} {use['unbroken']} {use['with_loss']}"
    rows = f"{len(once)} {use['fill']:.1%} 1"
    for text in closing, one_line(turnmill("exposure", "out", "--totals").out):
        assert f"logs {tokens}" in text
        assert f"logs {rows}" in text
    assert f"p50 {lengths[2]}, p90" in closing
    assert f"logs {tokens} {rows}" in " ".join(Page(tmp_path / "out").tables["tokens"][0][1])


def test_tree_rows_are_counted_as_they_are_fed_through_an_append_and_a_removal(turnmill, tmp_path, episodes):
    def day(*names):
        return [[("system", "Be kind. " * 6), *chat(name, "yes", "more", name)] for name in names]

    def check():
        use = json.loads(turnmill("exposure", "out", "--totals", "--json").out)["tokens"]["sources"]
        data, sizes = open_dataset("out"), {}
        for step in range(data.total_steps):
            for row in data.token_batch(step).to_pylist():
                sizes[tuple(row["episode_ids"])] = len(prefix_tree(sequences_of(row)).input_ids)
        assert sum(each["computed"] for each in use.values()) == sum(sizes.values())
        assert max(sizes.values()) <= 220 < use["logs"]["fed"] / use["logs"]["rows"]
        assert use["logs"]["fill"] == use["logs"]["computed"] / use["logs"]["rows"] / 220
        return sorted(each for ids in sizes for each in ids)

    settings = episodes | {"max_tokens": 220, "pack": "tree", "chat_template": REWRITES}
    turnmill("run", write_config(tmp_path, settings, logs=day("a", "b", "c", "d")))
    assert check() == [*range(8)]
    turnmill("run", write_config(tmp_path, settings, logs=day("a", "b", "c", "d"), more=day("e", "f")))
    assert check() == [*range(12)]
    turnmill("remove", "out", "--conversation", "c2", "--yes")
    assert check() == [0, 1, 2, 3, *range(6, 12)]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "Packing would save about 34% of the tokens fed"),
        ({"tokenizer": None}, "Packing would save about"),
        ({"chat_template": REWRITES, "max_tokens": 60, "pack": True}, "rewrites history, which costs 1.5"),
        ({"chat_template": REWRITES, "max_tokens": 999, "pack": True}, "of the room in the rows"),
    ],
    ids=range(4),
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


def test_a_source_that_is_all_too_long_is_told_a_limit_that_fits(turnmill, tmp_path, episodes):
    chats = [[("system", "x" * 200), *chat("tea", "y" * size)] for size in (3, 300)]
    config = write_config(tmp_path, episodes | {"max_tokens": 80}, logs=chats)
    advice = re.search(r"max_tokens: (\d+) would keep them all", turnmill("run", config).err)
    assert advice[0] in turnmill("preview", config).out
    config = write_config(tmp_path, episodes | {"max_tokens": int(advice[1])}, logs=chats)
    assert "Wrote 2 training episodes" in turnmill("run", config).out
