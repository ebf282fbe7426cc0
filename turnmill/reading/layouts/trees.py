"""Conversations that branch: messages that hold their replies, or rows that name their parent."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from turnmill.core.ledger import LEFT_OUT_AS, Count
from turnmill.reading.formats.batches import Batch, reject_of
from turnmill.reading.layouts.building import Conversation, Item, Turn
from turnmill.reading.layouts.checks import checked
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import has_content, turns_of
from turnmill.reading.layouts.rows import require_utterance
from turnmill.reading.problems import AmbiguityError, LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.shards import Shard
from turnmill.reading.values import as_json, as_key, at, dotted, path_to, trimmed

# How tables spell "no parent".
_NO_PARENT = ("0", "-1", "null", "none", "nan", "na")
_BELOW_MEDIA = RecordError(Reason.MEDIA, "an earlier row of its branch has media")


@dataclass(eq=False, slots=True)
class _Node:
    message: dict[str, Any]
    turns: list[Turn]
    number: int = 0
    replies: list["_Node"] = field(default_factory=list)
    is_link: bool = False  # it is no message, as the first line of a session is not
    is_followed: bool = False
    media: RecordError | None = None  # why it is rejected

    def is_usable(self) -> bool:
        return self.is_link or not all(turn.is_empty() for turn in self.turns)


def _node(message: dict[str, Any], layout: Layout, number: int = 0) -> _Node:
    turns = checked(turns_of(message, layout), layout)
    parts = (*(layout.text or ())[:1], *(layout.speaker or ())[:1])
    is_link = message.keys().isdisjoint(parts) and all(map(Turn.is_empty, turns))
    return _Node(message, [] if is_link else turns, number, is_link=is_link)


def read_nested_tree(record: Any, layout: Layout) -> Iterator[Conversation]:
    message = at(record, layout.turns)
    if not isinstance(message, dict) or not has_content(message, layout):
        name = dotted(layout.turns or layout.text or ())
        raise MismatchError(Reason.MISSING_FIELD, f"the record has no {name!r}")
    root = _node(message, layout)
    waiting = [root]
    for node in waiting:
        replies = at(node.message, layout.replies) or []
        if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
            raise RecordError(Reason.WRONG_TYPE, "the replies are not a list of objects")
        node.replies = [_node(reply, layout) for reply in replies]
        waiting += node.replies
    return _branches(root, layout)


def read_linked_rows(batches: Iterable[Batch], shard: Shard, layout: Layout) -> Iterator[Item]:
    """The trees of one file, in the order of their roots."""
    nodes: dict[tuple[str, str], _Node] = {}
    for batch in batches:
        yield from batch.rejects
        for index, row in enumerate(batch.values()):
            try:
                if isinstance(row, LeftOut):
                    yield from (Count.LEFT_OUT, LEFT_OUT_AS + row)
                elif not _add_row(nodes, row, int(batch.numbers[index]), layout):
                    yield Count.REPEATED_ROWS
            except RecordError as error:
                yield batch.reject(index, error)
            except AmbiguityError as error:
                yield batch.reject(index, error.as_reject())
    unused = set(nodes.values())
    for root in _linked(nodes, layout):
        for each in () if root.media else _branches(root, layout):
            each.id = layout.id_of(root.message) or as_key(at(root.message, layout.message_id))
            each.record, each.shard, each.number = root.message, shard.name, root.number
            yield each
        tree = [root]
        for node in tree:
            tree += node.replies
            if node.media:
                for reply in node.replies:
                    reply.media = reply.media or _BELOW_MEDIA
            else:
                yield Count.RECORDS_USED if node.is_followed else Count.OTHER_BRANCHES
                unused.remove(node)
    orphaned = RecordError(Reason.BAD_LINK, "its parents do not lead to a first message in this file")
    for node in sorted(unused, key=lambda node: node.number):
        yield reject_of(shard, node.number, node.media or orphaned, as_json(node.message))


def _add_row(nodes: dict[tuple[str, str], _Node], row: Any, number: int, layout: Layout) -> bool:
    """False for a row that is there already."""
    if isinstance(row, RecordError):
        raise row
    key = as_key(at(row, layout.message_id))
    if key is None or not isinstance(row, dict):
        raise RecordError(Reason.MISSING_FIELD, f"the row has no {dotted(layout.message_id or ())!r}")
    require_utterance(row, layout)
    try:
        node = _node(row, layout, number)
    except RecordError as error:
        if error.reason != Reason.MEDIA:
            raise
        node = _Node(row, [], number, media=error)  # it stays, so that its replies are still linked
    # Message ids need only differ within a conversation.
    scope = "/".join(as_key(at(row, path)) or "" for path in layout.id or ())
    first = nodes.setdefault((scope, key), node)
    if first.message != row:
        raise RecordError(Reason.BAD_LINK, f"record {first.number} has the same message id")
    return first is node


def _linked(nodes: dict[tuple[str, str], _Node], layout: Layout) -> list[_Node]:
    """Give each row its replies, and return the roots."""
    roots = []
    for (scope, _), node in nodes.items():
        key = as_key(at(node.message, layout.parent))
        # A table with gaps in a column of numbers often writes 12 as 12.0.
        parent = key and (nodes.get((scope, key)) or nodes.get((scope, key.removesuffix(".0"))))
        if parent and parent is not node:
            parent.replies.append(node)
        elif parent or key is None or key.lower() in _NO_PARENT:
            roots.append(node)
    return roots


def _branches(root: _Node, layout: Layout) -> Iterator[Conversation]:
    """The best-ranked path from the root, or every path with the best first."""
    if not root.is_usable():
        yield Conversation([])
        return
    path: list[Turn] = []
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        path[depth:], node.is_followed = node.turns, True
        usable = (each for each in node.replies if each.is_usable() and (each.turns or each.replies))
        replies = sorted(usable, key=lambda reply: _rank_of(reply.message))
        followed = replies if layout.source.branches == "all" else replies[:1]
        waiting += [(reply, len(path)) for reply in reversed(followed)]
        if not followed:
            yield Conversation(list(path), family=trimmed(path[0].text) if path else None)


def _rank_of(message: dict[str, Any]) -> float:
    """OpenAssistant ranks the replies to one message from 0. A reply that nobody ranked comes last."""
    with suppress(ValueError):
        if not math.isnan(rank := float(as_key(at(message, path_to("rank", [message]))) or "nan")):
            return rank
    return math.inf
