"""Why something was never shown, and what the command prints."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.building import build, chat, message_lines, read_rows, write_messages
from tests.cli.conftest import turnmill  # noqa: F401
from turnmill import Exposure
from turnmill.core.arrays import in_order
from turnmill.core.blocks import with_columns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.exposure.view import BlockExposure

HOSTILE = "\x1b[2J[red]\u202eabc"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookups")
    named = {
        "first": chat("hi", "hello", "bye", "see you"),
        "copy": chat("hi", "hello"),
        "short": chat("all alone"),
        "echo": chat("same", "same"),
        "cut off": [("user", "call"), ("assistant", "calling"), ("tool", "result"), ("assistant", "unfit")],
        HOSTILE: chat("ask", HOSTILE),
        **{f"thanks {n}": chat(f"favour {n}", "thanks") for n in range(30)},
    }
    lines = "".join(message_lines([turns], id=name) for name, turns in named.items())
    (folder / "main.jsonl").write_text(lines + '{"id": "broken", "messages": [{"content": "caf\\u00e9"\n')
    write_messages(folder / "held.jsonl", [chat("hi", "hello", "secret")], id="held")
    write_messages(folder / "spare.jsonl", [chat(f"q{n}", f"a{n}") for n in range(12)], id="spare")
    sources = [
        folder / "main.jsonl",
        {"path": folder / "held.jsonl", "split": "validation"},
        {"path": folder / "spare.jsonl", "max_conversations": 10, "repeat": 0.1},
    ]
    episodes = {"max_context_turns": 1, "max_per_continuation": 4}
    build(sources, folder / "out", episodes=episodes, batches={"size": 2, "epochs": 2})
    return folder / "out"


@pytest.mark.parametrize(
    ("text", "statuses", "why"),
    [
        ("secret", {"held_out": 1}, "held out for validation"),
        ("unfit", {"too_long": 1}, "too long"),
        ("same", {"context": 1, "echo": 1}, "equal to its context"),
        ("ask", {"context": 1}, "context only"),
        ("all alone", {"rejected": 1}, "rejected"),
        ("café", {"rejected": 1}, "rejected"),
        ("alone", {}, "no turn has this text"),
        ("role", {}, "no turn has this text"),
        (" thanks\n", {"shown": 4, "capped": 26}, None),
        ("hello", {"shown": 1, "leak": 1, "duplicate": 1}, None),
    ],
)
def test_a_text_says_what_became_of_it(out, text, statuses, why):
    answer = Exposure(out).text(text)
    assert (answer["statuses"], answer["why"]) == (statuses, why)


def test_an_episode_is_not_reached_yet_or_never(out):
    answer = Exposure(out).conversation("spare", step=0)
    shown = {row["episode_id"] for row in read_rows(out, "manifests")}
    reached = sum(row["episode_id"] in shown for row in read_rows(out) if row["source"] == "spare")
    assert answer["statuses"] == {
        "not_reached": reached, "never_reached": 10 - reached, "context": 12, "over_budget": 2,
    }  # fmt: skip
    assert (answer["matches"], len(answer["conversations"])) == (12, 10)
    assert Exposure(out).episode(0, step=0)["next_step"] == Exposure(out).episode(0)["steps"][0]


@pytest.mark.parametrize("name", ["copy", "held"])
def test_a_duplicate_or_leak_leads_to_the_kept_episode(out, name):
    kept = Exposure(out).conversation(name)["conversations"][0]["turns"][1]["kept"]
    assert (kept["conversation_id"], kept["episode_id"]) == ("first", 0)
    assert kept["times"] == Exposure(out).episode(0)["times"] > 0


@pytest.mark.parametrize(("name", "reason"), [("short", "too short"), ("broken", "not valid JSON")])
def test_a_rejected_conversation_names_its_reason(out, name, reason):
    answer = Exposure(out).conversation(name)
    assert (answer["why"], [each["reason"] for each in answer["rejects"]]) == ("rejected", [reason])
    assert set(answer["rejects"][0]) == {"source", "shard", "line", "reason", "detail", "conversation_id"}


@pytest.mark.slow
def test_an_extended_conversation_is_one_and_its_new_turns_postdate_the_plan(tmp_path):
    def day(number, rows):
        lines = "".join(f"7,{order},{('user', 'assistant')[order % 2]},{text}\n" for order, text in rows)
        (tmp_path / f"day{number}.csv").write_text("conversation_id,order,speaker,text\n" + lines)
        return build([tmp_path / "day*.csv"], tmp_path / "out", batches={"size": 1}).plan().id

    first_plan = day(1, [(0, "hi"), (1, "hello")])
    day(2, [(2, "more"), (3, "sure")])
    answer = Exposure(tmp_path / "out").conversation(7)
    (conversation,) = answer["conversations"]
    turns = [(turn["text"], turn["times"], turn["times_in_context"]) for turn in conversation["turns"]]
    assert turns == [("hi", 0, 3), ("hello", 1, 2), ("more", 1, 1), ("sure", 1, 0)]
    assert answer["matches"] == 1
    assert Exposure(tmp_path / "out").text("hello")["statuses"] == {"shown": 1}
    earlier = Exposure(tmp_path / "out", first_plan)
    assert earlier.episode(2)["why"] == earlier.text("sure")["why"] == "added after this plan"


def test_a_text_with_a_million_showings_gets_a_short_answer(tmp_path):
    logs = write_messages(tmp_path / "a.jsonl", [chat(f"q{n}", "ok") for n in range(2000)])
    build([{"path": logs, "repeat": 500}], tmp_path / "out", batches={"size": 1000})
    answer = Exposure(tmp_path / "out").text("ok")
    assert (answer["as_continuation"], answer["continuation"]["steps"]) == (1_000_000, [0] * 100)
    assert len(json.dumps(answer)) < 10_000


def test_texts_are_counted_in_windows_that_move_back(tmp_path):
    """A token limit may give a later episode a longer context."""
    rng = np.random.default_rng(0)
    talks = [[("system", "a")] * (n % 2) + chat(f"q{n}", *rng.choice(["a", "b", "c"], 12)) for n in range(20)]
    catalog = build([write_messages(tmp_path / "a.jsonl", talks)], tmp_path / "out", batches={"size": 7})
    plan = catalog.plan().plan
    shown = BlockExposure.load(Store(str(tmp_path / "out")), 0, catalog.blocks[0], plan, "digest")
    skipped = rng.integers(0, np.maximum(shown.block.position - 1, 1))
    shown = replace(shown, block=replace(shown.block, turns=with_columns(shown.block.turns, skipped=skipped)))
    digests = shown.block.per_turn("digest")
    order, ordered = in_order(digests)
    counted = shown.texts_as_context(order, ordered)
    for digest in set(digests):
        holds = shown.windows.total(digests == digest) > 0
        assert counted[ordered == digest].sum() == shown.times[holds].sum()


@pytest.mark.parametrize(
    "ask",
    [
        lambda seen: seen.episode(-1),
        lambda seen: seen.episode(10**30),
        lambda seen: seen.episode(0, world_size=3),
        lambda seen: seen.text(" "),
        lambda seen: seen.text("\udcff"),
        lambda seen: seen.totals(step=10**6),
    ],
)
def test_a_wrong_question_is_a_usage_error(out, ask):
    with pytest.raises(UsageError):
        ask(Exposure(out))


def test_the_command_prints_the_same_object(out, turnmill):  # noqa: F811
    printed = turnmill("exposure", out, "--text", "hello", "--step", 5, "--world-size", 2, "--json")
    assert json.loads(printed.out) == Exposure(out).text("hello", 5, world_size=2)
    assert turnmill("exposure", out, "--episode", 0, "--totals").code == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--text", HOSTILE], "\\x1b[2J[red]\\u202eabc"),
        (["--conversation", HOSTILE], "\\x1b[2J[red]\\u202eabc"),
        (["--conversation", "copy"], "a duplicate; see episode 0"),
        (["--conversation", "short"], "Rejected: main, main.jsonl:3: too short"),
        (["--episode", 0, "--step", 0], "never: not reached yet"),
        (["--episode", 0, "--world-size", 2], "on rank"),
        (["--totals"], "assistant"),
    ],
)
def test_the_command_prints_plain_text(out, turnmill, words, expected):  # noqa: F811
    code, printed, _ = turnmill("exposure", out, *words)
    assert code == 0
    assert expected in printed
    assert not {"\x1b", "\u202e"} & set(printed)


def test_a_lookup_imports_neither_beam_nor_pandas(out):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "turnmill",
        "exposure",
        out,
        "--text",
        "hi",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["as_context"] > 0
    assert "apache_beam" not in done.stderr
    assert "pandas.core" not in done.stderr
