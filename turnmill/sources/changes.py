"""Comparing a config and its shards with the last commit, from names, sizes and times alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from turnmill.config import Config, Source
from turnmill.config.private_names import is_recorded_as
from turnmill.config.source import FEEDBACK_OF, FeedbackFiles, with_feedback_files
from turnmill.core.errors import TurnmillError
from turnmill.dataset.catalog import Catalog, ShardRecord, SourceRecord
from turnmill.dataset.recipe import differences, refuse_changes
from turnmill.reading import Shard, find_shards
from turnmill.reading.reply_keys import id_column
from turnmill.reading.settings import without_remedies
from turnmill.sources.growth import open_for_writing
from turnmill.sources.scanning import ChangedShard
from turnmill.storage.files import Files

Listing = Mapping[str, Sequence[Shard]]  # by source

_NAMES_LISTED = 10


class Changes(NamedTuple):
    changed: list[ChangedShard]
    # The runs of committed records whose file is listed as it was, each as a start and a stop.
    in_place: list[tuple[int, int]]


def list_shards(sources: Sequence[Source], files: Files, output: str | None = None) -> Listing:
    """The files of these sources and of their feedback. A file of feedback that lies among logs is no log."""
    listing = {name: find_shards(each, files, output) for name, each in with_feedback_files(sources).items()}
    apart = (each for each in sources if each.feedback and each.feedback.path not in ((), each.path))
    if feedback := {shard.path for each in apart for shard in listing[FEEDBACK_OF + each.name]}:
        for source in sources:
            listing[source.name] = [each for each in listing[source.name] if each.path not in feedback]
    return listing


def unmatched_paths(sources: Sequence[Source], listing: Listing, files: Files) -> list[tuple[str, str]]:
    """The source and path of each path that gives no shard. Beside others that do, it need only exist."""
    unmatched = []
    for source in with_feedback_files(sources).values():
        found = {shard.path for shard in listing[source.name]}
        if isinstance(source, FeedbackFiles) and all(map(os.path.isdir, source.path)):
            continue  # feedback may be yet to come
        if not found:
            unmatched += [(source.name, path) for path in source.path]
        elif len(source.path) > 1:
            unsure = (path for path in source.path if path not in found and not os.path.exists(path))
            alone = (source.model_copy(update={"path": (path,)}) for path in unsure)
            unmatched += [(source.name, each.path[0]) for each in alone if not find_shards(each, files)]
    return unmatched


def require_matches(
    unmatched: Sequence[tuple[str, str]],
    catalog: Catalog | None = None,
    committed: Sequence[ShardRecord] = (),
) -> None:
    """A path that matches nothing is a mistake, unless it was read before and its shards rotated away."""
    read_before = {(record.source, record.path) for record in committed}
    if catalog:
        names = {record.source for record in committed}
        known = with_feedback_files(record.source for record in catalog.sources.values())
        read_before |= {(name, path) for name in names & known.keys() for path in known[name].path}
    for name, path in (each for each in unmatched if each not in read_before):
        if not any(name == source and is_recorded_as(path, each) for source, each in read_before):
            raise TurnmillError(
                f"No file matches {path} (source {name!r}). Check the path: "
                "in a config, a relative one starts at the config file."
            )


def is_unchanged(shard: Shard, record: ShardRecord) -> bool:
    """Compares the sizes, and a bucket's checksums where there are any, or else the times."""
    if shard.etag and record.etag:
        return (shard.size, shard.etag) == (record.size, record.etag)
    return (shard.size, shard.modified) == (record.size, record.modified)


def find_changes(listing: Listing, committed: Sequence[ShardRecord] = ()) -> Changes:
    numbers = {(record.source, record.path): number for number, record in enumerate(committed)}
    changed, in_place = [], []
    for source, shards in listing.items():
        for shard in shards:
            number = numbers.get((source, shard.path))
            if number is not None and is_unchanged(shard, committed[number]):
                in_place.append(number)
            else:
                changed.append(ChangedShard(source, shard))
    runs: list[tuple[int, int]] = []
    for number in sorted(in_place):
        start = runs.pop()[0] if runs and runs[-1][1] == number else number
        runs.append((start, number + 1))
    return Changes(changed, runs)


def with_writers(changed: list[ChangedShard]) -> list[ChangedShard]:
    """Mark the files that are open for writing."""
    written = open_for_writing(each.shard.path for each in changed)
    return [replace(each, is_open=each.shard.path in written) for each in changed]


def gone_shards(listing: Listing, committed: Sequence[ShardRecord]) -> list[ShardRecord]:
    """The logs of which no listed file has the content, as far as their records show."""
    listed = {(source, shard.path) for source, shards in listing.items() for shard in shards}
    kept = {record.checksum for record in committed if (record.source, record.path) in listed}
    return [each for each in committed if each.has_own_records and each.checksum not in kept]


def require_same_settings(
    config: Config, catalog: Catalog, listing: Listing, committed: Sequence[ShardRecord]
) -> None:
    """Refuse a config under which the committed shards would have been read differently."""
    changed = [f"keep (adds {name!r})" for name in config.kept if name not in catalog.kept]
    for source in config.sources:
        if record := catalog.sources.get(source.name):
            # An earlier version may have recorded a speaker that the masks hide by now.
            before = record.source.under(source.masks).reading_settings()
            now = without_remedies(source, record.source).reading_settings()
            changed += differences(
                f"source {source.name!r}: ", before, with_feedback_as(before, now, source, catalog)
            )
            unread = unread_fields(config, source, record) if record.counts else []
            changed += [
                f"the field {name!r}, which source {source.name!r} was read without" for name in unread
            ]
    refuse_changes([*changed, *_renamed_sources(committed, listing)], config.output)


def with_feedback_as(
    before: dict[str, Any], now: dict[str, Any], source: Source, catalog: Catalog
) -> dict[str, Any]:
    """The reading settings `now`, less any change to `feedback` that alters nothing which is stored."""
    stored, names = [each for each in catalog.feedback if each.source == source.name], set[str]()
    free = {key for key in before | now if key.startswith("feedback.")} - {"feedback.require"}
    if stored:
        # These only let through what would have failed.
        names = {name for each in stored for name in each.names}
        is_same = "feedback.name" not in before and names <= {*now.get("feedback.name", ())}
        keeps_words = before.get("feedback.words", {}).items() <= now.get("feedback.words", {}).items()
        free = {*["feedback.name"] * is_same, *["feedback.words"] * keeps_words}
    return {key: value for key, value in now.items() if key not in free} | {
        key: before[key] for key in free & before.keys()
    }


def unread_fields(config: Config, source: Source, record: SourceRecord) -> list[str]:
    """The fields that the config needs of stored conversations, and that those lack."""
    others = config.wanted(source.model_copy(update={"feedback": None}))
    return [
        name
        for name in config.wanted(source)
        if name not in record.fields and (name in others or not id_column(name, record.as_read(source)))
    ]


def require_rebuildable(lost: Iterable[ShardRecord], output: str) -> None:
    """Refuse to overwrite what may be the only copy of a shard's conversations."""
    if paths := [record.path for record in lost]:
        raise TurnmillError(
            f"--overwrite would lose data: {output} holds the records of shards that can no longer be "
            f"read: {some_of(paths)}. Restore them, use --rebuild, which needs no old log, "
            "or name a new output folder."
        )


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _renamed_sources(records: Sequence[ShardRecord], listing: Listing) -> list[str]:
    """The sources whose committed shards now belong to another, as when two unnamed ones change places."""
    listed = {(name, shard.path) for name, shards in listing.items() for shard in shards}
    committed = {(record.source, record.path) for record in records}
    orphans = {path: name for name, path in sorted(committed - listed)}
    renamed = {(orphans[path], name) for name, path in listed - committed if path in orphans}
    return [f"a source's `name` (was {before}, is {now})" for before, now in sorted(renamed)]
