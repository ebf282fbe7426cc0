"""How far a subscription has been read, in publish time."""

from collections import deque
from collections.abc import Sequence


class Watermark:
    """An estimate, since Pub/Sub delivers in no order and never says that it has nothing more.

    It is the oldest publish time that was delivered in the last `window` seconds of pulling. So it stays back
    for as long as a backlog lasts, and moves on by itself only after a whole window of empty pulls.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._pulled_for = 0.0
        self.now = 0.0  # the latest publish time, and the time spent pulling since
        # When a pull ended, and its oldest message. Only those that may yet be the minimum are kept.
        self._oldest: deque[tuple[float, float]] = deque([(0.0, float("-inf"))])

    def observe(self, published: Sequence[float], seconds: float) -> None:
        """A pull that took this long gave messages with these publish times."""
        self._pulled_for += seconds
        self.now = max([self.now + seconds, *published])
        oldest = min(published, default=self.now)
        while self._oldest and self._oldest[-1][1] >= oldest:
            self._oldest.pop()
        self._oldest.append((self._pulled_for, oldest))
        while len(self._oldest) > 1 and self._oldest[0][0] <= self._pulled_for - self._window:
            self._oldest.popleft()

    @property
    def time(self) -> float:
        return self._oldest[0][1]
