"""Checking a dataset against its own `dataset.json`, and against the rules."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from turnmill.commit.filtering import FilterTask, concerned_blocks
from turnmill.commit.publish import CARD, stale_derived_files, uncommitted_files
from turnmill.commit.screening import task_for_each_block
from turnmill.commit.transaction import is_original, remedy_for
from turnmill.core import tuning
from turnmill.core.arrays import Records, split_by, values
from turnmill.core.blocks import stacked
from turnmill.core.errors import Damaged
from turnmill.core.partitions import partitions_of
from turnmill.dataset.blocks import COUNT_COLUMNS, count_outcomes
from turnmill.dataset.catalog import BlockRecord, Catalog, StoredFile
from turnmill.dataset.folder import CATALOG, JOB, Draft, Store
from turnmill.dataset.funnel import funnel_sums
from turnmill.dataset.parquet import episodes_digest, manifest_steps, numbered_blocks
from turnmill.dataset.plans import load_whole_plan
from turnmill.dataset.reader_files import ReaderFile, blocks_by_file, encode_file
from turnmill.dataset.scan import ScannedBlock, in_parallel, scan
from turnmill.dataset.shown import SHOWN_COLUMNS, no_longer_live
from turnmill.dataset.tables import decode_tables
from turnmill.dedupe.duplicates import Duplicates
from turnmill.dedupe.filter import by_block, indices_of
from turnmill.dedupe.similarity import BAND, CANDIDATE, Thresholds, find_candidates, likeliest
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.planning.rows import Gaps
from turnmill.storage.lock import LOCK

_BROKEN_RULES = {
    Outcome.DUPLICATE: "repeat earlier ones",
    Outcome.LEAK: "leak from training",
    Outcome.EQUALS_BAD: "equal one that was rated bad",
}


def find_damage(store: Store, catalog: Catalog) -> list[str]:
    """A sentence for each thing that is wrong. It looks inside the files only if they are all intact."""

    def damage_to(stored: StoredFile) -> list[str]:
        with _noting_damage(store, catalog, own := list[str]()):
            store.get(stored)
        return own

    found = in_parallel(damage_to, dict.fromkeys(catalog.files()), lambda stored: stored.size)
    problems = list(chain.from_iterable(found))
    checks = _block_problems, _near_leak_problems, _manifest_problems, _reader_problems
    for check in () if problems else checks:
        with _noting_damage(store, catalog, problems):
            problems += check(store, catalog)
    return [*problems, *_folder_problems(store, catalog), *_count_problems(catalog)]


def has_pending_run(store: Store) -> bool:
    """Whether a run is under way or was killed. Its files are then no damage to the last commit."""
    return any(store.files.stat(store.path(name)) for name in (JOB, LOCK))


def unscreened_leaks(store: Store, catalog: Catalog) -> int:
    """The validation conversations that leak in a way for which the dataset's builder did not look.

    They are no damage to it. Format 2 did not look for the twins of retired episodes.
    """
    near = 0 if catalog.screening.near_leaks else _count_near_leaks(store, catalog)
    if not catalog.episodes("validation"):
        return near
    shown = no_longer_live(store, catalog)

    def leaking(each: ScannedBlock) -> int:
        leaks = each.block.has_outcome(Outcome.KEPT) & shown.gives_away(each.block)
        return len(np.unique(each.block.owner[leaks]))

    return near + sum(scan(store, catalog, leaking, SHOWN_COLUMNS, only=lambda each: each.split != "train"))


@contextmanager
def _noting_damage(store: Store, catalog: Catalog, problems: list[str]) -> Iterator[None]:
    """A commit may remove files meanwhile. That is no damage, and starting again might never end."""
    try:
        yield
    except Damaged as error:
        stored = next(each for each in catalog.files() if store.path(each.path) == error.path)
        if stored in store.catalog().files():
            problems.append(f"{stored.path} {error.problem}. {_remedy(stored)}")


def _remedy(stored: StoredFile) -> str:
    if is_original(stored):
        return remedy_for(stored)
    outcome = "goes on without it" if stored.path.startswith("rejects/") else "makes it again"
    return f"Once it is gone, `turnmill run` {outcome}."


def _in_partitions(arrays: Iterable[Records], dtype: np.dtype[np.void], rows: int) -> Iterator[Records]:
    """The pipeline's shuffle of about this many keys, in one process whose memory holds one partition."""
    partitions = rows // tuning.VERIFIED_TURNS_AT_ONCE + 1
    with tempfile.TemporaryDirectory(prefix="turnmill-") as folder:
        for keys in arrays:
            for partition, some in split_by(keys, partitions_of(keys["key"], partitions)):
                with Path(folder, str(partition)).open("ab") as file:
                    file.write(some.tobytes())
        yield from (np.fromfile(path, dtype) for path in Path(folder).iterdir())


def _block_problems(store: Store, catalog: Catalog) -> list[str]:
    """Check each block, and look for duplicates and leaks again. No kept episode should be one."""
    problems, counts = list[str](), Counter[tuple[int, int]]()

    def check(each: tuple[FilterTask, BlockRecord]) -> tuple[Records, list[str]]:
        (task, numbered), kept, own = each, np.zeros(0, Duplicates.KEY), list[str]()
        with _noting_damage(store, catalog, own):
            block = task.load([*COUNT_COLUMNS, *task.rule.columns])
            keys = task.rule.keys(block, task.info)[0]
            is_training_opening = keys["is_opening"] & ~keys["validation"]
            kept = keys[
                is_training_opening | keys["is_bad"] | block.has_outcome(Outcome.KEPT)[indices_of(keys)]
            ]
            own += _record_problems(store, task.record, numbered, block)
        return kept, own

    def kept_keys() -> Iterator[Records]:
        tasks = zip(
            concerned_blocks(Draft(store, catalog), Duplicates), numbered_blocks(catalog), strict=True
        )
        for keys, own in in_parallel(check, tasks, lambda each: each[1].weight):
            problems.extend(own)
            yield keys

    for partition in _in_partitions(
        kept_keys(), Duplicates.KEY, sum(record.turns for record in catalog.blocks)
    ):
        for number, drops in by_block(Duplicates.drops(partition)):
            counts.update((number, outcome) for outcome in drops["outcome"].tolist())
    for (number, outcome), count in sorted(counts.items()):
        record = catalog.blocks[number]
        first, *others = record.written_files() or [record.conversations]
        path = first.path + " and the files after it" * bool(others)
        problems.append(f"{count:,} episodes in {path} {_BROKEN_RULES[Outcome(outcome)]}.")
    return problems


def _record_problems(
    store: Store, record: BlockRecord, numbered: BlockRecord, block: Episodes
) -> Iterator[str]:
    tallies = count_outcomes(block)
    if not record.counts_what_it_teaches:
        tallies = tuple(replace(each, continuation_bytes=0, loss_tokens=0) for each in tallies)
    if tallies != record.tallies:
        yield f"{record.conversations.path} does not have the counts that {CATALOG} gives it."
    elif record.kept and (record != numbered or not _has_its_ids(store, record)):
        yield f"The {record.split} episodes from id {numbered.first_id:,} on are missing or misnumbered."
    elif record.kept and episodes_digest(block, record.ids()) != record.digest:
        yield f"{record.conversations.path} does not hold the episodes that were committed."


def _has_its_ids(store: Store, record: BlockRecord) -> bool:
    if not record.is_written:
        return False
    files = (pa.BufferReader(store.get(stored)) for stored in record.written_files())
    ids = [values(pq.read_table(each, columns=["episode_id"])["episode_id"]) for each in files]
    return np.array_equal(np.concatenate(ids), record.ids())


def _near_leak_problems(store: Store, catalog: Catalog) -> Iterator[str]:
    if catalog.screening.near_leaks and (count := _count_near_leaks(store, catalog)):
        yield f"{count:,} validation conversations are nearly the same as training ones."


def _count_near_leaks(store: Store, catalog: Catalog) -> int:
    """The kept validation conversations that are like a training one, by the steps that a commit takes."""
    if not catalog.episodes("validation"):
        return 0
    thresholds = Thresholds.of(catalog.screening.near_duplicates)._replace(within=None)
    tasks = task_for_each_block(Draft(store, catalog), thresholds)
    keys = in_parallel(lambda task: task.keys()[0], tasks, lambda task: task.record.weight)
    # A conversation of two turns has 16 bands.
    bands = _in_partitions(keys, BAND, 8 * sum(task.record.turns for task in tasks))
    found = [np.zeros(0, CANDIDATE), *(each for some in bands for each in find_candidates(some, thresholds))]
    chosen, requests, answers = {}, defaultdict(list), defaultdict(list)
    for number, candidates in by_block(likeliest(np.concatenate(found))):
        if (is_kept := tasks[number].load(()).owns(Outcome.KEPT)[indices_of(candidates)]).any():
            chosen[number] = candidates[is_kept]
            for holder, some in tasks[number].requests(chosen[number]).by_destination():
                requests[holder].append(some)
    for holder, parts in requests.items():
        for parcel in tasks[holder].answers(np.concatenate(parts)):
            for asker, answer in parcel.by_destination():
                answers[asker].append(answer)
    return sum(len(tasks[number].matches(each, stacked(answers[number]))) for number, each in chosen.items())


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


def _reader_problems(store: Store, catalog: Catalog) -> Iterator[str]:
    """Build each file of the reader's cache in memory, and read its first and last episode and row."""
    for run in (*blocks_by_file(catalog, "train"), *blocks_by_file(catalog, "validation")):
        try:
            file = ReaderFile(run[0], decode_tables(encode_file(store, catalog, run)))
            file.episodes(file.ids_at(np.array([0, -1])))
            if catalog.settings.pack:
                file.token_rows(run[0].first_row + file.index().sorted_rows[[0, -1]], Gaps())
        except Damaged:
            raise
        except Exception as error:
            split, first = run[0].split, run[0].first_id
            yield f"open_dataset cannot read the {split} episodes from id {first:,} on: {error!r}."


def _folder_problems(store: Store, catalog: Catalog) -> list[str]:
    """What lies beside the committed files. It can be judged only while nothing is being written."""
    if has_pending_run(store):
        return []
    stale = set(stale_derived_files(store, catalog))
    if store.find(CARD):
        stale.discard(CARD)  # it is its owner's to edit
    if not store.find(CATALOG):
        stale.add(CATALOG)
    problems = [
        *(f"{name} is missing or out of date. `turnmill run` writes it again." for name in sorted(stale)),
        *(
            f"{name} is not part of the dataset, but readers would pick it up."
            for name in uncommitted_files(store, catalog)
        ),
    ]
    return [] if problems and (has_pending_run(store) or store.catalog() != catalog) else problems


def _count_problems(catalog: Catalog) -> Iterator[str]:
    counts, recounted = Counter(catalog.counts), catalog.funnel()
    for name in sorted({*counts, *recounted}):
        if counts[name] != recounted[name]:
            yield f"{CATALOG} counts {counts[name]:,} {name}, but its parts add up to {recounted[name]:,}."
    for each in funnel_sums(recounted):
        name, words = each.whole
        if recounted[name] != sum(recounted[part] for part in (*each.dropped, *each.remaining)):
            yield f"The counts of {words} in {CATALOG} do not add up."
