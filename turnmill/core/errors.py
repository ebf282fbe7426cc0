"""The errors that users see. Each message says what is wrong, where, and what to do."""

import errno
import json
import re
from typing import ClassVar

_PACKED = re.compile(r"turnmill-error:([0-9a-f]+)")


class TurnmillError(Exception):
    """A failure that the command line prints as one plain message."""

    exit_code: ClassVar[int] = 1


class UsageError(TurnmillError, ValueError):
    """A wrong call or config."""

    exit_code = 2


class Damaged(TurnmillError):
    """A stored file is not as it was written."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}. Run `turnmill verify` on the dataset, which says how to mend it."


class ShardError(TurnmillError):
    """One input file cannot be read. `watch` sets such a file aside."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class ShardChanged(ShardError):
    """A file is no longer what was listed or scanned. `run` and `watch` look again, and try again."""

    def __init__(self, path: str, problem: str = "it changed while it was being read. Run again.") -> None:
        super().__init__(path, problem)


def disk_error(error: OSError) -> TurnmillError:
    where = f"{error.filename}: " if error.filename else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = "Free some space and run again." if is_full else "Mend that and run again."
    return TurnmillError(f"{where}{error.strerror or error}. {advice}")


def pack_error(error: TurnmillError) -> str:
    """A token that outlasts the wrapping and escaping which runners apply to a worker's error."""
    return "turnmill-error:" + json.dumps([type(error).__name__, *error.args]).encode().hex()


def unpack_error(text: str) -> TurnmillError | None:
    """The first error that `pack_error` left in a runner's message."""
    match = _PACKED.search(text)
    if match is None:
        return None
    name, *args = json.loads(bytes.fromhex(match[1]))
    kinds = {kind.__name__: kind for kind in (UsageError, Damaged, ShardError, ShardChanged)}
    return kinds.get(name, TurnmillError)(*args)
