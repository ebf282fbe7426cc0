"""Taking back the reject of a whole conversation, once later rows have extended it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from turnmill.commit.compaction import put_in_place_of
from turnmill.ledger import TOO_SHORT, count_of_reason
from turnmill.store.catalog import StoredFile
from turnmill.store.folder import Draft

Start = tuple[str, str, int]  # the source, shard and line of a conversation's first row


def without_retracted(
    draft: Draft, retracted: Iterable[Start]
) -> tuple[tuple[StoredFile, ...], Counter[tuple[str, str]]]:
    """The draft's files of rejects, less these, and how many those were by source and reason.

    The latest files are searched first, and mostly suffice.
    """
    sought, files, taken = set(retracted), [], Counter[tuple[str, str]]()
    for stored in reversed(draft.catalog.rejects):
        lines = draft.store.get(stored).splitlines(keepends=True) if sought else []
        rejects = [*map(msgspec.json.decode, lines)]
        starts = [_start_if_conversation(reject) for reject in rejects]
        taken.update(
            (each["source"], each["reason"])
            for each, start in zip(rejects, starts, strict=True)
            if start in sought
        )
        if sought.isdisjoint(starts):
            files.append(stored)
        elif kept := b"".join(line for line, start in zip(lines, starts, strict=True) if start not in sought):
            files.append(put_in_place_of(draft.store, stored, kept))
        sought.difference_update(starts)
    # A reject that has been lost since was most likely one of these.
    taken.update((source, TOO_SHORT) for source, _, _ in sought)
    return tuple(reversed(files)), taken


def _start_if_conversation(reject: dict[str, Any]) -> Start | None:
    return (reject["source"], reject["shard"], reject["line"]) if count_of_reason(reject["reason"]) else None
