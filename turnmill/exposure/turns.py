"""Describing single turns: where they are, what became of them, and which episode stands for a duplicate."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from turnmill.cleaning.text import turn_texts
from turnmill.core.arrays import Ints
from turnmill.core.blocks import Role
from turnmill.core.hashes import is_among
from turnmill.core.ledger import NO_LOSS_BY
from turnmill.dataset.blocks import load_block
from turnmill.dedupe.filter import NOTE_SCHEMA
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.exposure.overlaps import Location, overlaps_of
from turnmill.exposure.view import TEXT_COLUMNS, Answer, BlockExposure, View, quoted

PLACE = ("source", "conversation_id", "shard", "record", "split")
_COLUMNS = ("id", "source", "shard", "record", "key", "check", "masked", *TEXT_COLUMNS, *NOTE_SCHEMA.names)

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
    """For each turn, an index into STATUSES."""
    codes, plan = _OF_OUTCOME.take(shown.block.per_turn("outcome")), shown.plan
    trained = np.where(shown.times > 0, _CODES[Status.SHOWN], _CODES[Status.NEVER_REACHED])
    trained[shown.plan_rows >= plan.row_stop] = _CODES[Status.ADDED_LATER]
    waiting = np.flatnonzero(trained == _CODES[Status.NEVER_REACHED])
    is_reached = plan.row_times(shown.plan_rows[waiting], plan.total_steps) > 0
    trained[waiting[is_reached]] = _CODES[Status.NOT_REACHED]
    codes[shown.rows] = trained
    return codes


class Describer:
    """Describes turns block by block, and then finds the kept copies of all of them in one scan."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._duplicates: dict[_Fingerprint, list[Answer]] = defaultdict(list)
        self._noted: dict[Location, list[Answer]] = defaultdict(list)

    def describe(self, number: int, rows: Ints) -> list[Answer]:
        shown = self.view.load(number, *_COLUMNS)
        block, owner = shown.block, shown.block.owner[rows]
        ids = np.full(block.turns.num_rows, -1)
        ids[shown.rows] = shown.ids
        times = shown.as_continuation()
        columns = zip(
            rows.tolist(),
            block.conversations.select(["source", "id", "shard", "record"]).take(owner).to_pylist(),
            turn_texts(block.turns.take(rows)).to_pylist(),
            (STATUSES[code] for code in statuses(shown)[rows]),
            shown.as_context()[rows].tolist(),
            strict=True,
        )
        turns, roles, has_note = [], block.per_turn("role"), block.is_set(*NOTE_SCHEMA.names)
        keys, checks, has_no_loss = map(block.per_turn, ("key", "check", "masked"))
        for row, about, text, status, as_context in columns:
            turn = dict(zip(PLACE, (*about.values(), shown.record.split), strict=True)) | {
                "turn": int(block.position[row]),
                "role": Role(roles[row]).name.lower(),
                "text": quoted(text),
                "status": str(status),
                "why": None if status == Status.SHOWN else REASONS[status],
                "episode_id": None if ids[row] < 0 else int(ids[row]),
                "times": int(times[row]),
                "times_in_context": as_context,
            }
            if status == Status.CONTEXT and has_no_loss[row]:
                turn["why"] = _why_no_loss(self.view.catalog.sources[about["source"]].counts)
            if status in (Outcome.DUPLICATE.label, Outcome.LEAK.label):
                self._duplicates[int(keys[row]), int(checks[row])].append(turn)
            if has_note[block.owner[row]] and status != Status.CONTEXT:
                self._noted[number, int(block.owner[row])].append(turn)
            turns.append(turn)
        return turns

    def follow_duplicates(self) -> None:
        """Give each duplicate, and each leak that equals a training row, the turn that was `kept`.

        A turn whose whole conversation was dropped gets that conversation's `overlap`.
        """
        for location, overlap in overlaps_of(self.view.store, self.view.catalog, self._noted).items():
            del overlap["dropped"]
            for turn in self._noted.pop(location):
                turn["overlap"] = overlap
        wanted, self._duplicates = self._duplicates, defaultdict(list)
        for number in range(len(self.view.catalog.blocks)):
            if wanted and (rows := self._kept_copies(number, wanted)):
                described = self.describe(number, np.array([*rows.values()]))
                for fingerprint, kept in zip(rows, described, strict=True):
                    for turn in wanted.pop(fingerprint):
                        if turn["status"] == Outcome.DUPLICATE.label or kept["split"] == "train":
                            turn["kept"] = kept

    def _kept_copies(self, number: int, wanted: Collection[_Fingerprint]) -> dict[_Fingerprint, int]:
        """The block's first row for each of the fingerprints that is not itself a duplicate."""
        store, record = self.view.store, self.view.catalog.blocks[number]
        block = load_block(store, record, ["key"])
        keys = block.per_turn("key")
        is_wanted = is_among(keys, np.sort(np.array([key for key, _ in wanted], np.uint64)))
        rows = np.flatnonzero(is_wanted & block.has_outcome(Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK))
        if not len(rows):
            return {}
        checks = load_block(store, record, ["check"]).per_turn("check")
        found = {(int(keys[row]), int(checks[row])): row for row in rows[::-1].tolist()}
        return {fingerprint: row for fingerprint, row in found.items() if fingerprint in wanted}


def _why_no_loss(counts: Iterable[str]) -> str:
    """A turn does not keep who flagged it, so this names each that may have."""
    steps = (name.removeprefix(NO_LOSS_BY) for name in counts if name.startswith(NO_LOSS_BY))
    return f"{REASONS[Status.CONTEXT]}, given no loss by {' or '.join([*steps, 'its record'])}"
