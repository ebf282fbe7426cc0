"""Log rotation gives a committed file's name to other content. The file's record must then give way."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnmill.config import Source
from turnmill.errors import ShardError
from turnmill.files import Files
from turnmill.intake.parts import plan_parts
from turnmill.intake.survey import Candidate, plan_probes, survey
from turnmill.reading import Shard
from turnmill.store.catalog import Catalog, ShardRecord
from turnmill.store.folder import CATALOG, Draft, Store, checksum
from turnmill.store.publish import publish


class Rotation(NamedTuple):
    record: ShardRecord
    moved_to: Shard | None  # the file that now starts with its bytes, if the source has one


def find_rotations(
    source: Source, committed: Sequence[ShardRecord], changed: Sequence[Shard], files: Files
) -> Iterator[Rotation]:
    """Of a source's records, those whose name a `changed` file has taken.

    A file whose content went nowhere else, and came from no other, is an edit. The commit refuses that.
    """
    by_path = {shard.path: shard for shard in changed}
    in_doubt = [
        each for each in committed if each.source == source.name and each.size and each.path in by_path
    ]
    displaced = []
    for record in in_doubt:
        if _starts_with(by_path[record.path], record, source, files):
            del by_path[record.path]
        else:
            displaced.append(record)
    unclaimed, lost = dict(by_path), []
    for record in displaced:
        others = (shard for shard in unclaimed.values() if shard.path != record.path)
        if moved_to := next((each for each in others if _starts_with(each, record, source, files)), None):
            yield Rotation(record, unclaimed.pop(moved_to.path))
        else:
            lost.append(record)
    for record in lost:
        if record.path not in unclaimed:
            yield Rotation(record, None)


def record_rotations(store: Store, catalog: Catalog, rotations: Sequence[Rotation]) -> Catalog:
    """Each record follows its bytes. One that has lost them keeps its rows under a path that is gone."""
    renamed = {
        record: replace(record, path=moved_to.path, name=moved_to.name)
        if moved_to
        else replace(record, path=f"{record.path} (until commit {catalog.commit})")
        for record, moved_to in rotations
    }
    draft = Draft(store, catalog, parent=checksum(store.files.read(store.path(CATALOG))))
    return publish(draft.having(shards=tuple(renamed.get(each, each) for each in catalog.shards))).catalog


def _starts_with(shard: Shard, record: ShardRecord, source: Source, files: Files) -> bool:
    if shard.size < record.size:
        return False
    start = Candidate(source.name, shard._replace(size=record.size))
    probes = (probe for some in plan_probes([start]) for probe in some)
    try:
        (found,) = plan_parts(survey(probes, {source.name: source}, files)).shards
    except ShardError:
        # An outage is no sign of rotation. The commit will say what is wrong with the file.
        return shard.path == record.path
    return found.checksum == record.checksum
