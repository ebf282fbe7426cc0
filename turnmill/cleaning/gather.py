"""Gathering ordered rows into conversations, across shards and across commits.

A conversation's home is the block that held its first new row, so that conversations keep reading order.
The homes are found by shuffling identities alone. The rows then travel once, to their homes, where
`gather_conversations` orders them. Most logs are in order of time, so most rows stay in their own block.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.row_rules import MAY_BE_LATE, RowStatus, SortedRows, ledger_of_dropped, row_statuses
from turnmill.cleaning.turns import continues_reply, continues_turn, keep_turns, merge_speaker_turns
from turnmill.config import Source
from turnmill.core import tuning
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    in_order,
    offsets_of,
    owners,
    ranges,
    records,
    run_any,
    run_offsets,
    run_sums,
    values,
    whole,
)
from turnmill.core.blocks import (
    BLOCK_BITS,
    CONVERSATION_SCHEMA,
    FIELD_PREFIX,
    RATING,
    REJECTED,
    TURN_SCHEMA,
    Block,
    Conversations,
    Earlier,
    Kind,
    Place,
    Role,
    Rows,
    labels,
    table_of,
    with_columns,
)
from turnmill.core.fingerprints import combine, text_digests
from turnmill.core.ledger import Ledger
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.core.originals import ORIGINAL_ID, ORIGINAL_PREFIX
from turnmill.core.strings import trim
from turnmill.core.terminal import excerpt
from turnmill.reading.problems import blaming, refuse_too_many

# What earlier commits decided about a conversation. `kept_from` is the turn of its first training episode,
# and `is_alike` says that it was dropped as a near-duplicate or a near leak.
HISTORY = np.dtype(
    [("identity", "<u8"), ("validation", "?"), ("earlier", "i1"), ("kept_from", "<i4"), ("is_alike", "?")]
)

# A column that the rows of formats 1 and 2 lack. Their chat format kept a reply's text and calls apart.
_JOINS_REPLIES = "joins_replies"
# A column of the conversations: true where the stored version that one extends was made in that way.
HAS_PARTED_REPLIES = "has_parted_replies"

# A row's `arrival` packs its part, its block and its row, which orders the rows of one commit.
_ROW_BITS = 24
# The first new row of a conversation that the share with this number has rows of, or that any share has.
ARRIVAL = np.dtype([("identity", "<u8"), ("arrival", "<i8"), ("share", "<i8")])
_NO_NEW_ROW = np.iinfo(np.int64).max


@dataclass(frozen=True)
class RowShare(Block):
    """Some stamped rows of one source, or HISTORY rows, which wait to hear where their homes are."""

    source: str
    number: int  # no other share of the source has it
    partitions: int
    arrivals: Records  # an ARRIVAL for each of their conversations
    load: Callable[[], pa.Table | Records]

    @classmethod
    def of(cls, rows: Rows, source: Source, partitions: int) -> Self:
        """The share of rows that are stored nowhere, and have no earlier ones to meet."""
        stamped, number = stamp_rows(rows, source, commit=1), rows.place.number
        return cls(source.name, number, partitions, new_arrivals(stamped, number), partial(copy, stamped))

    def to_homes(self, homes: Records) -> tuple[pa.Table | Records, Ints]:
        """The rows of the conversations that `find_homes` has given a home, and the home of each."""
        rows, homes = self.load(), homes.take(np.argsort(homes["identity"]))
        identity = np.asarray(rows["identity"])
        found = homes.take(np.searchsorted(homes["identity"], identity), mode="clip")
        chosen = np.flatnonzero(found["identity"] == identity)
        chosen = chosen[np.argsort(found["arrival"][chosen] >> _ROW_BITS, kind="stable")]
        return rows.take(chosen), found["arrival"][chosen] >> _ROW_BITS


def gather_partitions(log_bytes: int) -> int:
    """For the shuffle that links rows or calls, which carries a small part of their bytes."""
    return max(min(log_bytes // tuning.GATHER_PARTITION_BYTES, 32), log_bytes // (256 << 20)) + 1


def new_arrivals(rows: pa.Table, share: int) -> Records:
    """An ARRIVAL for each conversation of this commit's stamped rows. One without an order does not count."""
    order, identity = in_order(values(rows["identity"]))
    arrival = np.where(values(rows["order"].is_valid()), values(rows["arrival"]), _NO_NEW_ROW)[order]
    heads = np.flatnonzero(changes(identity))
    return records(
        ARRIVAL, identity=identity[heads], arrival=np.minimum.reduceat(arrival, heads), share=share
    )


def earlier_arrivals(identities: Hashes, share: int) -> Records:
    """An ARRIVAL for each of these conversations, of which a share has no new row."""
    return records(ARRIVAL, identity=np.unique(identities), arrival=_NO_NEW_ROW, share=share)


def find_homes(arrivals: Records) -> Records:
    """The ARRIVALs of the conversations that have a new row, each with the first that any share has."""
    order, identity = in_order(arrivals["identity"])
    homes, offsets = arrivals.take(order), run_offsets(changes(identity))
    homes["arrival"] = np.minimum.reduceat(homes["arrival"], offsets[:-1])[owners(offsets)]
    return homes.compress(homes["arrival"] != _NO_NEW_ROW)


def identities_of(rows: pa.Table, source: Source) -> Hashes:
    """The conversation of each row. Rows that were stamped before have that as their identity already."""
    identity: Hashes = values(rows["identity"])
    if source.on_clash == "separate" and "commit" not in rows.column_names:
        return combine(identity, text_digests(rows["shard"]))
    return identity


def stamp_rows(rows: Rows, source: Source, commit: int) -> pa.Table:
    """The rows, with when each arrived."""
    table = rows.table
    first = rows.place.number << _ROW_BITS
    identity = identities_of(table, source)
    stamps = {"commit": np.full(len(table), commit), "arrival": first + np.arange(len(table))}
    flags = dict.fromkeys((MAY_BE_LATE, _JOINS_REPLIES), np.ones(len(table), np.bool_))
    return with_columns(table, identity=identity, **stamps, **flags)


def refuse_overlong(pieces: Sequence[pa.Table]) -> None:
    """Refuse a conversation of which these stamped rows alone are too many, before the rest is loaded."""
    distinct = ["identity", "order", "order_fraction", "row_digest"]
    keys = pa.concat_tables(piece.select(distinct) for piece in pieces).drop_null()
    identities = values(keys.group_by(distinct, use_threads=False).aggregate([])["identity"])
    found, counts = np.unique(identities, return_counts=True)
    if counts.max(initial=0) <= MAX_UTTERANCES:
        return
    own = (
        piece.select(["id", "shard", "commit"]).filter(values(piece["identity"]) == found[counts.argmax()])
        for piece in pieces
    )
    # The shard that is named must be one that is not committed yet.
    row = max((rows[-1:].to_pylist()[0] for rows in own if len(rows)), key=itemgetter("commit", "shard"))
    with blaming(row["shard"]):
        refuse_too_many(int(counts.max()), f"conversation {excerpt(row['id'], 60)!r}")


def gather_conversations(
    rows: pa.Table, history: Records, source: Source, commit: int, is_stream: bool = False
) -> Conversations:
    """The block of the conversations that gain rows, in the order of their first new ones.

    `rows` holds every stamped row of its conversations, from this commit and from earlier ones.
    """
    identity, has_order = values(rows["identity"]), values(rows["order"].is_valid())
    arrived = (values(rows["commit"]) == commit) & has_order
    chosen = np.flatnonzero(arrived if arrived.all() else has_order & np.isin(identity, identity[arrived]))
    if not len(chosen):
        return Conversations.empty(source=source.name, origin=source)
    ordered = SortedRows(rows, chosen)
    status = row_statuses(ordered, identity[~has_order], source, is_stream or bool(source.pubsub))
    is_new, is_accepted, heads = arrived[ordered.rows], status == RowStatus.ACCEPTED, ordered.offsets[:-1]
    arrivals = np.minimum.reduceat(np.where(is_new, ordered["arrival"], _NO_NEW_ROW), heads)
    by_arrival = np.argsort(arrivals)
    as_read = ranges(heads[by_arrival], np.diff(ordered.offsets)[by_arrival])
    dropped = as_read[(is_new & ~is_accepted)[as_read]]
    ledger = ledger_of_dropped(with_columns(rows.take(ordered.rows[dropped]), status=status[dropped]))

    # A conversation that got only repeated or late rows has nothing new.
    has_grown = run_any(is_new & is_accepted, ordered.offsets)
    kept, grown = (
        as_read[(is_accepted & has_grown[ordered.owner])[as_read]],
        by_arrival[has_grown[by_arrival]],
    )
    rows, is_old = rows.take(ordered.rows[kept]), ~is_new[kept]
    tables = _tables(rows, run_sums(is_accepted, ordered.offsets)[grown], is_old, history, source)
    place = Place(*divmod(int(arrivals.min()) >> _ROW_BITS, 1 << BLOCK_BITS))
    block = _without_split_turns(Conversations(*tables, source.name, ledger, place, source), is_old)
    extended = block.per_conversation("identity")[block.per_conversation("earlier") != Earlier.UNSEEN]
    ledger += Ledger(extended=tuple(extended.tolist())) + _recounts(block, rows, is_old)
    return replace(block, ledger=ledger)


def gather_alone(rows: Rows, source: Source) -> Conversations:
    """The conversations of rows that have no others to meet."""
    block = gather_conversations(stamp_rows(rows, source, 1), np.zeros(0, HISTORY), source, 1)
    return replace(block, ledger=rows.ledger + block.ledger)


def _tables(
    rows: pa.Table, sizes: Ints, is_old: Flags, history: Records, source: Source
) -> tuple[pa.Table, pa.Table]:
    """The conversations and the turns of accepted rows that are in order."""
    offsets, of_heads = offsets_of(sizes), {"id", ORIGINAL_ID, "shard", "record", "identity"}
    heads = rows.select([name for name in rows.column_names if name in of_heads]).take(offsets[:-1])
    states = earlier_states(history, identities := values(heads["identity"]))
    is_known = states["earlier"] != Earlier.UNSEEN
    columns = {name: heads[name] for name in heads.column_names} | {
        "source": labels(np.zeros(len(sizes)), [source.name]),
        "kind": np.full(len(sizes), Kind.DIALOGUE, np.int8),
        "size": sizes.astype(np.int32),
        "validation": pa.array(states["validation"].copy(), mask=~is_known),
        "earlier": states["earlier"].copy(),
        "kept_from": states["kept_from"].copy(),
    }
    if (is_parted := is_old & values(rows[_JOINS_REPLIES].is_null())).any():
        columns[HAS_PARTED_REPLIES] = ~run_any(is_old & ~is_parted, offsets)

    # One that was dropped for being like another may differ now, so all its episodes are made again.
    was_alike = np.isin(identities, history["identity"][history["is_alike"]])
    stands = is_known & ~(was_alike & (states["earlier"] != Earlier.TRAINED_ON))
    # A committed row that follows a new one has another context now.
    added, owner = offsets_of(~is_old), owners(offsets)
    rows = with_columns(rows, committed=stands[owner] & (added[1:] == added[offsets[owner]]))
    fields = [
        name for name in rows.column_names if name.removeprefix(ORIGINAL_PREFIX).startswith(FIELD_PREFIX)
    ]
    turns = rows.select([*TURN_SCHEMA.names, *fields, *sorted({RATING, REJECTED} & {*rows.column_names})])
    return table_of(CONVERSATION_SCHEMA, columns, len(sizes)), turns


def _without_split_turns(block: Conversations, is_old: Flags) -> Conversations:
    """The block in which no part of an old turn counts as committed, if a late row falls within that turn."""
    committed = block.per_turn("committed").copy()
    if committed[is_old].all():
        return block
    old_turns = run_offsets(~_may_continue(keep_turns(block, is_old)))
    committed[is_old] = ~run_any(~committed[is_old], old_turns)[owners(old_turns)]
    return replace(block, turns=with_columns(block.turns, committed=committed))


def _may_continue(block: Conversations) -> Flags:
    """The rows that either format may have joined to the one before, or put in its place."""
    is_result = block.per_turn("role") == Role.TOOL
    is_empty = is_result & values(pc.equal(trim(whole(block.turns["text"])), ""))
    continues = continues_reply(block) | is_empty | (is_result & ~changes(is_result))
    continues[~is_empty] |= continues_turn(keep_turns(block, ~is_empty))
    within: Flags = continues & (block.position > 0)
    return within


def _recounts(block: Conversations, rows: pa.Table, is_old: Flags) -> Ledger:
    """Takes back the counts of old rows that are judged again, and the reject of a conversation of them."""
    if not (is_old & ~block.per_turn("committed")).any():
        return Ledger()
    earlier = keep_turns(block, is_old)
    counts = merge_speaker_turns(replace(earlier, ledger=Ledger())).ledger.counts
    was_rejected = (np.diff(earlier.offsets) > 0) & (block.per_conversation("earlier") == Earlier.UNSEEN)
    heads = rows.select(["shard", "record"]).filter(is_old).take(earlier.offsets[:-1][was_rejected])
    taken_back = Ledger(retracted=tuple((head["shard"], head["record"]) for head in heads.to_pylist()))
    return taken_back.plus({name: -count for name, count in counts.items()})


def earlier_states(history: Records, identities: Hashes) -> Records:
    """For each conversation, the HISTORY row of the version that earlier commits made the most of."""
    history = np.append(history, np.zeros(1, HISTORY))
    history = history[np.lexsort((-history["kept_from"], history["earlier"], history["identity"]))]
    found: Records = history[np.searchsorted(history["identity"], identities, "right") - 1]
    found["earlier"] *= found["identity"] == identities
    return found
