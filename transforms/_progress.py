"""Progress for a launcher whose workers are its own threads. Runners show no metrics until the end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str, int, int], None]

_listeners: list[Listener] = []


def report(activity: str, finished: int, total: int) -> None:
    """`finished` more of an activity's `total` tasks are done."""
    for listener in _listeners:
        listener(activity, finished, total)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
