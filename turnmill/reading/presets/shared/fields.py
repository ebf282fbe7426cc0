"""Taking values of an expected type out of a record. Any of them may be missing, or JSON in a string."""

from datetime import UTC, datetime
from typing import Any

from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_key, as_text, is_blank, unpacked

Object = dict[str, Any]


def filled(record: Object, *keys: str) -> Any:
    """The first of these fields that has a value. A table may spell a missing one as JSON."""
    for key in keys:
        if key in record and not is_blank(value := record[key]) and value not in ("null", "{}", "[]"):
            return value
    return None


def object_in(value: Any) -> Object:
    """Empty for anything but an object."""
    value = unpacked(value)
    return value if isinstance(value, dict) else {}


def list_in(value: Any) -> list[Any]:
    """Empty for anything but a list."""
    value = unpacked(value)
    return value if isinstance(value, list) else []


def objects_in(value: Any, what: str) -> list[Object]:
    """For a list that holds the conversation, and so must not pass for an empty one."""
    value = [] if is_blank(value) else unpacked(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise RecordError(Reason.WRONG_TYPE, f"{what} is not a list of objects")
    return value


def first_object(value: Any) -> Object:
    """For a signature, which looks at one item of a list."""
    return next((each for each in list_in(value)[:1] if isinstance(each, dict)), {})


def string_in(value: Any) -> str:
    if isinstance(value, dict | list):
        raise RecordError(Reason.WRONG_TYPE, "a list or an object stands where text should")
    return as_text(value) or ""


def microseconds(time: Any, per_unit: int = 1_000_000) -> int:
    """Since 1970, from an ISO time or a number of units, which are seconds by default."""
    text = as_key(time) or ""
    try:
        if ":" in text:
            moment = datetime.fromisoformat(text)
            return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1_000_000)
        if abs(count := round(float(text) * per_unit)) < 2**63:
            return count
    except (ValueError, OverflowError):
        pass
    raise RecordError(Reason.BAD_ORDER, f"{text!r:.40} is not a time")


def in_order(value: Any, what: str) -> list[Object]:
    """`objects_in`, sorted by their `created_at` where all have one."""
    messages = objects_in(value, what)
    if any(is_blank(message.get("created_at")) for message in messages):
        return messages
    return sorted(messages, key=lambda message: microseconds(message["created_at"]))


def required(record: Object, key: str) -> Any:
    if key not in record:
        raise RecordError(Reason.MISSING_FIELD, f"the record has no {key!r}")
    return record[key]
