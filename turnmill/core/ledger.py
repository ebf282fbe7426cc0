"""The account that travels with the data: what was read, what was dropped, and why."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, SupportsInt

import msgspec


class Count(StrEnum):
    """Each group's first count is the sum of the others in it."""

    RECORDS = "records"
    MALFORMED = "malformed"
    UNFINISHED = "unfinished"
    MEDIA = "media"
    EMPTY_ROWS = "empty_rows"
    REPEATED_ROWS = "repeated_rows"
    OTHER_BRANCHES = "other_branches"
    LEFT_OUT = "left_out"
    LATE = "late"
    REMOVED_ROWS = "removed_rows"
    RECORDS_USED = "records_used"

    UTTERANCES = "utterances"
    EMPTY_UTTERANCES = "empty_utterances"
    MERGED = "merged"
    TURNS = "turns"

    CONVERSATIONS = "conversations"
    REMOVED_BEFORE = "removed_before"
    FILTERED = "filtered"
    SHORT = "short"
    EMPTY_SIDE = "empty_side"
    NO_TARGET = "no_target"
    EXTENDED = "extended"
    CONVERSATIONS_USED = "conversations_used"

    # Not part of a sum. Together they show a source whose assistant is called "system".
    SYSTEM_REPLIES = "system_replies"
    ASSISTANT_TURNS = "assistant_turns"
    # Nor is this: in chat format, the replies that call a tool in a conversation that defines none.
    CALLS_WITHOUT_TOOLS = "calls_without_tools"

    # Nor are the counts of feedback files. A skipped row has no key, or a score of another name.
    FEEDBACK_ROWS = "feedback_rows"
    FEEDBACK_UNREADABLE = "feedback_unreadable"
    FEEDBACK_SKIPPED = "feedback_skipped"
    FEEDBACK_KEYS = "feedback_keys"
    FEEDBACK_UNMATCHED = "feedback_unmatched"


# The reasons for rejecting a single episode, whose conversation is still stored.
TOO_LONG, REFUSED = "too long", "refused by the chat template"
# The reasons for rejecting a whole conversation that a later commit takes back when it grows.
TOO_SHORT, FILTERED_OUT = "too short", "filtered out"
# Before the name of a step, these name its counts. The first is also the reason in its rejects.
DROPPED_BY, TURNS_DROPPED_BY = "dropped by ", "turns dropped by "
# Before the name of a step, this names the count of the turns that it kept as context only.
NO_LOSS_BY = "turns given no loss by "
# Before the name of a transform that is not Turnmill's, this names the count of the blocks that it changed.
CHANGED_BY = "blocks changed by "
# Before the name of a `Rating`, this names the count of the episodes that have it.
RATED = "rated_"
# Before a reason, this names the count of the records and messages that a reader left out for it.
LEFT_OUT_AS = "left out: "


def count_of_reason(reason: str) -> str:
    """The count that has the conversations rejected for this reason. Empty if it is one of records."""
    known = {TOO_SHORT: Count.SHORT.value, FILTERED_OUT: Count.FILTERED.value}
    return reason if reason.startswith(DROPPED_BY) else known.get(reason, "")


class Reject(NamedTuple):
    """One line of `rejects/*.jsonl`."""

    shard: str
    line: int  # from 1; the record's number where the file has no lines
    reason: str  # one of a few fixed phrases, so that rejects can be totalled by it
    detail: str
    record: str
    conversation_id: str | None = None
    turn_hashes: str = ""  # in place of the record, where its text must not be stored
    original_id: str = ""  # a hash of the id, where that is masked
    marks: str = ""  # of a whole conversation and its fields, by which `remove` finds it
    original_fields: str = ""  # the marks of the values of its fields that are masked or cut off
    read_keys: str = ""  # those by which feedback names the replies of its record
    replies: str = ""  # of a chat of calls: each reply's opening, and the digest of its own call's id or zero


# The fields of a reject that hold hashes. Its line leaves out those that are empty.
REJECT_HASHES = ("turn_hashes", "original_id", "marks", "original_fields", "read_keys", "replies")


def reject_line(source: str, reject: Reject) -> dict[str, Any]:
    fields = reject._asdict().items()
    return {"source": source} | {name: value for name, value in fields if value or name not in REJECT_HASHES}


def encode_rejects(source: str, rejects: Iterable[Reject]) -> bytes:
    return msgspec.json.Encoder().encode_lines([reject_line(source, each) for each in rejects])


class RemovedCall(NamedTuple):
    """A new call that was left out for its value in a field. The rest of its chat goes too."""

    field: str
    replies: tuple[int, ...]  # the opening of each reply that it resent, and then of its own


@dataclass(frozen=True)
class Ledger:
    counts: Counter[str] = field(default_factory=Counter)
    rejects: tuple[Reject, ...] = ()
    retracted: tuple[tuple[str, int], ...] = ()  # the shard and line of rejected conversations that grew
    records: tuple[tuple[str, int], ...] = ()  # read, by shard, since small shards share a block
    readings: tuple[dict[str, Any], ...] = ()  # the source's, as far as this block's reader knew them
    extended: tuple[int, ...] = ()  # the identities of committed conversations that gained rows
    removed: tuple[int, ...] = ()  # the marks of conversations, and of their feedback, that must go
    removed_calls: tuple[RemovedCall, ...] = ()
    found_fields: tuple[str, ...] = ()  # those that had a value before any step could drop their records

    def plus(self, counts: Mapping[Any, SupportsInt], rejects: Iterable[Reject] = ()) -> "Ledger":
        added = Counter({str(count): int(amount) for count, amount in counts.items() if amount})
        return self + Ledger(added, tuple(rejects))

    def __add__(self, other: "Ledger") -> "Ledger":
        # Counter's own + drops negative counts, with which a later stage takes back an earlier one's.
        counts = self.counts.copy()
        counts.update(other.counts)
        return Ledger(
            counts,
            self.rejects + other.rejects,
            self.retracted + other.retracted,
            self.records + other.records,
            max(self.readings, other.readings, key=len),
            self.extended + other.extended,
            self.removed + other.removed,
            self.removed_calls + other.removed_calls,
            tuple(dict.fromkeys(self.found_fields + other.found_fields)),
        )
