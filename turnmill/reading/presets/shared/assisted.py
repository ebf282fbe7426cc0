"""A conversation between a user and an assistant, who may be a model or an agent at a help desk."""

from collections.abc import Iterable, Mapping
from typing import Any

from turnmill.reading.presets.preset import Chat, Found, LeftOut, Message, Object
from turnmill.reading.problems import Reason, RecordError

# Stands for a message with an image or a file that the assistant saw, and that an episode would lack.
MEDIA: Message = {"role": "user", "content": [{"type": "file"}]}


def chat_until_media(
    said: Iterable[Message | LeftOut], chat_id: str | None, family: str | None = None
) -> Found:
    """What follows missing media may answer it, so only the replies before it are kept."""
    messages: list[Message] = []
    is_blind = False
    for each in said:
        is_blind = is_blind or each is MEDIA
        if isinstance(each, LeftOut):
            yield each
        elif is_blind:
            yield LeftOut.AFTER_MEDIA
        else:
            messages.append(each)
            yield from [LeftOut.CUT_OFF] * (each.get("weight") == 0)
    if is_blind and not any(message["role"] == "assistant" for message in messages):
        raise RecordError(Reason.MEDIA, "an image or a file comes before the first reply")
    yield Chat(messages=messages, id=chat_id, family=family)


def branch_to(leaf: str | None, nodes: Mapping[Any, Object], parent: str) -> dict[Any, Object]:
    """The nodes from a tree's root to this leaf. Each has the key of the one before it in `parent`."""
    branch = {}
    while leaf in nodes and leaf not in branch:
        branch[leaf] = nodes[leaf]
        leaf = nodes[leaf].key(parent)
    return dict(reversed(branch.items()))


def leaves_of(nodes: Mapping[Any, Object], parent: str) -> list[Any]:
    """The last one first."""
    parents = {node.key(parent) for node in nodes.values()}
    return [key for key in reversed([*nodes]) if key not in parents]
