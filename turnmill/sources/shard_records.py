"""The record of every shard that was read. `dataset.json` holds the latest, and a few files hold the rest.

Where `mask` hides part of a path, the records hide it too. A shard's name stays hidden for good.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import replace

from turnmill.cleaning.steps.step import Read
from turnmill.config import Config, Source
from turnmill.config.private_names import is_recorded_as, revealer
from turnmill.core import tuning
from turnmill.core.blocks import Rows, label_codes, labels, with_columns
from turnmill.dataset.catalog import Catalog, ShardRecord, StoredFile
from turnmill.dataset.folder import Store
from turnmill.sources.scanning import ChangedShard
from turnmill.storage.files import Files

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


def with_recorded_names(config: Config, files: Files) -> Config:
    """The config, with each source that is named after a masked path called as its dataset calls it.

    A newer version's mask may hide more of a path, and that must not make its source a new one.
    """
    if not any(source.masks and " #" in source.name for source in config.sources):
        return config
    catalog = Store(config.output, files).last_commit()
    known, sources = catalog.sources if catalog else {}, []
    unlisted = {name: record for name, record in known.items() if name not in config.sources_by_name}
    for source in config.sources:
        for name, record in unlisted.items() if " #" in source.name and source.name not in known else ():
            had_masks = {step.checksum for step in source.masks} <= {step.checksum for step in record.steps}
            if had_masks and is_recorded_as(source.path[0], record.source.path[0]):
                source = source.model_copy(update={"name": name})
                del unlisted[name]
                break
        sources.append(source)
    return config.model_copy(update={"sources": tuple(sources)})


def hidden_changes(changed: Sequence[ChangedShard], config: Config) -> list[ChangedShard]:
    hidden = _hidden(((each.source, text) for each in changed for text in each.shard[:2]), config)
    return [
        _moved(each, hidden[each.source, each.shard.path], hidden[each.source, each.shard.name])
        for each in changed
    ]


def revealed_changes(changed: Sequence[ChangedShard], files: Files) -> list[ChangedShard]:
    reveal = revealer(files)
    return [_moved(each, reveal(each.shard.path), each.shard.name) for each in changed]


def with_hidden_shards(
    store: Store, catalog: Catalog, records: Iterable[ShardRecord], config: Config, is_rebuild: bool
) -> Catalog:
    """`with_shards` under the config's masks. A rebuild may add one, which all records must meet."""
    records = [*(stored_shards(store, catalog) if is_rebuild else ()), *records]
    hidden = _hidden(((each.source, text) for each in records for text in (each.path, each.name)), config)
    return with_shards(
        store,
        replace(catalog, shards=(), earlier_shards=()) if is_rebuild else catalog,
        (
            replace(each, path=hidden[each.source, each.path], name=hidden[each.source, each.name])
            for each in records
        ),
    )


def with_hidden_names(block: Read, source: Source) -> Read:
    """Mask the shard names in a block that a rebuild reads, which may be older than the mask."""
    if not source.masks:
        return block
    keys = ("table",) if isinstance(block, Rows) else ("conversations", "turns")
    named = {
        key: label_codes(table["shard"])
        for key in keys
        if "shard" in (table := getattr(block, key)).column_names
    }
    known = [
        *(name for _, names in named.values() for name in names),
        *(each.shard for each in block.ledger.rejects),
    ]
    hidden = dict(zip(known, source.hidden_paths(known), strict=True))
    if all(name == each for name, each in hidden.items()):
        return block
    rejects = tuple(each._replace(shard=hidden[each.shard]) for each in block.ledger.rejects)
    changes: dict[str, Any] = {"ledger": dataclasses.replace(block.ledger, rejects=rejects)}
    for key, (codes, names) in named.items():
        shards = labels(codes, [hidden[name] for name in names], is_null=codes < 0)
        changes[key] = with_columns(getattr(block, key), shard=shards)
    return dataclasses.replace(block, **changes)


def _hidden(paths: Iterable[tuple[str, str]], config: Config) -> dict[tuple[str, str], str]:
    """Each path as masked, by source and path. A source that the config no longer lists masks none."""
    hidden = {each: each[1] for each in paths}
    for source in config.inputs.values():
        own = [each for each in hidden if each[0] == source.name]
        hidden.update(zip(own, source.hidden_paths([path for _, path in own]), strict=True))
    return hidden


def _moved(changed: ChangedShard, path: str, name: str) -> ChangedShard:
    followed = changed.followed and replace(changed.followed, path=path)
    return replace(changed, shard=changed.shard._replace(path=path, name=name), followed=followed)
