"""Finding all that a dataset has of a chat from the id of any of its calls, or from a field's value in one.

A chat may be several stored conversations: its branches, what a later commit read of it, and calls with
another system prompt or other tools. They all hold its first reply, and so have the same `opening` there.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from turnmill.core.arrays import Flags, Hashes, run_any, values
from turnmill.core.blocks import FIELD_PREFIX, Conversations
from turnmill.core.ledger import Reject
from turnmill.core.marks import in_place
from turnmill.core.originals import (
    CALL_COLUMNS,
    NO_VALUE,
    ORIGINAL_PREFIX,
    has_value,
    value_digest,
    value_digests,
)
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import as_reject, has_field_mark, reject_ids, reject_replies, scan_rejects
from turnmill.dataset.scan import ScannedBlock, scan

# The stored columns that `Chats.conversations` reads.
CHAT_COLUMNS = (*CALL_COLUMNS, "source")

_NONE: Hashes = np.zeros(0, np.uint64)

Path = tuple[int, ...]  # the openings of a conversation's replies


class Chats(NamedTuple):
    ids: Hashes = _NONE  # the digests of the ids of calls, and of their sessions
    openings: Hashes = _NONE
    field: str | None = None  # by which they were found. A conversation that has a value there is not one.

    def conversations(self, block: Conversations) -> Flags:
        """The conversations that belong to one of the chats."""
        if not is_joined(block):
            return np.zeros(len(block), np.bool_)
        found = np.isin(block.per_turn("opening"), self.openings)
        for name in ("id", "request_id"):
            found |= np.isin(value_digests(block.turns, name), self.ids)
        return run_any(found, block.offsets) & lacks_field(block, self.field)


NO_CHATS = Chats()


def field_columns(*fields: str | None) -> list[str]:
    return [each + FIELD_PREFIX + name for name in fields if name for each in ("", ORIGINAL_PREFIX)]


def lacks_field(block: Conversations, *fields: str | None) -> Flags:
    """The conversations in which no turn has a value for one of the fields."""
    is_named = np.zeros(block.turns.num_rows, np.bool_)
    for name in set(block.fields).intersection(fields):
        is_named |= ~has_value(block.turns, FIELD_PREFIX + name, "")
    return ~run_any(is_named, block.offsets)


def reply_paths(block: Conversations, openings: Hashes) -> list[Path]:
    """The path of each conversation that has a reply. `openings` is 0 for all other turns."""
    return [tuple(each[each != 0].tolist()) for each in np.split(openings, block.offsets[1:-1]) if each.any()]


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


def find_chats(
    store: Store, catalog: Catalog, wanted: Sequence[str], source: str | None = None, field: str | None = None
) -> Chats:
    """The chats of the calls and sessions with these ids, or of the calls with these values in a field."""
    column, columns = FIELD_PREFIX + field if field else "request_id", (*CHAT_COLUMNS, *field_columns(field))
    joined: list[int] = []
    names = [_NONE if field else np.array([*map(value_digest, wanted)], np.uint64)]

    def is_wanted(block: Conversations) -> Flags:
        if column not in block.turns.column_names:
            return np.zeros(block.turns.num_rows, np.bool_)
        return has_value(block.turns, column, *wanted)

    def sessions(each: ScannedBlock) -> tuple[int, Hashes | None]:
        if not is_joined(each.block):
            return each.number, None
        block = _of_source(each.block, source)
        ids, calls = (value_digests(block.turns, name) for name in ("id", "request_id"))
        return each.number, ids[is_wanted(block) & (ids != calls)]

    for number, found in scan(store, catalog, sessions, columns):
        if found is not None:
            joined.append(number)
            names.append(found)
    rejected = _rejected_chats(store, catalog, source)

    def is_wanted_reject(reject: Reject) -> bool:
        if field:
            return has_field_mark(reject, field, wanted)
        return bool(np.isin(reject_ids(reject), names[0]).any())

    # A chat with no session has the id of its last call.
    ids = map(reject_ids, filter(is_wanted_reject, rejected))
    names += [np.setdiff1d(each[:1], each[1:]) for each in ids]
    named = Chats(np.setdiff1d(np.concatenate(names), np.array([NO_VALUE], np.uint64)), field=field)

    def paths(each: ScannedBlock) -> list[Path]:
        block = _of_source(each.block, source)
        block = block.select(named.conversations(block) | run_any(is_wanted(block), block.offsets))
        return reply_paths(block, block.per_turn("opening"))

    listed = [path for some in scan(store, catalog, paths, columns, only=joined) for path in some]
    listed += [
        tuple(reject_replies(each)[0].tolist())
        for each in rejected
        if is_wanted_reject(each) or (not field and np.isin(reject_ids(each), named.ids).any())
    ]
    firsts = _first_replies(listed, _calls_that_gave(store, catalog, listed, source, rejected))
    # The id of a greeting names all chats that go on from it. That someone said it too does not.
    openings = [first or path[-1] for first, path in zip(firsts, listed, strict=True) if first or not field]
    return named._replace(openings=np.unique(np.array(openings, np.uint64)))


def chats_of_unstored(store: Store, catalog: Catalog, calls: Sequence[Path], field: str) -> Chats:
    """The chats of calls that were left out for their value in a field."""
    counts = _calls_that_gave(store, catalog, calls, None, _rejected_chats(store, catalog, None))
    counts += Counter(path[-1] for path in set(calls))
    firsts = [*filter(None, _first_replies(calls, counts))]
    return Chats(openings=np.unique(np.array(firsts, np.uint64)), field=field)


def _first_replies(paths: Iterable[Path], counts: Counter[int]) -> list[int | None]:
    """A chat begins with its first reply that exactly one call gave.

    An example in a prompt was given by no call, and a common greeting by many, so neither ties unrelated
    chats together.
    """
    return [next((each for each in path if counts[each] == 1), None) for path in paths]


def _calls_that_gave(
    store: Store, catalog: Catalog, paths: Iterable[Path], source: str | None, rejected: Sequence[Reject]
) -> Counter[int]:
    """By its opening, how many stored or rejected calls gave each reply of these paths."""
    wanted = np.array([opening for path in paths for opening in path], np.uint64)

    def calls(each: ScannedBlock) -> set[tuple[int, int]]:
        if not is_joined(block := _of_source(each.block, source)):
            return set()
        turns = block.turns.filter(own_replies(block) & np.isin(block.per_turn("opening"), wanted))
        digests = value_digests(turns, "request_id")
        identities = np.where(values(turns["request_id"].is_valid()), digests, in_place(digests, turns))
        return set(zip(turns["opening"].to_pylist(), identities.tolist(), strict=True))

    given = set[tuple[int, int]]().union(*(scan(store, catalog, calls, CHAT_COLUMNS) if len(wanted) else ()))
    for reject in rejected if len(wanted) else ():
        unnamed = hash((reject.shard, reject.line))
        replies = zip(*(each.tolist() for each in reject_replies(reject)), strict=True)
        given |= {(opening, unnamed if call == NO_VALUE else call) for opening, call in replies if call}
    return Counter(opening for opening, _ in given)


def _rejected_chats(store: Store, catalog: Catalog, source: str | None) -> list[Reject]:
    """The chats that a step or a rule has dropped whole."""
    choose = partial(filter, lambda line: "replies" in line and source in (None, line["source"]))
    files = (each for each in catalog.rejects if store.files.stat(store.path(each.path)))  # unless lost
    return [*map(as_reject, scan_rejects(store, files, b'"replies":', choose=choose))]


def _of_source(block: Conversations, source: str | None) -> Conversations:
    return block.select(has_value(block.conversations, "source", source)) if source else block
