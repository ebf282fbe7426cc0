import json
import random

import pytest

from tests.building import build, read_pairs, read_rejects
from tests.streaming.helpers import config_of, marker, message_source, pairs_of, traffic, utterance, whole
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.reading import find_shards
from turnmill.sources.streaming.inbox import Inbox
from turnmill.sources.streaming.messages import MessageReader
from turnmill.sources.streaming.release import HeldState
from turnmill.storage.files import Files

IDLE, GRACE = 600, 15
BAD = [
    b"",
    b"not json",
    b"\xff\xfe\x00",
    b"null",
    b'"a bare string"',
    b"{}",
    b"[1, 2]",
    b'{"unrelated": "Some words, as in a sentence."}',
    b'{"text": "\\ud800"}',
    b"[" * 5000,
    b'{"speaker": "user", "text": "no conversation", "turn": 1}',
    b'{"conversation_id": "x", "speaker": "user", "text": "no order"}',
    b'{"conversation_id": "x", "speaker": "user", "text": "bad order", "timestamp": "soon"}',
    b'{"conversation_id": "x", "speaker": "user", "text": "which month?", "timestamp": "01/02/2024 10:00"}',
    b'{"end": true}',
    b'{"messages": 7}',
    whole("one") + b"\n" + whole("two"),
]


def timed(second, **more):
    record = {"conversation_id": "c", "timestamp": f"2024-05-01T10:00:{second:02}Z", "speaker": "a"}
    return json.dumps(record | {"text": "hello", **more}).encode()


def read(data, **settings):
    source = message_source(**settings)
    return MessageReader(source, source.pubsub).read(data)


def inbox_at(folder):
    source = message_source(folder)
    return Inbox(source, source.pubsub, Files())


@pytest.fixture
def stream(watching, tmp_path):
    """Starts a watch on an inbox, as after a crash if one was running."""

    def start(**settings):
        watch = watching(config_of(message_source(tmp_path / "messages"), tmp_path / "out", **settings))
        inbox = watch.inboxes["messages"] = inbox_at(tmp_path / "messages")
        return watch, inbox

    return start


@pytest.mark.parametrize(
    ("bodies", "wait"),
    [
        ([utterance("c", 0), utterance("c", 1)], IDLE),
        ([utterance("c", 1, end=True), utterance("c", 0)], 0),
        ([utterance("c", 0), utterance("c", 2, end=True)], IDLE),
        ([utterance("c", 2), utterance("c", 3, end=True)], IDLE),
        ([utterance("c", 1), utterance("c", 2, end=True)], IDLE),
        ([marker("c")], IDLE),
        ([marker("c"), utterance("c", 0), utterance("c", 1)], GRACE),
        ([marker("c"), utterance("c", 0), utterance("c", 2)], IDLE),
        ([utterance("c", 0), utterance("c", 2, "", end=True)], IDLE),
        ([utterance("c", 0), utterance("c", 1), utterance("c", 2, "", end=True)], GRACE),
        ([timed(1), timed(30, end="TRUE")], GRACE),
        ([timed(1), timed(30, end=1.5)], IDLE),
        ([utterance("c", 0, "x" * (9 << 20)), utterance("c", 5, "x" * (9 << 20))], 0),
    ],
)
def test_how_long_a_conversation_is_held(bodies, wait):
    progress = HeldState()
    for body in bodies:
        progress = progress.after(read(body))
    assert progress.wait(message_source().pubsub) == wait


def test_a_count_may_start_at_1():
    progress = HeldState().after(read(utterance("c", 2, end=True)))
    settings = message_source(pubsub={"first_order": 1}).pubsub
    assert (progress.wait(settings), progress.after(read(utterance("c", 1))).wait(settings)) == (IDLE, 0)


def test_fields_and_the_end_marker_can_be_named():
    settings = {
        "fields": {"id": "meta.chat", "order": "n", "speaker": "by", "text": "said"},
        "pubsub": {"end": {"event.type": "closed"}},
    }
    spoken = read(b'{"meta": {"chat": 7}, "n": "3", "by": "a", "said": "hi", "end": true}', **settings)
    closing = read(b'{"meta": {"chat": "7"}, "event": {"type": "closed"}}', **settings)
    assert (spoken.kind, spoken.order, spoken.ends) == ("utterance", (3, 0), False)
    assert (closing.kind, closing.conversation) == ("marker", spoken.conversation)


@pytest.mark.parametrize(
    "body", [b'{"question": "q", "answer": "a", "end": true}', whole("q", "a")[:-1] + b', "end": true}']
)
def test_a_whole_record_that_says_end_is_no_marker(body):
    assert read(body).kind == "whole"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pubsub": {"subscription": "projects/my-project/topics/chats"}}, "create a subscription"),
        ({"folder": "messages/*.jsonl"}, "without a pattern"),
        ({"max_rejected": 0.05}, "max_rejected is always 1"),
        ({"on_clash": "separate"}, "on_clash is always keep_both"),
    ],
)
def test_settings_that_a_subscription_cannot_follow_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        message_source(**settings)


def test_bad_messages_are_counted_and_hold_nothing_up(stream, tmp_path):
    watch, inbox = stream()
    pretty = json.dumps(json.loads(whole("p", "q")), indent=2).replace("\n", "\r\n").encode()
    good = [b"\xef\xbb\xbf" + pretty, utterance("c", 0), utterance("c", 1, end=True)]
    inbox.receive([*BAD[:8], *good, *BAD[8:]], 0)
    watch.wait()
    inbox.receive(BAD[:1], 0)
    watch.wait()
    assert sorted(read_pairs(tmp_path / "out")) == [("c0", "c1"), ("p", "q")]
    rejects = read_rejects(tmp_path / "out")
    assert len(rejects) == watch.commits[-1].funnel()["malformed"] == len(BAD) + 1
    assert {each["reason"] for each in rejects} == {"unusable message"}
    assert any("fields.order" in each["detail"] and "no order" in each["record"] for each in rejects)
    assert all(warning.startswith("Rejected") for warning in watch.warnings)


@pytest.mark.slow
def test_a_later_utterance_extends_its_conversation_even_after_a_restart(stream, tmp_path):
    watch, inbox = stream()
    inbox.receive([utterance("c", 3), utterance("c", 0), utterance("c", 1)], 0)
    inbox.receive([], IDLE - 1)
    watch.wait()
    assert watch.commits == []
    inbox.receive([], 1)
    watch.wait()
    watch, inbox = stream()
    other_words = utterance("c", 3, "again")
    inbox.receive([utterance("c", 4), utterance("c", 1), utterance("c", 2), other_words], 0)
    inbox.receive([], IDLE)
    watch.wait()
    assert read_pairs(tmp_path / "out")[-1] == ("c0\nc1\nc2\nc3 again", "c4")
    assert read_rejects(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("seed", "conversations", "silence"),
    [
        (1, 14, 0),
        *(pytest.param(n, 40, 0, marks=pytest.mark.slow) for n in (0, 2)),
        *(pytest.param(n, 20, 2 * IDLE, marks=pytest.mark.slow) for n in (3, 4)),
    ],
)
def test_a_stream_with_crashes_ends_as_one_file_does(stream, tmp_path, seed, conversations, silence):
    """A long silence after each pull releases conversations whose other utterances are yet to come."""
    clean, noisy = traffic(seed, conversations)
    (tmp_path / "all.jsonl").write_bytes(b"\n".join(clean))
    # A conversation keeps the split that its first release gave it, and that follows from its content.
    split = {"validation": 0 if silence else 0.3}
    build([tmp_path / "all.jsonl"], tmp_path / "at-once", split=split)
    chance, (watch, inbox) = random.Random(seed), stream(split=split)
    for start in range(0, len(noisy), 30):
        inbox.receive(noisy[start : start + 30], 1)
        inbox.receive([], silence)
        step = watch.wait if silence else chance.choice([inbox.land, watch.wait, None])
        if step:
            step()
        if chance.random() < 0.5:
            watch, inbox = stream(split=split)
    inbox.receive([], IDLE)
    watch.wait()
    for name in ("train", "validation"):
        assert sorted(read_pairs(tmp_path / "out", name)) == sorted(read_pairs(tmp_path / "at-once", name))
    assert (
        any(block.retired for block in watch.commits[-1].blocks)
        if silence
        else read_pairs(tmp_path / "out", "validation")
    )
    assert read_rejects(tmp_path / "out") == []


@pytest.mark.slow
def test_steady_traffic_makes_few_files(tmp_path):
    inbox = inbox_at(tmp_path)
    inbox.receive([utterance("open", 0)], 0)
    for n in range(40):
        inbox.receive([whole(f"{n}", "b"), utterance(f"c{n}", 0, end=True), b"bad"], 1)
        inbox.land()
    assert len(find_shards(message_source(tmp_path), Files())) == 1
    assert len(list((tmp_path / ".held").iterdir())) == 1


@pytest.mark.slow
def test_a_conversation_in_two_forms_lands_in_one_file(stream, tmp_path):
    watch, inbox = stream()
    reply = b'{"conversation_id": "c", "turn": 1, "role": "assistant", "content": "c1"}'
    inbox.receive([utterance("c", 0), reply, utterance("c", 2, end=True)], 0)
    inbox.land()
    assert len(find_shards(message_source(tmp_path / "messages"), Files())) == 1
    watch.wait()
    assert read_pairs(tmp_path / "out") == pairs_of("c0", "c1", "c2")


def test_a_landing_that_fails_loses_nothing(tmp_path):
    class FullDisk(Files):
        is_full = False

        def write(self, path, data):
            if self.is_full:
                raise OSError(28, "No space left on device")
            super().write(path, data)

    source, disk = message_source(tmp_path / "messages"), FullDisk()
    inbox = Inbox(source, source.pubsub, disk)
    inbox.receive([whole("a", "b")], 0)
    disk.is_full = True
    for attempt in (inbox.close, lambda: inbox.receive([whole("never", "acknowledged")], 0)):
        with pytest.raises(OSError, match="No space"):
            attempt()
    inbox_at(tmp_path / "messages").close()
    build([tmp_path / "messages"], tmp_path / "out")
    assert read_pairs(tmp_path / "out") == [("a", "b")]


def test_a_damaged_journal_is_named(tmp_path):
    inbox_at(tmp_path).receive([utterance("c", 0)], 0)
    (journal,) = (tmp_path / ".held").iterdir()
    journal.write_bytes(journal.read_bytes()[:-3])
    with pytest.raises(TurnmillError, match=f"{journal.name} is damaged"):
        inbox_at(tmp_path)
