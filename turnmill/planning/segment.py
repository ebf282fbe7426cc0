"""The numbers that fix the order of a run of steps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

import msgspec

from turnmill.core.errors import UsageError
from turnmill.planning.rows import Runs

if TYPE_CHECKING:  # a trainer needs plans, but not the config's dependencies
    from turnmill.config import BatchSettings

# A shuffle's tables grow with the square root of its size, and take 24 MB here.
MAX_SLOTS = 10**12
# The last two batches of a pass are held in memory.
MAX_BATCH_SIZE = 10**7
# Counts of steps and showings are 64-bit integers.
MAX_SHOWINGS = 10**18
# Planning a top-up takes about 100 bytes for each row of the dataset.
MAX_TOPPED_UP = 10**8

Owner = TypeVar("Owner")


class Share(msgspec.Struct, frozen=True):
    """One source's part of a pass. `ranges` are the (start, stop) runs of its rows, ascending."""

    repeat: float
    ranges: Runs

    def __post_init__(self) -> None:
        if not 0 < self.repeat * self.episodes <= MAX_SLOTS:
            raise UsageError(
                f"repeat is {self.repeat} for a source of {self.episodes:,} episodes. "
                f"Their product must be above 0 and at most {MAX_SLOTS:,}."
            )

    @property
    def episodes(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def slots(self) -> int:
        return max(1, round(self.repeat * self.episodes))


class TopUp(msgspec.Struct, frozen=True):
    """What a segment has in place of whole passes, where it shows only what rows lack. See `top_ups`."""

    slots: int
    basis: str  # a checksum of the ordinary segment that it stands for
    checksum: str  # of the stored list of its rows
    size: int  # of that file


class Segment(msgspec.Struct, frozen=True, cache_hash=True):
    """Whole epochs over rows 0 to `episodes` - 1. `shares` is empty when every repeat is 1.

    Those are places among the rows that still held an episode after the commit `as_of`, which is the last
    one that retired any.
    """

    first_step: int
    episodes: int
    batch_size: int
    epochs: int
    passes_per_epoch: int
    seed: int
    shares: tuple[Share, ...] = ()
    as_of: int = 0
    top_up: TopUp | None = None

    def __post_init__(self) -> None:
        if self.episodes < 1:
            raise UsageError("There are no training episodes to make batches from. At least one is needed.")
        for name in ("batch_size", "epochs", "passes_per_epoch"):
            if getattr(self, name) < 1:
                raise UsageError(f"{name} is {getattr(self, name)}. It must be at least 1.")
        if self.first_step < 0:
            raise UsageError(f"A plan cannot go on from step {self.first_step}. Steps count from 0.")
        runs = sorted(run for share in self.shares for run in share.ranges)
        if runs and [0, *(stop for _, stop in runs)] != [*(start for start, _ in runs), self.episodes]:
            raise UsageError(f"The shares must hold each episode id from 0 to {self.episodes - 1} once.")
        if self.batch_size > MAX_BATCH_SIZE:
            raise UsageError(f"The batch size is {self.batch_size:,}. It can be at most {MAX_BATCH_SIZE:,}.")
        if max(self.episodes, self.slots) > MAX_SLOTS:
            raise UsageError(f"A pass can hold at most {MAX_SLOTS:,} episodes. Use fewer, or lower repeat.")
        if self.steps * self.batch_size > MAX_SHOWINGS:
            raise UsageError(f"A plan can show at most {MAX_SHOWINGS:,} episodes. Lower batches.epochs.")

    @property
    def slots(self) -> int:
        """The showings in a pass, without padding."""
        if self.top_up:
            return self.top_up.slots
        return sum(share.slots for share in self.shares) or self.episodes

    @property
    def steps_per_pass(self) -> int:
        return -(-self.slots // self.batch_size)

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_per_pass * self.passes_per_epoch

    @property
    def steps(self) -> int:
        """The steps of all its epochs. A later segment of a plan may cut it short."""
        return self.steps_per_epoch * self.epochs

    def rank_size(self, rank: int, world_size: int) -> int:
        """How many slots of a step each rank takes."""
        if world_size < 1:
            raise UsageError(f"The world size is {world_size}. It must be at least 1.")
        if not 0 <= rank < world_size:
            raise UsageError(f"Rank {rank} is not in a world of {world_size}. Choose 0 to {world_size - 1}.")
        if self.batch_size % world_size:
            raise UsageError(
                f"A world size of {world_size} does not divide the batch size of {self.batch_size}. "
                "Change the world size, or set batches.size to a multiple of it."
            )
        return self.batch_size // world_size


class ShareChanges(msgspec.Struct, frozen=True):
    """A segment's shares, stored as their difference from those of the segment before it.

    Sources that grow side by side gain runs of rows with each commit. If every segment of a continued plan
    listed them all, the plan would grow with the square of its segments.
    """

    repeats: tuple[float, ...]
    runs: int  # how many there are, of all the shares together
    changed: tuple[tuple[int, int, int], ...]  # the index, share and size of each run that is new or differs

    @classmethod
    def between(cls, before: Segment, after: Segment) -> Self:
        old, new = dict(enumerate(_runs(before))), _runs(after)
        changed = tuple((index, *run) for index, run in enumerate(new) if old.get(index) != run)
        return cls(tuple(share.repeat for share in after.shares), len(new), changed)

    def shares_after(self, before: Segment) -> tuple[Share, ...]:
        runs = dict(enumerate(_runs(before))) | {index: (share, size) for index, share, size in self.changed}
        ranges = _ranges(runs[index] for index in range(self.runs))
        return tuple(Share(repeat, ranges[number]) for number, repeat in enumerate(self.repeats))


def _runs(segment: Segment) -> list[tuple[int, int]]:
    """The number of its share and the size of each run of rows, in order."""
    runs = sorted((*run, number) for number, share in enumerate(segment.shares) for run in share.ranges)
    return [(number, stop - start) for start, stop, number in runs]


def _ranges(runs: Iterable[tuple[Owner, int]]) -> dict[Owner, Runs]:
    """Where each owner's rows lie, given the owner and the size of each run in order."""
    ranges: dict[Owner, list[tuple[int, int]]] = {}
    stop = 0
    for owner, size in runs:
        if size:
            own = ranges.setdefault(owner, [])
            # Joining neighbours keeps the plan's id the same however the episodes are cut into files.
            start = own.pop()[0] if own and own[-1][1] == stop else stop
            stop += size
            own.append((start, stop))
    return {owner: tuple(own) for owner, own in ranges.items()}


def segment_for(
    settings: "BatchSettings",
    runs: Sequence[tuple[str, int]],
    repeats: Mapping[str, float],
    first_step: int = 0,
    as_of: int = 0,
) -> Segment:
    """The segment over (source name, count of rows) runs in order. A source not in `repeats` has 1."""
    shares = tuple(Share(float(repeats.get(name, 1)), own) for name, own in _ranges(runs).items())
    episodes = sum(count for _, count in runs)
    if all(share.repeat == 1 for share in shares):
        shares = ()
    order = settings.size, settings.epochs, settings.passes_per_epoch, settings.seed
    return Segment(first_step, episodes, *order, shares, as_of)
