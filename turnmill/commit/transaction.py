"""One change to a dataset, from the writer's lock to the sweep. Every writer goes the same way:

with locked(output, files) as store:
    transaction = Transaction.open(store, config, listing)  # recovers, and compares with the last commit
    transaction.begin()  # from here on, no earlier transaction can commit
    publish(transaction.draft())  # usually on a worker, after many changes to the draft
    transaction.close()  # or `abandon`, which keeps the staged blocks for the next run
"""

import dataclasses
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from turnmill.cleaning.steps.step import Read
from turnmill.commit.preview import require_stored_keys
from turnmill.commit.publish import Inventory, clear_scratch, fence, inventory, roll_back, sweep
from turnmill.commit.rebuild import rebuild_start, with_record_sources
from turnmill.config import Config, Reading, Source
from turnmill.core import tuning
from turnmill.core.errors import Damaged, TurnmillError, UsageError
from turnmill.core.terminal import warn
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, Removals, StoredFile
from turnmill.dataset.folder import CATALOG, CATALOG_COPY, JOB, STAGING, Draft, Store, checksum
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
from turnmill.sources.part_reader import PartReader
from turnmill.sources.shard_records import all_shards, hidden_changes, revealed_changes
from turnmill.sources.tombstones import Tombstones
from turnmill.storage.files import Files
from turnmill.storage.lock import writer_lock

# Until the first commit sweeps it away, this file says that the blocks in the store are only staged.
_NO_COMMIT_YET = f"{STAGING}/first"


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
    """The output, for its one writer and as many transactions as the block makes."""
    store = Store(output, files)
    store.claim()
    with writer_lock(output, files):
        yield store


@dataclasses.dataclass(eq=False)
class Transaction:
    """A change to a dataset that is under way. It is what `append_to` gives a pipeline.

    Only its fields are pickled, so a job graph stays small. A worker loads the rest from the store, and fails
    there if another writer has come in between.
    """

    store: Store
    config: Config
    commit: int = 1  # the number that new data gets
    parent: str | None = None  # the checksum of dataset.json when it was opened
    removals: Removals | None = None  # which outlast even --overwrite
    is_rebuild: bool = False
    token: str | None = None  # the checksum of the job file, once it has begun
    staged_base: StoredFile | None = None  # where `base` is neither empty nor the last commit
    launcher_sweeps: bool = False  # as in `Draft`

    @classmethod
    def open(
        cls,
        store: Store,
        config: Config | None = None,
        listing: Listing | None = None,
        *,
        overwrite: bool = False,
        rebuild: bool = False,
        followed: Collection[str] = (),
    ) -> Self:
        """Recover the locked store, and find how the listed shards differ from its last commit.

        Without a config, the transaction reads no source. `followed` are the paths whose file a watch has
        seen stay the same since it committed them.
        """
        config, listing = config or Config.without_sources({"output": store.root}), listing or {}
        # In this order, no file of a commit that comes in between is taken for debris.
        found, stored = inventory(store), _recover(store)
        before = None if stored is None else store.decode(stored)
        if before and any(each.path not in found for each in before.files()):
            found = inventory(store)  # nor for lost
        if before and overwrite:
            _require_removals(store, before)
        base = _without_lost(store, before, found) if before and not overwrite else None
        if rebuild:
            config = with_record_sources(config, base)
            base = rebuild_start(config, base)
        records = all_shards(store, base) if listing else []
        if base:
            require_same_settings(config, base, listing, records)
        if before and not overwrite:
            require_stored_keys(config, before, listing, store.files)
        changed, in_place = find_changes(listing, records)
        known = {(record.source, record.path): record for record in records if record.path in followed}
        changed = [replace(each, followed=known.get((each.source, each.shard.path))) for each in changed]

        parent, removals = None if stored is None else checksum(stored), before.removals if before else None
        opened = cls(store, config, base.commit + 1 if base else 1, parent, removals, rebuild)
        opened.before, opened.changes, opened._found = before, Changes(changed, in_place), found
        if base:
            opened.base = base
        return opened

    def begin(self, nonce: str = "") -> None:
        """Write the job file, after which no transaction that began earlier can commit.

        A worker gives the `nonce` that its job was built with, so that a second attempt writes the same file.
        """
        store, (changed, in_place) = self.store, self.changes
        if self.base.commit and self.base is not self.before:
            self.staged_base = store.put(f"{STAGING}/start-", msgspec.json.encode(self.base), ".json")
        sources = tuple(map(self._decided, self.config.sources))
        episodes = self.config.episodes
        if self.base.commit:
            episodes = episodes.with_overflow(self.base.settings)
        self.config = self.config.model_copy(update={"sources": sources, "episodes": episodes})
        changes = Changes(hidden_changes(with_writers(changed), self.config), in_place)
        data = msgspec.json.encode((nonce or uuid.uuid4().hex, changes))
        store.files.write(store.path(JOB), data)
        self.token = checksum(data)
        # An earlier job's other files stay until this one has committed, since that job may yet be first.
        clear_scratch(store, self._found)

    def draft(self) -> Draft:
        """The next commit, with no change yet."""
        return Draft(self.store, self.base, self.parent, self.token, self.launcher_sweeps)

    def abandon(self) -> None:
        """Fence its workers off and hide what they wrote. What cannot be done now is done by the next run."""
        store = self.store
        with suppress(OSError, TurnmillError):
            store.unchanged(JOB, self.token)
            store.files.delete([store.path(JOB)])
            roll_back(store, store.last_commit(), inventory(store))

    def close(self) -> None:
        """Leave the last commit and nothing else: no staged work, and no job that could still commit."""
        store, found, catalog, committed = self.store, self._found, self.before, self.parent
        if self.token:
            found, stored = inventory(store), store.find(CATALOG)
            if JOB in found:
                store.unchanged(JOB, self.token)  # the files of a later transaction are not to be swept
            catalog, committed = (store.decode(stored), checksum(stored)) if stored else (None, None)
        if catalog is None:
            self.abandon()
            return
        if JOB in found:
            fence(store, store.unchanged(CATALOG, committed))
        roll_back(store, catalog, found)
        sweep(store, catalog, found)

    @cached_property
    def before(self) -> Catalog | None:
        """The last commit."""
        return self.store.decode(self.store.unchanged(CATALOG, self.parent)) if self.parent else None

    @cached_property
    def base(self) -> Catalog:
        """What the transaction adds to: the last commit less any lost files, unless it starts over."""
        if self.commit == 1 or self.before is None:
            return Catalog(FORMAT_VERSION, removals=self.removals)
        return self.store.decode(self.store.get(self.staged_base)) if self.staged_base else self.before

    @cached_property
    def changes(self) -> Changes:
        """How the listed shards differ from those of `base`."""
        _, changes = msgspec.json.decode(self.store.unchanged(JOB, self.token), type=tuple[str, Changes])
        return changes._replace(changed=revealed_changes(changes.changed, self.store.files))

    @cached_property
    def _found(self) -> Inventory:
        return inventory(self.store)

    @property
    def has_news(self) -> bool:
        """Whether a shard has changed, or the commit is to start from other than the last one."""
        return bool(self.changes.changed) or self.base is not self.before

    @property
    def is_small(self) -> bool:
        """Whether the stored blocks and the new shards are so few that no shuffle of them needs relays."""
        if not self.token:  # a dry run lists nothing
            return False
        stored = len(self.before.blocks) + len(self.before.rows) if self.before else 0
        new = sum(each.weight for each in self.changes.changed) // tuning.PART_BYTES
        return stored + new <= tuning.FAN_OUT

    @property
    def reader(self) -> PartReader:
        config, tombstones = self.config, Tombstones(self.store, self.removals) if self.removals else None
        wanted = {source.name: config.wanted(source) for source in config.sources}
        return PartReader(config.inputs, wanted, config.steps, self.store.files, tombstones)

    def with_blank_rejects(self, block: Read) -> Read:
        """The block without the text of rejects that were removed before."""
        return Tombstones(self.store, self.removals).blank_rejects(block) if self.removals else block

    def with_sources(self, sources: Iterable[Source]) -> Self:
        """The transaction with these sources too, whose records come from a pipeline."""
        added = tuple(each for each in sources if each.name not in self.config.sources_by_name)
        config = self.config.model_copy(update={"sources": (*self.config.sources, *added)})
        return dataclasses.replace(self, config=config) if added else self

    def stored_readings(self, source: Source) -> list[Reading] | None:
        """How the source's records were read so far, or None if it has had none."""
        record = self.base.sources.get(source.name)
        return [Reading.parse(each) for each in record.readings] if record and record.counts else None

    def _decided(self, source: Source) -> Source:
        shards = [each.shard for each in self.changes.changed if each.source == source.name]
        wanted = self.config.wanted(source)
        return decided(source, shards, self.store.files, wanted, self.stored_readings(source))

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}


def draft_of_existing(store: Store, nonce: str) -> Draft:
    """Begin a transaction on a worker. No launcher holds the lock after that, so only the fence guards it."""
    store.catalog()  # refuses a folder with no dataset, before it is claimed
    with locked(store.root, store.files):
        transaction = Transaction.open(store)
        transaction.begin(nonce)
    return transaction.draft()


def draft_of_new(store: Store, nonce: str, overwrite: bool) -> Draft:
    """Begin a transaction on a worker, as `draft_of_existing` does, for a dataset that starts empty."""
    with locked(store.root, store.files):
        transaction = Transaction.open(store, overwrite=True)
        if transaction.before and not overwrite:
            raise UsageError(
                f"{store.root} holds a dataset already. Pass overwrite=True, or name a new folder."
            )
        if transaction.removals:
            raise UsageError(
                f"Data was removed from {store.root}, and this pipeline could bring it back. "
                "Use append_to(..., overwrite=True), which keeps it out, or name a new folder."
            )
        transaction.begin(nonce)
    return transaction.draft()


def _recover(store: Store) -> bytes | None:
    """`dataset.json`, put back from its copy if it was deleted. None if nothing was ever committed.

    Only the output's writer may call this. Without it, a first commit would sweep away the lost one's blocks.
    """
    if (data := store.find(CATALOG)) is not None:
        return data
    found = inventory(store)
    if (data := store.find(CATALOG_COPY)) is not None:
        _require_originals(store, store.decode(data, CATALOG_COPY), found)
        store.files.write(store.path(CATALOG), data)
        warn(f"{store.path(CATALOG)} was missing, and is restored from {CATALOG_COPY}.")
    elif _NO_COMMIT_YET not in found:
        if any(name.startswith(("store/blocks/", "store/rows/")) for name in found):
            raise TurnmillError(
                f"{store.root} has lost its {CATALOG}, and store/ may hold the only copy of its "
                "conversations. Nothing was changed. Restore that file, or name a new output folder."
            )
        store.files.write(store.path(_NO_COMMIT_YET), b"")
    return data


def _without_lost(store: Store, catalog: Catalog, found: Inventory) -> Catalog:
    """The catalog less the missing or cut files that a commit makes again, and less any such rejects."""
    _require_originals(store, catalog, found)
    lost = {each for each in catalog.files() if found.get(each.path) != each.size}
    if catalog.report and not _is_intact(store, catalog.report):
        lost.add(catalog.report)
    if not lost:
        return catalog
    if rejects := [each.path for each in catalog.all_rejects() if each in lost]:
        more = " and more" if len(rejects) > 1 else ""
        warn(f"Some rejects are lost, since their files are missing: {store.path(rejects[0])}{more}.")

    def left(stored: StoredFile | None) -> StoredFile | None:
        return None if stored in lost else stored

    return replace(
        catalog,
        shards=tuple(replace(each, unfinished=left(each.unfinished)) for each in catalog.shards),
        blocks=tuple(
            replace(each, sketches=left(each.sketches)).with_episode_files(
                {start: left(stored) for start, stored in each.episode_files().items()}
            )
            for each in catalog.blocks
        ),
        rejects=tuple(filter(left, catalog.rejects)),
        manifests=catalog.manifests if lost.isdisjoint(catalog.manifests) else (),
        report=left(catalog.report),
    )


def is_original(stored: StoredFile) -> bool:
    """Whether the dataset needs this very file. The others follow from these, or are rejects."""
    return stored.path.startswith("store/") and not stored.path.startswith(
        ("store/reports/", "store/sketches/")
    )


def remedy_for(stored: StoredFile) -> str:
    """The advice for a lost or damaged original. Even `--overwrite` needs the list of what was removed."""
    if stored.path.startswith("store/removed/"):
        return "Restore it from a copy, or build into a new output folder and repeat each `turnmill remove`."
    return "Restore it from a copy, or build the dataset again with --overwrite."


def _require_removals(store: Store, catalog: Catalog) -> None:
    if catalog.removals and not _is_intact(store, stored := catalog.removals.hashes):
        raise TurnmillError(
            f"{store.path(stored.path)}, which keeps removed data out, is missing or damaged. "
            f"{remedy_for(stored)}"
        )


def _require_originals(store: Store, catalog: Catalog, found: Inventory) -> None:
    _require_removals(store, catalog)
    if lost := {
        each.path for each in filter(is_original, catalog.files()) if found.get(each.path) != each.size
    }:
        raise TurnmillError(
            f"{store.root} has lost or changed {len(lost):,} of the files that it is made from, such as "
            f"{min(lost)}. Restore them, or build the dataset again with --overwrite."
        )


def _is_intact(store: Store, stored: StoredFile) -> bool:
    try:
        store.get(stored)
    except Damaged:
        return False
    return True
