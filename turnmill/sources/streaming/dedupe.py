"""Dedupe where an episode, once passed on, cannot be taken back."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings, Source, SplitSettings
from turnmill.core.blocks import LABEL
from turnmill.core.errors import UsageError
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome

_WHOLE_SET_ONLY = (
    "DedupeEpisodes cannot honour {} in a stream, because {}. Leave it out, or land the messages with "
    "LandMessages and let `turnmill watch` commit them."
)
_LEAK = "a validation episode that later turns up in training could not be taken back"
_SAMPLE = "the sample is drawn from the whole set"


def require_streamable(settings: Iterable[object]) -> None:
    """Refuse the settings that need to see later episodes before they let one through."""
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


def fingerprints(block: Episodes) -> tuple[dict[bytes, int], dict[int, str]]:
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
