"""The commit: `dataset.json` is written last, and what it does not list is removed after it."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby

import msgspec

from turnmill.commit.card import dataset_card
from turnmill.core.errors import Damaged, TurnmillError
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog
from turnmill.dataset.checksums import sealed
from turnmill.dataset.folder import CATALOG, CATALOG_COPY, JOB, STAGING, Draft, Store, checksum
from turnmill.exposure.measure import summarize
from turnmill.storage.files import TEMPORARY_PREFIX, is_remote

CARD, REPORT, SUMMARY = "README.md", "report.html", "exposure/summary.json"
_SWEEPING_THREADS = 8

Inventory = dict[str, int]  # the size of each file in an output, by its path from there

# Only a file with a name that Turnmill gives, in a folder where it gives it, is ever removed.
_PUBLISHED = re.compile(
    r"(episodes/train|episodes/validation|manifests|rejects)/[0-9-]+-[0-9a-f]{32}\.(parquet|jsonl)"
)
# A commit leaves these to the launcher, since a second attempt at it may be writing one.
_SCRATCH = re.compile(rf"{STAGING}/spill/.+|(.*/)?{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{32}}")
_INTERNAL = re.compile(r"store/(staging/.+|[a-z]+/[0-9a-f]{32}\.[a-z]+)")


def publish(draft: Draft) -> Draft:
    """Make the draft the dataset. Doing so twice, even at once, does no harm."""
    store = draft.store
    draft = draft.having(format_version=FORMAT_VERSION, counts=dict(sorted(draft.catalog.funnel().items())))
    data = _encoded(draft.catalog)
    store.files.sync_folders(store.path(each.path) for each in draft.catalog.files())
    try:
        if store.find(CATALOG) != data:
            _commit(draft, data)
        else:
            write_derived_files(store, draft.catalog)  # it may only have made lost files again
    except TurnmillError:
        # Another attempt at this commit may have got there first.
        if store.find(CATALOG) != data:
            raise
    # A late attempt must leave alone what a newer job writes. So it lists first, and then looks for one.
    found = inventory(store)
    if (job := store.find(JOB)) is None or checksum(job) == draft.token:
        sweep(store, draft.catalog, filter(_PUBLISHED.fullmatch, found) if draft.launcher_sweeps else found)
    token = draft.token if draft.launcher_sweeps else None
    return Draft(store, draft.catalog, checksum(data), token, draft.launcher_sweeps)


def _encoded(catalog: Catalog) -> bytes:
    return msgspec.json.format(sealed(catalog), indent=1) + b"\n"


def _commit(draft: Draft, data: bytes) -> None:
    """Write `dataset.json`, but not over a newer job or commit."""
    with _replacing_catalog(draft.store, data):
        _require_latest(draft)
        write_derived_files(draft.store, draft.catalog)
        _require_latest(draft)  # again, since a report may take a while to reach a bucket


def _require_latest(draft: Draft) -> None:
    draft.store.unchanged(JOB, draft.token)
    draft.store.unchanged(CATALOG, draft.parent)


def fence(store: Store, committed: bytes) -> None:
    """Keep a job whose launcher has gone from committing. Raises if it has replaced `committed` already."""
    store.files.delete([store.path(JOB)])
    # The job may be past its last check. In Cloud Storage, a new version still stops its write.
    with _replacing_catalog(store, committed) if is_remote(store.root) else nullcontext():
        store.unchanged(CATALOG, checksum(committed))


@contextmanager
def _replacing_catalog(store: Store, data: bytes) -> Iterator[None]:
    """Write after the block's checks. A bucket refuses if another has written since they began."""
    path, version = store.path(CATALOG), ""
    if is_remote(path):
        with suppress(FileNotFoundError):
            version = store.files.read_version(path).version
    yield
    if is_remote(path):
        store.files.replace_version(path, data, version)
    else:
        store.files.write(path, data)


def write_derived_files(store: Store, catalog: Catalog) -> None:
    """Bring the files with fixed names in line with the catalog, from which they follow."""
    for name, data in stale_derived_files(store, catalog).items():
        store.files.write(store.path(name), data)
    if catalog.format_version < FORMAT_VERSION and (committed := store.find(CATALOG)):
        # A commit that was given up may have left its own copy, and an older format is not encoded again.
        store.files.write(store.path(CATALOG_COPY), committed)
    if not catalog.report:
        store.files.delete(map(store.path, (REPORT, SUMMARY)))  # those of a dataset that this one replaces


def stale_derived_files(store: Store, catalog: Catalog) -> dict[str, bytes]:
    """What the files with fixed names should hold, where they do not."""
    derived = {CARD: dataset_card(catalog, store.find(CARD) or b"")}
    if catalog.report:
        with suppress(Damaged):  # the next commit makes it again
            derived[REPORT] = store.get(catalog.report)
    if catalog.plans and catalog.plan().measures:
        derived[SUMMARY] = msgspec.json.encode(summarize(store, catalog)) + b"\n"
    # Last, so that a commit which is recovered from it has all its files.
    if catalog.format_version == FORMAT_VERSION:
        derived[CATALOG_COPY] = _encoded(catalog)
    return {name: data for name, data in derived.items() if store.find(name) != data}


def inventory(store: Store) -> Inventory:
    return {info.path[len(store.path("")) :]: info.size for info in store.files.walk(store.root)}


def clear_scratch(store: Store, found: Inventory) -> None:
    store.files.delete(store.path(name) for name in found if _SCRATCH.fullmatch(name))


def roll_back(store: Store, catalog: Catalog | None, found: Inventory) -> None:
    """Take what a failed run wrote out of readers' sight. Its staged work stays for the next run."""
    clear_scratch(store, found)
    published = [name for name in _unlisted(catalog, found) if _PUBLISHED.fullmatch(name)]
    if published and not catalog:
        published = [CARD, REPORT, SUMMARY, *published]
    store.files.delete(map(store.path, published))
    # Last, since the run may have failed on a full disk.
    if catalog:
        write_derived_files(store, catalog)


def sweep(store: Store, catalog: Catalog, found: Iterable[str]) -> None:
    """Remove every file of Turnmill's that the catalog does not list."""
    debris = [
        name for name in _unlisted(catalog, found) if _PUBLISHED.fullmatch(name) or _INTERNAL.fullmatch(name)
    ]

    def turn(name: str) -> tuple[bool, bool]:
        """Readers' globs come right first. Receipts go before the blocks that they vouch for."""
        return name.startswith("store/"), not name.startswith(f"{STAGING}/receipt")

    # Each removal mostly waits for the disk, and the job's workers have nothing left to do meanwhile.
    with ThreadPoolExecutor(_SWEEPING_THREADS) as pool:
        for _, names in groupby(sorted(debris, key=turn), turn):
            list(pool.map(store.files.delete, ([store.path(name)] for name in names)))


def uncommitted_files(store: Store, catalog: Catalog) -> list[str]:
    """Files that readers' globs would find, but that are not committed."""
    pattern = re.compile(r"(episodes/(train|validation)|manifests)/[^/]+\.parquet|rejects/[^/]+\.jsonl")
    return [name for name in _unlisted(catalog, inventory(store)) if pattern.fullmatch(name)]


def _unlisted(catalog: Catalog | None, found: Iterable[str]) -> list[str]:
    listed = {stored.path for stored in catalog.files()} if catalog else set()
    return [name for name in found if name not in listed]
