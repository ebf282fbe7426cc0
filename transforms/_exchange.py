"""The one shuffle of records between blocks and partitions: a CoGroupByKey for arrays and tables."""

import os
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from turnmill.core import tuning
from turnmill.core.arrays import Records, whole
from turnmill.core.blocks import Block, stacked, without_unused_labels
from turnmill.core.partitions import RELAY_LEVELS, Parcel, Relay, route
from turnmill.dataset.folder import STAGING, Store
from turnmill.storage.files import is_remote, join
from turnmill.transforms._beam_internals import Stateless
from turnmill.transforms._common import PlainErrors, flat_map

# A channel, the name of an input, where the piece goes next, and its content.
_Piece = tuple[str, str, int | Relay, Any]
_Keyed = tuple[tuple[str, int, int], Any]
# Labels that take less than this are quicker sent than sorted out.
_FEW_LABEL_BYTES = 1024

# No key is used twice, so the nonce need not vary.
_NONCE = bytes(12)


class Exchange(beam.PTransform):
    """In: named PCollections of `Parcel`s, or of (destination, value). Out: a `Group` for each destination.

    Parcels take the routes of `turnmill.core.partitions`. On a distributed runner each level of relays is a
    GroupByKey, and a job that `is_small` has none.

    A runner in this process would hold all the records in memory, at several times their size, and would take
    time over each empty stage. So there the records wait in files, and a single GroupByKey brings together
    the places of all that the same relays serve. The files are on the disk of the dataset's `store` if there
    is one, since the temporary folder may be small, or be memory.

    The values of the input that is `apart` meet nothing, so any worker may get any one of them.

    While a group grows past any usual size, `check_large` sees what there is of it so far, and may raise.
    """

    def __init__(
        self,
        store: Store | None,
        check_large: "Callable[[Group], None] | None" = None,
        *,
        is_small: bool = False,
        apart: str = "",
    ) -> None:
        super().__init__()
        self._apart = apart
        self._store, self._check_large, self._is_small = store, check_large, is_small

    def expand(self, inputs: Any) -> beam.PCollection:
        pipeline, store, spill = next(iter(inputs.values())).pipeline, self._store, None
        if runs_in_one_process(pipeline):
            spill = join(pipeline.local_tempdir, "spill")
            if store and not is_remote(store.root):
                spill = store.path(f"{STAGING}/spill")
        # The last relay delivers all that it has, and the senders of a small job act as one.
        level, sent = RELAY_LEVELS if self._is_small else 0, []
        for name, each in inputs.items():
            each.element_type = Block  # or Beam would pickle parcels just to learn their size
            send = _Send(name, level, None if name == self._apart else spill)
            sent.append(each | f"Send {name}" >> beam.ParDo(send).with_output_types(_Keyed))
        pieces = tuple(sent) | beam.Flatten()
        if not (spill or self._is_small):
            pieces |= _ThroughRelays()
        receive = flat_map(_receive, tuple(inputs), spill, self._check_large)
        return pieces | beam.GroupByKey() | "Receive" >> receive.with_output_types(Block)


class Group(Block):
    """All that was sent to one destination, by the name of its input. Records are still bytes."""

    def __init__(self, channel: str, key: int, values: dict[str, list[Any]]) -> None:
        self.channel, self.key, self.values = channel, key, values

    def records(self, dtype: np.dtype[np.void], *names: str) -> Records:
        """The arrays that came under these names, end to end."""
        return np.frombuffer(b"".join(each for name in names for each in self.values.pop(name)), dtype)

    def tables(self, name: str) -> list[pa.Table]:
        # The order of arrival would otherwise show in dictionaries, and so in the files' bytes and names.
        return [_table(data) for data in sorted(self.values[name])]

    def table(self, name: str) -> pa.Table:
        """The tables that came under this name, end to end."""
        table = stacked(self.tables(name))
        del self.values[name]
        return table


class _ThroughRelays(beam.PTransform):
    """In: keyed pieces. Out: the same records, in pieces that are all keyed by their destination.

    A piece that needs no relay goes through every level too. A bypass would triple the paths through the
    job's graph for each exchange, and Flink's optimizer walks all of them.
    """

    def expand(self, pieces: beam.PCollection) -> beam.PCollection:
        for level in range(1, RELAY_LEVELS + 1):
            pieces = (
                pieces
                | f"By relay {level}" >> beam.GroupByKey()
                | f"Relay {level}" >> flat_map(_relay_group).with_output_types(_Keyed)
            )
        return pieces


class _Spilled(NamedTuple):
    path: str
    start: int
    size: int
    key: bytes


class _Spill:
    """Keeps bytes in a file of its own in `folder`, or with no folder, in the element itself.

    The bytes may be text that is not masked yet, and a killed run leaves its files behind. So each piece is
    encrypted with a key of its own, which exists only in the element, in memory.
    """

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def keep(self, data: memoryview) -> bytes | _Spilled:
        if self._folder is None:
            return data.tobytes()
        key = AESGCM.generate_key(128)
        encrypted = AESGCM(key).encrypt(_NONCE, data.cast("B"), None)
        try:
            if self._file is None:
                os.makedirs(self._folder, exist_ok=True)
                self._file = open(os.path.join(self._folder, uuid.uuid4().hex), "wb")  # noqa: SIM115
            start = self._file.tell()
            self._file.write(encrypted)
            self._file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._folder) from error
        return _Spilled(self._file.name, start, len(encrypted), key)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


class _Send(Stateless, PlainErrors, beam.DoFn):
    def __init__(self, name: str, level: int, folder: str | None) -> None:
        self._name, self._level = name, level
        self._spill, self._is_local = _Spill(folder), folder is not None

    def process(self, element):  # type: ignore[no-untyped-def]
        if isinstance(element, Parcel):
            pieces: Iterable[_Piece] = _pieces(element, self._name, self._level, self._spill)
        else:
            destination, value = element
            pieces = [("", self._name, destination, value)]
        return self.outputs_of(map, _keyed_by_remainder if self._is_local else _keyed, pieces)

    def finish_bundle(self) -> None:
        self._spill.close()

    teardown = finish_bundle


def _pieces(parcel: Parcel, name: str, level: int, spill: _Spill) -> Iterator[_Piece]:
    direct, relayed = route(parcel, level)
    for destination, records in direct.by_destination():
        yield parcel.channel, name, destination, spill.keep(_bytes_of(records))
    for relay, some in relayed:
        is_table = isinstance(some.records, pa.Table)
        portable = some._replace(records=_bytes_of(some.records).tobytes()) if is_table else some
        yield parcel.channel, name, relay, spill.keep(memoryview(pickle.dumps(portable)))


def _keyed(piece: _Piece) -> _Keyed:
    channel, _, stop, _ = piece
    return (channel, stop.remainder, stop.lane) if isinstance(stop, Relay) else (channel, stop, 0), piece


def _keyed_by_remainder(piece: _Piece) -> _Keyed:
    (channel, number, _), _ = _keyed(piece)
    return (channel, number % tuning.FAN_OUT, 0), piece


def _relay_group(group: tuple[Any, Iterable[_Piece]]) -> Iterator[_Keyed]:
    return map(_keyed, _passed_on(group[1], _Spill(None)))


def _passed_on(pieces: Iterable[_Piece], spill: _Spill) -> Iterator[_Piece]:
    """Does the work of each relay that some of the pieces go to. The others stay as they are."""
    waiting = defaultdict(list)
    for piece in pieces:
        _, name, stop, content = piece
        if isinstance(stop, Relay):
            waiting[name, stop].append(content)
        else:
            yield piece
    for (name, relay), contents in waiting.items():
        parcels = [pickle.loads(data) for data in sorted(map(_fetched, contents))]
        if isinstance(parcels[0].records, bytes):
            parcels = [each._replace(records=_table(each.records)) for each in parcels]
        yield from _pieces(Parcel.joined(parcels), name, relay.level, spill)


def _receive(
    group: tuple[tuple[str, int, int], Iterable[_Piece]],
    names: tuple[str, ...],
    folder: str | None,
    check_large: Callable[[Group], None] | None,
) -> Iterator[Group]:
    (channel, number, _), pieces = group
    for destination, own in _delivered(pieces, folder) if folder else [(number, pieces)]:
        found, unchecked = Group(channel, destination, {name: [] for name in names}), 0
        for _, name, _, content in own:
            found.values[name].append(value := _fetched(content))
            if check_large and (unchecked := unchecked + len(value)) > tuning.LARGE_GROUP_BYTES:
                check_large(found)
                unchecked = 0
        yield found


def _delivered(pieces: Iterable[_Piece], folder: str) -> list[tuple[Any, Iterable[_Piece]]]:
    """The pieces of each destination, once this process has done the work of their relays."""
    by_destination = defaultdict(list)
    with closing(_Spill(folder)) as spill:
        for _ in range(RELAY_LEVELS):
            pieces = _passed_on(pieces, spill)
        for piece in pieces:
            by_destination[piece[2]].append(piece)
    return [*by_destination.items()]


def _bytes_of(records: Records | pa.Table) -> memoryview:
    if not isinstance(records, pa.Table):
        return records.view(np.uint8).data
    # Every piece would otherwise carry all the labels of the table that it was cut from.
    for index in (index for index, kind in enumerate(records.schema.types) if pa.types.is_dictionary(kind)):
        if (labels := whole(records[index])).dictionary.nbytes > _FEW_LABEL_BYTES:
            records = records.set_column(index, records.field(index), without_unused_labels(labels))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, records.schema) as writer:
        writer.write_table(records)
    return memoryview(sink.getvalue())


def _table(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _fetched(content: Any) -> Any:
    if not isinstance(content, _Spilled):
        return content
    with open(content.path, "rb", buffering=0) as file:
        encrypted = os.pread(file.fileno(), content.size, content.start)
    return AESGCM(content.key).decrypt(_NONCE, encrypted, None)


def runs_in_one_process(pipeline: beam.Pipeline) -> bool:
    """Whether every stage is sure to run in this process. `DirectRunner` is not: it prefers Prism."""
    if isinstance(pipeline.runner, FnApiRunner):
        return bool(pipeline.options.view_as(DirectOptions).direct_running_mode != "multi_processing")
    return isinstance(pipeline.runner, BundleBasedDirectRunner)
