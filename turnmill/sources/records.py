"""A pipeline's own records as a source. They have no order and no file, so their hashes stand for both.

Records are read in the order of their hashes, a range of hashes at a time. A dataset keeps the hashes that it
has read, in a file for each range, and passes over a record that comes again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from turnmill.core import tuning
from turnmill.core.blocks import Conversations, Rows
from turnmill.dataset.catalog import StoredFile
from turnmill.dataset.folder import Store
from turnmill.reading.deciding import decided_by_records
from turnmill.reading.detection.decision import Decision
from turnmill.reading.formats.batches import ValueBatch
from turnmill.reading.problems import RecordError
from turnmill.reading.shards import Shard
from turnmill.reading.spans import read_batches
from turnmill.reading.user_records import as_record
from turnmill.sources.part_reader import PartReader
from turnmill.sources.parts import placed

RECORDS = "records"  # the path of such a source, and its name unless it is given one

# With 64 bits, one of a billion records might be taken for another, and be lost unnoticed.
_HASH = np.dtype("S16")
_sorted_json = msgspec.json.Encoder(order="sorted", enc_hook=str)

Hashed = tuple[bytes, int, Any]  # a record's hash, its size, and itself


def hashed(record: Any) -> Hashed:
    """The hash is of the content, so it is the same for a dict, a Row and JSON, in any order of keys."""
    content = as_record(record)
    data = ascii(record).encode() if isinstance(content, RecordError) else _sorted_json.encode(content)
    return xxhash.xxh3_128_digest(data), len(data), record


class SeenRange(NamedTuple):
    """All the hashes that a source has had in one range, with those of this transaction."""

    source: str
    number: int
    hashes: StoredFile
    new_records: int


class RecordParts(NamedTuple):
    """How one source's records are cut into parts, each an equal range of hashes, and how those are read."""

    reader: PartReader
    source: str
    shard: str  # the name that stands in place of a file's
    seen: Sequence[StoredFile] = ()  # the hashes that earlier commits read, in equal ranges
    weight: int = 0  # the size of all the records

    def planned_by(self, first: Sequence[Hashed], weight: int) -> Self:
        """With the size of all the records, and the layout that the first ones show."""
        source = self.reader.sources[self.source]
        if first:
            source = decided_by_records(source, [record for _, _, record in first], self.shard)
        return self._replace(reader=self.reader._replace(sources={self.source: source}), weight=weight)

    @property
    def parts(self) -> int:
        return (self.weight + sum(each.size for each in self.seen)) // tuning.PART_BYTES + 1

    def part_of(self, digest: bytes) -> int:
        return int.from_bytes(digest) * self.parts >> 8 * _HASH.itemsize

    def read(
        self, part: int, records: Iterable[Hashed], sizes: Mapping[int, int], store: Store | None = None
    ) -> Iterator[Conversations | Rows | SeenRange]:
        """The blocks of a part's new records and, for a dataset's `store`, the part's `SeenRange`.

        `sizes` is the number of records in each part, by which a record gets its number among them all.
        """
        ordered = sorted(records, key=itemgetter(0))
        numbered = list(enumerate(ordered, 1 + sum(size for each, size in sizes.items() if each < part)))
        if store:
            seen, hashes = self._seen_in(part, store), np.array([each[0] for each in ordered], _HASH)
            numbered = [numbered[index] for index in np.flatnonzero(~np.isin(hashes, seen))]
            stored = store.put("store/seen/", np.union1d(seen, hashes).tobytes(), ".bin")
            yield SeenRange(self.source, part, stored, len(numbered))
        if numbered:
            yield from map(self.reader.as_read, self._blocks(part, numbered))

    def _blocks(self, part: int, numbered: Iterable[tuple[int, Hashed]]) -> Iterator[Conversations | Rows]:
        source, shard = self.reader.sources[self.source], Shard(self.shard, self.shard, 0, 0.0)
        batch = ValueBatch.numbered(shard, ((number, as_record(each[2])) for number, each in numbered))

        def read(fields: Sequence[str]) -> Iterator[Conversations | Rows]:
            return placed(read_batches([batch], Decision(source, fields, in_files=False)), source, part)

        return self.reader.without_removed(source, read)

    def _seen_in(self, part: int, store: Store) -> NDArray[np.bytes_]:
        files, parts = len(self.seen), self.parts
        overlapping = self.seen[part * files // parts : -(-(part + 1) * files // parts)]
        hashes = np.frombuffer(b"".join(map(store.get, overlapping)), _HASH)
        start, stop = (
            np.searchsorted(hashes, self._first_hash(each)) if each < parts else None
            for each in (part, part + 1)
        )
        return hashes[start:stop]

    def _first_hash(self, part: int) -> bytes:
        return (-(-(part << 8 * _HASH.itemsize) // self.parts)).to_bytes(_HASH.itemsize)
