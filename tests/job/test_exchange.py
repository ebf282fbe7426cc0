"""Records reach their destinations through relays, in a number of pieces that grows with the data."""

import random
from collections import defaultdict

import numpy as np
import pytest

from benchmarks import shuffle
from tests.building import build, snapshot, write_rows
from tests.overlap import brute
from turnmill.cleaning.gather import RowShare
from turnmill.core import tuning
from turnmill.core.partitions import RELAY_LEVELS, Parcel, partitions_of, route


def deliver(parcels):
    """What each destination gets, the number of pieces, and the most records that a relay held."""
    received, pieces, largest = defaultdict(list), 0, 0
    for level in range(RELAY_LEVELS + 1):
        waiting = defaultdict(list)
        for parcel in parcels:
            direct, relayed = route(parcel, level)
            for destination, records in direct.by_destination():
                received[destination] += records.tolist()
                pieces += 1
            for relay, some in relayed:
                waiting[relay].append(some)
                pieces += 1
        parcels = [Parcel.joined(each) for each in waiting.values()]
        largest = max([largest, *(len(each.to) for each in parcels)])
    assert not parcels
    return received, pieces, largest


def parcels_of(to):
    numbers = np.arange(to.size).reshape(to.shape)
    return [Parcel(*own, sender) for sender, own in enumerate(zip(numbers, to, strict=True))]


@pytest.mark.parametrize("stride", [1, 1 << 16])
def test_every_record_arrives_once_and_the_simulation_counts_the_pieces(tune, stride):
    tune(FAN_OUT=5)
    destinations = np.arange(200) * stride
    to = np.random.default_rng(0).choice(destinations, (100, 1000))
    received, pieces, largest = deliver(parcels_of(to))
    expected = {each: np.flatnonzero(to == each).tolist() for each in destinations.tolist()}
    assert {each: sorted(records) for each, records in received.items()} == expected
    assert shuffle.count(shuffle.Shuffle("", 100, 1000, destinations)).elements == pieces == 1800
    assert largest < 1200


def test_a_hot_destination_overloads_no_relay(tune):
    tune(FAN_OUT=5)
    to = np.random.default_rng(0).integers(200, size=(50, 1000))
    to[:, :600] = 7
    received, _, largest = deliver(parcels_of(to))
    assert len(received[7]) > 30_000
    assert largest < 1000


@pytest.mark.parametrize("size", shuffle.SIZES)
def test_elements_grow_with_the_data(size):
    blocks = shuffle.SIZES[size] // tuning.PART_BYTES
    for each in shuffle.shuffles(shuffle.SIZES[size]):
        counted = shuffle.count(each)
        assert counted.elements < 300 * blocks, each.name
        assert counted.relay_records <= each.records + 1, each.name


def test_rows_in_order_of_time_are_sent_only_to_nearby_blocks(tmp_path, logs, tune, monkeypatch):
    tune(PART_BYTES=4000, GATHER_PARTITION_BYTES=5000)
    rows = [
        (f"c{number}", position, ("user", "assistant")[position % 2], f"Turn {position} of chat {number}")
        for number in range(100)
        for position in range(6)
    ]
    for day in range(6):
        write_rows(logs / f"{day}.csv", rows[max(day * 100 - 1, 0) : day * 100 + 99 + (day == 5)])
    homes, to_homes = [], RowShare.to_homes

    def noting(share, found):
        sent, to = to_homes(share, found)
        homes.append(len(set(to)))
        return sent, to

    monkeypatch.setattr(RowShare, "to_homes", noting)
    assert build([logs], tmp_path / "out").episodes("train") == 500
    assert (len(homes), max(homes)) == (6, 2)


def test_partitions_are_not_limited_to_sixteen_bits():
    hashes = np.array([0, 2**63, 2**64 - 1], np.uint64)
    assert partitions_of(hashes, 200_000).tolist() == [0, 100_000, 199_999]


@pytest.mark.parametrize("in_one_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_relays_change_no_byte(tmp_path, logs, tune, monkeypatch, in_one_process):
    tune(PART_BYTES=4000, PARTITION_KEYS=15, GATHER_PARTITION_BYTES=5000)
    conversations = brute.Writer("en", seed=1).conversations(50)
    rows = [
        (f"c{number}", position, *turn)
        for number, turns in enumerate(conversations + conversations[:9])
        for position, turn in enumerate(turns)
    ]
    random.Random(0).shuffle(rows)
    for day in range(12):
        write_rows(logs / f"{day}.csv", rows[day::12])
    settings = {"near_duplicates": 0.7, "split": {"validation": 0.2}, "episodes": {"max_per_continuation": 1}}
    direct = build([logs], tmp_path / "direct", **settings)
    assert min(direct.counts[name] for name in ("duplicate", "near_duplicate", "capped")) > 0

    relays = set()

    def noted_route(parcel, level):
        routed = route(parcel, level)
        relays.update((relay.level, type(parcel.records)) for relay, _ in routed[1])
        return routed

    tune(FAN_OUT=2)
    monkeypatch.setattr("turnmill.transforms._exchange.route", noted_route)
    monkeypatch.setattr("turnmill.transforms._exchange.runs_in_one_process", lambda _: in_one_process)
    relayed = build([logs], tmp_path / "relayed", **settings)
    assert len(relays) == 2 * RELAY_LEVELS  # arrays and tables went through each level
    assert (relayed.blocks, relayed.counts, relayed.plans) == (direct.blocks, direct.counts, direct.plans)
    assert snapshot(tmp_path / "relayed/episodes") == snapshot(tmp_path / "direct/episodes")
