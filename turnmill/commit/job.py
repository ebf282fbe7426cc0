"""What one commit is to read. The list lies in the store, so a job graph holds only its path."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from turnmill.cleaning.steps.step import Read
from turnmill.commit.draft import with_receipts
from turnmill.commit.rebuild import with_stored_parts
from turnmill.commit.screening import with_stricter_rules
from turnmill.commit.staging import Receipt, discard_receipts, stage_episodes
from turnmill.config import Config
from turnmill.core.blocks import Conversations
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.ledger import Ledger, Reject, encode_rejects
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, Removals, ShardRecord, SourceRecord, StoredFile
from turnmill.dataset.folder import CATALOG, JOB, Draft, Store, checksum, signature
from turnmill.dataset.recipe import Recipe, require_same_recipes
from turnmill.dataset.shards import all_shards
from turnmill.episodes.block import Episodes
from turnmill.sources.changes import require_rebuildable
from turnmill.sources.masked_paths import hidden_changes, revealed_changes, with_hidden_shards
from turnmill.sources.matching import Committed, lost_by_overwriting
from turnmill.sources.part_reader import PartReader
from turnmill.sources.parts import Part, ReadPlan, plan_parts
from turnmill.sources.scanning import ChangedShard, Chunk, ChunkScan, plan_chunks, scanned_shards
from turnmill.sources.tombstones import Tombstones


class JobSpec(msgspec.Struct, frozen=True):
    nonce: str  # tells this launch from another with the same shards
    changed: list[ChangedShard]
    in_place: list[tuple[int, int]]  # as in `Changes`


class Job(NamedTuple):
    """One commit under way. It is what `append_to` gives a pipeline."""

    store: Store
    config: Config
    commit: int = 1  # the number that new data gets
    parent: str | None = None  # the checksum of dataset.json at launch
    spec_checksum: str = ""
    has_validation: bool = False  # among what it adds to
    start: StoredFile | None = None  # the catalog that it adds to, where that is not dataset.json as it is
    removals: Removals | None = None  # which outlast even --overwrite
    is_rebuild: bool = False

    @property
    def salt(self) -> str:
        """Of all that shapes a staged block, apart from its input."""
        config = self.config
        sources = {
            source.name: (
                source.reading_settings(),
                config.wanted(source),
                [each.as_typed() for each in source.decided],
            )
            for source in config.sources
        }
        recipes = [Recipe.of_config(config, source) for source in config.sources]
        return signature(
            FORMAT_VERSION, self.commit, sources, recipes, self.removals, self.is_rebuild and self.parent
        )

    @property
    def reader(self) -> PartReader:
        config, tombstones = self.config, Tombstones(self.store, self.removals) if self.removals else None
        wanted = {source.name: config.wanted(source) for source in config.sources}
        return PartReader(config.sources_by_name, wanted, config.steps, self.store.files, tombstones)

    def with_blank_rejects(self, block: Read) -> Read:
        """The block without the text of rejects that were removed before."""
        return Tombstones(self.store, self.removals).blank_rejects(block) if self.removals else block

    def issue(self, spec: JobSpec) -> "Job":
        """Store the spec. From then on no job that was launched earlier can commit."""
        data = msgspec.json.encode(replace(spec, changed=hidden_changes(spec.changed, self.config)))
        self.store.files.write(self.store.path(JOB), data)
        return self._replace(spec_checksum=checksum(data))

    def spec(self) -> JobSpec:
        spec = msgspec.json.decode(self.store.unchanged(JOB, self.spec_checksum), type=JobSpec)
        return replace(spec, changed=revealed_changes(spec.changed, self.store.files))

    def chunks(self) -> Iterator[list[Chunk]]:
        return plan_chunks(self.spec().changed)

    def read_plan(self, scans: list[ChunkScan]) -> ReadPlan:
        files, sources, base = self.store.files, self.config.sources_by_name, self.base()
        scanned = scanned_shards(scans, files)
        if self.parent and not base.commit:
            overwritten = all_shards(self.store, self._committed())
            require_rebuildable(lost_by_overwriting(scanned, overwritten, files), self.config.output)
        records = all_shards(self.store, base)
        in_place = [record for start, stop in self.spec().in_place for record in records[start:stop]]
        plan = plan_parts(scanned, sources, files, Committed(records, in_place, base.commit), self.salt)
        if not self.is_rebuild:
            return plan
        return with_stored_parts(plan, self.store, self.config, self._committed(), self.salt)

    def left_to_read(self, plan: ReadPlan, parts: list[Part], receipts: list[Receipt]) -> list[Any]:
        """The parts that are left once the rows are staged, and a block with each source's `Handover`."""
        tasks: list[Any] = sorted(parts)
        for number, source in enumerate(self.config.sources):
            own = tuple(each for each in receipts if each.source == source.name)
            handover = Handover(source.name, own, None if number else plan)
            tasks.append(Conversations.empty(source=source.name, origin=source, handover=handover))
        return tasks

    def _committed(self) -> Catalog:
        return self.store.decode(self.store.unchanged(CATALOG, self.parent))

    def base(self) -> Catalog:
        """What the commit adds to."""
        if self.commit == 1 or self.parent is None:
            return Catalog(FORMAT_VERSION, removals=self.removals)
        committed = self.store.unchanged(CATALOG, self.parent)
        return self.store.decode(self.store.get(self.start) if self.start else committed)


class Handover(NamedTuple):
    """What the reader knows of a source beside its new blocks. It goes through the stages as they do."""

    source: str
    receipts: tuple[Receipt, ...]  # of ordered rows, and of the blocks that a killed run had stored
    plan: ReadPlan | None  # with the first source
    recipe: Recipe | None = None  # what those stages have shown of themselves


def stage_for_job(block: Episodes, job: Job) -> Receipt | Handover:
    if isinstance(block.handover, Handover):
        return block.handover._replace(recipe=Recipe.of_block(block))
    return stage_episodes(job.with_blank_rejects(block), job.store, job.commit)


def draft_commit(job: Job, staged: Sequence[Receipt | Handover]) -> Draft:
    base, handed = job.base(), [each for each in staged if isinstance(each, Handover)]
    plan = next((each.plan for each in handed if each.plan), None)
    if plan is None or len(handed) != len(job.config.sources):
        raise UsageError(
            "A dataset takes the blocks of ReadConversations(dataset), each once. A transform of your own "
            "must pass on the empty ones too, and change blocks with dataclasses.replace."
        )
    receipts = [each for each in staged if isinstance(each, Receipt)]
    receipts += [receipt for each in handed for receipt in each.receipts]
    _require_one_recipe(job, base, {each.source: each.recipe for each in handed if each.recipe}, receipts)
    shards = (_with_unfinished(job, record, plan.unfinished.get(record)) for record in plan.shards)
    catalog = with_hidden_shards(job.store, configured(base, job.config), shards, job.config, job.is_rebuild)
    catalog = replace(catalog, sources=_reading_only_wanted(catalog, job.config, plan))
    draft = with_receipts(Draft(job.store, catalog, job.parent, job.spec_checksum), receipts)
    return with_stricter_rules(draft, job.config.overlap)


def configured(catalog: Catalog, config: Config) -> Catalog:
    """The catalog with the config's present settings."""
    sources = dict(catalog.sources)
    for source in config.sources:
        sources[source.name] = replace(sources.get(source.name, SourceRecord({})), settings=source.recorded())
    # These are recorded by the stages that apply them.
    keys = ("episodes", "split", "batches", "exposure")
    applied = {key: catalog.config[key] for key in keys if key in catalog.config}
    return replace(
        catalog, config=config.recorded() | applied, kept=catalog.kept or config.kept, sources=sources
    )


def _require_one_recipe(
    job: Job, base: Catalog, recipes: Mapping[str, Recipe], receipts: Iterable[Receipt]
) -> None:
    require_same_recipes(recipes, base, job.store.root)
    for recipe in recipes.values():
        applied = {step.checksum for step in recipe.steps}
        if missed := [step.label for step in job.config.steps if step.checksum not in applied]:
            raise UsageError(
                f"The pipeline leaves out the config's step {missed[0]}. Apply ApplySteps(config.steps)."
            )
    if stale := [each for each in receipts if each.recipe not in (None, recipes.get(each.source))]:
        discard_receipts(job.store, stale)
        raise TurnmillError(
            "A run that did not finish had other steps or settings. Its work is discarded now. Run again."
        )


def _with_unfinished(job: Job, record: ShardRecord, tail: Reject | None) -> ShardRecord:
    if tail is None:
        return record
    block = Conversations.empty(source=record.source, ledger=Ledger(rejects=(tail,)))
    rejects = job.with_blank_rejects(job.reader.tail_as_read(block)).ledger.rejects
    stored = job.store.put(f"rejects/{job.commit:06}-", encode_rejects(record.source, rejects), ".jsonl")
    return replace(record, unfinished=stored)


def _reading_only_wanted(catalog: Catalog, config: Config, plan: ReadPlan) -> dict[str, SourceRecord]:
    """A field that new shards are read without is no longer there for all of its source."""
    sources = dict(catalog.sources)
    for name in {part.source for part in plan.parts}:
        found, wanted = sources[name].fields, config.wanted(config.sources_by_name[name])
        sources[name] = replace(sources[name], fields={each: found.get(each, False) for each in wanted})
    return sources
