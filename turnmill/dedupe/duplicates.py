"""Duplicates, and validation episodes that training would give away, in stored blocks or in a stream."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.core.arrays import Flags, Ints, Records, changes, has_twin, in_order, records
from turnmill.core.blocks import LABEL
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import openings
from turnmill.dedupe.filter import DROP, BlockInfo, CrossBlockFilter, DatasetInfo
from turnmill.episodes.block import Episodes, verdicts
from turnmill.episodes.outcomes import Outcome

OPENING_COLUMNS = ("digest", "like", "holds")
# The outcomes of an episode that no equal one has put out.
COMPARED = (Outcome.KEPT, Outcome.CAPPED, Outcome.LEAK)
_WHOLE_SET_ONLY = (
    "DedupeEpisodes cannot honour {} in a stream, because {}. Leave it out, or land the messages with "
    "LandMessages and let `turnmill watch` commit them."
)
_LEAK = "a validation episode that later turns up in training could not be taken back"
_SAMPLE = "the sample is drawn from the whole set"


class Duplicates(CrossBlockFilter):
    """Keeps the first of equal episodes, or none if one of them was rated bad.

    Committed blocks send their keys again at every commit, so appends and one run give the same result.
    """

    ACTIVITY = "Finding duplicates"
    KEY = np.dtype(
        [
            ("key", "<u8"),
            ("check", "<u8"),
            ("place", "<u8"),
            ("source", "<i4"),
            ("validation", "?"),
            ("is_opening", "?"),
            ("is_bad", "?"),
        ],
        align=True,
    )

    def __init__(self, dataset: DatasetInfo) -> None:
        self._has_validation = dataset.has_validation
        self.columns = ("source", "key", "check", *OPENING_COLUMNS * dataset.has_validation)

    def concerns(self, info: BlockInfo) -> bool:
        return True

    def keys(self, block: Episodes, info: BlockInfo) -> tuple[Records, Records]:
        is_bad = verdicts(block) == Outcome.BAD
        ends = np.flatnonzero(block.has_outcome(*COMPARED) | is_bad)
        keys = records(
            self.KEY,
            key=block.per_turn("key")[ends],
            check=block.per_turn("check")[ends],
            place=info.places(ends),
            source=info.source_numbers(block.conversations["source"])[block.owner[ends]],
            validation=info.split == "validation",
            is_bad=is_bad[ends],
        )
        drops = np.zeros(0, DROP)
        if info.is_new:
            drops = self.drops(keys)
            stands = ~np.isin(keys["place"], drops["place"], kind="table")
            keys, ends = keys.compress(stands), ends[stands]
        if self._has_validation:
            keys = np.concatenate(
                [keys, self._opening_keys(info, block, ends[~is_bad[ends]])], dtype=self.KEY
            )
        return keys, drops

    def _opening_keys(self, info: BlockInfo, block: Episodes, ends: Ints) -> Records:
        """Training sends every prefix of its conversations, and validation those that end an episode."""
        hashes = openings(block, block.per_turn("digest"))
        if info.split == "validation":
            return records(
                self.KEY, key=hashes[ends], place=info.places(ends), validation=True, is_opening=True
            )
        hashes = np.sort(hashes[opens_training(block)])
        return records(self.KEY, key=hashes[changes(hashes)], is_opening=True)

    @classmethod
    def drops(cls, keys: Records) -> Records:
        order, ordered = in_order(keys["key"])
        equal = keys.take(order[has_twin(changes(ordered))])
        # By key, then check, then place. Openings have no check, so they sort apart from episodes.
        equal = equal.take(np.argsort(equal["place"]))
        for half in ("check", "key"):
            equal = equal.take(in_order(equal[half])[0])
        group = np.cumsum(changes(equal["key"], equal["check"], equal["is_opening"])) - 1
        first = equal.take(np.flatnonzero(changes(group))[group])

        is_repeat = ~changes(group) & ~equal["is_opening"]
        repeats_own_source = _repeats_within_source(group, equal) & is_repeat
        leaks = equal["validation"] & ~first["validation"] & ~repeats_own_source
        drops = records(
            DROP,
            place=equal["place"],
            duplicate_of=np.where(repeats_own_source, equal["source"], first["source"]),
            outcome=np.where(leaks, Outcome.LEAK, Outcome.DUPLICATE),
        )
        has_bad = np.isin(group, group[equal["is_bad"]])
        drops["outcome"][has_bad] = Outcome.EQUALS_BAD
        dropped: Records = drops[np.where(has_bad, ~equal["is_bad"], is_repeat | leaks)]
        return dropped


def opens_training(block: Episodes) -> Flags:
    """The turns of a training block up to which no validation conversation may be the same."""
    is_left_out = block.owns(Outcome.OVER_BUDGET, Outcome.NEAR_DUPLICATE, Outcome.PROTECTED)
    # One that was dropped after its commit has retired episodes, and only its note says why.
    is_left_out |= block.is_set("like", "holds")
    turns: Flags = block.is_valid() & ~is_left_out[block.owner]
    return turns


def _repeats_within_source(group: Ints, keys: Records) -> Flags:
    """The keys that follow an equal one of their source and split.

    Such a key is a plain duplicate whichever is kept, so a block can drop it before the shuffle.
    """
    columns = (keys["source"], keys["validation"], group)
    order = np.lexsort(columns)
    follows = np.empty(len(keys), np.bool_)
    follows[order] = ~changes(*(column[order] for column in columns))
    return follows


def require_streamable(settings: Iterable[object]) -> None:
    """Refuse the settings that need to see later episodes, since a stream cannot take one back."""
    for each in settings:
        match each:
            case SplitSettings(validation=share) if share:
                raise UsageError(_WHOLE_SET_ONLY.format("split.validation", _LEAK))
            case Source(split="validation"):
                raise UsageError(_WHOLE_SET_ONLY.format("a source with `split: validation`", _LEAK))
            case Source(max_conversations=int()):
                raise UsageError(_WHOLE_SET_ONLY.format("max_conversations", _SAMPLE))
            case EpisodeSettings(max_per_continuation=int()):
                raise UsageError(_WHOLE_SET_ONLY.format("max_per_continuation", _SAMPLE))


def first_fingerprints(block: Episodes) -> tuple[dict[bytes, int], dict[int, str]]:
    """The first turn with each fingerprint, and the source of each turn that repeats one."""
    require_streamable([block.origin, block.settings])
    if block.per_conversation("validation").any():
        raise UsageError(_WHOLE_SET_ONLY.format("a validation split", _LEAK))
    firsts: dict[bytes, int] = {}
    turns = block.turns_with(Outcome.KEPT)
    prints = zip(turns.tolist(), _packed(block, turns), strict=True)
    return firsts, {turn: block.source for turn, each in prints if firsts.setdefault(each, turn) != turn}


def without_duplicates(block: Episodes, duplicate_of: Mapping[int, str]) -> Episodes:
    """`duplicate_of` has the source in which each duplicate turn was seen before."""
    outcomes = block.per_turn("outcome").copy()
    outcomes[list(duplicate_of)] = Outcome.DUPLICATE
    named = [
        duplicate_of.get(turn, before) for turn, before in enumerate(block.turns["duplicate_of"].to_pylist())
    ]
    return block.with_outcomes(outcomes, pa.array(named, LABEL))


def _packed(block: Episodes, turns: np.ndarray) -> Iterator[bytes]:
    halves = np.stack([block.per_turn(name)[turns] for name in ("key", "check")], axis=1).astype("<u8")
    return (each.tobytes() for each in halves)
