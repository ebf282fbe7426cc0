"""TRL's KTO data, which has a boolean `label` beside `prompt` and `completion`."""

from collections.abc import Sequence

from turnmill.reading.names import plain_name
from turnmill.reading.values import Path


def is_trl(context: Sequence[Path] | None, continuation: Path | None) -> bool:
    sides = [plain_name(path[-1]) for path in (*(context or ()), continuation) if path]
    return sides == ["prompt", "completion"]
