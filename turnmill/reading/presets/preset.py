"""What a preset is: a signature that knows one producer's data, and a function that reads it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from turnmill.reading.formats.shard_file import ShardFile as ShardFile
from turnmill.reading.presets.shared.fields import Object as Object
from turnmill.reading.problems import LeftOut as LeftOut
from turnmill.reading.problems import RecordError

# As in a `messages` list: `role` or `speaker`, and `content`. It may have `name`, `reasoning_content`,
# `tool_calls`, `tool_call_id` and `weight`.
Message = dict[str, Any]


class Chat(TypedDict):
    """A whole conversation."""

    messages: list[Message]
    id: NotRequired[str | None]
    family: NotRequired[str | None]  # conversations of one family share a split
    tools: NotRequired[Any]


class Row(TypedDict):
    """One utterance. Those of one `id` are gathered from all of a source's files, and sorted by `order`."""

    id: str | None
    order: Any  # a number or a time
    speaker: str | None
    content: str
    role: NotRequired[str]
    record: NotRequired[Any]  # where `keep` and `split.by` find their fields


class Request(NamedTuple):
    """What a call to a model sent and got, also if that was cut off. Its Chat has the same objects."""

    messages: tuple[Message, ...]
    replies: list[Message]
    is_whole: bool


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
    gives: Literal["turns", "rows"] = "turns"  # Chats or Rows


class FilePreset(NamedTuple):
    """The producer has a format of its own, or its records depend on the rest of their file."""

    name: str
    title: str
    fits: Callable[[ShardFile], bool]  # looks only at the name and the head
    read: Callable[[ShardFile], Numbered]
    side_files: str | None = None
    gives: Literal["turns", "rows"] = "turns"
