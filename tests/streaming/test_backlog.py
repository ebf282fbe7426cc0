"""Pub/Sub delivers in no order, and its silence proves nothing."""

import json
import tracemalloc

import apache_beam as beam

from tests.streaming.helpers import message_source, utterance
from turnmill.sources.streaming.inbox import Inbox
from turnmill.sources.streaming.messages import MessageReader
from turnmill.sources.streaming.release import MAX_HELD_BYTES, HeldConversations, HeldState
from turnmill.storage.files import Files

SOURCE = message_source()
read = MessageReader(SOURCE, SOURCE.pubsub).read


def timed(conversation, second, **more):
    record = {"conversation_id": conversation, "timestamp": f"2024-05-01T10:00:{second:02}Z", "speaker": "a"}
    return json.dumps(record | {"text": f"turn {second}", **more}).encode()


def test_a_conversation_waits_for_turns_that_come_after_a_pause(tmp_path):
    inbox = Inbox(message_source(tmp_path), SOURCE.pubsub, Files())
    inbox.receive([timed("c", 0), timed("c", 3, end=True)], 1, [1000, 1003])
    for _ in range(16):
        inbox.receive([], 1)
    assert inbox.held == 1
    inbox.receive([timed("c", 2), timed("c", 1)], 1, [1002, 1001])
    for _ in range(59):
        inbox.receive([], 1)
    assert inbox.held == 1
    inbox.receive([], 1)
    assert inbox.held == 0


def test_a_backlog_holds_time_back_and_catching_up_lets_it_pass(tmp_path):
    inbox = Inbox(message_source(tmp_path), SOURCE.pubsub, Files())
    inbox.receive([timed("c", 0, end=True)], 1, [1000])
    for minute in range(30):
        inbox.receive([utterance("new", minute), utterance("old", minute)], 60, [90_000, 990])
    assert inbox.held == 3
    inbox.receive([utterance("new", 30)], 60, [90_001])
    assert inbox.held == 1


def test_held_conversations_take_no_memory():
    holding, message = HeldConversations(SOURCE.pubsub), read(utterance("c", 0, "x" * 10_000))
    tracemalloc.start()
    for number in range(2000):
        holding.add(message._replace(conversation=str(number), line=message.line + b" "), number)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert holding.size > 20 * peak
    assert [each.conversation for each in holding.release(600.5)] == ["0"]
    assert (holding.release(600.5), holding.conversations) == (None, 1999)


def test_a_release_of_short_messages_encodes_within_the_limit():
    message, state = read(utterance("c", 0, "")), HeldState()
    count = MAX_HELD_BYTES // state.after(message).size
    assert not state._replace(size=count * state.after(message).size).after(message).wait(SOURCE.pubsub)
    encoded = beam.coders.registry.get_coder(object).encode(
        [message._replace(order=(n, 0.0)) for n in range(500)]
    )
    assert 0.5 * MAX_HELD_BYTES < len(encoded) / 500 * count <= MAX_HELD_BYTES
