"""Whether a file starts with the content that a shard record describes.

A checksum is the sum of the pages' digests. So parts of a file are scanned apart, and a log that grew needs
only its last page read again. A head is the digest of the first 1, 2, 4... bytes, up to a page. It finds the
few records that a file may go on with.
"""

from collections.abc import Iterable
from typing import BinaryIO

import xxhash

from turnmill.core import tuning
from turnmill.core.limits import BATCH_BYTES
from turnmill.dataset.catalog import ShardRecord
from turnmill.reading.content import Content, page_digests, page_start

_FORMAT_1_CHUNK_BYTES = 4 << 20


def checksum_of(digests: Iterable[int]) -> str:
    return f"{sum(digests) % (1 << 64):016x}"


def heads_of(first_page: bytes) -> tuple[str, ...]:
    view = memoryview(first_page)
    return tuple(xxhash.xxh3_64_hexdigest(view[: 1 << power]) for power in range(len(view).bit_length()))


def head_among(heads: tuple[str, ...], length: int) -> str:
    """The longest head that lies within this many bytes."""
    within = heads[: length.bit_length()]
    return within[-1] if within else ""


def opening_of(first_page: bytes) -> str:
    """A digest of the first two lines. Most edits leave them alone, and a new log has others."""
    return xxhash.xxh3_64_hexdigest(b"\n".join(first_page.split(b"\n", 2)[:2]))


def starts_with(content: Content, record: ShardRecord) -> bool:
    """Whether the content starts with what the record has read. It reads all of that to find out."""
    if record.head not in heads_of(content.between(0, tuning.SHARD_PAGE_BYTES)):
        return False
    digests, start = [], 0
    for chunk in content.chunks(0, record.read_to, BATCH_BYTES):
        digests += page_digests(chunk, start)
        start += len(chunk)
    return checksum_of(digests) == record.checksum


def has_same_ends(content: Content, record: ShardRecord) -> bool:
    """Whether the first and the last page that the record has read are as they were."""
    if not record.read_to or content.compression:
        return False
    start = page_start(record.read_to - 1)
    last = checksum_of(page_digests(content.between(start, record.read_to), start))
    return last == record.last_page and record.head in heads_of(content.between(0, tuning.SHARD_PAGE_BYTES))


def known_row(followed: ShardRecord | None) -> tuple[int, int]:
    """The offset and line at which a table's row is known to begin, in a file that has the same ends."""
    return (followed.read_to, followed.lines + 1) if followed and followed.ends_row else (0, 1)


def starts_with_format_1(file: BinaryIO, record: ShardRecord) -> bool:
    """`starts_with` for a record of format 1, which has no head, and a checksum of all the stored bytes."""
    starts = range(0, record.size, _FORMAT_1_CHUNK_BYTES)
    chunks = (file.read(min(_FORMAT_1_CHUNK_BYTES, record.size - start)) for start in starts)
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, chunks))) == record.checksum
