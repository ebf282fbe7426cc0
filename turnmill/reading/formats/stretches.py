"""Sharing among workers a file that can only be read from its start, such as a gzip file or a JSON array.

Each worker goes through the file, and takes only the batches of its own stretch. Passing over a batch costs
far less than making episodes of it, and no copy of the text, which is not yet masked, is stored anywhere.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from turnmill.reading.formats.batches import Batch, Format
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.shards import Span


class _Pass:
    """One reading of a span from its start. A batch lies at the offset up to which it took the file."""

    def __init__(self, key: object, file: ShardFile, batches: Iterator[Callable[[], Batch]]) -> None:
        self.key, self.passed = key, 0
        self._placed = ((file.read_to, batch) for batch in batches)
        self._next = next(self._placed, None)

    def between(self, start: int, stop: int | None) -> Iterator[Batch]:
        while self._next and (stop is None or self._next[0] <= stop):
            self.passed, batch = self._next
            if self.passed > start:
                yield batch()
            self._next = next(self._placed, None)


# Stretches are handed out in order, so a process that goes on from its last one reads the file only once.
_paused = deque[_Pass](maxlen=4)
_lock = threading.Lock()


def batches_in_stretch(file: ShardFile, form: Format, span: Span, settings: object) -> Iterator[Batch]:
    """The batches of the span's stretch. `settings` are those by which the file was opened."""
    assert span.stretch
    (start, stop), key = span.stretch, (span._replace(stretch=None), settings)
    with _lock:
        if reading := next((each for each in _paused if each.key == key and each.passed <= start), None):
            _paused.remove(reading)
    reading, is_last = reading or _Pass(key, file, form.deferred_batches(span)), stop >= span.stop
    yield from reading.between(start, None if is_last else stop)
    if not is_last:
        with _lock:
            _paused.append(reading)
