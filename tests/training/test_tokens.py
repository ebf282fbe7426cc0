import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.building import build, chat, read_rejects, read_rows, write_messages
from tests.training.samples import TEMPLATE, accumulated, build_sample, records, save_tokenizer, write_records
from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.episodes import tokenizer as loading
from turnmill.episodes.chat import for_template
from turnmill.episodes.tokens.pieces import Pieces
from turnmill.storage.files import Files

USER_FIRST = "{% if messages[0].role != 'user' %}{{ raise_exception('The user speaks first.') }}{% endif %}"
NO_TOOLS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"


def load(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def count(tokenizer, row):
    """From `transformers` alone, with the control token that users typed read as text."""
    row = json.loads(json.dumps(row).replace("<|start|>", "<typed>"))
    if "context" in row:
        text = "\n".join(filter(None, [row["context"], row["continuation"]]))
        text = tokenizer.bos_token + text + tokenizer.eos_token
    else:
        messages = [*map(for_template, row["prompt"] + row["completion"])]
        text = tokenizer.apply_chat_template(
            messages, tools=json.loads(row["tools"] or "null"), tokenize=False
        )
    between = [each.replace("<typed>", "<|start|>") for each in re.split(r"<s>|<\|start\|>|<\|end\|>", text)]
    plain = tokenizer(between, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    return sum(map(len, plain)) + len(between) - 1


@pytest.fixture
def shards(tmp_path):
    notes = write_records(tmp_path / "notes.jsonl", [{"text": "Tea is a drink."}])
    return [write_records(tmp_path / "logs.jsonl", records(24)), notes]


def key(row):
    return row["source"], row["record"], row["turn"]


@pytest.mark.parametrize("format", ["text", "chat"])
def test_counts_are_exact_and_change_nothing_else(shards, tokenizer, format):
    rows, _ = accumulated(shards, format=format, tokenizer=tokenizer)
    loaded = load(tokenizer)
    assert [row.pop("tokens") for row in rows] == [count(loaded, row) for row in rows]
    assert rows == accumulated(shards, format=format)[0]


@pytest.mark.parametrize(("limit", "most_turns"), [(60, None), (120, 4), (330, None)])
def test_the_longest_window_that_fits_is_kept(shards, tokenizer, limit, most_turns):
    loaded, expected = load(tokenizer), {}
    whole, _ = accumulated(shards, format="chat")
    for row in whole:
        lead = int(row["prompt"][0]["role"] == "system") + 1  # with the first user turn
        system, turns = row["prompt"][:lead], row["prompt"][lead:]
        if not turns and (tokens := count(loaded, row)) <= limit:
            expected[key(row)] = (system, row["completion"], tokens)
        for first in reversed(range(len(turns))[-(most_turns or len(turns)) :]):
            window = system + turns[first:]
            if (
                turns[first]["role"] != "tool"
                and (tokens := count(loaded, row | {"prompt": window})) <= limit
            ):
                expected[key(row)] = (window, row["completion"], tokens)

    settings = {
        "format": "chat",
        "tokenizer": tokenizer,
        "max_tokens": limit,
        "overflow": "window",
        "max_context_turns": most_turns,
    }
    rows, rejects = accumulated(shards, **settings)
    assert {key(row): (row["prompt"], row["completion"], row["tokens"]) for row in rows} == expected
    assert [each.reason for each in rejects] == ["too long"] * (len(whole) - len(expected))


def test_text_is_cut_by_whole_turns_before_dedupe(tmp_path, tokenizer):
    loaded, ending = load(tokenizer), ["the order is ready", "thanks"]
    limit = count(loaded, {"context": ending[0], "continuation": ending[1]})
    shard = write_messages(tmp_path / "in.jsonl", [chat("tea " * 50, *ending), chat("2024 " * 50, *ending)])
    catalog = build([shard], tmp_path / "out", episodes={"tokenizer": tokenizer, "max_tokens": limit})
    [row] = read_rows(tmp_path / "out")
    assert [row["context"], row["continuation"], row["tokens"]] == [*ending, limit]
    assert (catalog.counts["too_long"], catalog.counts["duplicate"]) == (2, 1)


@pytest.mark.parametrize("format", ["text", "chat"])
def test_work_under_a_limit_does_not_grow_with_the_conversation(tmp_path, tokenizer, monkeypatch, format):
    sizes, kind = [], type(load(tokenizer))
    loading.load_encoder(EpisodeSettings(format=format, tokenizer=tokenizer))
    method = "__call__" if format == "text" else "apply_chat_template"
    original = getattr(kind, method)

    def measured(self, given, **options):
        sizes.append(len(str(given)))
        return original(self, given, **options)

    monkeypatch.setattr(kind, method, measured)
    shard = write_messages(tmp_path / "in.jsonl", [chat(*(f"the order is {n}" for n in range(600)))])
    settings = {"format": format, "tokenizer": tokenizer, "max_tokens": 100, "overflow": "window"}
    episodes = len(accumulated([shard], **settings, fast_tokens=False)[0])
    assert episodes < len(sizes) < 10 * episodes
    assert max(sizes) < 1500


def test_what_the_template_refuses_in_any_window_is_rejected(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", USER_FIRST + TEMPLATE)
    conversations = [chat("a", "b", "c", "d", "e", "f"), [("system", "s"), *chat("x", "y")]]
    settings = {"format": "chat", "tokenizer": folder, "max_context_turns": 4}
    catalog = build(
        [write_messages(tmp_path / "in.jsonl", conversations)], tmp_path / "out", episodes=settings
    )
    prompts = ["".join(each["content"] for each in row["prompt"]) for row in read_rows(tmp_path / "out")]
    assert prompts == ["a", "abc", "abcde"]
    [reject] = read_rejects(tmp_path / "out")
    assert (reject["reason"], reject["detail"]) == ("refused by the chat template", "The user speaks first.")
    assert catalog.counts["refused"] == 1


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 10_000}, {"max_context_turns": 3}])
def test_calls_that_the_template_leaves_out_are_rejected(tmp_path, shards, limit):
    folder = save_tokenizer(tmp_path / "tokenizer", NO_TOOLS)
    whole, _ = accumulated(shards, format="chat")
    recent = -limit.get("max_context_turns", 0)
    answers = [
        key(row)
        for row in whole
        if not any(each["tool_calls"] for each in row["prompt"][recent:] + row["completion"])
    ]
    rows, rejects = accumulated(shards, format="chat", tokenizer=folder, **limit)
    assert [*map(key, rows)] == answers
    assert len(rejects) == len(whole) - len(answers) > 0
    assert {(each.reason, each.detail[:22]) for each in rejects} == {
        ("refused by the chat template", "it ends in a tool call"),
        ("refused by the chat template", "its context has a tool"),
    }


def test_a_run_keeps_no_call_that_the_trainers_would_refuse(tmp_path, tokenizer):
    def calls(name):
        return [row for row in read_rows(tmp_path / name) if row["completion"][0]["tool_calls"]]

    folder = save_tokenizer(tmp_path / "tokenizer", NO_TOOLS)
    shard = write_records(tmp_path / "in.jsonl", records(4))
    every = build([shard], tmp_path / "all", episodes={"format": "chat", "tokenizer": tokenizer}).counts
    with pytest.raises(UsageError, match="it ends in a tool call"):
        loading.Encoder(load(folder)).example(calls("all")[0])
    counts = build([shard], tmp_path / "out", episodes={"format": "chat", "tokenizer": folder}).counts
    assert not calls("out")
    assert counts["refused"] == every["train"] - counts["train"]


def test_labels_cover_the_continuation_alone(tmp_path, tokenizer):
    loaded = load(tokenizer)
    rows, _ = accumulated([write_messages(tmp_path / "in.jsonl", [chat("?", "!")])], format="chat")
    for each in (*rows, {"context": "?", "continuation": "!"}):
        labels = loading.Encoder(loaded).example(each)["labels"]
        assert loaded.convert_ids_to_tokens([each for each in labels if each != -100])[:2] == ["!", "<|end|>"]


@pytest.mark.slow
def test_an_append_with_another_tokenizer_behind_the_name_is_refused(tmp_path):
    settings = {"tokenizer": save_tokenizer(tmp_path / "tokenizer")}
    build_sample(tmp_path, episodes=settings)
    write_records(tmp_path / "logs/1.jsonl", records(3, seed=1))
    build_sample(tmp_path, episodes=settings)
    save_tokenizer(tmp_path / "tokenizer", size=280)
    loading._checked.cache_clear()  # as in a new process
    with pytest.raises(UsageError, match=r"tokenizer_checksum.*--overwrite"):
        build_sample(tmp_path, episodes=settings)


def test_a_tokenizer_that_cannot_be_used_is_refused_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    bare = save_tokenizer(tmp_path / "bare", template=None)
    for name, message in [
        ("no/such-model", "Cannot load"),
        (str(tmp_path / "empty"), "Cannot load"),
        (bare, "no chat template"),
    ]:
        with pytest.raises(UsageError, match=message):
            build_sample(tmp_path, episodes={"format": "chat", "tokenizer": name})
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="tokens extra"):
        build_sample(tmp_path, episodes={"tokenizer": bare})
    assert not (tmp_path / "out").exists()


def test_importing_turnmill_is_light():
    code = "import sys, turnmill; print(*{'apache_beam', 'torch', 'transformers'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


@pytest.mark.services
def test_a_tokenizer_may_lie_in_a_bucket(shards, tokenizer, bucket):
    for path in Path(tokenizer).iterdir():
        Files().write(f"{bucket}/tokenizer/{path.name}", path.read_bytes())
    here, there = (
        accumulated(shards, format="chat", tokenizer=name) for name in (tokenizer, f"{bucket}/tokenizer")
    )
    assert there == here


def test_fastokens_is_set_up_only_for_enough_text_and_gives_the_same_tokens(tokenizer, tune, monkeypatch):
    tune(CHARACTERS_BEFORE_FASTOKENS=100)
    encoder, texts = (
        loading.Encoder(loading.load_tokenizer(tokenizer)),
        ["Where is my order?", "It ships today."],
    )
    expected, asked, own = encoder.ids(texts, False), [], encoder.ids
    monkeypatch.setattr(encoder, "ids", lambda some, special: asked.append(some) or own(some, special))
    pieces = Pieces(encoder, is_chat=True)
    assert [pieces.tokenize(texts).to_pylist() for _ in range(6)] == [expected] * 6
    assert asked.count(texts) == 3
