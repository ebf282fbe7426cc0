"""Removed text stays out, also where the logs or the config have changed since."""

import pytest

from tests.building import build, chat, read_pairs, remove, write_messages
from tests.removal.searching import files_with
from turnmill.core.errors import TurnmillError

pytestmark = pytest.mark.slow

CHATS = [chat("Who?", "Mia Wong"), chat("Open?", "Yes")]


def test_a_longer_version_stays_out_but_the_id_is_free(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out)
    remove(out, conversations=["c0"])
    write_messages(logs / "b.jsonl", [chat("Who?", "Mia Wong", "Sure?", "Quite")])
    write_messages(logs / "c.jsonl", [chat("Shut?", "No")])
    build([logs], out)
    assert read_pairs(out) == [("Open?", "Yes"), ("Shut?", "No")]
    assert files_with(out, "Mia Wong") == []


@pytest.mark.parametrize("masks", [([], [{"mask": ["email"]}]), ([{"mask": ["email"]}], [])])
def test_a_reject_stays_blank_under_another_mask(logs, out, masks):
    path = write_messages(logs / "a.jsonl", CHATS[1:])
    path.write_text(path.read_text() + '{"id": "x", "messages": ["Mia Wong, mia@example.com" oops\n')
    sources = [{"path": logs, "max_rejected": 0.9}]
    build(sources, out, steps=masks[0])
    remove(out, conversations=["x"])
    build(sources, out, steps=masks[1], overwrite=True)
    assert files_with(out, "Mia Wong") == []


def test_what_a_step_had_dropped_stays_out_without_the_step(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out, steps=[{"drop": {"matches": "Mia"}}])
    remove(out, conversations=["c0"])
    build([logs], out, overwrite=True)
    assert files_with(out, "Mia Wong") == []


def test_a_removed_log_may_age_out_after_a_rotation(logs, out):
    removed = write_messages(logs / "a.jsonl", CHATS[:1])
    write_messages(logs / "b.jsonl", CHATS[1:])
    build([logs], out)
    remove(out, shards=["a.jsonl"])
    rotated = removed.rename(logs / "a.jsonl.1")
    build([logs], out)
    rotated.unlink()
    build([logs], out, overwrite=True)
    assert read_pairs(out) == [("Open?", "Yes")]


def test_nothing_is_read_without_the_list_of_what_was_removed(logs, out):
    write_messages(logs / "a.jsonl", CHATS)
    build([logs], out)
    (out / remove(out, conversations=["c0"]).removals.hashes.path).unlink()
    for overwrite in (False, True):
        with pytest.raises(TurnmillError, match=r"keeps removed data out.*new output folder"):
            build([logs], out, overwrite=overwrite)
