"""Hash partitions, and the routes by which records reach them in a shuffle.

If every block sent a piece to every partition, the pieces would grow with the square of the data. So no
sender makes more than about FAN_OUT of them. One that has more destinations hands its records to relays.
A relay serves one in FAN_OUT of the destinations for FAN_OUT of the senders, so it holds about as much as
one sender does, and it passes that on by the same rule. No route needs to know the size of the job.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.core import tuning
from turnmill.core.arrays import Hashes, Ints, Records, changes, run_offsets, runs_of, split_by
from turnmill.core.blocks import stacked

# The last relay delivers to all its destinations. Those outnumber FAN_OUT only beyond FAN_OUT ** 3 in all.
RELAY_LEVELS = 2


def partitions_of(hashes: Hashes, partitions: int) -> NDArray[Any]:
    """An even spread. The numbers get the smallest type, since NumPy sorts up to 16 bits in linear time."""
    return (((hashes >> 32) * np.uint64(partitions)) >> 32).astype(np.min_scalar_type(partitions))


def partition_count(keys: int) -> int:
    """Partitions fit a processor's cache while there are few, and a worker's memory when there are many."""
    return max(min(keys // tuning.PARTITION_KEYS, 32), keys // 2_000_000) + 1


class Parcel(NamedTuple):
    """What one sender has for its destinations, which are partitions or blocks."""

    records: Records | pa.Table
    to: NDArray[Any]  # the number of each record's destination
    sender: int  # senders are numbered from 0, with few gaps
    channel: str = ""  # each channel has its own destinations, and its tables never mix with another's

    @classmethod
    def joined(cls, parcels: Sequence["Parcel"]) -> "Parcel":
        """The parcels that meet at one relay. Their senders share all later relays, so one stands for all."""
        parts = [each.records for each in parcels]
        is_table = isinstance(parts[0], pa.Table)
        records = stacked(parts) if is_table else np.concatenate(parts, dtype=parts[0].dtype)
        return parcels[0]._replace(records=records, to=np.concatenate([each.to for each in parcels]))

    def take(self, chosen: Ints) -> "Parcel":
        return self._replace(records=self.records.take(chosen), to=self.to[chosen])

    def by_destination(self) -> Iterator[tuple[int, Any]]:
        is_sorted = (self.to[1:] >= self.to[:-1]).all()
        return (runs_of if is_sorted else split_by)(self.records, self.to)


class Relay(NamedTuple):
    """A stop on the way, for the destinations with one remainder and the senders of one lane."""

    level: int
    remainder: int
    lane: int


def route(parcel: Parcel, level: int = 0) -> tuple[Parcel, list[tuple[Relay, Parcel]]]:
    """What a sender, or a relay of this level, delivers itself, and what it hands to each next relay.

    A destination with a large share is always served directly, so that it cannot overload a relay.
    """
    fan_out = tuning.FAN_OUT
    if level == RELAY_LEVELS or parcel.to.max(initial=0) < fan_out:
        return parcel, []
    order = np.argsort(parcel.to, kind="stable")
    sizes = np.diff(run_offsets(changes(parcel.to[order])))
    if len(sizes) <= fan_out:
        return parcel.take(order), []
    is_direct = np.repeat(sizes * fan_out > len(order), sizes)
    relayed, span = order[~is_direct], fan_out ** (level + 1)
    remainders = (parcel.to[relayed].astype(np.int64) % span).astype(np.min_scalar_type(span))
    return parcel.take(order[is_direct]), [
        (Relay(level + 1, remainder, parcel.sender // span), parcel.take(chosen))
        for remainder, chosen in split_by(relayed, remainders)
    ]
