"""Checking a dataset against its own `dataset.json`, and against the rules."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from turnmill import tuning
from turnmill.arrays import buckets_of, split_by, values
from turnmill.commit.filtering import FilterTask, concerned_blocks
from turnmill.commit.lock import LOCK
from turnmill.commit.near_duplicates import count_near_leaks
from turnmill.commit.publish import CARD, stale_views, strays
from turnmill.commit.recovery import is_original, remedy_for
from turnmill.dedupe.duplicates import Duplicates
from turnmill.dedupe.filter import by_block, rows_of
from turnmill.episodes.outcomes import Outcome
from turnmill.errors import Damaged
from turnmill.planning.rows import Gaps
from turnmill.store.blocks import COUNT_COLUMNS, count_outcomes, load_block
from turnmill.store.catalog import BlockRecord, Catalog, StoredFile
from turnmill.store.folder import CATALOG, JOB, Draft, Store
from turnmill.store.funnel import funnel_sums
from turnmill.store.parquet import episodes_digest, manifest_steps, numbered_blocks
from turnmill.store.plans import load_whole_plan

_BROKEN_RULES = {Outcome.DUPLICATE: "repeat earlier ones", Outcome.LEAK: "leak from training"}

Check = Callable[[], Iterator[str]]


def find_damage(store: Store, catalog: Catalog) -> list[str]:
    """A sentence for each thing that is wrong. It looks inside the files only if they are all intact."""
    files = dict.fromkeys(catalog.files())
    problems = _run(store, catalog, (partial(_file_problems, store, stored) for stored in files))
    if not problems:
        with tempfile.TemporaryDirectory(prefix="turnmill-") as folder:
            problems = _run(store, catalog, _content_checks(store, catalog, Path(folder)))
    return [*problems, *_folder_problems(store, catalog), *_count_problems(catalog)]


def is_unfinished(store: Store) -> bool:
    """Whether a run is under way or was killed. Its files are then no damage to the last commit."""
    return any(store.files.stat(store.path(name)) for name in (JOB, LOCK))


def _run(store: Store, catalog: Catalog, checks: Iterator[Check]) -> list[str]:
    """A commit may remove files meanwhile. That is no damage, and starting again might never end."""
    problems: list[str] = []
    listed = {store.path(stored.path): stored for stored in catalog.files()}
    for check in checks:
        try:
            problems += check()
        except Damaged as error:
            stored = listed[error.path]
            if stored in store.catalog().files():
                problems.append(f"{stored.path} {error.problem}. {_remedy(stored)}")
    return problems


def _remedy(stored: StoredFile) -> str:
    if is_original(stored):
        return remedy_for(stored)
    outcome = "goes on without it" if stored.path.startswith("rejects/") else "makes it again"
    return f"Once it is gone, `turnmill run` {outcome}."


def _file_problems(store: Store, stored: StoredFile) -> Iterator[str]:
    store.get(stored)
    yield from ()


def _content_checks(store: Store, catalog: Catalog, folder: Path) -> Iterator[Check]:
    buckets = sum(record.turns for record in catalog.blocks) // tuning.VERIFIED_TURNS_AT_ONCE + 1
    tasks = concerned_blocks(Draft(store, catalog), Duplicates)
    for task, numbered in zip(tasks, numbered_blocks(catalog), strict=True):
        yield partial(_block_problems, task, numbered, folder, buckets)
    yield partial(_rule_problems, catalog, folder)
    yield partial(_near_leak_problems, store, catalog)
    yield partial(_manifest_problems, store, catalog)


def _block_problems(task: FilterTask, numbered: BlockRecord, folder: Path, buckets: int) -> Iterator[str]:
    """It also adds the block's keys to the buckets' files, so that memory holds one block or one bucket."""
    store, record = task.store, task.record
    block = load_block(store, record, [*COUNT_COLUMNS, *task.rule.columns])
    keys = task.rule.keys(block, task.info)[0]
    is_training_opening = keys["is_opening"] & ~keys["validation"]
    keys = keys[is_training_opening | block.has_outcome(Outcome.KEPT)[rows_of(keys)]]
    for bucket, some in split_by(keys, buckets_of(keys["key"], buckets)):
        with open(folder / str(bucket), "ab") as file:
            file.write(some.tobytes())

    if count_outcomes(block) != record.tallies:
        yield f"{record.conversations.path} does not have the counts that {CATALOG} gives it."
    elif record.kept and (record != numbered or not _has_its_ids(store, record)):
        yield f"The {record.split} episodes from id {numbered.first_id:,} on are missing or misnumbered."
    elif record.kept and episodes_digest(block, record.ids()) != record.digest:
        yield f"{record.conversations.path} does not hold the episodes that were committed."


def _has_its_ids(store: Store, record: BlockRecord) -> bool:
    if record.episodes is None:
        return False
    ids = pq.read_table(pa.BufferReader(store.get(record.episodes)), columns=["episode_id"])["episode_id"]
    return np.array_equal(values(ids), record.ids())


def _rule_problems(catalog: Catalog, folder: Path) -> Iterator[str]:
    """Look for duplicates and leaks again. No kept episode should be one."""
    counts: Counter[tuple[int, int]] = Counter()
    for bucket in folder.iterdir():
        for number, drops in by_block(Duplicates.drops(np.fromfile(bucket, Duplicates.KEY))):
            counts.update((number, outcome) for outcome in drops["outcome"].tolist())
    for (number, outcome), count in sorted(counts.items()):
        record = catalog.blocks[number]
        path = (record.episodes or record.conversations).path
        yield f"{count:,} episodes in {path} {_BROKEN_RULES[Outcome(outcome)]}."


def _near_leak_problems(store: Store, catalog: Catalog) -> Iterator[str]:
    if catalog.screening.near_leaks and (count := count_near_leaks(store, catalog)):
        yield f"{count:,} validation conversations are nearly the same as training ones."


def unscreened_leaks(store: Store, catalog: Catalog) -> int:
    """The near leaks of a dataset whose builder did not look for them. They are no damage to it."""
    return 0 if catalog.screening.near_leaks else count_near_leaks(store, catalog)


def _manifest_problems(store: Store, catalog: Catalog) -> Iterator[str]:
    if not catalog.manifests:
        return
    plan, ranges = load_whole_plan(store, catalog), manifest_steps(catalog)
    if plan.row_stop > catalog.next_row("train") or ranges[0][0]:
        yield f"The plan in {CATALOG} does not fit the episodes and manifests."
        return
    # `watch` may retire episodes some time before it plans again.
    later = Gaps(each.ids for each in plan.table.retired if each.commit > plan.segments[-1].as_of)
    for stored, steps in zip(catalog.manifests, ranges, strict=True):
        lines = pq.read_table(pa.BufferReader(store.get(stored)))
        if not lines.filter(~later.holds(values(lines["episode_id"]))).equals(plan.manifest(*steps)):
            yield f"{stored.path} does not match the plan."


def _folder_problems(store: Store, catalog: Catalog) -> list[str]:
    """What lies beside the committed files. It can be judged only while nothing is being written."""
    if is_unfinished(store):
        return []
    stale = set(stale_views(store, catalog))
    if store.find(CARD):
        stale.discard(CARD)  # it is its owner's to edit
    if not store.find(CATALOG):
        stale.add(CATALOG)
    problems = [
        *(f"{name} is missing or out of date. `turnmill run` writes it again." for name in sorted(stale)),
        *(
            f"{name} is not part of the dataset, but readers would pick it up."
            for name in strays(store, catalog)
        ),
    ]
    return [] if problems and (is_unfinished(store) or store.catalog() != catalog) else problems


def _count_problems(catalog: Catalog) -> Iterator[str]:
    counts, recounted = Counter(catalog.counts), catalog.funnel()
    for name in sorted({*counts, *recounted}):
        if counts[name] != recounted[name]:
            yield f"{CATALOG} counts {counts[name]:,} {name}, but its parts add up to {recounted[name]:,}."
    for each in funnel_sums(recounted):
        name, words = each.whole
        if recounted[name] != sum(recounted[part] for part in (*each.dropped, *each.remaining)):
            yield f"The counts of {words} in {CATALOG} do not add up."
