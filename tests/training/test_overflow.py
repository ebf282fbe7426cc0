"""A length limit never keeps an answer and drops the request that it answers."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.building import build, chat, read_rows, write_messages
from tests.report.reading import Page, number
from tests.training.samples import (
    TEMPLATE,
    accumulated,
    accumulated_blocks,
    packed_rows,
    records,
    write_records,
)
from turnmill import Exposure, episode_table, open_dataset
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.episodes.tokens.template import ChatTemplate
from turnmill.exposure.report.findings import private_or_lost

ALTERNATES = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
)
FORGETS_THOUGHTS = TEMPLATE.replace(
    "m.content", "m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1]"
)


def agent_run(calls):
    messages = [{"role": "system", "content": "Serve tea."}, {"role": "user", "content": "the order"}]
    for n in range(calls):
        call = {"id": f"c{n}", "function": {"name": "price", "arguments": json.dumps({"n": n})}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"is ready {n}"})
    return {"messages": [*messages, {"role": "assistant", "content": "thanks"}]}


def contents(rows):
    return ["".join(each["content"] for each in row["prompt"]) for row in rows]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("most_turns", [None, 3])
def test_by_default_a_chat_over_the_limit_is_dropped_and_the_earlier_ones_stay(
    tmp_path, tokenizer, pack, most_turns
):
    # The second answer is too long only while it is the last, so a later episode fits again.
    thinking = chat("a", "b", "c", "coffee 2024 " * 90 + "</think>d", "e", "f")
    shards = [
        write_records(tmp_path / "runs.jsonl", [*records(6), agent_run(12)]),
        write_messages(tmp_path / "chats.jsonl", [thinking]),
    ]
    settings = {"format": "chat", "tokenizer": tokenizer, "chat_template": FORGETS_THOUGHTS}
    settings |= {"max_context_turns": most_turns}
    whole, _ = accumulated(shards, **settings)
    blocks = [
        each for shard in shards for each in accumulated_blocks(shard, **settings, max_tokens=170, pack=pack)
    ]
    rows = [row for block in blocks for row in episode_table(block).to_pylist()]
    assert rows == [row for row in whole if row["tokens"] <= 170] != whole
    assert [row["completion"][0]["content"] for row in rows[-2:]] == ["b", "f"]
    assert [each.reason for block in blocks for each in block.ledger.rejects] == ["too long"] * (
        len(whole) - len(rows)
    )
    assert not pack or all(map(packed_rows, blocks))


@pytest.mark.parametrize(
    "limit", [{"max_tokens": 500}, {"max_tokens": 500, "pack": True}, {"max_context_turns": 3}], ids=str
)
def test_a_window_keeps_the_request_and_each_result_with_its_call(tmp_path, tokenizer, limit):
    shard = write_records(tmp_path / "in.jsonl", [agent_run(30)])
    [block] = accumulated_blocks(shard, format="chat", tokenizer=tokenizer, overflow="window", **limit)
    rows = episode_table(block).to_pylist()
    assert len(rows) == 31 > len(rows[-1]["prompt"])
    for row in rows:
        assert [each["content"] for each in row["prompt"][:2]] == ["Serve tea.", "the order"]
        calls, results = row["prompt"][2::2], row["prompt"][3::2]
        assert [each["tool_calls"][0]["id"] for each in calls] == [each["tool_call_id"] for each in results]
    if "pack" in limit:
        assert sum(row["position_ids"].count(0) for row in packed_rows(block)) < 16


@pytest.mark.parametrize("limit", [{"max_context_turns": 3}, {"max_tokens": 65, "overflow": "window"}])
def test_after_the_request_a_window_goes_on_where_the_template_allows(tmp_path, tokenizer, limit):
    shard = write_messages(tmp_path / "in.jsonl", [chat(*"abcdefghijkl")])
    settings = {"format": "chat", "tokenizer": tokenizer, "chat_template": ALTERNATES + TEMPLATE}
    rows, rejects = accumulated([shard], **settings, **limit)
    assert (len(rows), rejects) == (6, [])
    assert contents(rows)[-1] in ("ajk", "ahijk")


def test_a_greeting_stays_with_the_request_and_text_format_keeps_neither(tmp_path):
    shard = write_messages(tmp_path / "in.jsonl", [[("system", "s"), ("assistant", "g"), *chat(*"abcdef")]])
    rows, _ = accumulated([shard], format="chat", max_context_turns=2)
    assert contents(rows) == ["s", "sga", "sgabc", "sgade"]
    assert accumulated([shard], max_context_turns=2)[0][-1]["context"] == "s\nd\ne"


def test_dropping_takes_work_that_grows_with_the_conversation(tmp_path, tokenizer, monkeypatch):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: sizes.append(len(given[1])) or render(*given))
    shard = write_messages(tmp_path / "in.jsonl", [chat(*(f"the order is {n}" for n in range(1000)))])
    rows, rejects = accumulated([shard], format="chat", tokenizer=tokenizer, max_tokens=100)
    assert len(rows) + len(rejects) == 500 > 50 * len(rows)
    assert sum(sizes) < 30 * 1000


def test_a_run_says_what_was_lost_and_which_limit_keeps_nearly_all(tmp_path, tokenizer):
    shard = write_records(tmp_path / "in.jsonl", [*records(90, tools=False), agent_run(6)])
    settings = {"format": "chat", "tokenizer": tokenizer}
    lengths = sorted(row["tokens"] for row in accumulated([shard], **settings)[0])
    lost, enough = sum(each > 100 for each in lengths), lengths[-1 - len(lengths) // 100]
    catalog = build(
        [shard], tmp_path / "out", episodes=settings | {"max_tokens": 100}, split={"validation": 0.5}
    )
    findings = private_or_lost(Store(str(tmp_path / "out")), catalog, catalog.plan().measures)
    [finding] = (each for each in findings if "length limit" in each.headline)
    assert f"{lost / len(lengths):.1%} of the replies" in finding.headline
    advised = int(finding.advice.partition("max_tokens: ")[2].split()[0])
    assert enough <= advised < 1.1 * enough
    assert f"{advised} would keep 99%" in finding.advice


def test_exposure_counts_the_request_in_every_context(tmp_path):
    shard = write_messages(tmp_path / "in.jsonl", [chat(*"abcdefgh"), chat(*"acabdcef")])
    build([shard], tmp_path / "out", episodes={"format": "chat", "max_context_turns": 2}, batches={"size": 1})
    expected = Counter(text for each in contents(read_rows(tmp_path / "out")) for text in set(each))
    exposure = Exposure(tmp_path / "out")
    assert {text: exposure.text(text)["as_context"] for text in expected} == expected
    _, *listed = Page(tmp_path / "out").tables["repeated"][-1]
    assert {row[0]: number(row[-1]) for row in listed} == {text: n for text, n in expected.items() if n > 1}
    assert expected["a"] == 8


def test_a_dataset_with_windows_keeps_them_until_it_is_rebuilt(tmp_path, tokenizer):
    def run(**more):
        episodes = {"format": "chat", "tokenizer": tokenizer, "max_tokens": 65} | more.pop("episodes", {})
        build([tmp_path / "logs"], tmp_path / "out", workers=1, episodes=episodes, **more)
        return read_rows(tmp_path / "out")

    write_messages(tmp_path / "logs/0.jsonl", [chat(*"abcdefghijkl")])
    assert len(run(episodes={"overflow": "window"})) == 6
    write_messages(tmp_path / "logs/1.jsonl", [chat(*"ABCDEFGHIJKL")])
    rows = run()
    assert Counter(each[0] for each in contents(rows)) == {"a": 6, "A": 6}
    assert open_dataset(tmp_path / "out").episodes(range(12)).to_pylist() == rows
    with pytest.raises(UsageError, match=r"episodes.overflow \(was window, is drop\)"):
        run(episodes={"overflow": "drop"})
    assert all(len(row["prompt"]) == row["turn"] for row in run(rebuild=True))


def test_windows_that_a_release_stored_read_as_they_did(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "store/format_2_windows", tmp_path / "out")
    stored = read_rows(out)
    assert contents(stored) == ["sa", "sbc", "sde"]
    assert Store(str(out)).catalog().settings.overflow == "window"
    write_messages(tmp_path / "logs/1.jsonl", [chat(*"ABCDEF")])
    build([tmp_path / "logs"], out, workers=1, episodes={"format": "chat", "max_context_turns": 2})
    assert contents(read_rows(out)) == [*contents(stored), "A", "ABC", "ADE"]
    assert open_dataset(out).episodes(range(6)).to_pylist() == read_rows(out)
