"""Taking values of an expected type out of a record. Any of them may be missing, or JSON in a string."""

from datetime import UTC, datetime
from typing import Any

from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import as_key, as_text, is_blank, unpacked


class Object(dict[str, Any]):
    """Each method reads the first of some fields that has a value. Dots reach into objects."""

    def value(self, *names: str, nulls: tuple[str, ...] = ("null", "{}", "[]")) -> Any:
        """`nulls` are how a table spells a missing one."""
        for name in names:
            if name in self:
                if not is_blank(value := self[name]) and value not in nulls:
                    return value
            elif "." in name:
                outer, _, inner = name.partition(".")
                if outer in self and (value := self.object(outer).value(inner, nulls=nulls)) is not None:
                    return value
        return None

    def key(self, *names: str) -> str | None:
        """For an id or a name."""
        return as_key(self.value(*names, nulls=()))

    def text(self, *names: str) -> str:
        if isinstance(value := self.value(*names, nulls=()), dict | list):
            raise RecordError(Reason.WRONG_TYPE, "a list or an object stands where text should")
        return as_text(value) or ""

    def time(self, *names: str, per_unit: int = 1_000_000) -> int:
        """In microseconds since 1970, from an ISO time or a number of units, which are seconds by default."""
        text = self.key(*names) or ""
        try:
            if ":" in text:
                moment = datetime.fromisoformat(text)
                return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1_000_000)
            if abs(count := round(float(text) * per_unit)) < 2**63:
                return count
        except (ValueError, OverflowError):
            pass
        raise RecordError(Reason.BAD_ORDER, f"{text!r:.40} is not a time")

    def object(self, *names: str) -> "Object":
        return object_in(self.value(*names))

    def array(self, *names: str) -> list[Any]:
        """Empty for anything but a list."""
        return value if isinstance(value := unpacked(self.value(*names)), list) else []

    def objects(self, *names: str) -> list["Object"]:
        return [object_in(each) for each in self.array(*names)]

    def first(self, *names: str) -> "Object":
        """For a signature, which looks at one item of a list."""
        return object_in(next(iter(self.array(*names)), None))

    def messages(self, *names: str) -> list["Object"]:
        """For the list that holds a conversation, and so must not pass for an empty one. Oldest first."""
        if self.keys().isdisjoint(names):
            raise RecordError(Reason.MISSING_FIELD, f"the record has no {names[-1]!r}")
        listed = unpacked(self.value(*names) or [])
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise RecordError(Reason.WRONG_TYPE, f"{names[-1]!r} is not a list of objects")
        messages = [*map(Object, listed)]
        has_times = all(each.key("created_at") for each in messages)
        return sorted(messages, key=lambda each: each.time("created_at")) if has_times else messages


def object_in(value: Any) -> Object:
    """Empty for anything but an object."""
    value = unpacked(value) if isinstance(value, str) else value
    return Object(value) if isinstance(value, dict) else Object()
