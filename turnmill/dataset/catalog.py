"""`dataset.json`: everything that one commit consists of. docs/format.md describes it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from turnmill.config import BatchSettings, EpisodeSettings, Reading, Source, SplitSettings
from turnmill.config.overlap import Screening
from turnmill.config.steps import StepRecord
from turnmill.core.arrays import Ints
from turnmill.core.errors import UsageError
from turnmill.core.ledger import RATED, Count
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.token_use import TokenSummary
from turnmill.planning import Plan
from turnmill.planning.rows import Gaps, Retirement
from turnmill.planning.segment import Segment, ShareChanges, TopUp

FORMAT_VERSION = 3
PLAN_FILES = "store/plans/"


class StoredFile(Struct, frozen=True, omit_defaults=True):
    path: str  # from the output folder
    size: int
    checksum: str
    pages: bytes = b""  # a checksum for each page of a large table, which is read a few columns at a time


class ShardRecord(Struct, frozen=True, omit_defaults=True):
    """A log: the file in which it was last seen, and how much of its content has been read."""

    source: str
    path: str
    name: str
    size: int
    modified: float
    checksum: str  # of its content up to `read_to`
    read_to: int  # the end of its last whole record
    lines: int  # newlines before `read_to`
    unfinished: StoredFile | None = None  # the reject for the bytes after `read_to`, until the shard grows
    head: str | None = None  # a digest of its first bytes, which format 1 lacks
    last_page: str = ""  # the digest of the page in which `read_to` lies
    opening: str = ""  # a digest of its first two lines
    etag: str = ""
    is_copy: bool = False  # rotation made it of another shard, which was read in its place
    is_stray: bool = False  # it lies among the data and holds none, as nohup.out does
    ends_row: bool = False  # `read_to` is known to be between two rows of its table
    is_removed: bool = False  # by `turnmill remove` or by an edit of feedback, so its file may go or change

    @property
    def has_own_records(self) -> bool:
        return self.read_to > 0 and not (self.is_copy or self.is_removed or self.is_stray)


class SourceCounts(Struct, frozen=True, omit_defaults=True):
    """What became of a run of one source's conversations in a block."""

    source: str
    outcomes: dict[str, int] = field(name="fates")
    admitted: int  # conversations that count towards the source's budget
    conversations: int  # those that own their first kept episode here
    bytes: int  # of the kept episodes
    rows: int = 0  # packed ones, with any that were left empty
    ratings: dict[str, int] = {}  # how many episodes have each `Rating`
    # These two say what the kept episodes teach.
    continuation_bytes: int = 0
    loss_tokens: int = 0

    @property
    def kept(self) -> int:
        return self.outcomes.get("kept", 0)


class BlockRecord(Struct, frozen=True):
    """A stored block, all of one split, and the Parquet files that are made from it."""

    split: str
    commit: int
    turns: int
    is_gathered: bool  # some of its conversations may be extended
    conversations: StoredFile
    tallies: tuple[SourceCounts, ...]
    outcomes: StoredFile | None = field(default=None, name="fates")  # in place of those first stored
    sketches: StoredFile | None = None  # of its conversations; made once some rule compares them
    episodes: StoredFile | tuple[str, ...] | None = None  # as `with_episode_files` lists them
    first_id: int = 0
    digest: int = 0  # of its episodes and their ids; digests add up across blocks
    first_row: int = 0  # with packing
    retired: tuple[Retirement, ...] = ()  # with the rows that they left empty
    erased: tuple[Retirement, ...] = ()  # those of them whose text is gone, with the rows that held them
    text_bytes: int = 0  # of its turns; format 1 did not count them

    @property
    def weight(self) -> int:
        """What it costs to load. The file's size would hide a text that is stored once for many turns."""
        return self.conversations.size + self.text_bytes // 2

    @property
    def kept(self) -> int:
        return sum(tally.kept for tally in self.tallies)

    @property
    def rows(self) -> int:
        return sum(tally.rows for tally in self.tallies)

    @property
    def counts_what_it_teaches(self) -> bool:
        """Whether its tallies have `continuation_bytes` and `loss_tokens`. Formats 1 and 2 lack them."""
        return not self.kept or any(tally.continuation_bytes for tally in self.tallies)

    @property
    def next_id(self) -> int:
        return (
            self.first_id + self.kept + sum(stop - start for each in self.retired for start, stop in each.ids)
        )

    @property
    def next_row(self) -> int:
        return max([self.first_row + self.rows, *(stop for each in self.retired for _, stop in each.rows)])

    def has_outcome(self, *outcomes: Outcome) -> bool:
        """Whether some episode of the block has one of these."""
        return any(each.label in tally.outcomes for tally in self.tallies for each in outcomes)

    def ids(self) -> Ints:
        """The ids of its kept episodes, in the order of their turns."""
        ids = np.arange(self.first_id, self.next_id)
        return ids[~Gaps(each.ids for each in self.retired).holds(ids)] if self.retired else ids

    def unerased_ids(self) -> Ints:
        """The ids of its kept and retired episodes, in the order of their turns."""
        ids = np.arange(self.first_id, self.next_id)
        return ids[~Gaps(each.ids for each in self.erased).holds(ids)]

    def episode_files(self) -> dict[int, StoredFile | None]:
        """Its Parquet files by the id at which each one's range starts, with None for one still to write."""
        if not isinstance(self.episodes, tuple):
            return {self.first_id: self.episodes}
        files: dict[int, StoredFile | None] = {}
        for start, size, checksum in map(str.split, self.episodes):
            path = f"{self.episode_prefix(int(start))}{checksum}.parquet"
            files[int(start)] = StoredFile(path, int(size), checksum) if int(size) else None
        return files

    def with_episode_files(self, files: Mapping[int, StoredFile | None]) -> "BlockRecord":
        """Several files take a short line each, since every reader parses `dataset.json`."""
        if files.keys() <= {self.first_id}:
            return replace(self, episodes=files.get(self.first_id))
        lines = (f"{at} {each.size} {each.checksum}" if each else f"{at} 0 -" for at, each in files.items())
        return replace(self, episodes=tuple(lines))

    def episode_prefix(self, start: int) -> str:
        """How the path of a Parquet file begins, so that the files sort by name in id order."""
        return f"episodes/{self.split}/{start:012}-"

    def written_files(self) -> list[StoredFile]:
        return [*filter(None, self.episode_files().values())]

    @property
    def is_written(self) -> bool:
        """Whether its Parquet files hold all its kept episodes."""
        return not self.kept or all(self.episode_files().values())


class RowsRecord(Struct, frozen=True):
    """Ordered rows as they were read, kept so that later shards can extend their conversations."""

    source: str
    commit: int
    bytes: int  # in memory
    file: StoredFile


class FeedbackRecord(Struct, frozen=True):
    """Rows of feedback files, in the order in which they were read."""

    source: str
    commit: int
    rows: int
    file: StoredFile
    counts: dict[str, int]
    names: tuple[str, ...] = ()  # of a tracer's scores


class FeedbackKeys(NamedTuple):
    """How many keys a source's feedback has, and how many of those name no reply yet."""

    keys: int = 0
    unmatched: int = 0


class SourceRecord(Struct, frozen=True):
    settings: dict[str, Any]
    fields: dict[str, bool] = field(default_factory=dict)  # read beside its turns; true if ever found
    counts: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, int] = field(default_factory=dict)  # of its rejects
    steps: tuple[StepRecord, ...] = ()  # that its conversations went through
    readings: tuple[dict[str, Any], ...] = ()  # how its records are read, as a config would say it
    seen: tuple[StoredFile, ...] = ()  # the hashes of the records that pipelines have given it

    @property
    def source(self) -> Source:
        return Source.parse(self.settings, is_stored=True)

    def as_read(self, source: Source) -> Source:
        """The source with the readings that its stored records have had."""
        return source.with_decision(map(Reading.parse, self.readings))


class Pool(Struct, frozen=True):
    """Counts over the cells with two or more candidates. Rows are c = 0 to 6, and 7 or more."""

    cells: int
    histogram: tuple[int, ...]
    carriers: tuple[tuple[int, ...], ...]  # in each row, the training episodes of each cohort


class Measures(Struct, frozen=True):
    """What exposure needs from the data, as it stood when a plan was last the current one."""

    signature: str  # of what was measured
    conversations: int
    validation: int
    evaluation_batches: int
    shown: dict[int, int]  # at the end of the plan
    pool: Pool
    validation_rows: int = 0
    tokens: TokenSummary | None = None
    private: dict[str, int] = field(default_factory=dict)  # in the turns that are shown, by kind
    private_is_estimate: bool = False
    placeholders: int = 0  # that `mask` wrote in turns that get loss; an estimate in a large dataset
    retired: dict[str, int] | UnsetType = UNSET  # as the summary has it, for the end of the plan


class PlanRecord(Struct, frozen=True):
    id: str  # follows from the plan and from the training episodes that it orders
    plan: Plan  # of rows alone: `load_plan` adds the episodes that they hold
    measures: Measures | None = None  # `load_measures` also finds those of an earlier plan
    stands_in_for: str | None = None  # the plan that it replaced unasked, which `--from-step` continues


class LastSegments(Struct, frozen=True):
    segments: tuple[Segment, ...]


class PlanEntry(Struct, frozen=True, omit_defaults=True):
    """A `PlanRecord` as it is stored. Only what it adds is here, or plans would grow with their square."""

    id: str
    plan: LastSegments
    continues: str | None = None  # the plan that has its earlier segments
    measures: Measures | None = None
    measures_file: StoredFile | None = None  # in their place, once it is no longer the current plan
    stands_in_for: str | None = None
    shares: ShareChanges | None = None  # in place of those of its segment, where it continues a plan

    @classmethod
    def of(cls, plan_id: str, plan: Plan, continues: str | None) -> "PlanEntry":
        *earlier, last = plan.segments
        shares = ShareChanges.between(earlier[-1], last) if earlier and last.shares else None
        own = replace(last, shares=()) if shares else last
        return cls(plan_id, LastSegments((own,)), continues, shares=shares)


def top_up_file(top_up: TopUp) -> StoredFile:
    return StoredFile(f"{PLAN_FILES}{top_up.checksum}.arrow", top_up.size, top_up.checksum)


class Removals(Struct, frozen=True):
    """What `turnmill remove` has taken out, and no later run may add."""

    hashes: StoredFile
    fields: tuple[str, ...]  # those that it has selected by


class Catalog(Struct, frozen=True, dict=True):
    format_version: int
    commit: int = 0  # goes up whenever data is added
    config: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    kept: tuple[str, ...] = ()
    sources: dict[str, SourceRecord] = field(default_factory=dict)
    shards: tuple[ShardRecord, ...] = ()  # only the latest: `all_shards` gives them all
    earlier_shards: tuple[StoredFile, ...] = ()
    blocks: tuple[BlockRecord, ...] = ()  # training first, each split in reading order
    screening: Screening = Screening()
    rows: tuple[RowsRecord, ...] = ()
    feedback: tuple[FeedbackRecord, ...] = ()
    feedback_keys: dict[str, FeedbackKeys] = field(default_factory=dict)  # by source
    rejects: tuple[StoredFile, ...] = ()
    manifests: tuple[StoredFile, ...] = ()
    report: StoredFile | None = None
    removals: Removals | None = None
    shown: StoredFile | None = None  # the hashes of erased training episodes, which validation avoids
    plans: tuple[PlanEntry, ...] = ()  # the current one is last

    @cached_property
    def settings(self) -> EpisodeSettings:
        # Formats 1 and 2 record no `overflow`, and always made windows.
        return EpisodeSettings.parse({"overflow": "window"} | self.config.get("episodes", {})).with_overflow()

    @property
    def split(self) -> SplitSettings:
        return SplitSettings.parse(self.config.get("split", {}))

    @property
    def batches(self) -> BatchSettings:
        return BatchSettings.parse(self.config.get("batches", {}))

    def blocks_of(self, split: str) -> list[BlockRecord]:
        return [block for block in self.blocks if block.split == split]

    def episodes(self, split: str) -> int:
        return sum(block.kept for block in self.blocks_of(split))

    def next_id(self, split: str) -> int:
        return max((block.next_id for block in self.blocks_of(split)), default=0)

    def next_row(self, split: str) -> int:
        if not self.settings.pack:
            return self.next_id(split)
        return max((block.next_row for block in self.blocks_of(split)), default=0)

    def plan(self, plan_id: str | None = None) -> PlanRecord:
        """The plan with this id, or the current one."""
        if not self.plans:
            raise UsageError("The dataset has no batch plan yet. Run `turnmill run`, or apply PlanBatches.")
        wanted = self.plans[-1].id if plan_id is None else plan_id
        if wanted not in self._entries:
            known = ", ".join(entry.id for entry in self.plans[-10:])
            raise UsageError(f"The dataset has no plan {plan_id!r}. Its latest plans are: {known}.")
        if wanted not in self._records:
            entry = link = self._entries[wanted]
            stored = [(each, entry.shares) for each in reversed(entry.plan.segments)]
            while link.continues:
                link, start = self._entries[link.continues], stored[-1][0].first_step
                kept = (each for each in reversed(link.plan.segments) if each.first_step < start)
                stored += ((each, link.shares) for each in kept)
            segments: list[Segment] = []
            for each, changes in reversed(stored):
                segments.append(replace(each, shares=changes.shares_after(segments[-1])) if changes else each)
            plan = Plan(tuple(segments))
            self._records[wanted] = PlanRecord(entry.id, plan, entry.measures, entry.stands_in_for)
        return self._records[wanted]

    @cached_property
    def _entries(self) -> dict[str, PlanEntry]:
        return {entry.id: entry for entry in self.plans}

    @cached_property
    def _records(self) -> dict[str, PlanRecord]:
        return {}

    def files(self) -> Iterator[StoredFile]:
        for block in self.blocks:
            yield from filter(None, (block.conversations, block.outcomes, block.sketches))
            yield from block.written_files()
        yield from (record.file for record in self.rows)
        yield from (record.file for record in self.feedback)
        yield from self.earlier_shards
        yield from (stored for record in self.sources.values() for stored in record.seen)
        yield from filter(None, (*self.all_rejects(), *self.manifests, self.report, self.shown))
        if self.removals:
            yield self.removals.hashes
        top_ups = (each.top_up for entry in self.plans for each in entry.plan.segments if each.top_up)
        measures = (entry.measures_file for entry in self.plans if entry.measures_file)
        yield from dict.fromkeys([*map(top_up_file, top_ups), *measures])

    def holds_text_of(self, source: str) -> bool:
        counts = self.funnel(source)
        return counts["items"] > counts["erased"]

    def all_rejects(self) -> list[StoredFile]:
        return [*self.rejects, *(shard.unfinished for shard in self.shards if shard.unfinished)]

    def funnel(self, source: str | None = None) -> Counter[str]:
        """The counts from records in to rows out, of one source or of all."""
        counts: Counter[str] = Counter()
        for name, record in self.sources.items():
            if source in (None, name):
                counts.update(record.counts)
        for shard in self.shards:
            if shard.unfinished and source in (None, shard.source):
                counts.update([Count.RECORDS.value, Count.UNFINISHED.value])
        for feedback in self.feedback:
            counts.update(feedback.counts if source in (None, feedback.source) else {})
        for name, (keys, unmatched) in self.feedback_keys.items():
            if source in (None, name):
                counts.update({Count.FEEDBACK_KEYS.value: keys, Count.FEEDBACK_UNMATCHED.value: unmatched})
        for block in self.blocks:
            for tally in block.tallies:
                if source in (None, tally.source):
                    counts.update({RATED + name: n for name, n in tally.ratings.items()})
                    counts["items"] += sum(tally.outcomes.values())
                    counts.update(
                        {
                            block.split if outcome == "kept" else outcome: n
                            for outcome, n in tally.outcomes.items()
                        }
                    )
        return counts
