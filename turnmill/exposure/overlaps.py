"""What a dropped conversation overlaps: a protected item, or an earlier conversation."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from turnmill.cleaning.text import turn_texts
from turnmill.cleaning.words import WORD_COLUMNS
from turnmill.core.arrays import values
from turnmill.core.blocks import Role
from turnmill.core.fingerprints import contents_of
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dedupe.filter import NOTE_SCHEMA, usable
from turnmill.dedupe.similarity import CONTENT_COLUMNS
from turnmill.episodes.outcomes import Outcome
from turnmill.exposure.view import QUOTED, Answer, quoted

_PLACE = {"source": "source", "id": "conversation_id", "shard": "shard", "record": "record"}
_COLUMNS = (*_PLACE, *NOTE_SCHEMA.names, *WORD_COLUMNS)

Location = tuple[int, int]  # a block's number and a conversation's row


class _Described(NamedTuple):
    about: Answer
    like: int | None
    similarity: float
    holds: Answer | None


def overlaps_of(store: Store, catalog: Catalog, locations: Iterable[Location]) -> dict[Location, Answer]:
    """For each of the conversations that has a note: itself as `dropped`, and one of two things.

    Either the item that it `holds`, or the conversation that it is `like`, with their `similarity`. That one
    may be a near-duplicate too, so the `survivor` is the one at the end of the chain.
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
    locations: list[Location] = []
    note = "holds" if outcome == Outcome.PROTECTED else "like"
    outcomes = (outcome,) if outcome == Outcome.LEAK else (outcome, Outcome.RETIRED)
    for number, record in enumerate(catalog.blocks):
        if record.has_outcome(*outcomes) and len(locations) < count:
            block = load_block(store, record, [note])
            rows = np.flatnonzero(block.owns(*outcomes) & block.is_set(note))
            locations += [(number, row) for row in rows[:count].tolist()]
    return locations[:count]


def _first_with(store: Store, catalog: Catalog, contents: set[int]) -> dict[int, Location]:
    found: dict[int, Location] = {}
    for number, record in enumerate(catalog.blocks):
        if len(found) == len(contents):
            break
        block = load_block(store, record, CONTENT_COLUMNS)
        own = contents_of(block)
        for row in np.flatnonzero(np.isin(own, np.array([*contents], np.uint64)) & usable(block)).tolist():
            found.setdefault(int(own[row]), (number, row))
    return found


def _describe(store: Store, catalog: Catalog, locations: Iterable[Location]) -> dict[Location, _Described]:
    described = {}
    for number, own in groupby(sorted(set(locations)), itemgetter(0)):
        record = catalog.blocks[number]
        block = load_block(store, record, _COLUMNS)
        for _, row in own:
            (stored,) = block.conversations[row : row + 1].to_pylist()
            turns = block.turns[block.offsets[row] : block.offsets[row + 1]]
            said = turn_texts(turns.filter(values(turns["role"]) != Role.SYSTEM)[:QUOTED]).to_pylist()
            about = {key: stored[name] for name, key in _PLACE.items()}
            about |= {"split": record.split, "text": quoted("\n".join(said))}
            described[number, row] = _Described(about, *map(stored.get, _Described._fields[1:]))
    return described
