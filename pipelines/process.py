"""The command's entry point. It owns its process, so it sets what a library must leave alone."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main() -> None:
    _reuse_freed_memory()
    # Imports make a million objects and no garbage, and the default would search them hundreds of times.
    gc.set_threshold(50_000)
    with without_pandas():
        import pyarrow

        from turnmill.pipelines import cli

        pyarrow.array([])  # Arrow looks for pandas at its first array, and never again
    try:
        cli.main()
    finally:
        gc.freeze()  # spares the interpreter a last search as it exits


@contextmanager
def without_pandas() -> Iterator[None]:
    """Arrow and Beam import pandas wherever it is installed. That takes 0.4 s, and no command uses it."""
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _reuse_freed_memory() -> None:
    """Each block needs the memory that the last one freed. Taking it from the system anew costs a tenth."""
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "1000")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
