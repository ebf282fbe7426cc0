"""The start and the end of a commit, on the machine that launches it: the lock, checks and clean-up."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from turnmill.commit.job import Job, JobSpec
from turnmill.commit.publish import Inventory, clear_scratch, fence, inventory, roll_back, sweep
from turnmill.commit.rebuild import rebuild_start
from turnmill.commit.recovery import recover, require_removals, without_lost
from turnmill.config import Config, Reading, Source
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import JOB, STAGING, Store, checksum
from turnmill.dataset.shards import all_shards
from turnmill.reading.deciding import decided
from turnmill.sources.changes import (
    Changes,
    Listing,
    find_changes,
    list_shards,
    require_matches,
    require_same_settings,
    unmatched_paths,
    with_writers,
)
from turnmill.storage.files import Files
from turnmill.storage.lock import writer_lock


def list_input(config: Config, files: Files) -> Listing:
    """The config's shards, provided that its output is Turnmill's and its paths match."""
    store = Store(config.output, files)
    store.is_own()  # refuses someone else's folder, before anything is listed
    listing = list_shards(config.sources, files, config.output)
    if unmatched := unmatched_paths(config.sources, listing, files):
        catalog = store.last_commit()
        require_matches(unmatched, catalog, all_shards(store, catalog))
    return listing


@contextmanager
def locked(output: str, files: Files) -> Iterator[Store]:
    """The output, for its one writer and as many commits as the block makes."""
    store = Store(output, files)
    store.claim()
    with writer_lock(output, files):
        yield store


class PendingCommit(NamedTuple):
    """How the listed shards differ from the last commit. Nothing has been written yet."""

    store: Store
    config: Config
    found: Inventory
    stored: bytes | None  # dataset.json
    before: Catalog | None
    base: Catalog | None  # what is added to: `before` less any lost files, unless it is overwritten
    changes: Changes
    is_rebuild: bool

    @classmethod
    def of(
        cls,
        store: Store,
        config: Config,
        listing: Listing,
        *,
        overwrite: bool = False,
        rebuild: bool = False,
        followed: Collection[str] = (),
    ) -> "PendingCommit":
        """`followed` are the paths whose file a watch has seen stay the same since it committed them."""
        # In this order, no file of a commit that comes in between is taken for debris.
        found, stored = inventory(store), recover(store)
        before = None if stored is None else store.decode(stored)
        if before and any(each.path not in found for each in before.files()):
            found = inventory(store)  # nor for lost
        if before and overwrite:
            require_removals(store, before)
        base = without_lost(store, before, found) if before and not overwrite else None
        if rebuild:
            base = rebuild_start(config, base)
        records = all_shards(store, base)
        if base:
            require_same_settings(config, base, listing, records)
        changed, in_place = find_changes(listing, records)
        known = {(record.source, record.path): record for record in records if record.path in followed}
        changed = [replace(each, followed=known.get((each.source, each.shard.path))) for each in changed]
        return cls(store, config, found, stored, before, base, Changes(changed, in_place), rebuild)

    def start(self) -> Job:
        """From here on, no job that was launched earlier can commit."""
        base, start = self.base, None
        if base and base is not self.before:
            start = self.store.put(f"{STAGING}/start-", msgspec.json.encode(base), ".json")
        episodes = self.config.episodes.with_overflow(base.settings) if base else self.config.episodes
        sources = tuple(map(self._decided, self.config.sources))
        job = Job(
            self.store,
            self.config.model_copy(update={"sources": sources, "episodes": episodes}),
            commit=base.commit + 1 if base else 1,
            parent=None if self.stored is None else checksum(self.stored),
            has_validation=bool(base and base.blocks_of("validation")),
            start=start,
            removals=self.before.removals if self.before else None,
            is_rebuild=self.is_rebuild,
        )
        job = job.issue(JobSpec(uuid.uuid4().hex, with_writers(self.changes.changed), self.changes.in_place))
        # An earlier job's other files stay until this one has committed, since that job may yet be first.
        clear_scratch(self.store, self.found)
        return job

    def _decided(self, source: Source) -> Source:
        record = self.base.sources.get(source.name) if self.base else None
        stored = [Reading.parse(each) for each in record.readings] if record and record.counts else None
        shards = [each.shard for each in self.changes.changed if each.source == source.name]
        return decided(source, shards, self.store.files, self.config.wanted(source), stored)

    @property
    def has_news(self) -> bool:
        """Whether a shard has changed, or the commit is to start from other than the last one."""
        return bool(self.changes.changed) or self.base is not self.before

    def skip(self) -> None:
        """With nothing to do, there is only what an unfinished run may have left to clear."""
        assert self.base
        if self.stored and JOB in self.found:
            fence(self.store, self.stored)
        roll_back(self.store, self.base, self.found)
        sweep(self.store, self.base, self.found)


def abandon(job: Job) -> None:
    """Fence the job off and hide what it wrote. What cannot be done now is done by the next run."""
    store = job.store
    with suppress(OSError, TurnmillError):
        store.unchanged(JOB, job.spec_checksum)
        store.files.delete([store.path(JOB)])
        roll_back(store, store.last_commit(), inventory(store))
