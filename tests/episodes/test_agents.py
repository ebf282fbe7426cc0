"""What chat format makes of tool calls and results, and that text format is spared it."""

import json
import random

import pytest

from tests.building import block_of, build, read_rows, remove
from turnmill.cleaning import gather
from turnmill.cleaning.steps import apply_steps
from turnmill.cleaning.turns import merge_speaker_turns
from turnmill.config import Config, EpisodeSettings, SplitSettings
from turnmill.core.errors import UsageError
from turnmill.core.marks import conversation_marks
from turnmill.dataset.blocks import load_block
from turnmill.dataset.folder import Store
from turnmill.episodes import formats
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.chat import for_template
from turnmill.episodes.columns import episode_table
from turnmill.exposure.report.findings import private_or_lost
from turnmill.training.export.writing import ExportFormat, export_dataset

CHAT = {"format": "chat"}
ASKS = {"role": "user", "content": "Go"}


def says(text, **more):
    return {"role": "assistant", "content": text, **more}


def calls(*ids, arguments="{}", **more):
    listed = [{"id": each, "function": {"name": f"f{each}", "arguments": arguments}} for each in ids]
    return says("", tool_calls=listed, **more)


def result(call_id, text="ok", **more):
    return {"role": "tool", "tool_call_id": call_id, "content": text, **more}


def episodes_of(*messages, steps=(), **settings):
    steps = Config.parse({"sources": [{"path": "-"}], "output": "-", "steps": steps}).steps
    block = apply_steps(block_of([{"messages": [ASKS, *messages]}]), steps)
    return accumulate_episodes(block, EpisodeSettings(**CHAT | settings), SplitSettings())


def short(message):
    return message["content"] + "".join(f"({call['id']})" for call in message["tool_calls"] or ())


def shown(rows):
    """Each episode's messages after the first."""
    rows = rows if isinstance(rows, list) else episode_table(rows).to_pylist()
    return [[*map(short, row["prompt"][1:] + row["completion"])] for row in rows]


def outcomes(block):
    return [number for number in block.per_turn("outcome").tolist() if number]


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))


def as_rows(messages):
    return [{"conversation_id": "c", "turn": n, **each} for n, each in enumerate(messages)]


RUN = [says("Wait."), calls("a"), calls("b"), result("b", "  b:\n"), result("a", ""), says("Done.")]
RUN_IN_CHAT = [["Wait.(a)(b)"], ["Wait.(a)(b)", "", "  b:\n", "Done."]]


@pytest.mark.parametrize(
    "steps", [[], ["mask", {"python": lambda each: each}, {"drop": {"shorter_than": 1}}]]
)
def test_a_reply_is_one_turn_and_its_results_follow_in_order_as_logged(steps):
    block = episodes_of(*RUN, steps=steps)
    assert shown(block) == RUN_IN_CHAT
    assert [block.ledger.counts[name] for name in ("utterances", "merged", "turns")] == [7, 2, 5]


def test_text_format_trims_results_and_keeps_calls_apart():
    block = episodes_of(*RUN, result("c", " "), says("Bye."), format="text")
    calling = [f'{{"name":"f{each}","arguments":{{}}}}' for each in "ab"]
    last = episode_table(block).to_pylist()[-1]
    assert last["context"].split("\n") == ["Go", "Wait.", *calling, "b:"]
    assert last["continuation"] == "Done. Bye."
    assert [block.ledger.counts[name] for name in ("empty_utterances", "merged", "turns")] == [2, 1, 6]


def test_flags_and_names_keep_replies_apart():
    assert shown(episodes_of(says("Hm.", weight=0), calls("a"))) == [["Hm.", "(a)"]]
    assert shown(episodes_of(says("Hm.", name="Ann"), calls("a", name="Bo"))) == [["Hm."], ["Hm.", "(a)"]]


def test_results_without_ids_find_their_calls_by_name():
    results = [result(None, name, name=name) for name in ("fb", "fa")]
    assert shown(episodes_of(calls("a", "b"), *results, says("Done.")))[-1] == ["(a)(b)", "fa", "fb", "Done."]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([result("a"), says("1"), ASKS, says("2")], [12, 12]),
        ([calls("a", "b"), result("a"), says("1"), ASKS, says("2")], [1, 12, 12]),
        ([calls("a"), result("b"), says("1")], [1, 12]),
        ([calls("a", "b"), result("a"), says("1"), result("b"), says("2")], [1, 12, 1]),
        ([calls("a", "b"), result(None, "[1, 2]"), says("1")], [1, 1]),
        ([calls("a", "b"), result(None, "[1]"), says("1")], [1, 12]),
        ([calls("a", "b"), result("a", "[1, 2]"), says("1")], [1, 12]),
        ([says("Action: look"), result(None), says("1")], [1, 1]),
        ([calls("a", "b"), result(None), result(None), says("1")], [1, 1]),
    ],
)
def test_a_reply_after_an_unpaired_call_or_result_gets_no_loss(messages, expected):
    assert outcomes(episodes_of(*messages)) == expected
    assert 12 not in outcomes(episodes_of(*messages, format="text"))


def test_no_loss_on_a_call_teaches_no_stop_before_it():
    messages = [
        says("Wait."),
        calls("a"),
        calls("b"),
        result("a"),
        result("b"),
        says("Done."),
        ASKS,
        says("Bye."),
    ]
    assert shown(episodes_of(*messages, steps=[{"no_loss": {"matches": "fb"}}])) == [
        ["Wait.(a)(b)", "ok", "ok", "Done."],
        ["Wait.(a)(b)", "ok", "ok", "Done.", "Go", "Bye."],
    ]
    spared = episodes_of(says("Wait."), calls("a"), steps=[{"no_loss": {"matches": "Wait"}}])
    assert shown(spared) == [["Wait.", "(a)"]]


@pytest.mark.parametrize("pattern", ["Zürich", r"\brm -rf", 'say "no"'])
@pytest.mark.parametrize("is_in_call", [False, True])
def test_a_steps_pattern_finds_the_decoded_values_of_calls_and_results(pattern, is_in_call):
    value = json.dumps({"script": json.dumps({"run": 'cd Zürich\nrm -rf x; say "no"'})})
    messages = [
        calls("a", arguments=value if is_in_call else "{}"),
        result("a", "ok" if is_in_call else value),
    ]
    assert len(episodes_of(*messages, steps=[{"drop": {"matches": pattern}}])) == 0
    assert len(episodes_of(*messages, steps=[{"only": {"matches": pattern}}])) == 1


def test_an_unanswered_call_that_a_window_leaves_out_does_no_harm():
    messages = [calls("a"), ASKS, says("1"), ASKS, says("2"), ASKS, says("3")]
    assert outcomes(episodes_of(*messages, max_context_turns=3)) == [1, 12, 1, 1]


@pytest.mark.parametrize("times", [2, 3])
def test_arguments_that_were_encoded_again_are_decoded(times):
    arguments = {"city": "Zürich"}
    for _ in range(times):
        arguments = json.dumps(arguments)
    (row,) = episode_table(episodes_of(calls("a", arguments=arguments))).to_pylist()
    assert for_template(row["completion"][0])["tool_calls"][0]["function"]["arguments"] == {"city": "Zürich"}


@pytest.mark.parametrize("format", ["text", "chat"])
def test_a_stored_conversation_gives_back_its_merged_turns_and_its_mark(format):
    rng, twice = random.Random(0), json.dumps(json.dumps({"x": 1}))
    choices = [*RUN, ASKS, calls("a", "b"), calls("a", arguments=twice), says("No.", weight=0)]
    read = block_of({"messages": [*rng.choices(choices, k=8), ASKS, says("End.")]} for _ in range(300))
    merged = merge_speaker_turns(read)
    stored = accumulate_episodes(merged, EpisodeSettings(format=format), SplitSettings())
    restored = formats.as_merged(stored)
    assert stored.turns.num_rows < merged.turns.num_rows
    assert restored.turns.select(merged.turns.column_names).to_pylist() == merged.turns.to_pylist()
    assert restored.offsets.tolist() == merged.offsets.tolist()
    for name in ("empty_utterances", "merged", "turns"):
        assert restored.ledger.counts[name] == merged.ledger.counts[name]
    assert conversation_marks(stored).with_id.tolist() == conversation_marks(read).with_id.tolist()


def test_a_rebuild_in_the_other_format_equals_a_fresh_build(logs, out):
    write(logs / "a.jsonl", [{"messages": [ASKS, *RUN]}, {"messages": [says("Hi."), calls("z")]}])
    first = build([logs], out)
    in_text = read_rows(out)
    build([logs], out, rebuild=True, episodes=CHAT)
    assert shown(read_rows(out)) == RUN_IN_CHAT
    assert build([logs], out, rebuild=True).funnel() == first.funnel()
    assert read_rows(out) == in_text


@pytest.mark.parametrize("late", [[2, 3, 4, 5, 6], [5, 6], [2]])
def test_rows_that_come_later_give_the_episodes_of_one_run(logs, out, late):
    rows = as_rows([ASKS, *RUN])
    for name, is_late in (("a", False), ("b", True)):
        write(logs / f"{name}.jsonl", [row for row in rows if (row["turn"] in late) == is_late])
        counts = build([logs], out, episodes=CHAT).funnel()
    assert shown(read_rows(out)) == RUN_IN_CHAT
    assert counts["utterances"] == counts["merged"] + counts["turns"] == 7


def test_a_late_row_within_a_reply_cuts_it_in_two(logs, out):
    rows = as_rows([ASKS, says("Wait."), ASKS, calls("a")])
    for name, some in (("a", [*rows[:2], rows[3]]), ("b", [rows[2]])):
        write(logs / f"{name}.jsonl", some)
        build([logs], out, episodes=CHAT)
    assert shown(read_rows(out)) == [["Wait."], ["Wait.", "Go", "(a)"]]


def test_rows_of_format_2_give_their_episodes_again_where_a_reply_is_joined(logs, out, monkeypatch):
    rows = as_rows([ASKS, says("Wait."), calls("a"), result("a"), says("Done."), ASKS, says("Bye.")])
    write(logs / "a.jsonl", rows[:5])
    with monkeypatch.context() as as_released:
        as_released.setattr(gather, "_JOINS_REPLIES", gather.MAY_BE_LATE)
        as_released.setattr(formats, "_in_chat", lambda block: block)
        assert build([logs], out, episodes=CHAT).episodes("train") == 3
    write(logs / "b.jsonl", rows[5:])
    build([logs], out, episodes=CHAT)
    assert [each[-1] for each in shown(read_rows(out))] == ["Wait.(a)", "Done.", "Bye."]


def test_an_export_gives_the_same_episodes(logs, out, tmp_path):
    unpaired = [ASKS, says("Hm.", weight=0), calls("a"), result("a"), says("Yes.")]
    write(
        logs / "a.jsonl",
        [{"messages": each} for each in ([ASKS, *RUN], unpaired, [*unpaired[:4], says("No.")])],
    )
    build([{"path": logs, "tools": [{"name": "fa"}]}], out, episodes=CHAT)
    export_dataset(str(out), ExportFormat.MESSAGES, str(tmp_path / "export"))
    build([tmp_path / "export/train.jsonl"], tmp_path / "again", episodes=CHAT)
    assert shown(read_rows(tmp_path / "again")) == shown(read_rows(out))
    assert {row["tools"] for row in read_rows(tmp_path / "again")} == {read_rows(out)[0]["tools"] or "none"}


def test_a_removed_run_stays_out(logs, out):
    records = [{"id": name, "messages": [ASKS, says(name), *RUN]} for name in ("stays", "goes")]
    write(logs / "a.jsonl", records)
    build([logs], out, episodes=CHAT)
    remove(out, conversations=["goes"])
    blocks = [load_block(Store(str(out)), record) for record in Store(str(out)).catalog().blocks]
    stored = str([block.turns.to_pylist() for block in blocks])
    assert "stays" in stored
    assert "goes" not in stored
    write(logs / "b.jsonl", records[1:])
    assert build([logs], out, episodes=CHAT).funnel()["removed_before"] == 1


def headlines(catalog, out):
    return [each.headline for each in private_or_lost(Store(str(out)), catalog, catalog.plan().measures)]


def test_a_source_gives_its_tools_to_records_that_have_none(logs, out, tmp_path):
    own, file = [{"name": "own"}], tmp_path / "tools.json"
    unanswered = [ASKS, calls("a"), ASKS, says("Well?")]
    write(logs / "a.jsonl", [{"messages": unanswered}, {"messages": [ASKS, calls("b")], "tools": own}])
    assert headlines(build([logs], out, episodes=CHAT), out) == [
        "The dataset has 1 tool call with no tool definitions",
        "1 episode got no loss, since the context has a tool call with no result, or a result with no call",
    ]
    for name in ("first", "second"):
        file.write_text(json.dumps([{"name": name, "input_schema": {}}]), "utf-8-sig")
        source = {"path": logs, "tools": str(file)}
        with pytest.raises(UsageError, match=r"tools.*--rebuild"):
            build([source], out, episodes=CHAT)
        assert len(headlines(build([source], out, rebuild=True, episodes=CHAT), out)) == 1
        assert [json.loads(row["tools"]) for row in read_rows(out)] == [
            [{"type": "function", "function": {"name": name, "parameters": {}}}],
            [{"type": "function", "function": {"name": "own"}}],
        ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [(None, "cannot read"), ("[{", "not valid JSON"), ("[]", "a list of tool"), ('["f"]', "a list of tool")],
)
def test_a_bad_file_of_tools_is_named(tmp_path, text, problem):
    if text:
        (tmp_path / "tools.json").write_text(text)
    with pytest.raises(UsageError, match=problem) as raised:
        Config.parse({"sources": [{"path": "-", "tools": "tools.json"}], "output": "-"}, folder=str(tmp_path))
    assert str(tmp_path / "tools.json") in str(raised.value)
