"""Messages, and a watch whose clock the test holds."""

import json
import random

from tests.building import configure
from turnmill.config import Source

SUBSCRIPTION = "projects/my-project/subscriptions/chats"


def utterance(conversation, turn, text=None, **more):
    speaker = ("user", "assistant")[turn % 2]
    said = f"{conversation}{turn}" if text is None else text
    record = {"conversation_id": conversation, "turn": turn, "speaker": speaker, "text": said}
    return json.dumps(record | more).encode()


def marker(conversation):
    return json.dumps({"conversation_id": conversation, "end": True}).encode()


def whole(*texts):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return json.dumps({"messages": messages}).encode()


def pairs_of(*texts):
    return [("\n".join(texts[:n]), texts[n]) for n in range(1, len(texts))]


def traffic(seed, conversations):
    """The messages of some conversations, once in order, and again shuffled and partly repeated."""
    chance, clean = random.Random(seed), []
    for number in range(conversations):
        texts = [f"text {chance.randrange(6)}" for _ in range(chance.randint(2, 6))]
        ends = [{"end": True} if turn == len(texts) - 1 else {} for turn in range(len(texts))]
        clean += [utterance(f"c{number}", turn, text, **ends[turn]) for turn, text in enumerate(texts)]
    noisy = clean + chance.sample(clean, len(clean) // 3)
    chance.shuffle(noisy)
    return clean, noisy


def message_source(folder="messages", pubsub=None, **settings):
    given = {"subscription": SUBSCRIPTION, **(pubsub or {})}
    return Source.parse({"path": str(folder), "pubsub": given, **settings})


def config_of(source, output, **settings):
    return configure([source.model_dump() | {"path": source.path[0]}], output, **settings)
