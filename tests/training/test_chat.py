import json
import random

import duckdb
import pandas
import polars
import pyarrow.parquet as pq
import pytest

from tests.building import build, chat, read_rows, write_messages
from tests.training.samples import TOOLS, build_sample, read_table, write_records
from turnmill.core.errors import UsageError
from turnmill.episodes.chat import for_template

CHAT = {"format": "chat"}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "price", "arguments": {"drink": "thé", "cups": 2}},
}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "How much?", "name": "kim"},
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "name": "price", "tool_call_id": "c1"},
    {"role": "assistant", "content": "Three."},
]


def sides(output):
    return [
        tuple([*map(for_template, row[side])] for side in ("prompt", "completion"))
        for row in read_rows(output)
    ]


def build_chat(folder, listed, **episodes):
    build([write_records(folder / "in.jsonl", listed)], folder / "out", episodes=CHAT | episodes)
    return folder / "out"


def test_messages_keep_their_parts(tmp_path):
    output = build_chat(tmp_path, [{"messages": MESSAGES, "tools": TOOLS}])
    assert sides(output) == [(MESSAGES[:2], [MESSAGES[2]]), (MESSAGES[:4], [MESSAGES[4]])]
    assert [json.loads(row["tools"]) for row in read_rows(output)] == [TOOLS, TOOLS]


def test_a_window_keeps_the_system_prompt_and_no_orphaned_result(tmp_path):
    later = [{"role": "user", "content": "Sure?"}, {"role": "assistant", "content": "Yes."}]
    output = build_chat(tmp_path, [{"messages": MESSAGES + later}], max_context_turns=3)
    assert sides(output)[-1] == ([*MESSAGES[:2], MESSAGES[4], later[0]], [later[1]])


def test_a_pair_is_one_exchange_and_a_statement_answers_an_empty_message(tmp_path):
    pairs = write_records(tmp_path / "pairs.jsonl", [{"question": "Tea?", "answer": "Yes."}])
    notes = write_records(tmp_path / "notes.jsonl", [{"text": "Tea is hot."}])
    build([pairs, notes], tmp_path / "out", episodes=CHAT)
    assert sides(tmp_path / "out") == [
        ([{"role": "user", "content": "Tea?"}], [{"role": "assistant", "content": "Yes."}]),
        ([{"role": "user", "content": ""}], [{"role": "assistant", "content": "Tea is hot."}]),
    ]


def test_roles_and_tools_tell_episodes_apart_but_call_ids_do_not(tmp_path):
    renumbered = json.loads(json.dumps(MESSAGES).replace('"c1"', '"c2"'))
    as_user = [{"role": "user", "content": "Be brief.", "name": "lee"}, *MESSAGES[1:]]
    listed = [{"messages": each} for each in (MESSAGES, renumbered, as_user)]
    output = build_chat(tmp_path, [*listed, {"messages": MESSAGES, "tools": TOOLS}])
    assert [row["record"] for row in read_rows(output)] == [1, 1, 3, 3, 4, 4]


def test_speakers_without_a_role_are_listed(tmp_path):
    turns = [{"speaker": "Ann", "text": "Hi"}, {"speaker": "Bo", "text": "Hello"}]
    with pytest.raises(UsageError, match="'Ann', 'Bo'"):
        build_chat(tmp_path, [{"turns": turns}])


@pytest.mark.parametrize("format", ["text", "chat"])
def test_other_tools_read_the_files(tmp_path, format):
    import datasets

    output = build_sample(tmp_path, episodes={"format": format}, split={"validation": 0.3})
    paths = sorted(output.glob("episodes/*/*.parquet"))
    assert len(paths) > 2
    assert len({pq.read_schema(path) for path in paths}) == 1

    rows, pattern = read_rows(output), str(output / "episodes/train/*.parquet")
    loaded = datasets.load_dataset(str(output), cache_dir=str(tmp_path / "datasets"))
    assert len(loaded["validation"]) == len(read_table(output, "episodes/validation"))
    # Polars reads JSON, which tool calls' arguments are, as bytes.
    assert json.loads(json.dumps(polars.read_parquet(pattern).to_dicts(), default=bytes.decode)) == rows
    assert duckdb.execute("from read_parquet(?)", [pattern]).fetchall() == [
        tuple(row.values()) for row in rows
    ]
    assert pandas.read_parquet(output / "episodes/train").episode_id.tolist() == list(range(len(rows)))
    if format == "text":
        assert list(loaded["train"]) == rows
    else:
        messages = [
            [{k: v for k, v in m.items() if v is not None} for m in each]
            for each in loaded["train"]["prompt"]
        ]
        assert messages == [prompt for prompt, _ in sides(output)]


@pytest.mark.slow
def test_files_grow_with_the_input_and_not_with_its_square(tmp_path):
    rng, sizes = random.Random(0), []
    for turns in (125, 1000):
        conversations = [
            chat(*(rng.randbytes(100).hex() for _ in range(turns))) for _ in range(2000 // turns)
        ]
        output = tmp_path / str(turns)
        build([write_messages(tmp_path / f"{turns}.jsonl", conversations)], output, episodes=CHAT)
        sizes.append(sum(path.stat().st_size for path in output.glob("episodes/train/*")))
    assert sizes[1] < 2 * sizes[0]
