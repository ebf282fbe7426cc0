"""The command's entry point. It owns its process, so it sets what a library must leave alone."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

# Beam imports these wherever they are installed, and does without where they are not.
CLOUD_CLIENTS = (
    "apache_beam.io.gcp.bigquery", "apache_beam.io.gcp.gcsio", "apitools", "azure", "boto3", "google.auth",
    "google.cloud",
)  # fmt: skip
_NEVER_USED = ("bson", "pandas")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_INTERRUPTED = 128 + signal.SIGINT


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # the C locale, in which most names could not be opened
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        gc.freeze()  # spares the interpreter a last search as it exits


def _run() -> None:
    set_up_process()
    with importing():
        import pyarrow

        from turnmill.pipelines import cli

        pyarrow.array([])  # Arrow looks for pandas at its first array, and never again
    cli.main()


def set_up_process() -> None:
    """Call it before Arrow and NumPy are imported."""
    _reuse_freed_memory()
    # These libraries would start threads that no command needs, and a process with threads cannot be forked.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")


@contextmanager
def importing(without: Sequence[str] = ()) -> Iterator[None]:
    """Halves the time of large imports, by hiding packages that the command will not use."""
    sys.meta_path.insert(0, finder := _Hiding({*_NEVER_USED, *without}))
    # Imports make a million objects and no garbage, so the collector need never search them.
    gc.disable()
    # An extension module turns Ctrl-C into an ImportError, or drops it. So it is held until they are in.
    interrupts: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        gc.freeze()
        gc.enable()
        sys.meta_path.remove(finder)
    if interrupts:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def without_torch(is_hidden: bool = True) -> Iterator[None]:
    """Where torch is installed, `transformers` imports it to load a tokenizer, which takes five seconds."""
    if is_hidden := is_hidden and not {"torch", "transformers"} & sys.modules.keys():
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


class _Hiding(NamedTuple):
    packages: set[str]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.packages:
            raise ModuleNotFoundError(name=name)


def _reuse_freed_memory() -> None:
    """Each block needs the memory that the last one freed. Taking it from the system anew costs a tenth."""
    import ctypes
    import platform

    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")
    if platform.libc_ver()[0] == "glibc":
        # With one allocator, Arrow reuses what NumPy has freed, and the other way round.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def is_debugging() -> bool:
    return bool(os.environ.get("TURNMILL_DEBUG"))


def set_up_logging() -> None:
    """Keep Beam's log off the terminal. Call it before importing Beam, which would set up its own."""
    if is_debugging():
        logging.basicConfig(level=logging.INFO)
    else:
        logging.basicConfig(handlers=[logging.NullHandler()])
        threading.excepthook = _print_own_failures


def _print_own_failures(failure: threading.ExceptHookArgs) -> None:
    """Beam's threads fail too when their job does, and may outlive it. The job's error gives the cause."""
    if failure.thread and failure.thread.name.startswith("turnmill-"):
        threading.__excepthook__(failure)
