"""Finding all that a dataset has of a chat from the id of any of its calls.

A chat may be several stored conversations: its branches, what a later commit read of it, and calls with
another system prompt or other tools. They all hold its first reply, and so have the same `opening` there.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnmill.core.arrays import Flags, Hashes, run_any, values
from turnmill.core.blocks import Conversations
from turnmill.core.marks import in_place
from turnmill.core.originals import CALL_COLUMNS, has_value, value_digest, value_digests
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan

# The stored columns that `Chats.conversations` reads.
CHAT_COLUMNS = (*CALL_COLUMNS, "source")

_NONE: Hashes = np.zeros(0, np.uint64)


class Chats(NamedTuple):
    ids: Hashes = _NONE  # the digests of the ids of calls, and of their sessions
    openings: Hashes = _NONE

    def conversations(self, block: Conversations) -> Flags:
        """The conversations that belong to one of the chats."""
        if not is_joined(block):
            return np.zeros(len(block), np.bool_)
        found = np.isin(block.per_turn("opening"), self.openings)
        for name in ("id", "request_id"):
            found |= np.isin(value_digests(block.turns, name), self.ids)
        return run_any(found, block.offsets)


NO_CHATS = Chats()


def is_joined(block: Conversations) -> bool:
    """Whether some of the block's conversations were joined from calls."""
    return "opening" in block.turns.column_names


def own_replies(block: Conversations) -> Flags:
    """The replies of a joined block that have their own call, and are not only resent history."""
    found: Flags = values(block.turns["opening"].is_valid()) & values(block.turns["record"].is_valid())
    return found


def resent_replies(block: Conversations) -> Flags:
    """The replies of any block whose own call is not in their conversation."""
    if not is_joined(block):
        return np.zeros(block.turns.num_rows, np.bool_)
    found: Flags = values(block.turns["opening"].is_valid()) & ~own_replies(block)
    return found


def find_chats(store: Store, catalog: Catalog, ids: Sequence[str], source: str | None = None) -> Chats:
    """The chats of the calls and sessions that have these ids.

    A chat begins with its first reply that exactly one call gave. An example in a prompt was given by no
    call, and a common greeting by many, so neither ties unrelated chats together.
    """
    joined: list[int] = []
    names = [np.array([*map(value_digest, ids)], np.uint64)]

    def of_source(block: Conversations) -> Conversations:
        return block.select(has_value(block.conversations, "source", source)) if source else block

    def sessions(each: ScannedBlock) -> tuple[int, Hashes | None]:
        if not is_joined(each.block):
            return each.number, None
        turns = of_source(each.block).turns
        return each.number, value_digests(turns, "id")[has_value(turns, "request_id", *ids)]

    for number, found in scan(store, catalog, sessions, CHAT_COLUMNS):
        if found is not None:
            joined.append(number)
            names.append(found)
    named = Chats(np.setdiff1d(np.concatenate(names), np.array([value_digest("")], np.uint64)))

    def paths(each: ScannedBlock) -> list[list[int]]:
        block = of_source(each.block.select(named.conversations(each.block)))
        listed = np.split(block.per_turn("opening"), block.offsets[1:-1])
        return [path[path != 0].tolist() for path in listed if path.any()]

    replies = [path for some in scan(store, catalog, paths, CHAT_COLUMNS, only=joined) for path in some]
    wanted = np.array([opening for path in replies for opening in path], np.uint64)

    def calls(each: ScannedBlock) -> set[tuple[int, int]]:
        block = of_source(each.block)
        turns = block.turns.filter(own_replies(block) & np.isin(block.per_turn("opening"), wanted))
        digests = value_digests(turns, "request_id")
        identities = np.where(values(turns["request_id"].is_valid()), digests, in_place(digests, turns))
        return set(zip(turns["opening"].to_pylist(), identities.tolist(), strict=True))

    given = set[tuple[int, int]]().union(*scan(store, catalog, calls, CHAT_COLUMNS, only=joined))
    counts = Counter(opening for opening, _ in given)
    firsts = [next((each for each in path if counts[each] == 1), path[-1]) for path in replies]
    return named._replace(openings=np.unique(np.array(firsts, np.uint64)))
