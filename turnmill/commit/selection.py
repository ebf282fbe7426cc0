"""What a removal selects, among a dataset's conversations, stored rows, rejects and corrections.

Nothing here writes. `erasure` takes out what is selected.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config.private_names import is_recorded_as
from turnmill.config.source import FEEDBACK_OF
from turnmill.core.arrays import Flags, Hashes, is_among, run_any, run_sums, values
from turnmill.core.blocks import FIELD_PREFIX, Earlier, Role
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import contents_of, openings
from turnmill.core.marks import (
    chat_marks,
    field_mark,
    id_marks,
    owner_marks,
)
from turnmill.core.originals import CALL_COLUMNS, has_value, value_digest, value_digests
from turnmill.core.strings import WHITE_SPACE
from turnmill.dataset.catalog import BlockRecord, Catalog, FeedbackRecord, ShardRecord
from turnmill.dataset.chats import NO_CHATS, Chats, field_columns, find_chats, lacks_field
from turnmill.dataset.feedback import (
    has_mark,
    load_feedback,
)
from turnmill.dataset.folder import Store
from turnmill.dataset.rejects import (
    REMOVED_DETAIL,
    Line,
    RemovedRejects,
    as_reject,
    reject_owner_marks,
    scan_rejects,
)
from turnmill.dataset.scan import ScannedBlock, in_parallel, scan, scan_rows
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.sources.matching import versions_of_feedback
from turnmill.sources.shard_records import stored_shards
from turnmill.sources.tombstones import row_owner_marks

NO_HASHES: Hashes = np.zeros(0, np.uint64)
# The columns of stored feedback by which a correction is selected.
CORRECTION_COLUMNS = ("marks", "shard", "key", "correction")


@dataclass(frozen=True)
class Selector:
    """A record is selected if it has one of the `values` in its `column`, and is of the `source`."""

    column: str | None  # "id", "shard" or a field's; with none, the source alone decides
    values: tuple[str, ...] = ()
    source: str | None = None
    chats: Chats = NO_CHATS  # those that its values name, in logs of calls
    # The source and the shard's name for each version of the files of feedback that it names.
    versions: frozenset[tuple[str, str]] = frozenset()
    spares_feedback: bool = False  # it names a log, and a file of feedback has the same name

    @classmethod
    def of(
        cls, where: list[str], conversations: list[str], shards: list[str], source: str | None
    ) -> "Selector":
        kinds = [bool(each) for each in (where, conversations, shards)]
        if sum(kinds) > 1 or (where and source) or not (any(kinds) or source):
            raise UsageError(
                "Say what to remove with one of --where, --conversation, --shard and --source. "
                "--source may also narrow --conversation or --shard."
            )
        column, given = ("id", conversations) if conversations else ("shard" if shards else None, shards)
        if where:
            names, signs, given = map(list, zip(*(each.partition("=") for each in where), strict=True))
            if not all(signs) or len(set(names)) > 1:
                raise UsageError("--where takes FIELD=VALUE. Give it again for more values of that field.")
            column = FIELD_PREFIX + names[0].strip()
        if not all(each.strip(WHITE_SPACE) for each in given):
            raise UsageError("A value to remove by is empty.")
        return cls(column, tuple(each.strip(WHITE_SPACE) for each in given), source)

    @property
    def field(self) -> str | None:
        column = self.column or ""
        return column.removeprefix(FIELD_PREFIX) if column.startswith(FIELD_PREFIX) else None

    @property
    def is_by_file(self) -> bool:
        """Whether it names whole shards or a whole source, and not a person or a conversation."""
        return self.column in (None, "shard")

    @property
    def columns(self) -> tuple[str, ...]:
        if self.is_by_file:
            return ("shard",)
        return (*CALL_COLUMNS, *field_columns(self.chats.field))

    @property
    def marks(self) -> Hashes:
        """The marks by which later runs know the ids or the values that it names."""
        ids, openings, field = self.chats
        chats = chat_marks(openings, field) if field else openings  # which later calls would resend
        if self.column == "id":
            given = np.array([*map(value_digest, self.values)], np.uint64)
            return np.union1d(chats, id_marks(np.append(given, ids)))
        named = [field_mark(self.field, each) for each in self.values if self.field]
        return np.union1d(chats, np.array(named, np.uint64))

    def has_value(self, table: pa.Table) -> Flags:
        if self.column is None or self.column not in table.column_names:
            return np.full(len(table), self.column is None)
        return has_value(table, self.column, *self.values)

    def conversations(self, block: Episodes) -> Flags:
        """The turns of a joined chat have the ids and shards of their own calls, and any one selects it."""
        found = self.has_value(block.conversations) | run_any(self.has_value(block.turns), block.offsets)
        found |= self.chats.conversations(block)
        return found & has_value(block.conversations, "source", self.source) if self.source else found

    def corrections(self, feedback: pa.Table, source: str, marks: Hashes) -> Flags:
        """The corrections that have one of the sorted `marks`, or that lie in a selected shard or source."""
        chosen = has_mark(feedback, marks)
        if (
            self.is_by_file
            and self.source in (None, source, FEEDBACK_OF + source)
            and not self.spares_feedback
        ):
            has_text = values(pc.list_value_length(feedback["marks"]).fill_null(0)) > 0
            versions = (name for rated, name in self.versions if rated == source)
            chosen |= has_text & (self.has_value(feedback) | has_value(feedback, "shard", *versions))
        return chosen

    def judge(self, line: Line, removed: RemovedRejects, catalog: Catalog) -> bool | None:
        """Whether a stored reject is selected, or None if it may be and does not show it."""
        if self.source not in (None, line["source"]) or line["detail"] == REMOVED_DETAIL:
            return False
        if self.is_by_file:
            return self.column is None or line["shard"] in self.values
        reject, source = as_reject(line), catalog.sources[line["source"]]
        # Later runs have only hashes. With the values at hand, they are also sought where no key names them.
        is_unlabelled = not reject.marks if self.field else reject.conversation_id is None
        if removed.has(reject) or (is_unlabelled and self._mentions.search(reject.record)):
            return True
        may_be = removed.may_hide_value(reject, source.fields, source) or removed.quotes(
            reject, line["source"]
        )
        return None if may_be else False

    def removed_rejects(self, marks: Hashes = NO_HASHES) -> RemovedRejects:
        """For `judge`. The `marks` are those of the conversations that were selected."""
        return RemovedRejects(np.union1d(self.marks, marks), [self.field] if self.field else [])

    @cached_property
    def _mentions(self) -> re.Pattern[str]:
        """Any of the values as a whole word, as CSV or JSON may spell it. With no values, nothing matches."""
        spellings = {*self.values, *(each.replace('"', '""') for each in self.values)}
        spellings |= {
            json.dumps(each, ensure_ascii=flag)[1:-1] for each in self.values for flag in (False, True)
        }
        return re.compile(rf"(?<![\w-])(?:{'|'.join(map(re.escape, sorted(spellings))) or '(?!)'})(?![\w-])")


class Selection(NamedTuple):
    """By the number of a block or a file of rows, what goes from it."""

    selector: Selector
    conversations: dict[int, Flags]
    rows: dict[int, Flags]
    ended: Hashes  # the identities of the conversations of rows that go whole and for good
    cut: Hashes  # the identities of those that keep their rows in other shards
    # Of the `conversations`, their live episodes in `train` and `validation`, `rejects` and `corrections`.
    counts: Counter[str]


class SameText(NamedTuple):
    """A conversation that stays, though its text is much the same as what is removed."""

    conversation_id: str | None
    source: str
    shard: str
    record: int


def select_all(store: Store, catalog: Catalog, selector: Selector) -> Selection:
    """What `turnmill remove` is to take out. A value in a reject selects the reject's conversation too."""
    if selector.column == "shard":
        shards = stored_shards(store, catalog)
        # A shard may be given by its file's name, of which the dataset has a masked form.
        names = (record.name for record in shards)
        found = (name for name in names if any(is_recorded_as(each, name) for each in selector.values))
        selector = replace(selector, values=tuple(dict.fromkeys((*selector.values, *found))))
        # Each time that a file of feedback was written anew, it became another shard.
        selector = replace(selector, versions=versions_of_feedback(shards, selector.values))
        selector = replace(selector, spares_feedback=_names_a_log_too(selector, shards))
    _require_known(catalog, selector)
    removed = selector.removed_rejects()

    def is_concerned(line: Line) -> bool:
        return bool(selector.judge(line, removed, catalog)) or removed.shows_value(as_reject(line))

    rejects, owners = 0, list[int]()
    for line in scan_rejects(store, catalog.all_rejects(), choose=partial(filter, is_concerned)):
        rejects += line["detail"] != REMOVED_DETAIL  # an earlier removal may have left its id and its hashes
        if removed.shows_value(reject := as_reject(line)):
            owners += reject_owner_marks(reject, line["source"])

    def corrections_of(record: FeedbackRecord) -> int:
        table = load_feedback(store, record, CORRECTION_COLUMNS)
        return int(selector.corrections(table, record.source, removed.marks).sum())

    selection = select(store, catalog, selector, np.array(owners, np.uint64))
    corrections = sum(in_parallel(corrections_of, catalog.feedback, lambda record: record.file.size))
    selection.counts.update(rejects=rejects, corrections=corrections)
    return selection


def select(store: Store, catalog: Catalog, selector: Selector, also: Hashes = NO_HASHES) -> Selection:
    """What the selector matches, and `also` the conversations that have these identities or owner marks."""
    if selector.column != "shard" and selector.values:
        chats = find_chats(store, catalog, selector.values, selector.source, selector.field)
        selector = replace(selector, chats=chats)

    def matching_rows(number: int, table: pa.Table) -> tuple[int, Flags, Hashes]:
        record = catalog.rows[number]
        chosen = selector.has_value(table)
        if len(also):
            chosen = chosen | np.isin(row_owner_marks(table, catalog.sources[record.source].source), also)
        return number, chosen, values(table["identity"])[chosen]

    files = [number for number, each in enumerate(catalog.rows) if selector.source in (None, each.source)]
    matched = list(scan_rows(store, catalog, matching_rows, ("identity", *selector.columns), only=files))
    touched = np.unique(np.concatenate([also, *(identities for *_, identities in matched)]))
    with_steps = [name for name, record in catalog.sources.items() if record.steps]

    fields = (*(catalog.removals.fields if catalog.removals else ()), selector.field)

    def matching(each: ScannedBlock) -> tuple[int, Flags, Hashes, Counter[str]]:
        block, is_gathered = each.block, each.block.is_set("identity")
        identities = block.per_conversation("identity")
        chosen, heads = selector.conversations(block), block.conversations
        if len(also):
            marks = owner_marks(value_digests(heads, "id"), heads["source"], heads["shard"])
            chosen |= np.isin(marks, also) & lacks_field(block, *fields)
        chosen = np.where(is_gathered, is_among(identities, touched), chosen) & ~_is_erased(block)
        counts = {
            "conversations": (chosen & (block.per_conversation("earlier") == Earlier.UNSEEN)).sum(),
            each.record.split: chosen[block.owner[block.turns_with(Outcome.KEPT)]].sum(),
        }
        # A dataset does not store its steps, so it cannot put what is left of these through them again.
        is_whole = chosen & is_gathered & has_value(block.conversations, "source", *with_steps)
        return each.number, chosen, identities[is_whole], Counter({key: int(n) for key, n in counts.items()})

    def has_source(record: BlockRecord) -> bool:
        return selector.source in (None, *(tally.source for tally in record.tallies))

    conversations, uncut, counts = {}, [NO_HASHES], Counter[str]()
    columns = ("source", "identity", "earlier", *selector.columns, *field_columns(*fields))
    for number, chosen, identities, own in scan(store, catalog, matching, columns, only=has_source):
        if chosen.any():
            conversations[number] = chosen
            uncut.append(identities)
            counts.update(own)
    whole = np.unique(np.concatenate(uncut)) if selector.column == "shard" else touched

    rows, taken_along = {number: chosen for number, chosen, _ in matched}, [NO_HASHES]

    def going_along(number: int, table: pa.Table) -> tuple[int, Flags, Hashes]:
        identities = values(table["identity"])
        goes = is_among(identities, whole) & ~rows[number]
        return number, goes, identities[goes]

    for number, goes, identities in scan_rows(
        store, catalog, going_along, ["identity"], only=files if len(whole) else ()
    ):
        rows[number] = rows[number] | goes
        taken_along.append(identities)
    rows = {number: chosen for number, chosen in rows.items() if chosen.any()}
    # Later rows may go on with a conversation that loses only a shard's rows, as in a fresh build.
    ended = np.unique(np.concatenate(taken_along)) if selector.is_by_file else touched
    return Selection(selector, conversations, rows, ended, np.setdiff1d(touched, whole), counts)


def unsearched_sources(catalog: Catalog, selector: Selector) -> list[str]:
    """The sources that did not keep the selector's field, or in which no record has it."""
    sources = catalog.sources.items() if selector.field else ()
    return [name for name, each in sources if each.counts and not each.fields.get(selector.field or "")]


def same_text(store: Store, catalog: Catalog, selection: Selection) -> list[SameText]:
    """The conversations that stay, and go on from a selected one or have half of their text from such turns.

    System prompts do not count, since most conversations share theirs.
    """

    def selected(each: ScannedBlock) -> tuple[Hashes, Hashes]:
        block = each.block.select(selection.conversations[each.number])
        return block.per_turn("digest"), contents_of(block)

    found = scan(store, catalog, selected, ["digest"], only=selection.conversations)
    turns, contents = (np.unique(np.concatenate(each)) for each in zip((NO_HASHES,) * 2, *found, strict=True))

    def staying(each: ScannedBlock) -> list[SameText]:
        block, digests = each.block, each.block.per_turn("digest")
        lengths = block.per_turn("length") * (block.per_turn("role") != Role.SYSTEM)
        shared, total = (run_sums(n, block.offsets) for n in (lengths * is_among(digests, turns), lengths))
        is_same = (2 * shared >= total) | run_any(is_among(openings(block, digests), contents), block.offsets)
        is_same &= (shared > 0) & ~selection.conversations.get(each.number, np.False_)
        heads = block.conversations.select(["id", "source", "shard", "record"]).filter(is_same)
        return [SameText(*head.values()) for head in heads.to_pylist()]

    columns = ("id", "source", "shard", "record", "role", "length", "digest")
    # A conversation that grew is stored more than once.
    return list(
        dict.fromkeys(chain.from_iterable(scan(store, catalog, staying, columns) if len(turns) else ()))
    )


def _is_erased(block: Episodes) -> Flags:
    """An erased conversation keeps only its source, and has no turn that stands."""
    return ~block.is_valid()[block.offsets[:-1]] & ~block.is_set("identity")


def _names_a_log_too(selector: Selector, shards: Sequence[ShardRecord]) -> bool:
    """Daily logs and daily feedback often have the same names, so only `--source` tells which is meant."""
    named = [each for each in shards if each.name in selector.values and not each.is_removed]
    logs = [each for each in named if not each.source.startswith(FEEDBACK_OF)]
    paths = {each.path for each in logs}
    for feedback in (each for each in named if each.path not in paths):
        if log := next((each for each in logs if each.name == feedback.name), None):
            if selector.source is None:
                raise UsageError(
                    f"{log.name!r} is the name of a log and of a file of feedback. Add --source "
                    f"{log.source!r} for the log, or --source {feedback.source!r} for the feedback."
                )
            return not selector.source.startswith(FEEDBACK_OF)
    return False


def _require_known(catalog: Catalog, selector: Selector) -> None:
    if selector.source and selector.source.removeprefix(FEEDBACK_OF) not in catalog.sources:
        raise UsageError(
            f"The dataset has no source {selector.source!r}. It has: {', '.join(catalog.sources)}."
        )
    fields = dict.fromkeys(name for record in catalog.sources.values() for name in record.fields)
    if selector.field is not None and selector.field not in fields:
        raise UsageError(
            f"The dataset did not keep the field {selector.field!r}, so it cannot tell who has that value. "
            f"It kept: {', '.join(fields) or 'none'}. Remove by --conversation or --shard instead."
        )
