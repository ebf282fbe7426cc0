"""Keys of `roles` that name no speaker."""

import pytest

from tests.building import block_of, build, message_records, read_pairs, write_messages, write_rows
from turnmill.config import Source
from turnmill.core.errors import UsageError
from turnmill.reading.settings import speakers_in

TURNS = [("customer", "Where is it?"), ("lookup", "status=7"), ("agent", "On its way.")]


@pytest.mark.parametrize(
    ("roles", "speaker", "is_near"),
    [
        ({"agnet": "user"}, "agent", True),
        ({"lokup": "tool"}, " Lookup", True),
        ({"Doktor": "assistant"}, "doctor", True),
        ({"order_lookup": "tool"}, "Order lookup", True),
        ({"supervisor": "system"}, "agent", False),
        ({"agents": "assistant"}, "agent", False),  # it has that role anyway
        ({"Maria": "assistant", "mario": "user"}, "Mario", False),
        ({"Speaker C": "system"}, "Speaker A", False),
        ({"SpeakerC": "system"}, "SpeakerA", False),
        ({"agent1002": "tool"}, "agent1001", False),
    ],
)
def test_a_key_is_near_a_speaker_whose_role_it_would_change(roles, speaker, is_near):
    block = block_of(message_records([[("user", "a"), (speaker, "b")]]))
    assert bool(speakers_in(block.turns, Source(path="test", roles=roles)).near) == is_near


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_misspelt_key_does_not_make_a_tool_result_a_continuation(tmp_path, name):
    write_messages(tmp_path / "a.jsonl", [TURNS])
    write_rows(tmp_path / "a.csv", [("c", number, *turn) for number, turn in enumerate(TURNS)])
    with pytest.raises(UsageError, match=r"'lokup' the tool.*'agent', 'customer', 'lookup'.*means 'lookup'"):
        build([{"path": tmp_path / name, "roles": {"lokup": "tool"}}], tmp_path / "out")
    build([{"path": tmp_path / name, "roles": {"lookup": "tool", "supervisor": "system"}}], tmp_path / "out")
    assert read_pairs(tmp_path / "out") == [("Where is it?\nstatus=7", "On its way.")]


def test_a_key_that_names_a_speaker_in_another_block_or_commit_is_no_misspelling(tmp_path, tune):
    tune(PART_BYTES=100)
    source = {"path": tmp_path / "logs", "roles": {"lookup": "tool"}}
    write_messages(tmp_path / "logs/0.jsonl", [TURNS])
    for day in (1, 2):
        write_messages(tmp_path / f"logs/{day}.jsonl", [[("customer", f"{day}?"), ("lookups", f"{day}!")]])
        assert build([source], tmp_path / "out").episodes("train") == 1 + day
