"""Counts the elements of each shuffle, for catalogs far larger than one machine could build.

Keys are spread evenly, so one sender and one relay of each level stand for all. Their parcels have the full
size, and go through the job's own functions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table

from turnmill.cleaning.gather import gather_partitions
from turnmill.core import tuning
from turnmill.core.partitions import RELAY_LEVELS, Parcel, partition_count, route
from turnmill.dedupe.similarity import LEAK_THRESHOLD, band_count

SIZES = {"100 GB": 10**11, "1 TB": 10**12, "10 TB": 10**13}
# As in the corpus of docs/performance.md.
TURN_BYTES, CONVERSATION_BYTES = 100, 1850
# The share of keys that have a twin.
MATCHED = 0.05


class Shuffle(NamedTuple):
    name: str
    senders: int
    records: int  # of each sender
    destinations: np.ndarray


class Count(NamedTuple):
    elements: int
    unrelayed: int  # if each sender sent straight to each destination
    relay_records: int  # the most that a relay of any level holds


def shuffles(size: int) -> Iterator[Shuffle]:
    """Those of a first commit of this many bytes of logs."""
    blocks, turns = size // tuning.PART_BYTES, size // TURN_BYTES
    conversations = size // CONVERSATION_BYTES
    bands = conversations * band_count(LEAK_THRESHOLD)
    numbers = np.arange(blocks)
    for out, back, records, partitions, share, homes in (
        ("Duplicates, quotas or pool: keys", "  drops", turns, partition_count(turns), MATCHED, numbers),
        ("Near-duplicates: bands", "  candidates", bands, partition_count(2 * bands), MATCHED, numbers),
        ("Gathering: identities", "  homes", conversations, gather_partitions(size), 1, numbers),
    ):
        yield Shuffle(out, blocks, records // blocks, np.arange(partitions))
        yield Shuffle(back, partitions, int(records * share) // partitions, homes)
    yield Shuffle("Gathering: rows, if they are in no order", blocks, turns // blocks, numbers << 16)
    asked = int(conversations * MATCHED) // blocks
    yield Shuffle("Near-duplicates: requests or shingles", blocks, asked, numbers)


def count(shuffle: Shuffle) -> Count:
    rng, (_, senders, records, destinations) = np.random.default_rng(0), shuffle
    holders, held, elements, relay_records = senders, records, 0, 0
    unrelayed = senders * len(np.unique(rng.choice(destinations, records)))
    for level in range(RELAY_LEVELS + 1):
        to = rng.choice(destinations, held)
        direct, relayed = route(Parcel(to, to, senders - 1), level)
        # On a distributed runner, a piece for its destination still passes through the levels that are left.
        elements += holders * (len(np.unique(direct.to)) * (RELAY_LEVELS + 1 - level) + len(relayed))
        if not relayed:
            break
        # The last sender is in the last lane. Follow one of its relays, with all that this one serves.
        relay, span = relayed[0][0], tuning.FAN_OUT ** (level + 1)
        passed_on = holders * (held - len(direct.to))
        holders = len(np.unique(shuffle.destinations % span)) * (relay.lane + 1)
        held, destinations = passed_on // holders + 1, destinations[destinations % span == relay.remainder]
        relay_records = max(relay_records, held)
    return Count(elements, unrelayed, relay_records)


def print_counts() -> None:
    table = Table("", *SIZES, title="Millions of elements (and without relays)")
    for each in zip(*map(shuffles, SIZES.values()), strict=True):
        counts = (f"{one.elements / 1e6:,.1f} ({one.unrelayed / 1e6:,.0f})" for one in map(count, each))
        table.add_row(each[0].name, *counts)
    Console(width=130).print(table)


if __name__ == "__main__":
    print_counts()
