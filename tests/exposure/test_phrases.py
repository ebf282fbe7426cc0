"""Looking up a part of a turn."""

import re

import pytest

from tests.building import build, chat, message_lines, read_rows
from turnmill import Exposure
from turnmill.core.errors import UsageError

SIGN_OFF = "Your satisfaction is our top priority."


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phrases")
    chats = [chat(f"help {n}", f"Ticket {n}. {SIGN_OFF}", "cafe\u0301 (2+2)?", f"{n}") for n in range(7)]
    lines = message_lines([*chats, chats[0], chat("a lonely priority")]).replace('"c3"', '"c3@example.com"')
    (folder / "log.jsonl").write_text(lines.replace('"c8"', '"c8@example.com"'))
    settings = {"episodes": {"max_context_turns": 1}, "batches": {"size": 4, "epochs": 2}}
    build([folder / "log.jsonl"], folder / "out", steps=["mask"], **settings)
    return folder / "out"


@pytest.mark.parametrize("step", [0, 5, 12])
@pytest.mark.parametrize("pattern", ["SATISFACTION is", r"^ticket [0-3]\.", r"\d$"])
def test_the_counts_are_those_of_the_batches(out, pattern, step):
    rows = read_rows(out)
    shown = [rows[line["episode_id"]] for line in read_rows(out, "manifests") if line["step"] < step]
    answer = Exposure(out).regex(pattern, step)
    for use in ("continuation", "context"):
        found = [row["episode_id"] for row in shown if re.search(pattern, row[use], re.IGNORECASE)]
        assert (answer[f"as_{use}"], answer[use]["seen"]) == (len(found), len(set(found)))


def test_a_phrase_is_plain_text_and_has_the_keys_of_a_whole_turn(out):
    seen = Exposure(out)
    part, whole = seen.contains("CAFÉ (2+2"), seen.text("cafe\u0301 (2+2)?")
    assert part | {"text": whole["text"]} == whole
    assert part["as_continuation"] >= 14
    assert seen.contains("Ticket .")["why"] == "no turn contains this text"
    assert seen.contains("priority")["statuses"] == {"shown": 7, "duplicate": 1, "rejected": 1}


def test_a_text_that_is_no_whole_turn_says_how_many_contain_it(out):
    answer = Exposure(out).text(SIGN_OFF)
    assert (answer["as_continuation"], answer["turns_containing"]) == (0, 8)
    assert "8 turns contain it" in answer["why"]


def test_a_masked_id_is_found_by_its_original(out):
    assert Exposure(out).conversation("c3@example.com")["episodes"] == 3
    assert Exposure(out).conversation("c8@example.com")["statuses"] == {"rejected": 1}


@pytest.mark.parametrize(("pattern", "words"), [("a(", "not a regular expression"), (" ", "empty")])
def test_a_wrong_pattern_is_a_wrong_call(out, pattern, words):
    with pytest.raises(UsageError, match=words):
        Exposure(out).regex(pattern)
