"""The record of every shard that was read. `dataset.json` holds the latest, and a few files hold the rest."""

from collections.abc import Iterable
from itertools import chain

import msgspec
from msgspec.structs import replace

from turnmill.config.private_names import revealer
from turnmill.core import tuning
from turnmill.dataset.catalog import Catalog, ShardRecord, StoredFile
from turnmill.dataset.folder import Store

# The files of the catalog that was read last, by checksum. So a watch downloads each one once.
_loaded: dict[str, list[ShardRecord]] = {}


def all_shards(store: Store, catalog: Catalog | None) -> list[ShardRecord]:
    """The records of all shards, first read first, with the true path of each file that is still there."""
    reveal = revealer(store.files)
    return [
        each if (path := reveal(each.path)) == each.path else replace(each, path=path)
        for each in stored_shards(store, catalog)
    ]


def stored_shards(store: Store, catalog: Catalog | None) -> list[ShardRecord]:
    """The records of all shards as they are stored, where `mask` may have hidden part of a path."""
    if catalog is None:
        return []
    return _latest(chain(*_load(store, catalog.earlier_shards), catalog.shards))


def with_shards(store: Store, catalog: Catalog, records: Iterable[ShardRecord]) -> Catalog:
    """The catalog with these records, each in place of any that has its source and name."""
    recent = _latest(chain(catalog.shards, records))
    # Those with an unfinished line stay, since the catalog counts that line and lists its reject.
    moved = [record for record in recent if not record.unfinished]
    if len(moved) <= tuning.SHARDS_IN_CATALOG:
        return replace(catalog, shards=tuple(recent))
    # Each file is over twice as long as the next, so there are few, and a record is seldom written again.
    earlier = _load(store, catalog.earlier_shards)
    while earlier and len(earlier[-1]) <= 2 * len(moved):
        moved = _latest(chain(earlier.pop(), moved))
    stored = store.put("store/shards/", msgspec.json.encode(moved), ".json")
    _loaded[stored.checksum] = moved
    return replace(
        catalog,
        shards=tuple(record for record in recent if record.unfinished),
        earlier_shards=(*catalog.earlier_shards[: len(earlier)], stored),
    )


def _latest(records: Iterable[ShardRecord]) -> list[ShardRecord]:
    return list({(record.source, record.name): record for record in records}.values())


def _load(store: Store, files: Iterable[StoredFile]) -> list[list[ShardRecord]]:
    found = {
        each.checksum: _loaded.get(each.checksum)
        or msgspec.json.decode(store.get(each), type=list[ShardRecord])
        for each in files
    }
    _loaded.clear()
    _loaded.update(found)
    return list(found.values())
