"""A first, quick pass over the stored bytes: checksums, and the line ends at which a shard can be cut."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash

from turnmill.config import Source
from turnmill.errors import ShardError
from turnmill.files import Files
from turnmill.limits import MAX_RECORD_BYTES, REJECT_CHARACTERS
from turnmill.reading import Shard, splitting
from turnmill.store.catalog import ShardRecord

# A shard's checksum is the hash of its chunks' hashes, so this size is part of the format.
CHUNK = 4 << 20
_BYTES_AT_ONCE = 32 << 20
# Opening an object in a bucket takes as long as reading about this much.
_COST_OF_OPENING = 64 << 10


class Candidate(msgspec.Struct, frozen=True):
    """A shard that is new, or that differs in size or time from its committed `previous`."""

    source: str
    shard: Shard
    previous: ShardRecord | None = None


class Probe(NamedTuple):
    number: int  # of the candidate, in reading order
    candidate: Candidate
    start: int


class Finding(NamedTuple):
    probe: Probe
    digest: bytes
    previous_digest: bytes  # of the chunk's bytes that were there at the last commit
    newlines: int
    line_end: int  # just after the chunk's last newline, or 0 if it has none
    splitting: str = "whole"  # this and the next are found with a shard's last chunk
    unfinished: str | None = None  # a last line that is no whole record yet


def plan_probes(candidates: Iterable[Candidate]) -> Iterator[list[Probe]]:
    """The chunks of all the candidates, in work items of even size."""
    probes, weight = [], 0
    for number, candidate in enumerate(candidates):
        for start in range(0, max(candidate.shard.size, 1), CHUNK):
            probes.append(Probe(number, candidate, start))
            weight += min(CHUNK, candidate.shard.size - start) + _COST_OF_OPENING
            if weight >= _BYTES_AT_ONCE:
                yield probes
                probes, weight = [], 0
    if probes:
        yield probes


def survey(probes: Iterable[Probe], sources: dict[str, Source], files: Files) -> list[Finding]:
    return [_examine(probe, sources[probe.candidate.source], files) for probe in probes]


def _examine(probe: Probe, source: Source, files: Files) -> Finding:
    shard, previous, start = probe.candidate.shard, probe.candidate.previous, probe.start
    stop = min(start + CHUNK, shard.size)
    try:
        with files.open(shard.path) as file:
            file.seek(start)
            data = file.read(stop - start)
            if len(data) < stop - start:
                raise ShardError(
                    shard.path, "it shrank while it was being read. Run again once it is complete."
                )
            finding = _describe(probe, data, previous.size if previous else 0)
            could_matter = shard.size > CHUNK or previous or (data and not data.endswith(b"\n"))
            if stop < shard.size or not could_matter:
                return finding
            how = splitting(shard, source, files)
            return finding._replace(
                splitting=how, unfinished=_unfinished(file, start, data) if how == "lines" else None
            )
    except OSError as error:
        raise ShardError(shard.path, f"cannot be read: {error.strerror or error}.") from error


def _describe(probe: Probe, data: bytes, previous_size: int) -> Finding:
    old = memoryview(data)[: max(previous_size - probe.start, 0)]
    last = data.rfind(b"\n")
    return Finding(
        probe,
        digest=xxhash.xxh3_128_digest(data),
        previous_digest=xxhash.xxh3_128_digest(old) if old else b"",
        newlines=int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))),
        line_end=probe.start + last + 1 if last >= 0 else 0,
    )


def _unfinished(file: BinaryIO, start: int, data: bytes) -> str | None:
    """The text after the last newline, if it is not JSON. It may be a line that is still being written."""
    chunks = [data]
    while start and b"\n" not in chunks[0]:
        if (len(chunks) - 1) * CHUNK > MAX_RECORD_BYTES:
            return None  # the reader refuses it
        start -= CHUNK
        file.seek(start)
        chunks.insert(0, file.read(CHUNK))
    tail = b"".join(chunks).rpartition(b"\n")[2].removeprefix(b"\xef\xbb\xbf")
    try:
        msgspec.json.decode(tail.strip() or b"0", type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return tail[:REJECT_CHARACTERS].decode(errors="backslashreplace")
    return None
