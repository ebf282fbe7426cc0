"""Records that come from users' own code: their pipelines, and a source's `reader`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from turnmill.config.code import Function, describe_failure
from turnmill.core.limits import MAX_NESTING
from turnmill.reading.detection.formats import is_bare_chat
from turnmill.reading.formats.batches import Batch, ValueBatch
from turnmill.reading.formats.json_files import decode_record
from turnmill.reading.problems import FileError, LeftOut, Reason, RecordError
from turnmill.reading.shards import Shard
from turnmill.reading.values import as_json, unpacked


def batch_of(records: Sequence[Any], name: str) -> Batch:
    """A batch of Python values, as if they were the records of a file of this name."""
    return ValueBatch.numbered(Shard(name, name, 0, 0.0), enumerate(map(as_record, records), 1))


def converted(batch: Batch, reader: Function | None) -> Batch:
    """What the `reader` makes of one shard's records. Each result keeps the line that it came from."""
    if reader is None:
        return batch
    function, results = reader.load(), list[tuple[int, Any]]()
    for line, record in zip(batch.numbers.tolist(), batch.values(), strict=True):
        try:
            given: Any = record if isinstance(record, RecordError) else function(record)
            is_several = isinstance(given, list | tuple | Iterator) and not hasattr(given, "_asdict")
            listed = list(given) if is_several else [given]
        except Exception as error:
            failure = describe_failure(error)
            raise FileError(f"the reader {reader.name} failed on record {line}: {failure}") from error
        # A list of plain messages is one conversation.
        records = [as_record(each) for each in listed if each is not None]
        results += [(line, each) for each in ([records] if records and is_bare_chat(records) else records)]
        results += [] if records else [(line, LeftOut.BY_READER)]
    found = ValueBatch.numbered(batch.shards[0], results)
    found.rejects = batch.rejects
    return found


def as_record(given: Any) -> Any:
    """Mappings, Beam rows, named tuples, dataclasses, and JSON in strings, bytes or Kafka's pairs."""
    match given:
        case (bytes() | None, bytes() as value) if type(given) is tuple and value.lstrip().startswith(b"{"):
            given = value
    try:
        if isinstance(given, bytes):
            return decode_record(given)
        if isinstance(given, str) and given.lstrip().startswith("{"):
            return decode_record(given.encode())
        record = _plain(unpacked(given))
        as_json(record)
    except UnicodeEncodeError:
        return RecordError(Reason.SURROGATE, "a string holds half of a surrogate pair")
    except RecursionError:
        return RecordError(Reason.TOO_DEEP, f"the limit is {MAX_NESTING} levels")
    return record


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value
