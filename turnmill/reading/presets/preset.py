"""What a preset is: a signature that knows one producer's data, and a function that reads its records."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from turnmill.config import Fields
from turnmill.reading.formats.batches import Format
from turnmill.reading.formats.json_files import Arrangement, JsonDocument, JsonLines, start_of
from turnmill.reading.formats.shard_file import ShardFile, refuse_other_encoding
from turnmill.reading.messages.content_parts import kind_of
from turnmill.reading.problems import FileError, LeftOut, Reason, RecordError
from turnmill.reading.shards import Span
from turnmill.reading.values import Path, as_key, as_text, first_of, is_blank, unpacked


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
        """The value as an id or a name."""
        return as_key(self.value(*names, nulls=()))

    def text(self, *names: str) -> str:
        if isinstance(value := self.value(*names, nulls=()), dict | list):
            raise RecordError(Reason.WRONG_TYPE, "a list or an object stands where text should")
        return as_text(value) or ""

    def time(self, *names: str, per_unit: int = 1_000_000) -> int:
        """The microseconds since 1970, from an ISO time or a number of units (by default, seconds)."""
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
        """The value if it is a list, and otherwise an empty list."""
        return value if isinstance(value := unpacked(self.value(*names)), list) else []

    def objects(self, *names: str) -> list["Object"]:
        return [object_in(each) for each in self.array(*names)]

    def first(self, *names: str) -> "Object":
        """The first object of a list, which is all that a signature looks at."""
        return object_in(next(iter(self.array(*names)), None))

    def without(self, *names: str) -> dict[str, Any]:
        """The fields that a preset does not know go on to the message reader, which accounts for them."""
        return {key: value for key, value in self.items() if key not in names}

    def messages(self, *names: str) -> list["Object"]:
        """A conversation's messages, oldest first. A missing list is an error, and not an empty one."""
        if self.keys().isdisjoint(names):
            raise RecordError(Reason.MISSING_FIELD, f"the record has no {names[-1]!r}")
        listed = unpacked(self.value(*names) or [])
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise RecordError(Reason.WRONG_TYPE, f"{names[-1]!r} is not a list of objects")
        messages = [*map(Object, listed)]
        has_times = all(each.key("created_at") for each in messages)
        return sorted(messages, key=lambda each: each.time("created_at")) if has_times else messages


def object_in(value: Any) -> Object:
    """The value if it is an object or the JSON of one, and otherwise an empty object."""
    value = unpacked(value) if isinstance(value, str) else value
    return Object(value) if isinstance(value, dict) else Object()


# As in a `messages` list: `role` or `speaker`, and `content`. It may have `name`, `reasoning_content`,
# `tool_calls`, `tool_call_id`, `incomplete` and `weight`.
Message = dict[str, Any]


class Chat(TypedDict):
    """A whole conversation."""

    messages: list[Message]
    id: NotRequired[str | None]
    family: NotRequired[str | None]  # conversations of one family share a split
    tools: NotRequired[Any]
    record: NotRequired[Any]  # where `keep` and `split.by` find their fields


class Row(TypedDict):
    """One utterance. Those of one `id` are gathered from all of a source's files, and sorted by `order`."""

    id: str | None
    order: Any  # a number or a time
    speaker: str | None
    content: str
    role: NotRequired[str]
    record: NotRequired[Any]  # where `keep` and `split.by` find their fields


class Request(NamedTuple):
    """Says that the Chat after it, if there is one, is a single call to a model."""

    id: str | None
    session: str | None
    resent: list[Message]  # the earlier replies among the Chat's messages, as the same objects


# What became of one record. With no Chat or Row among them, the whole record is left out.
Found = Iterable[Chat | Row | Request | LeftOut]
# What became of each record of a file, by its line or number.
Numbered = Iterator[tuple[int, Found | RecordError]]


class RecordPreset(NamedTuple):
    """Each record stands alone, so it may come in any format, and a file may be read in parallel."""

    name: str  # as a config and `dataset.json` spell it
    title: str  # as `preview` prints it
    fits: Callable[[Object], bool]
    read: Callable[[Object], Found]  # raises RecordError for a record that becomes a reject
    side_files: str | None = None  # a pattern for the paths of an export's files that hold no conversations
    gives: Literal["turns", "rows", "calls"] = "turns"  # Chats, Rows, or Chats after their Requests
    ignorable: tuple[str, ...] = ()  # the fields that `ignore` can hide from `read`


class FilePreset(NamedTuple):
    """The producer has a format of its own, or its records depend on the rest of their file."""

    name: str
    title: str
    fits: Callable[[ShardFile], bool]  # looks only at the name and the head
    read: Callable[[ShardFile], Numbered]
    side_files: str | None = None
    gives: Literal["turns", "rows", "calls"] = "turns"


# A conversation between a user and an assistant, who may be a model or an agent at a help desk.

# Stands for a message with an image or a file that the assistant saw, and that an episode would lack.
MEDIA: Message = {"role": "user", "content": [{"type": "file"}]}
# Stands for a message that the user sent and that was deleted since.
DELETED: Message = {"role": "user", "content": [{"type": "file"}]}


def gap_at(message: Message | LeftOut) -> LeftOut | None:
    """Why all that follows this message is left out, if it is."""
    return LeftOut.AFTER_MEDIA if message is MEDIA else LeftOut.AFTER_DELETED if message is DELETED else None


def chat_until_media(
    said: Iterable[Message | LeftOut], chat_id: str | None, family: str | None = None
) -> Found:
    """What follows missing media or a deleted question may answer it, so only the replies before are kept."""
    messages: list[Message] = []
    gap = None
    for each in said:
        gap = gap or gap_at(each)
        if isinstance(each, LeftOut):
            yield each
        elif gap:
            yield LeftOut.DELETED if each is DELETED else gap
        else:
            messages.append(each)
    if gap == LeftOut.AFTER_MEDIA and not any(message["role"] == "assistant" for message in messages):
        raise RecordError(Reason.MEDIA, "an image or a file comes before the first reply")
    yield Chat(messages=messages, id=chat_id, family=family)


# What a model had before it at one time. An agent's session starts a new one when it compacts its history.
Context = list[Message | LeftOut]


def without_loss(reply: Message) -> Message:
    return reply | {"weight": 0}


def as_context(reply: Message, reason: LeftOut) -> Context:
    """The reply without loss, and the reason under which that is counted."""
    return [without_loss(reply), reason]


def chats_of_session(
    contexts: list[Context], chat_id: str | None, family: str | None, tools: Any = None, record: Any = None
) -> Found:
    """A conversation for each context, up to its first image."""
    for context in contexts:
        said = [MEDIA if _has_media(each) else each for each in context]
        try:
            *left_out, chat = chat_until_media(said, chat_id, family)
        except RecordError:
            if len(contexts) == 1:
                raise
            yield from [LeftOut.AFTER_MEDIA] * len(said)
            continue
        yield from left_out
        if isinstance(chat, dict) and chat.get("messages"):
            yield cast(Chat, {**chat, "tools": tools} | ({"record": record} if record else {}))


def _has_media(holder: Any) -> bool:
    """Whether a message has a part that is media, also within a tool's result."""
    parts = first_of(holder, ("content", "output")) if isinstance(holder, dict) else None
    return isinstance(parts, list) and any(kind_of(part) == "media" or _has_media(part) for part in parts)


def branch_to(leaf: str | None, nodes: Mapping[Any, Object], parent: str) -> dict[Any, Object]:
    """The nodes from a tree's root to this leaf. Each has the key of the one before it in `parent`."""
    branch = {}
    while leaf in nodes and leaf not in branch:
        branch[leaf] = nodes[leaf]
        leaf = nodes[leaf].key(parent)
    return dict(reversed(branch.items()))


def leaves_of(nodes: Mapping[Any, Object], parent: str) -> list[Any]:
    """The keys of the nodes that have no children, the last one first."""
    parents = {node.key(parent) for node in nodes.values()}
    return [key for key in reversed([*nodes]) if key not in parents]


# How a preset opens a file of JSON or text.


# Every part of every file is shown to each signature, so these keep a plain log from being searched.
_OPENS_JSON = re.compile(rb'[\s\[]*\{\s*"')
_OPENS_LIST = re.compile(rb"\s*\[\s*\{")
_INDENTED = re.compile(rb"\s*\{[ \t]*[\r\n]")
_BETWEEN_VALUES = re.compile(rb"\}\r?\n\{")
_VALUES_JUDGED = 200


def json_head(file: ShardFile, key: str) -> Object:
    """The file's first JSON value, as far as its head goes. A list is under `[]`. Empty without the key."""
    end = _BETWEEN_VALUES.search(file.head)
    first = file.head[: end.start() + 1] if end else file.head
    return _first_value(first) if f'"{key}"'.encode() in first else Object()


@lru_cache(maxsize=1)
def _first_value(head: bytes) -> Object:
    try:
        value = start_of(head)
    except FileError:
        return Object()
    return Object(value if isinstance(value, dict) else {"[]": value})


def json_items(file: ShardFile, path: Path | None) -> Iterator[tuple[int, Any]]:
    """The items of the list at the path, or with None the whole values. A bad one is a RecordError."""
    arrangement = Arrangement("whole") if path is None else Arrangement("items", path)
    return numbered(
        JsonDocument(file, lambda _: arrangement, Fields(records=".".join(path or ()) or None)), file
    )


def json_lines(file: ShardFile) -> Iterator[tuple[int, Any]]:
    return numbered(JsonLines(file), file)


def json_values(file: ShardFile) -> Iterator[tuple[int, Any]]:
    """The file's objects: one a line, indented, or in a list."""
    if _OPENS_LIST.match(file.head):
        return json_items(file, ())
    return json_items(file, None) if _INDENTED.match(file.head) else json_lines(file)


def first_values(file: ShardFile, word: str) -> list[Object]:
    """The first of `json_values`, as far as the head goes. There are none unless it has the word."""
    if f'"{word}"'.encode() not in file.head:
        return []
    if _OPENS_LIST.match(file.head):
        return _first_value(file.head).objects("[]")[:_VALUES_JUDGED]
    # A long first line may go on past the head.
    if _INDENTED.match(file.head) or len(lines := file.head.splitlines()) == 1:
        return [_first_value(file.head)]
    return [object_in(line.decode(errors="replace")) for line in lines[:_VALUES_JUDGED]]


def numbered(found: Format, file: ShardFile) -> Iterator[tuple[int, Any]]:
    for batch in found.batches(Span(file.shard, 0, file.shard.size, 1)):
        yield from zip(batch.numbers.tolist(), batch.values(), strict=True)


def head_lines(file: ShardFile, count: int = 200) -> list[str]:
    """The first lines that are not blank, of a text that is not JSON."""
    if _OPENS_JSON.match(file.head):
        return []
    lines = (line.decode(errors="replace") for line in file.whole_head.splitlines() if line.strip())
    return list(islice(lines, count))


def text_lines(file: ShardFile) -> Iterator[tuple[int, str]]:
    """Every line as it is, by number."""
    number = 1
    for data in file.lines(0, file.shard.size):
        refuse_other_encoding(data, number)
        for line in data.split(b"\n")[:-1]:
            try:
                yield number, line.decode()
            except UnicodeDecodeError:
                raise FileError(f"line {number} is not UTF-8. Mend it, or export the file again.") from None
            number += 1
