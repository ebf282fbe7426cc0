"""`run` and `watch` follow rotated logs by one rule."""

import gzip

import pytest

from tests.building import build, configure, read_pairs, read_rows
from tests.streaming.helpers import pairs_of, utterance, whole
from turnmill.core.errors import ShardError


def rows(**turns):
    """Utterances of one conversation id, as text=turn."""
    return b"".join(utterance("c", turn, text) + b"\n" for text, turn in turns.items())


def chats(*names):
    return b"".join(whole(f"{name}?", f"{name}!") + b"\n" for name in names)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs/app.jsonl"


@pytest.fixture(params=["run", "watch"])
def following(request, watching, log, out):
    """Gives a function that brings the output up to date, and returns what was refused."""

    def start(**settings):
        sources = [{"path": log.parent, **settings}]

        def run():
            try:
                build(sources, out)
            except ShardError as error:
                return str(error)
            return ""

        def turn():
            watch.warnings.clear()
            watch.wait()
            return "".join(each for each in watch.warnings if "was rotated away" not in each)

        if request.param == "run":
            return run
        watch = watching(configure(sources, out))
        return turn

    return start


def rotate(log, tail, new):
    log.write_bytes(log.read_bytes() + tail)
    log.rename(f"{log}.1")
    log.write_bytes(new)


def test_a_conversation_goes_on_in_the_new_log(following, log, out):
    update = following()
    log.write_bytes(rows(a=0, b=1))
    update()
    rotate(log, rows(c=2), rows(d=3))
    assert update() == ""
    assert read_pairs(out) == pairs_of(*"abcd")


def test_a_new_log_that_reuses_an_id_is_a_clash(following, log, out):
    update = following()
    log.write_bytes(rows(a=0, b=1))
    update()
    rotate(log, b"", rows(x=0, y=1))
    assert "on_clash" in update()
    assert read_pairs(out) == pairs_of(*"ab")


def test_separate_logs_keep_their_own_conversations(following, log, out):
    update = following(on_clash="separate")
    log.write_bytes(rows(a=0, b=1))
    update()
    rotate(log, rows(c=2), rows(x=0, y=1))
    assert update() == ""
    assert sorted(read_pairs(out)) == pairs_of(*"abc") + pairs_of(*"xy")
    assert {row["shard"] for row in read_rows(out)} == {"app.jsonl", "app (2).jsonl"}


@pytest.mark.slow
@pytest.mark.parametrize("tail", [b"", rows(c=2)], ids=["as committed", "grown"])
def test_the_new_log_may_come_a_commit_later(following, log, out, tail):
    update = following(on_clash="separate")
    log.write_bytes(rows(a=0, b=1))
    update()
    log.write_bytes(log.read_bytes() + tail)
    log.rename(f"{log}.1")
    update()
    log.write_bytes(rows(x=0, y=1))
    assert update() == ""
    assert read_pairs(out) == pairs_of(*("abc" if tail else "ab")) + pairs_of(*"xy")


def test_the_old_log_may_be_compressed_at_once(following, log, out):
    update = following()
    log.write_bytes(chats("a"))
    update()
    log.with_name("app.jsonl.1.gz").write_bytes(gzip.compress(chats("a", "b")))
    log.write_bytes(chats("c"))
    assert update() == ""
    assert sorted(read_pairs(out)) == [(f"{name}?", f"{name}!") for name in "abc"]
