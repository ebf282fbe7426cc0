"""Searching and rewriting committed files of rejects."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from turnmill.core.ledger import TOO_SHORT, count_of_reason
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.scan import in_parallel

Line = dict[str, Any]
Location = tuple[str, str, int]  # a record's source, shard and line

# The commonest cause of a kind of reject is judged from this many.
_LOOKED_AT = 2000


def load_rejects(store: Store, stored: StoredFile) -> list[Line]:
    return msgspec.json.Decoder().decode_lines(store.get(stored))


def scan_rejects(
    store: Store, files: Iterable[StoredFile], *words: bytes, choose: Callable[[list[Line]], Iterable[Line]]
) -> Iterator[Line]:
    """The rejects that are chosen from each file. Given `words`, only lines that have one are parsed."""

    def chosen(stored: StoredFile) -> list[Line]:
        data = store.get(stored)
        if words:
            data = b"\n".join(line for line in data.split(b"\n") if any(word in line for word in words))
        return list(choose(msgspec.json.Decoder().decode_lines(data)))

    return chain.from_iterable(in_parallel(chosen, files, lambda stored: stored.size))


def save_rejects(store: Store, replaced: StoredFile, lines: list[Line]) -> StoredFile:
    """Store the lines under a name that sorts where that of the replaced file does."""
    prefix = replaced.path.rpartition("-")[0] + "-"
    return store.put(prefix, msgspec.json.Encoder().encode_lines(lines), ".jsonl")


def location_of(reject: Line) -> Location:
    return reject["source"], reject["shard"], reject["line"]


def without_retracted(
    draft: Draft, retracted: Iterable[Location]
) -> tuple[tuple[StoredFile, ...], Counter[tuple[str, str]]]:
    """Take back the rejects of whole conversations that later rows have extended, by their first rows.

    It gives the files that are left, and how many went by source and reason. The latest files are searched
    first, and mostly suffice.
    """
    sought, files, taken = set(retracted), [], Counter[tuple[str, str]]()
    for stored in reversed(draft.catalog.rejects):
        kept, found = [], set()
        for reject in load_rejects(draft.store, stored) if sought else ():
            if location_of(reject) in sought and count_of_reason(reject["reason"]):
                found.add(location_of(reject))
                taken[reject["source"], reject["reason"]] += 1
            else:
                kept.append(reject)
        if not found:
            files.append(stored)
        elif kept:
            files.append(save_rejects(draft.store, stored, kept))
        sought -= found
    # A reject that has been lost since was most likely one of these.
    taken.update((source, TOO_SHORT) for source, _, _ in sought)
    return tuple(reversed(files)), taken


def without_shards(
    draft: Draft, shards: Collection[tuple[str, str]], reason: str
) -> tuple[Draft, Counter[str]]:
    """The draft without the rejects that these sources' shards have for a reason, and how many each lost."""
    sources, files, taken = dict(draft.catalog.sources), [], Counter[str]()
    if not any(sources[name].reasons.get(reason) for name, _ in shards):
        return draft, taken
    for stored in draft.catalog.rejects:
        kept, lines = [], load_rejects(draft.store, stored)
        for reject in lines:
            if reject["reason"] == reason and (reject["source"], reject["shard"]) in shards:
                taken[reject["source"]] += 1
            else:
                kept.append(reject)
        if kept:
            files.append(stored if len(kept) == len(lines) else save_rejects(draft.store, stored, kept))
    for name, count in taken.items():
        reasons = Counter(sources[name].reasons) - Counter({reason: count})
        sources[name] = replace(sources[name], reasons=dict(reasons))
    return draft.having(rejects=tuple(files), sources=sources), taken


def stored_details(store: Store, rejects: Iterable[StoredFile], reason: str) -> Iterator[str]:
    """The details of the rejects that have this reason. It reads few more files than are asked for."""
    with_reason = partial(filter, lambda reject: reject["reason"] == reason)
    found = scan_rejects(store, rejects, msgspec.json.encode(reason), choose=with_reason)
    return (reject["detail"] for reject in found)


def commonest_cause(details: Iterable[str]) -> str:
    """A detail of the kind that the first few have most often. What comes before a colon is the kind."""
    listed = list(islice(details, _LOOKED_AT))
    kinds = [detail.partition(": ")[0] for detail in listed]
    return listed[kinds.index(Counter(kinds).most_common(1)[0][0])] if listed else ""
