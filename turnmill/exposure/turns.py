"""Describing single turns: where they are, what became of them, and what they gave way to.

A duplicate gave way to an equal episode. A dropped conversation overlaps a protected item or an earlier one.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import StrEnum
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from turnmill.cleaning.turns import turn_texts
from turnmill.cleaning.words import WORD_COLUMNS
from turnmill.core.arrays import Ints, is_among, values
from turnmill.core.blocks import TEXT_COLUMNS, Rating, Role
from turnmill.core.fingerprints import contents_of
from turnmill.core.ledger import NO_LOSS_BY
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.chats import resent_replies
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_plan
from turnmill.dataset.scan import Location, ScannedBlock, scan, scan_at
from turnmill.dedupe.filter import NOTE_SCHEMA, is_rated_out, usable
from turnmill.dedupe.similarity import CONTENT_COLUMNS
from turnmill.episodes.block import verdicts
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.episodes.ratings import RATING_COLUMNS, ratings_of
from turnmill.exposure.view import QUOTED, Answer, BlockExposure, View, quoted
from turnmill.planning.rows import Gaps

# The stored columns that say where a conversation is from, and their keys in an answer.
_ORIGIN = {"source": "source", "id": "conversation_id", "shard": "shard", "record": "record"}
PLACE = (*_ORIGIN.values(), "split")
DESCRIBED_COLUMNS = (
    *_ORIGIN,
    "key",
    "check",
    "masked",
    "opening",
    *TEXT_COLUMNS,
    *NOTE_SCHEMA.names,
    *RATING_COLUMNS,
)
_OVERLAP_COLUMNS = (*_ORIGIN, *NOTE_SCHEMA.names, *WORD_COLUMNS)

_OTHER_PLANS = 3

_Fingerprint = tuple[int, int]


class Status(StrEnum):
    """What became of the episode that ends in a turn. A dropped one has its outcome's label instead."""

    SHOWN = "shown"
    NOT_REACHED = "not_reached"
    NEVER_REACHED = "never_reached"
    ADDED_LATER = "added_later"
    HELD_OUT = "held_out"
    CONTEXT = "context"
    REJECTED = "rejected"


REASONS: dict[str, str] = {
    Status.SHOWN: "shown",
    Status.NOT_REACHED: "not reached yet",
    Status.NEVER_REACHED: "not reached by the end of the plan",
    Status.ADDED_LATER: "added after this plan",
    Status.HELD_OUT: "held out for validation",
    Status.CONTEXT: "context only",
    **{outcome.label: reason.why for outcome, reason in DROP_REASONS.items()},
    Status.REJECTED: "rejected",
}

STATUSES = list(REASONS)
_CODES = {status: code for code, status in enumerate(STATUSES)}
# A kept episode is held out, unless the plan says more.
_OF_OUTCOME = np.zeros(max(Outcome) + 1, np.int8)
_OF_OUTCOME[list(Outcome)] = [
    _CODES[Status.HELD_OUT if each == Outcome.KEPT else each.label] for each in Outcome
]


def statuses(shown: BlockExposure) -> NDArray[np.int8]:
    """For each turn, an index into STATUSES. A retired episode is `retired`, unless it is yet to be shown."""
    codes, plan = _OF_OUTCOME.take(shown.block.per_turn("outcome")), shown.plan
    trained = np.where(shown.times > 0, _CODES[Status.SHOWN], _CODES[Status.NEVER_REACHED])
    trained[shown.rows >= plan.row_stop] = _CODES[Status.ADDED_LATER]
    waiting = np.flatnonzero(trained == _CODES[Status.NEVER_REACHED])
    trained[shown.is_retired] = _CODES[Outcome.RETIRED.label]
    trained[waiting[shown.times_at(plan.total_steps, waiting) > 0]] = _CODES[Status.NOT_REACHED]
    codes[shown.ends] = trained
    return codes


class Describer:
    """Describes turns block by block, and then finds the kept copies of all of them in one scan."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._duplicates: dict[_Fingerprint, list[Answer]] = defaultdict(list)
        self._noted: dict[Location, list[Answer]] = defaultdict(list)

    def describe(self, shown: BlockExposure, indices: Ints) -> list[Answer]:
        """These turns of a block that has the DESCRIBED_COLUMNS."""
        block, owner = shown.block, shown.block.owner[indices]
        ids = np.full(block.turns.num_rows, -1)
        ids[shown.ends] = shown.ids
        times, is_retired = shown.as_continuation(), block.has_outcome(Outcome.RETIRED)
        columns = zip(
            indices.tolist(),
            block.origins(indices)
            .add_column(0, "source", block.conversations["source"].take(owner))
            .to_pylist(),
            turn_texts(block.turns.take(indices)).to_pylist(),
            (STATUSES[code] for code in statuses(shown)[indices]),
            shown.as_context()[indices].tolist(),
            strict=True,
        )
        turns, roles, has_note = [], block.per_turn("role"), block.is_set(*NOTE_SCHEMA.names)
        keys, checks, has_no_loss = map(block.per_turn, ("key", "check", "masked"))
        is_resent = resent_replies(block)
        ratings, reasons, has_left = ratings_of(block), verdicts(block), is_retired & is_rated_out(block)
        for index, about, text, status, as_context in columns:
            turn = dict(zip(PLACE, (*about.values(), shown.record.split), strict=True)) | {
                "turn": int(block.position[index]),
                "role": Role(roles[index]).name.lower(),
                "text": quoted(text),
                "status": str(status),
                "why": None if times[index] else REASONS[status],
                "episode_id": None if ids[index] < 0 else int(ids[index]),
                "times": int(times[index]),
                "times_in_context": as_context,
            }
            if is_retired[index]:
                turn["is_retired"] = True
            if ratings[index]:
                turn["rating"] = Rating(ratings[index]).name.lower()
            if status == Outcome.BAD.label and ratings[index] == Rating.CORRECTED:
                turn["why"] = "corrected"
            if has_left[index]:
                turn["retired_as"] = Outcome(reasons[index]).label
                turn["earlier_showings"] = self._earlier_showings(shown, int(ids[index]))
            if status == Status.CONTEXT and has_no_loss[index] and is_resent[index]:
                turn["why"] = f"{REASONS[status]}, resent as the history of a later call"
            elif status == Status.CONTEXT and has_no_loss[index]:
                turn["why"] = _why_no_loss(self.view.catalog.sources[about["source"]].counts)
            if status in (Outcome.DUPLICATE.label, Outcome.LEAK.label):
                self._duplicates[int(keys[index]), int(checks[index])].append(turn)
            if has_note[block.owner[index]] and status != Status.CONTEXT:
                self._noted[shown.number, int(block.owner[index])].append(turn)
            turns.append(turn)
        return turns

    def _earlier_showings(self, shown: BlockExposure, episode_id: int) -> list[Answer]:
        """Where the last few other plans with a retired episode show it. A model may have followed one."""
        view, is_own = self.view, shown.ids == episode_id
        (commit,) = (
            each.commit for each in shown.record.retired if Gaps([each.ids]).holds(shown.ids[is_own])[0]
        )
        found = []
        earlier = [each for each in view.catalog.plans if each.plan.segments[0].as_of < commit]
        for record in [each for each in earlier if each.id != view.plan_id][-_OTHER_PLANS:]:
            plan = load_plan(view.store, view.catalog, record.id)
            if steps := replace(shown, plan=plan).showings(is_own).steps.tolist():
                found.append({"plan": record.id, "times": len(steps), "steps": steps})
        return found

    def follow_duplicates(self) -> None:
        """Give each duplicate, and each leak that equals a training episode, the turn that was `kept`.

        A turn whose whole conversation was dropped gets that conversation's `overlap`.
        """
        view = self.view
        for location, overlap in overlaps_of(view.store, view.catalog, self._noted).items():
            del overlap["dropped"]
            for turn in self._noted.pop(location):
                turn["overlap"] = overlap
        wanted, self._duplicates = self._duplicates, defaultdict(list)
        self._name_twins(wanted, Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK)
        # A leak stays one after its twin is retired, since a plan has shown that twin.
        leaks = {
            fingerprint: [
                turn for turn in turns if turn["status"] == Outcome.LEAK.label and "kept" not in turn
            ]
            for fingerprint, turns in wanted.items()
        }
        self._name_twins({each: turns for each, turns in leaks.items() if turns}, Outcome.RETIRED)

    def _name_twins(self, wanted: Mapping[_Fingerprint, list[Answer]], *outcomes: Outcome) -> None:
        """Set `kept` to the first episode that has the turns' fingerprint and one of these outcomes."""
        view, left = self.view, set(wanted)
        sought = np.sort(np.array([key for key, _ in wanted], np.uint64))

        def candidates(scanned: ScannedBlock) -> tuple[int, Ints]:
            is_sought = is_among(scanned.block.per_turn("key"), sought)
            return scanned.number, np.flatnonzero(is_sought & scanned.block.has_outcome(*outcomes))

        found = scan(
            view.store, view.catalog, candidates, ["key"], only=lambda each: each.has_outcome(*outcomes)
        )
        while left and (block := next((each for each in found if len(each[1])), None)):
            shown, indices = view.load(block[0], *DESCRIBED_COLUMNS), block[1][::-1]
            halves = (shown.block.per_turn(half)[indices].tolist() for half in ("key", "check"))
            firsts = dict(zip(zip(*halves, strict=True), indices.tolist(), strict=True))
            fingerprints = list(left & firsts.keys())
            twins = self.describe(shown, np.array([firsts[each] for each in fingerprints], np.int64))
            for fingerprint, twin in zip(fingerprints, twins, strict=True):
                for turn in wanted[fingerprint]:
                    if turn["status"] == Outcome.DUPLICATE.label or twin["split"] == "train":
                        turn["kept"] = twin
            left -= firsts.keys()


def _why_no_loss(counts: Iterable[str]) -> str:
    """A turn does not keep who flagged it, so this names each that may have."""
    steps = (name.removeprefix(NO_LOSS_BY) for name in counts if name.startswith(NO_LOSS_BY))
    return f"{REASONS[Status.CONTEXT]}, given no loss by {' or '.join([*steps, 'its record'])}"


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
    for dropped, each in _describe_conversations(store, catalog, locations).items():
        if each.holds:
            answers[dropped] = {"dropped": each.about, "holds": each.holds}
        elif each.like is not None:
            answers[dropped] = {"dropped": each.about, "similarity": round(each.similarity, 3)}
            answers[dropped] |= {"like": None, "survivor": None}  # which stay so if it has been removed since
            sought[dropped] = each.like, dropped
    while sought:
        found = _first_with(store, catalog, {content for content, _ in sought.values()})
        described, waiting, sought = _describe_conversations(store, catalog, found.values()), sought, {}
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


def _describe_conversations(
    store: Store, catalog: Catalog, locations: Iterable[Location]
) -> dict[Location, _Described]:
    def describe(each: ScannedBlock, index: int) -> _Described:
        block = each.block
        (stored,) = block.conversations[index : index + 1].to_pylist()
        turns = block.turns[block.offsets[index] : block.offsets[index + 1]]
        said = turn_texts(turns.filter(values(turns["role"]) != Role.SYSTEM)[:QUOTED]).to_pylist()
        about = {key: stored[name] for name, key in _ORIGIN.items()}
        about |= {"split": each.record.split, "text": quoted("\n".join(said))}
        return _Described(about, *map(stored.get, _Described._fields[1:]))

    return scan_at(store, catalog, describe, _OVERLAP_COLUMNS, locations)
