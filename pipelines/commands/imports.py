"""Sparing a quick command the imports that it has no use for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _NoPandas:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


@contextmanager
def without_pandas() -> Iterator[None]:
    """Arrow imports pandas wherever it is installed, which takes longer than looking up an episode."""
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
