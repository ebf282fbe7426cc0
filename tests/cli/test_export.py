"""An export gives the same episodes when it is read back, in the form that each trainer takes."""

import json
import re

import pyarrow.parquet as pq
import pytest

from tests.building import build, chat, message_records, random_conversations, read_rows, write_messages
from tests.training.samples import accumulated, predictions, records, save_tokenizer, write_records
from turnmill.episodes.tokenizer import load_encoder
from turnmill.storage.files import Files

TEXTS = ["a", "b", "c", "é漢😀", "d\ne"]


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def call(name, **more):
    return {"type": "function", "function": {"name": name, "arguments": '{"n": 1}'}, **more}


PARALLEL = [
    {"role": "user", "content": "Both, please."},
    {
        "role": "assistant",
        "content": "At once.",
        "reasoning": "Two calls.",
        "tool_calls": [call("a"), call("b")],
    },
    {"role": "tool", "content": "of a"},
    {"role": "tool", "content": "of b"},
    {"role": "assistant", "content": "Done."},
]


def sides(row):
    """An episode without the ids of its calls, which an export fills in."""
    own = [row[name] for name in ("context", "continuation", "prompt", "completion", "tools") if name in row]
    return re.sub(r'"(tool_call_)?id": (null|"\w+")', "", json.dumps(own))


@pytest.mark.parametrize(
    "episodes", [{"max_context_turns": 3, "max_per_continuation": 12}, {"format": "chat"}], ids=str
)
def test_an_export_read_back_gives_the_same_episodes(turnmill, tmp_path, episodes):
    speakers = (
        ["user", "assistant"] * 4 + ["system"] + ["Ann", "Bob", "customer"] * ("format" not in episodes)
    )
    write_messages(tmp_path / "logs/0.jsonl", random_conversations(0, 60, TEXTS, speakers))
    write_records(tmp_path / "logs/1.jsonl", [*records(6), {"messages": PARALLEL}])
    write_records(tmp_path / "pairs.jsonl", [{"question": "Why?", "answer": "Because."}])
    write_records(tmp_path / "notes.jsonl", [{"text": "Tea is a drink."}])
    held = write_messages(tmp_path / "held.jsonl", [chat("q", "r", "s", "t")])
    sources = [tmp_path / "logs", tmp_path / "pairs.jsonl", tmp_path / "notes.jsonl"]
    build([*sources, {"path": held, "split": "validation"}], tmp_path / "out", workers=1, episodes=episodes)

    for format in ("messages", "sharegpt"):
        assert turnmill("export", "out", "--format", format, "--output", format).code == 0
        for split in ("train", "validation"):
            files = sorted((tmp_path / format).glob(f"{split}*.jsonl"))
            assert not any(b":null" in path.read_bytes() for path in files)
            # No dedupe, cap or window is applied: the flags alone must give the episodes.
            back, _ = accumulated(files, format=episodes.get("format", "text"))
            expected = read_rows(tmp_path / "out", f"episodes/{split}")
            assert sorted(map(sides, back)) == sorted(map(sides, expected))


def test_the_next_export_deletes_what_a_killed_one_left(turnmill, tmp_path):
    build([write_messages(tmp_path / "a.jsonl", [chat("a", "b")])], tmp_path / "out", workers=1)
    folder = tmp_path / "export [1]"
    # A write that is begun and never left is what a kill leaves.
    unfinished = Files().writing(str(folder / "train.parquet"))
    unfinished.__enter__().write(b"private")
    (folder / ".turnmill-notes").write_text("not ours")
    assert len([*folder.iterdir()]) == 2
    assert turnmill("export", "out", "--format", "messages", "--output", folder).code == 0
    assert sorted(path.name for path in folder.iterdir()) == [".turnmill-notes", "train.jsonl"]


def test_a_share_that_an_export_ignores_is_named(turnmill, tmp_path):
    write_records(tmp_path / "log.jsonl", message_records([chat("Hi", "Hello")]))
    build([{"path": tmp_path / "log.jsonl", "share": 0.5}], tmp_path / "out", workers=1)
    assert "`share` of log" in turnmill("export", "out", "--format", "messages", "--output", "to").out


def test_each_format_has_its_own_form(turnmill, tmp_path):
    tools = [{"type": "function", "function": {"name": "a", "parameters": {"properties": {}}}}]
    talks = message_records([chat("Hi", "Hello", "Tea?", "Yes"), chat("Hi", "Hello", "Cake?", "No", "Oh")])
    greeting = message_records([[("assistant", "Welcome"), *chat("Thanks", "Sit")]])
    write_records(tmp_path / "log.jsonl", [*talks, {"messages": PARALLEL, "tools": tools}, *greeting])
    build(
        [{"path": tmp_path / "log.jsonl", "repeat": 2}],
        tmp_path / "out",
        workers=1,
        episodes={"format": "chat"},
    )

    said = " ".join(turnmill("export", "out", "--format", "messages", "--output", "to").out.split())
    assert "2 assistant turns with weight 0" in said
    assert "1 turn twice" in said
    assert "`repeat` or `share` of log" in said
    assert "have 1 line with reasoning; 1 line with an assistant that speaks first." in said
    _, second, third, _ = lines(tmp_path / "to/train.jsonl")
    assert [each.get("weight") for each in second["messages"]] == [None, 0, None, 1]
    calls = [
        each | {"function": each["function"] | {"arguments": '{"n":1}'}}
        for each in (call("a", id="call00001"), call("b", id="call00002"))
    ]
    assert third["tools"] == tools
    assert third["messages"][1:4] == [
        {
            "role": "assistant",
            "reasoning_content": "Two calls.",
            "content": "At once.",
            "tool_calls": calls,
            "weight": 1,
        },
        {"role": "tool", "content": "of a", "tool_call_id": "call00001"},
        {"role": "tool", "content": "of b", "tool_call_id": "call00002"},
    ]

    for output, message in (
        ("to", "--overwrite"),
        ("out/export", "is in the dataset"),
        ("log.jsonl", "is a file"),
    ):
        refused = turnmill("export", "out", "--format", "sharegpt", "--output", output)
        assert refused.code == 2
        assert message in refused.err
    assert "episodes.tokenizer" in turnmill("export", "out", "--format", "tokens", "--output", "new").err
    assert (
        "LLaMA-Factory ignores"
        in turnmill("export", "out", "--format", "sharegpt", "--output", "to", "--overwrite").out
    )
    *_, third, fourth = lines(tmp_path / "to/train.jsonl")
    assert json.loads(third["tools"]) == tools
    assert [(each["from"], each["value"]) for each in third["conversations"][1:3]] == [
        (
            "function_call",
            "<think>\nTwo calls.\n</think>\n\nAt once.<tool_call>"
            '[{"name":"a","arguments":{"n":1}},{"name":"b","arguments":{"n":1}}]</tool_call>',
        ),
        ("observation", "of a\n</tool_response>\n<tool_response>\nof b"),
    ]
    assert [each["from"] for each in fourth["conversations"]] == ["human", "gpt"] * 2
    assert [path.name for path in (tmp_path / "to").iterdir()] == ["train.jsonl"]


@pytest.mark.parametrize("pack", [True, False])
def test_tokens_have_each_episodes_loss_once_and_a_conversation_a_line(turnmill, tmp_path, pack):
    write_records(
        tmp_path / "log.jsonl",
        [*records(5, tools=False), *message_records([chat("a", "b", "c", f"{n}") for n in range(2)])],
    )
    episodes = {
        "format": "chat",
        "tokenizer": save_tokenizer(tmp_path / "tokenizer"),
        "max_tokens": 900,
        "pack": pack,
    }
    encoder = load_encoder(
        build([tmp_path / "log.jsonl"], tmp_path / "out", workers=1, episodes=episodes).settings
    )
    assert turnmill("export", "out", "--format", "tokens", "--output", "to").code == 0
    rows, sequences = read_rows(tmp_path / "out"), pq.read_table(tmp_path / "to/train.parquet").to_pylist()
    assert len(sequences) == 7
    assert [each for line in sequences for each in line["episode_ids"]] == [row["episode_id"] for row in rows]
    for line in sequences:
        examples = (encoder.example(rows[each]) for each in line["episode_ids"])
        assert predictions(line) == [each for example in examples for each in predictions(example)]
        assert line["attention_mask"] == [1] * len(line["input_ids"])
