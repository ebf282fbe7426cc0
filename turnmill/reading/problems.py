"""What can go wrong with a record or a file."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum

from turnmill.core.errors import ShardError
from turnmill.core.limits import MAX_RECORD_BYTES, MAX_UTTERANCES, MB

_PLAIN_YAML = re.compile(r"(?!(yes|no|on|off|true|false|null)$)\w[\w. ]{0,79}(?<! )", re.IGNORECASE)


class Reason(StrEnum):
    NOT_JSON = "not valid JSON"
    NOT_UTF8 = "not UTF-8 (see `encoding`)"
    SURROGATE = "lone surrogate"
    TOO_DEEP = "nested too deeply"
    TOO_MANY_VALUES = "too many values"
    BAD_ROW = "row does not fit the columns"
    MISSING_FIELD = "missing field"
    OTHER_FIELDS = "unlike the file's first records"
    WRONG_TYPE = "wrong type"
    BAD_CALL = "unreadable tool call"
    BAD_ORDER = "unreadable order"
    NO_LABELS = "no speaker labels"
    BAD_LINK = "not linked to a tree"
    MEDIA = "needs an image, audio or other media"
    UNSETTLED = "needs a setting"
    UNUSABLE = "unusable message"


class LeftOut(StrEnum):
    """Why a record, or one message of it, is left out on purpose. Each is counted."""

    FAILED = "failed call"
    CUT_OFF = "reply cut off"
    RESENT = "reply resent as history"
    NO_CHAT = "not a chat request"
    OTHER_BRANCH = "discarded branch"
    REJECTED = "rejected reply"
    BAD = "reply marked as bad"
    NO_HISTORY = "text missing from the log"
    SCRIPTED = "reply that the model did not write"
    HOSTED_TOOL = "step of a hosted tool"
    PRIVATE = "private note"
    NOTICE = "system notice"
    DELETED = "deleted message"
    ATTACHMENT = "attachment"
    AFTER_MEDIA = "follows missing media"
    AFTER_DELETED = "follows a deleted message"
    SIDE_FILE = "file without conversations"
    STRAY_FILE = "stray file"
    SKIPPED = "matched by `skip`"
    BY_READER = "dropped by the reader"


class RecordError(Exception):
    """One record cannot be read. It becomes a reject."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class MismatchError(RecordError):
    """The record is not of this layout's shape, but may be of another's."""


class FileError(Exception):
    """The file at hand cannot be read. `blaming` adds its path."""


class AmbiguityError(FileError):
    """The records are of a known kind, but only a setting can say how to read them."""

    place = 0  # of the record that it is about, among the first ones

    def as_reject(self) -> RecordError:
        """Among a source's first records it stops the run. One that comes later must not fail a long run."""
        return RecordError(Reason.UNSETTLED, f"it {self}")


def setting(name: str, value: str | Sequence[str]) -> str:
    """A setting in a message, written so that it can be pasted into a config."""
    items = [value] if isinstance(value, str) else value
    typed = ", ".join(each if _PLAIN_YAML.fullmatch(each) else json.dumps(each[:80]) for each in items)
    return f"`{name}: {typed}`" if isinstance(value, str) else f"`{name}: [{typed}]`"


@contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise ShardError(path, str(error)) from error


def is_storage_failure(error: Exception) -> bool:
    """Arrow reports damaged data as a bare OSError. The disk and the network give a number or a subclass."""
    return isinstance(error, OSError) and (bool(error.errno) or type(error) is not OSError)


def refuse_too_many(utterances: int, what: str) -> None:
    if utterances > MAX_UTTERANCES:
        raise FileError(
            f"{what} has more than {MAX_UTTERANCES:,} utterances, the limit for one conversation. Split it, "
            "or check that `fields.id` tells conversations apart."
        )


def too_large(what: str) -> FileError:
    return FileError(
        f"{what} is larger than {MAX_RECORD_BYTES // MB} MB, the limit for one record. Split it or remove it."
    )
