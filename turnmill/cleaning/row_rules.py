"""Which of a conversation's ordered rows count: not the repeated, the late, or those that cannot be used."""

from collections import Counter
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from turnmill.config import Source
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    changes,
    has_twin,
    offsets_of,
    owners,
    run_any,
    run_offsets,
    run_sums,
    values,
)
from turnmill.core.blocks import DAY_LENGTH, Role, label_codes
from turnmill.core.errors import ShardError
from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import Count, Ledger, Reject
from turnmill.core.limits import MAX_UTTERANCES, REJECT_CHARACTERS
from turnmill.core.originals import original_ids
from turnmill.core.terminal import excerpt
from turnmill.reading.layouts.order import may_pass_midnight
from turnmill.reading.problems import Reason


class RowStatus(IntEnum):
    ACCEPTED = 0
    REPEATED = 1
    LATE = 2
    SURPLUS = 3
    BESIDE_MEDIA = 4
    OVERNIGHT = 5


# A column of the rows that take their place however late they come. Those of format 1 lack it.
MAY_BE_LATE = "may_be_late"

_SORTED_BY = ["identity", "order", "order_fraction", "commit", "arrival"]
_TOO_MANY = f"more than {MAX_UTTERANCES:,} utterances, the limit for one conversation"
_OVERNIGHT = "is ordered by times without a date, and may run past midnight"
_COUNTS = {
    RowStatus.REPEATED: Count.REPEATED_ROWS,
    RowStatus.LATE: Count.LATE,
    RowStatus.SURPLUS: Count.MALFORMED,
    RowStatus.BESIDE_MEDIA: Count.MEDIA,
    RowStatus.OVERNIGHT: Count.MALFORMED,
}
_REASONS = {
    RowStatus.LATE: ("late", "it sorts before a row of its conversation that is committed already"),
    RowStatus.SURPLUS: ("too many utterances", f"its conversation has {_TOO_MANY}"),
    RowStatus.BESIDE_MEDIA: (Reason.MEDIA.value, "another row of its conversation has media"),
    RowStatus.OVERNIGHT: (
        "time without a date",
        f"its conversation {_OVERNIGHT}. Send the date with the time.",
    ),
}


class SortedRows:
    """Some of a table's stamped rows, by conversation and then in order. The table itself stays as it is."""

    def __init__(self, table: pa.Table, chosen: Ints) -> None:
        keys = table.select(_SORTED_BY).take(chosen)
        self.table = table
        self.rows: Ints = chosen[values(pc.sort_indices(keys, [(name, "ascending") for name in _SORTED_BY]))]

    def __getitem__(self, name: str) -> NDArray[Any]:
        column: NDArray[Any] = values(self.table[name].take(self.rows))
        return column

    @cached_property
    def offsets(self) -> Ints:
        return run_offsets(changes(self["identity"]))

    @cached_property
    def owner(self) -> Ints:
        return owners(self.offsets)

    def described(self, places: Ints) -> pa.Table:
        return self.table.select(["id", "shard", "record"]).take(self.rows[places])


def row_statuses(rows: SortedRows, with_media: Hashes, source: Source, is_stream: bool) -> NDArray[np.int8]:
    """The `RowStatus` of each row. A committed one keeps its own, unless media or midnight came since.

    No one conversation may stop a stream, so there the rows that would fail a run are rejected.
    """
    status = np.zeros(len(rows.rows), np.int8)
    status[_is_too_late(rows)] = RowStatus.LATE
    status[_repeats(rows, source)] = RowStatus.REPEATED
    status[_restated_prompts(rows)] = RowStatus.REPEATED
    if len(with_media):
        has_media = np.isin(rows["identity"], with_media)
        status[has_media & (status == RowStatus.ACCEPTED)] = RowStatus.BESIDE_MEDIA
    overnight = _overnight(rows, np.isin(status, (RowStatus.ACCEPTED, RowStatus.LATE)))
    if len(overnight) and not is_stream:
        _refuse_midnight(rows, overnight)
    status[overnight] = RowStatus.OVERNIGHT
    surplus = _past_limit(rows, status == RowStatus.ACCEPTED)
    if len(surplus) and not is_stream:
        (row,) = rows.described(surplus[:1]).to_pylist()
        problem = f"conversation {excerpt(row['id'], 60)!r} has {_TOO_MANY}. Check `fields.id`."
        raise ShardError(row["shard"], problem)
    status[surplus] = RowStatus.SURPLUS
    return status


def ledger_of_dropped(dropped: pa.Table) -> Ledger:
    """The ledger of rows that the reader counted as used, and whose `status` says otherwise."""
    # The record of an exchange gave several rows, and is counted by its reply.
    dropped = dropped.filter(~_of_exchanges(dropped, Role.SYSTEM, Role.USER))
    status = values(dropped["status"])
    listed = dropped.filter(status != RowStatus.REPEATED)
    rows = listed.select(["shard", "record", "status", "text", "id"]).to_pydict().values()
    rejects = [
        Reject(shard, line, *_REASONS[why], text[:REJECT_CHARACTERS], own_id, original_id=original)
        for shard, line, why, text, own_id, original in zip(*rows, original_ids(listed), strict=True)
    ]
    counts: Counter[Count] = Counter()
    for each, count in _COUNTS.items():
        counts[count] += int(np.count_nonzero(status == each))
    return Ledger().plus({**counts, Count.RECORDS_USED: -len(dropped)}, rejects)


def count_of_row_reject(reject: Reject) -> Count | None:
    """The count that includes a reject, if the reject is one that `ledger_of_dropped` gives."""
    given = (status for status, why in _REASONS.items() if why == (reject.reason, reject.detail))
    return next((_COUNTS[status] for status in given), None)


def _is_too_late(rows: SortedRows) -> Flags:
    # Offsetting each conversation keeps the running minimum from crossing into the one before.
    commits = rows["commit"]
    stamped = rows.owner * (commits.max() + 1) + commits
    late: Flags = np.minimum.accumulate(stamped[::-1])[::-1] < stamped
    if MAY_BE_LATE in rows.table.column_names:
        late &= values(rows.table[MAY_BE_LATE].take(rows.rows).is_null())
    return late


def _repeats(rows: SortedRows, source: Source) -> Ints:
    """The rows that equal an earlier one. Only rows with one id and one order can."""
    opens = changes(rows.owner, rows["order"], rows["order_fraction"])
    tied = np.flatnonzero(has_twin(opens))
    if not len(tied):
        return tied
    group, digest = np.cumsum(opens, dtype=np.int64)[tied], rows["row_digest"][tied]
    if source.on_clash == "fail":
        _refuse_clashes(rows.described(tied), group, digest)
    by_digest = np.lexsort((digest, group))
    repeats: Ints = tied[by_digest][~changes(group[by_digest], digest[by_digest])]
    return repeats


def _of_exchanges(table: pa.Table, *roles: Role) -> Flags:
    """The rows of these roles that came from a record with both prompt and reply, and so name no speaker."""
    found: Flags = np.isin(values(table["role"]), roles) & values(table["speaker"].is_null())
    return found


def _restated_prompts(rows: SortedRows) -> Ints:
    """The system prompts that only repeat the one before, as each exchange of a session may."""
    places = np.flatnonzero(_of_exchanges(rows.table, Role.SYSTEM)[rows.rows])
    if not len(places):
        return places
    return places[~changes(rows.owner[places], text_digests(rows.table["text"].take(rows.rows[places])))]


def _refuse_clashes(tied: pa.Table, group: Ints, digest: Hashes) -> None:
    """Refuse rows of one id and order that differ between shards. Within one shard, they may differ."""
    in_all = _most_distinct(group, np.zeros_like(group), digest)
    clashing = np.unique(group)[in_all > _most_distinct(group, label_codes(tied["shard"])[0], digest)]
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


def _most_distinct(group: Ints, shard: NDArray[Any], digest: Hashes) -> Ints:
    """For each group, the most distinct digests that any one shard has."""
    order = np.lexsort((digest, shard, group))
    group, shard, digest = group[order], shard[order], digest[order]
    offsets = run_offsets(changes(group, shard))
    distinct = run_sums(changes(group, shard, digest), offsets)
    return np.maximum.reduceat(distinct, np.flatnonzero(changes(group[offsets[:-1]])))


def _overnight(rows: SortedRows, judged: Flags) -> Ints:
    """The judged rows of conversations that may pass midnight, in the order of their arrival."""
    if DAY_LENGTH not in rows.table.column_names:
        return np.zeros(0, np.int64)
    heads, order, commits = rows.offsets[:-1], rows["order"], rows["commit"]
    # Older datasets store rows without the column, for which the conversation's other rows answer.
    day = np.maximum.reduceat(values(rows.table[DAY_LENGTH].take(rows.rows).fill_null(0)), heads)
    span = order[rows.offsets[1:] - 1] - order[heads]
    has_grown = run_any(judged & (commits == commits.max()), rows.offsets)
    # What spans more than a day is minutes and seconds.
    places = np.flatnonzero(judged & (has_grown & (span > day // 2) & (span < day))[rows.owner])
    places = places[np.lexsort((rows["arrival"][places], commits[places]))]
    owner, commits = rows.owner[places], commits[places]
    hours, found = 24 * order[places] / day[owner], np.zeros(len(heads), np.bool_)
    # Commit by commit, so that a row which fills the gap does not bring back those that were rejected.
    for commit in np.unique(commits):
        so_far = (commits <= commit) & np.isin(owner, owner[commits == commit])
        found[owner[so_far][may_pass_midnight(hours[so_far], owner[so_far])]] = True
    overnight: Ints = places[found[owner]]
    return overnight


def _refuse_midnight(rows: SortedRows, overnight: Ints) -> None:
    """Stop the run, and blame the last of these rows to arrive, whose shard is not committed yet."""
    (row,) = rows.described(overnight[-1:]).to_pylist()
    raise ShardError(
        row["shard"],
        f"conversation {excerpt(row['id'], 60)!r}, at record {row['record']}, {_OVERNIGHT}. Add a `date` "
        "column, or set `fields.order: []` to keep the order of each file. If some of its rows are "
        "committed, run with --overwrite after that.",
    )


def _past_limit(rows: SortedRows, accepted: Flags) -> Ints:
    before = offsets_of(accepted)
    return np.flatnonzero(accepted & (before[:-1] - before[rows.offsets[:-1]][rows.owner] >= MAX_UTTERANCES))
