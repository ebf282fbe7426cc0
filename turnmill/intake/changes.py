"""Comparing a config and its shards with the last commit, from names, sizes and times alone."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from turnmill.config import Config, Source, SplitSettings
from turnmill.errors import TurnmillError, UsageError
from turnmill.files import Files
from turnmill.intake.survey import Candidate
from turnmill.reading import Shard, find_shards
from turnmill.store.catalog import Catalog, ShardRecord

Listing = Mapping[str, Sequence[Shard]]  # by source

_NAMES_LISTED = 10


class Changes(NamedTuple):
    candidates: list[Candidate]
    gone: list[ShardRecord]  # committed, but no longer among their source's shards


def list_shards(sources: Sequence[Source], files: Files, output: str | None = None) -> Listing:
    return {source.name: find_shards(source, files, output) for source in sources}


def require_shards(sources: Sequence[Source], listing: Listing, known: Sequence[ShardRecord] = ()) -> None:
    """A path that matches nothing is a mistake, unless its shards were read and then rotated away."""
    read_before = {record.source for record in known}
    for source in sources:
        if not listing[source.name] and source.name not in read_before:
            raise TurnmillError(
                f"No file matches {', '.join(source.path)} (source {source.name!r}). Check the path: "
                "in a config, a relative one starts at the config file."
            )


def find_changes(listing: Listing, committed: Sequence[ShardRecord] = ()) -> Changes:
    unseen = {(record.source, record.path): record for record in committed}
    candidates = []
    for source, shards in listing.items():
        for shard in shards:
            previous = unseen.pop((source, shard.path), None)
            if previous is None or (previous.size, previous.modified) != (shard.size, shard.modified):
                candidates.append(Candidate(source, shard, previous))
    return Changes(candidates, list(unseen.values()))


def require_same_settings(config: Config, catalog: Catalog, listing: Listing) -> None:
    """Refuse a config under which the committed episodes would have come out differently."""
    split = SplitSettings.parse(catalog.config.get("split", {}))
    changed = [
        *_differences("episodes.", catalog.settings.model_dump(), config.episodes.model_dump()),
        *_differences("split.", split.model_dump(), config.split.model_dump()),
        *(f"keep (adds {name!r})" for name in config.kept if name not in catalog.kept),
    ]
    for source in config.sources:
        if record := catalog.sources.get(source.name):
            before, now = record.source.reading_settings(), source.reading_settings()
            changed += _differences(f"source {source.name!r}: ", before, now)
            unread = [name for name in config.wanted(source) if record.counts and name not in record.fields]
            changed += [
                f"the field {name!r}, which source {source.name!r} was read without" for name in unread
            ]
    changed += _renamed_sources(catalog, listing)
    if changed:
        raise UsageError(
            f"{config.output} was built with other settings. Changed: {'; '.join(changed)}. "
            "Change them back, build the dataset again with --overwrite, or name a new output folder."
        )


def require_rebuildable(catalog: Catalog, listing: Listing, files: Files, output: str) -> None:
    """Refuse to overwrite what may be the only copy of a shard's conversations."""
    listed = {(shard.name, shard.size) for shards in listing.values() for shard in shards}
    paths = {shard.path for shards in listing.values() for shard in shards}
    lost = [
        record.path
        for record in catalog.shards
        if record.path not in paths
        and (record.name, record.size) not in listed
        and not files.stat(record.path)
    ]
    if lost:
        raise TurnmillError(
            f"--overwrite would lose data: {output} holds the conversations of shards that can no longer be "
            f"read: {some_of(lost)}. Restore them, or name a new output folder."
        )


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _differences(prefix: str, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{prefix}{key} (was {before.get(key, 'not set')}, is {now.get(key, 'not set')})"
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def _renamed_sources(catalog: Catalog, listing: Listing) -> list[str]:
    orphans = {record.path: record.source for record in catalog.shards if record.source not in listing}
    renamed = {
        (orphans[shard.path], name)
        for name, shards in listing.items()
        for shard in shards
        if shard.path in orphans
    }
    return [f"the name of source {before!r} (is {now!r})" for before, now in sorted(renamed)]
