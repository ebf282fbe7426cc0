"""Going on from an output that has lost files."""

from msgspec.structs import replace

from turnmill.commit.publish import Inventory, inventory
from turnmill.core.errors import Damaged, TurnmillError
from turnmill.core.terminal import warn
from turnmill.dataset.catalog import Catalog, StoredFile
from turnmill.dataset.folder import CATALOG, CATALOG_COPY, STAGING, Store

# Until the first commit sweeps it away, this file says that the blocks in the store are only staged.
_NO_COMMIT_YET = f"{STAGING}/first"


def recover(store: Store) -> bytes | None:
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


def without_lost(store: Store, catalog: Catalog, found: Inventory) -> Catalog:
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
            replace(each, episodes=left(each.episodes), sketches=left(each.sketches))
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


def require_removals(store: Store, catalog: Catalog) -> None:
    if catalog.removals and not _is_intact(store, stored := catalog.removals.hashes):
        raise TurnmillError(
            f"{store.path(stored.path)}, which keeps removed data out, is missing or damaged. "
            f"{remedy_for(stored)}"
        )


def _require_originals(store: Store, catalog: Catalog, found: Inventory) -> None:
    require_removals(store, catalog)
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
