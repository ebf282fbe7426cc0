"""What a dropped conversation overlaps: a protected item, or an earlier conversation."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from turnmill.cleaning.turns import turn_texts
from turnmill.cleaning.words import WORD_COLUMNS
from turnmill.core.arrays import values
from turnmill.core.blocks import Role
from turnmill.core.fingerprints import contents_of
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import Location, ScannedBlock, scan, scan_at
from turnmill.dedupe.filter import NOTE_SCHEMA, usable
from turnmill.dedupe.similarity import CONTENT_COLUMNS
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.view import QUOTED, Answer, quoted

_PLACE = {"source": "source", "id": "conversation_id", "shard": "shard", "record": "record"}
_COLUMNS = (*_PLACE, *NOTE_SCHEMA.names, *WORD_COLUMNS)


class _Described(NamedTuple):
    about: Answer
    like: int | None
    similarity: float
    holds: Answer | None


def overlaps_of(store: Store, catalog: Catalog, locations: Iterable[Location]) -> dict[Location, Answer]:
    """Why each of these conversations was dropped, where it has a note.

    An answer has the `dropped` conversation, and either the item that it `holds`, or the conversation that it
    is `like` and their `similarity`. That one may be a near-duplicate too, so the `survivor` ends the chain.
    """
    answers: dict[Location, Answer] = {}
    # The content to find next, and where the chain has got to.
    sought: dict[Location, tuple[int, Location]] = {}
    for dropped, each in _describe(store, catalog, locations).items():
        if each.holds:
            answers[dropped] = {"dropped": each.about, "holds": each.holds}
        elif each.like is not None:
            answers[dropped] = {"dropped": each.about, "similarity": round(each.similarity, 3)}
            answers[dropped] |= {"like": None, "survivor": None}  # which stay so if it has been removed since
            sought[dropped] = each.like, dropped
    while sought:
        found = _first_with(store, catalog, {content for content, _ in sought.values()})
        described, waiting, sought = _describe(store, catalog, found.values()), sought, {}
        for dropped, (content, latest) in waiting.items():
            if content in found and found[content] < latest:
                earlier = described[found[content]]
                answers[dropped]["like"] = answers[dropped]["like"] or earlier.about
                if earlier.like is None:
                    answers[dropped]["survivor"] = earlier.about
                else:
                    sought[dropped] = earlier.like, found[content]
    return answers


def first_dropped(store: Store, catalog: Catalog, outcome: Outcome, count: int) -> list[Location]:
    """The first few conversations that were dropped whole for this reason, before or after their commit."""
    note = "holds" if outcome == Outcome.PROTECTED else "like"
    outcomes = (outcome,) if outcome == Outcome.LEAK else (outcome, Outcome.RETIRED)

    def dropped(each: ScannedBlock) -> list[Location]:
        indices = np.flatnonzero(each.block.owns(*outcomes) & each.block.is_set(note))
        return [(each.number, index) for index in indices[:count].tolist()]

    found = scan(store, catalog, dropped, [note], only=lambda record: record.has_outcome(*outcomes))
    return list(islice(chain.from_iterable(found), count))


def _first_with(store: Store, catalog: Catalog, contents: set[int]) -> dict[int, Location]:
    def equal(each: ScannedBlock) -> list[tuple[int, Location]]:
        own = contents_of(each.block)
        indices = np.flatnonzero(np.isin(own, np.array([*contents], np.uint64)) & usable(each.block))
        return [(int(own[index]), (each.number, index)) for index in indices.tolist()]

    found: dict[int, Location] = {}
    for content, location in chain.from_iterable(scan(store, catalog, equal, CONTENT_COLUMNS)):
        found.setdefault(content, location)
        if len(found) == len(contents):
            break
    return found


def _describe(store: Store, catalog: Catalog, locations: Iterable[Location]) -> dict[Location, _Described]:
    def describe(each: ScannedBlock, index: int) -> _Described:
        block = each.block
        (stored,) = block.conversations[index : index + 1].to_pylist()
        turns = block.turns[block.offsets[index] : block.offsets[index + 1]]
        said = turn_texts(turns.filter(values(turns["role"]) != Role.SYSTEM)[:QUOTED]).to_pylist()
        about = {key: stored[name] for name, key in _PLACE.items()}
        about |= {"split": each.record.split, "text": quoted("\n".join(said))}
        return _Described(about, *map(stored.get, _Described._fields[1:]))

    return scan_at(store, catalog, describe, _COLUMNS, locations)
