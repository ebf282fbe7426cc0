"""A CoGroupByKey for packed arrays, which spares a local runner from holding them."""

import os
import uuid
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from turnmill.core import tuning
from turnmill.core.arrays import Records
from turnmill.core.blocks import Block
from turnmill.core.errors import disk_error, pack_error
from turnmill.dataset.folder import STAGING, Store
from turnmill.storage.files import is_remote, join
from turnmill.transforms._beam_internals import Stateless
from turnmill.transforms._common import map_each


class Exchange(beam.PTransform):
    """In: named PCollections of (key, value). Out: a `Group` for each key, with arrays as their bytes.

    A distributed runner shuffles the arrays itself. One in this process would hold them all in memory, at
    several times their size. So they wait in files, and it groups only where they lie. Those are on the disk
    of the dataset's `store` if there is one, since the temporary folder may be small, or be memory.

    While a group grows past any usual size, `check_large` sees what there is of it so far, and may raise.
    """

    def __init__(
        self, store: Store | None, key_type: Any = int, check_large: "Callable[[Group], None] | None" = None
    ) -> None:
        super().__init__()
        self._store, self._key_type, self._check_large = store, key_type, check_large

    def expand(self, inputs: Any) -> beam.PCollection:
        pipeline, store, spill = next(iter(inputs.values())).pipeline, self._store, None
        if runs_in_one_process(pipeline):
            folder = store.path(STAGING) if store and not is_remote(store.root) else pipeline.local_tempdir
            spill = join(folder, "spill")
        packed = (
            each
            | f"Pack {name}" >> beam.ParDo(_Pack(name, spill)).with_output_types(tuple[self._key_type, Any])  # type: ignore[name-defined]
            for name, each in inputs.items()
        )
        return (
            tuple(packed)
            | beam.Flatten()
            | beam.GroupByKey()
            | "Unpack" >> map_each(_unpack, tuple(inputs), self._check_large).with_output_types(Block)
        )


class Group(Block):
    """All the values of one key."""

    def __init__(self, key: Any, values: dict[str, list[Any]]) -> None:
        self.key, self.values = key, values

    def records(self, dtype: np.dtype[np.void], *names: str) -> Records:
        """The arrays that came under these names, end to end."""
        return np.frombuffer(b"".join(each for name in names for each in self.values.pop(name)), dtype)


class _Spilled(NamedTuple):
    path: str
    start: int
    size: int


class _Pack(Stateless, beam.DoFn):
    def __init__(self, name: str, spill: str | None) -> None:
        self._name, self._spill = name, spill
        self._file: BinaryIO | None = None

    def process(self, element):  # type: ignore[no-untyped-def]
        key, value = element
        if isinstance(value, np.ndarray | pa.Buffer):
            data = value.view(np.uint8).data if isinstance(value, np.ndarray) else memoryview(value)
            value = self._write(self._spill, data) if self._spill else data.tobytes()
        yield key, (self._name, value)

    def finish_bundle(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    teardown = finish_bundle

    def _write(self, folder: str, data: memoryview) -> _Spilled:
        try:
            if self._file is None:
                os.makedirs(folder, exist_ok=True)
                self._file = open(os.path.join(folder, uuid.uuid4().hex), "wb")  # noqa: SIM115
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RuntimeError(
                pack_error(disk_error(OSError(error.errno, error.strerror, folder)))
            ) from error
        return _Spilled(self._file.name, start, len(data))


def _unpack(
    group: tuple[Any, Iterable[tuple[str, Any]]],
    names: tuple[str, ...],
    check_large: Callable[[Group], None] | None,
) -> Group:
    key, tagged = group
    values: dict[str, list[Any]] = {name: [] for name in names}
    unchecked = 0
    for name, value in tagged:
        values[name].append(_read(value) if isinstance(value, _Spilled) else value)
        if check_large and (unchecked := unchecked + len(values[name][-1])) > tuning.LARGE_GROUP_BYTES:
            check_large(Group(key, values))
            unchecked = 0
    return Group(key, values)


def _read(spilled: _Spilled) -> bytes:
    with open(spilled.path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), spilled.size, spilled.start)


def runs_in_one_process(pipeline: beam.Pipeline) -> bool:
    """Whether every stage is sure to run in this process. `DirectRunner` is not: it prefers Prism."""
    if isinstance(pipeline.runner, FnApiRunner):
        return bool(pipeline.options.view_as(DirectOptions).direct_running_mode != "multi_processing")
    return isinstance(pipeline.runner, BundleBasedDirectRunner)
