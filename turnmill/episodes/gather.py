"""Gathering ordered rows into conversations, across shards and across commits.

Rows travel twice. They meet the other rows of their conversation, where `reconcile_rows` puts them in
order. Then they go to the block that held its first new row, so that conversations keep reading order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changes,
    has_twin,
    offsets_of,
    owners,
    run_offsets,
    run_sums,
    runs_of,
    values,
)
from turnmill.blocks import (
    CONVERSATION_SCHEMA,
    FIELD_PREFIX,
    TURN_SCHEMA,
    Block,
    Conversations,
    Earlier,
    Kind,
    Place,
    Rows,
    label_codes,
    labels,
    table_of,
    with_columns,
)
from turnmill.config import Source
from turnmill.episodes.block import Episodes, Fate
from turnmill.episodes.fingerprints import combine, text_digests
from turnmill.errors import ShardError
from turnmill.ledger import Count, Ledger, Reject
from turnmill.reading.limits import MAX_UTTERANCES, REJECT_CHARACTERS
from turnmill.terminal import excerpt

# What earlier commits decided about a conversation.
HISTORY = np.dtype([("identity", "<u8"), ("validation", "?"), ("earlier", "i1")])

# A row's `arrival` packs its part, its block and its row, which orders the rows of one commit.
_ROW_BITS, _BLOCK_BITS = 24, 16


class _Status(IntEnum):
    ACCEPTED = 0
    REPEATED = 1
    LATE = 2
    SURPLUS = 3


_SORTED_BY = ["identity", "order", "order_fraction", "commit", "arrival"]
_TOO_MANY = f"more than {MAX_UTTERANCES:,} utterances, the limit for one conversation"
_REASONS = {
    _Status.LATE: ("late", "it sorts before a row of its conversation that is committed already"),
    _Status.SURPLUS: ("too many utterances", f"its conversation has {_TOO_MANY}"),
}


@dataclass(frozen=True)
class Contribution(Block):
    """Stamped rows of one source, or HISTORY rows, on their way to their conversations' buckets."""

    source: str
    buckets: int
    rows: pa.Table | Records


def gather_buckets(row_bytes: int) -> int:
    return max(min(row_bytes // (8 << 20), 32), row_bytes // (64 << 20)) + 1


def stamp_rows(rows: Rows, source: Source, commit: int) -> pa.Table:
    """The rows, with when each arrived."""
    table = rows.table
    first = ((rows.place.part << _BLOCK_BITS) + rows.place.block) << _ROW_BITS
    identity = values(table["identity"])
    if source.on_clash == "separate":
        identity = combine(identity, text_digests(table["shard"]))
    return with_columns(
        table, identity=identity, commit=np.full(len(table), commit), arrival=first + np.arange(len(table))
    )


def history_of(block: Episodes) -> Records:
    """A HISTORY row for each of a committed block's conversations that was gathered from rows."""
    history = np.zeros(len(block), HISTORY)
    history["identity"] = block.per_conversation("identity")
    history["validation"] = block.per_conversation("validation")
    history["earlier"] = Earlier.ADMITTED
    history["earlier"][block.owns(Fate.KEPT) & ~history["validation"]] = Earlier.TRAINED_ON
    history["earlier"][block.owns(Fate.OVER_BUDGET)] = Earlier.OVER_BUDGET
    gathered: Records = history[values(block.conversations["identity"].is_valid())]
    return gathered


def reconcile_rows(
    rows: pa.Table, history: Records, source: Source, commit: int
) -> Iterator[tuple[int, pa.Table]]:
    """Order the conversations that have new rows, and give each to the block where it first appears.

    `rows` holds every stamped row of its conversations, from this commit and from earlier ones.
    """
    key = {name: values(rows[name]) for name in _SORTED_BY}
    is_new = key["commit"] == commit
    wanted = (
        np.arange(len(rows))
        if is_new.all()
        else np.flatnonzero(np.isin(key["identity"], key["identity"][is_new]))
    )
    if not len(wanted):
        return
    order = wanted[
        values(
            pc.sort_indices(
                rows.select(_SORTED_BY).take(wanted), [(name, "ascending") for name in _SORTED_BY]
            )
        )
    ]
    key = {name: column[order] for name, column in key.items()}
    is_new, conversations = is_new[order], run_offsets(changes(key["identity"]))
    owner = owners(conversations)

    repeated = _repeats(rows, order, key, source)
    late = _sorts_before_earlier_commit(owner, key["commit"])
    status = np.select([repeated, late], [_Status.REPEATED, _Status.LATE], _Status.ACCEPTED).astype(np.int8)
    if len(surplus := _past_limit(status == _Status.ACCEPTED, conversations, owner)):
        if not source.pubsub:  # no conversation may stop a stream
            (row,) = rows.select(["shard", "id"]).take(order[surplus[:1]]).to_pylist()
            raise ShardError(
                row["shard"],
                f"conversation {excerpt(row['id'] or '', 60)!r} has {_TOO_MANY}. Check `fields.id`.",
            )
        status[surplus] = _Status.SURPLUS
    home = np.minimum.reduceat(np.where(is_new, key["arrival"], np.iinfo(np.int64).max), conversations[:-1])[
        owner
    ]
    validation, earlier = (column[owner] for column in _recall(history, key["identity"][conversations[:-1]]))

    sent = np.flatnonzero(is_new | (status == _Status.ACCEPTED))
    sent = sent[np.argsort(home[sent], kind="stable")]
    known = earlier[sent] != Earlier.UNSEEN
    table = with_columns(
        rows.drop_columns(["order", "order_fraction", "row_digest", "commit"]).take(order[sent]),
        committed=known & ~is_new[sent],
        status=status[sent],
        home=home[sent],
        validation=pa.array(validation[sent], mask=~known),
        earlier=earlier[sent],
    )
    yield from runs_of(table, home[sent] >> _ROW_BITS)


def assemble_conversations(home_block: int, rows: pa.Table, source: Source) -> Conversations:
    """The block of the conversations that `reconcile_rows` gave to one home."""
    order = np.argsort(values(rows["home"]), kind="stable")
    accepted = values(rows["status"])[order] == _Status.ACCEPTED
    ledger = _account_for(rows.take(order[~accepted]))

    # A conversation that got only repeated or late rows has nothing new.
    order = order[accepted]
    offsets = run_offsets(changes(values(rows["home"])[order]))
    grown = run_sums(~values(rows["committed"])[order], offsets) > 0
    rows, sizes = rows.take(order[grown[owners(offsets)]]), np.diff(offsets)[grown]

    heads = rows.select(["id", "shard", "record", "identity", "validation", "earlier"]).take(
        np.cumsum(sizes) - sizes
    )
    columns = {name: heads[name] for name in heads.column_names} | {
        "source": labels(np.zeros(len(sizes)), [source.name]),
        "kind": np.full(len(sizes), Kind.DIALOGUE, np.int8),
        "size": sizes.astype(np.int32),
    }
    fields = [name for name in rows.column_names if name.startswith(FIELD_PREFIX)]
    return Conversations(
        table_of(CONVERSATION_SCHEMA, columns, len(sizes)),
        rows.select([*TURN_SCHEMA.names, *fields]),
        source.name,
        ledger,
        Place(*divmod(home_block, 1 << _BLOCK_BITS)),
        source,
    )


def _repeats(rows: pa.Table, order: Ints, key: dict[str, NDArray[Any]], source: Source) -> Flags:
    """The rows that equal an earlier one. Only rows with one id and one order can."""
    opens = changes(key["identity"], key["order"], key["order_fraction"])
    tied = np.flatnonzero(has_twin(opens))
    group, digest = np.cumsum(opens, dtype=np.int64)[tied], values(rows["row_digest"])[order[tied]]
    by_digest = np.lexsort((digest, group))
    repeated = np.zeros(len(order), np.bool_)
    repeated[tied[by_digest]] = ~changes(group[by_digest], digest[by_digest])
    if source.on_clash == "fail" and len(tied):
        _refuse_clashes(rows.select(["id", "shard", "record"]).take(order[tied]), group, digest)
    return repeated


def _refuse_clashes(tied: pa.Table, group: Ints, digest: Hashes) -> None:
    """Rows may tie within a shard, and other shards may repeat them. Anything else is ambiguous."""
    rows = pa.table({"group": group, "shard": label_codes(tied["shard"])[0], "digest": digest})
    count = [("digest", "count_distinct")]
    in_all = rows.group_by("group", use_threads=False).aggregate(count).sort_by("group")
    in_each = rows.group_by(["group", "shard"], use_threads=False).aggregate(count)
    most = (
        in_each.group_by("group", use_threads=False)
        .aggregate([("digest_count_distinct", "max")])
        .sort_by("group")
    )
    clashing = values(in_all["group"])[
        values(in_all["digest_count_distinct"]) > values(most["digest_count_distinct_max"])
    ]
    if not len(clashing):
        return
    first, *others = tied.filter(group == clashing[0]).to_pylist()
    last = next(row for row in reversed(others) if row["shard"] != first["shard"])
    raise ShardError(
        last["shard"],
        f"record {last['record']} has the same id ({excerpt(last['id'], 60)}) and order as record "
        f"{first['record']} of {first['shard']}, but differs from it. If each file numbers its own "
        "conversations, set the source's `on_clash: separate`, or add a field to `fields.id`. If both rows "
        "belong to one conversation, set `on_clash: keep_both`.",
    )


def _past_limit(accepted: Flags, conversations: Ints, owner: Ints) -> Ints:
    before = offsets_of(accepted)
    return np.flatnonzero(accepted & (before[:-1] - before[conversations[:-1]][owner] >= MAX_UTTERANCES))


def _sorts_before_earlier_commit(owner: Ints, commit: Ints) -> Flags:
    # Offsetting each conversation keeps the running minimum from crossing into the one before.
    stamped = owner * (commit.max() + 1) + commit
    late: Flags = np.minimum.accumulate(stamped[::-1])[::-1] < stamped
    return late


def _recall(history: Records, identities: Hashes) -> tuple[Flags, NDArray[Any]]:
    """The split of each conversation, and the most that earlier commits made of it."""
    history = np.sort(np.append(history, np.zeros(1, HISTORY)), order=["identity", "earlier"])
    found = history[np.searchsorted(history["identity"], identities, "right") - 1]
    return found["validation"], np.where(
        found["identity"] == identities, found["earlier"], np.int8(Earlier.UNSEEN)
    )


def _account_for(dropped: pa.Table) -> Ledger:
    status = values(dropped["status"])
    listed = dropped.select(["shard", "record", "text", "id", "status"]).filter(status != _Status.REPEATED)
    rejects = [
        Reject(
            row["shard"], row["record"], *_REASONS[row["status"]], row["text"][:REJECT_CHARACTERS], row["id"]
        )
        for row in listed.to_pylist()
    ]
    tally = np.bincount(status, minlength=len(_Status))
    counts = {
        Count.LATE: tally[_Status.LATE],
        Count.REPEATED_ROWS: tally[_Status.REPEATED],
        Count.MALFORMED: tally[_Status.SURPLUS],
        Count.RECORDS_USED: -len(dropped),
    }
    return Ledger().plus(counts, rejects)
