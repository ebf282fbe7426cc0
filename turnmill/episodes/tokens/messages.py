"""A block's episodes as the messages that are rendered, one episode at a time."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, values
from turnmill.core.blocks import LABEL, Conversations
from turnmill.episodes.block import tools_of
from turnmill.episodes.chat import Message, for_template, message_indices, message_lists, message_table
from turnmill.episodes.tokenizer import Encoder, load_encoder
from turnmill.episodes.tokens.template import OpensOtherwise, Rendered
from turnmill.episodes.windows import Windows

# The `start`, `lead`, `first` and `target` of one of `Windows`.
Window = tuple[int, int, int, int]

_TOOLS_KEPT = 16
# The blocks of a job have much the same shapes, so a process remembers this many episodes, if they are short.
_EPISODES_KEPT, _LONGEST_KEPT = 256, 64_000


class Written(NamedTuple):
    """What a template makes of an episode."""

    rendered: Rendered
    omission: str | None = None
    refusal: str | None = None  # if it opens the answer otherwise than it prompts for one


class BlockMessages:
    """A block's turns as messages, in either format. Writing them may raise `Refused`."""

    def __init__(
        self, encoder: Encoder, table: pa.Table, conversations: Ints, tools: pa.DictionaryArray, is_chat: bool
    ) -> None:
        """`table` is a `message_table`. Each of its turns has a conversation, and the JSON of its `tools`."""
        self.encoder, self.table, self.conversations, self.is_chat = encoder, table, conversations, is_chat
        self.definitions = tools.dictionary
        self.offered = values(tools.indices.fill_null(-1))  # the number of each turn's definitions, or -1

    @classmethod
    def of(cls, block: Conversations, texts: pa.Array, settings: EpisodeSettings) -> Self:
        encoder, conversations = load_encoder(settings), np.append(block.owner, len(block))
        if settings.format == "chat":
            return cls(encoder, message_table(block), conversations, tools_of(block).take(block.owner), True)
        lines = pa.concat_arrays([texts, pa.array([""], texts.type)])
        table = pa.table({"role": np.zeros(len(lines), np.int8), "content": lines})
        return cls(encoder, table, conversations, pa.nulls(len(texts), LABEL), False)

    def turns(self, windows: Windows) -> tuple[Ints, Ints]:
        """The messages of the episodes end to end, and where each episode starts among them."""
        return message_indices(windows, len(self.table) - 1 if self.is_chat else None, with_targets=True)

    def chat(self, window: Window) -> tuple[list[Message], int]:
        """An episode's messages, escaped, and the number of its tools."""
        listed = message_lists(self.table, *self.turns(Windows(*np.array([window]).T)), shared=False)
        messages = self.encoder.escaper.escape([*map(for_template, listed.values.to_pylist())])
        return messages, int(self.offered[window[-1]])

    def write(self, messages: list[Message], tools: int, *, may_recur: bool = False) -> Written:
        if not self.is_chat:
            *context, continuation = (each["content"] for each in messages)
            return Written(self.encoder.render_text("\n".join(context) if context else None, continuation))
        definitions = "null" if tools < 0 else self.definitions[tools].as_py()
        if may_recur and len(chat := json.dumps(messages)) + len(definitions) < _LONGEST_KEPT:
            return _remembered(self.encoder, chat, definitions)
        return _written(self.encoder, messages, definitions)


def _written(encoder: Encoder, messages: list[Message], definitions: str) -> Written:
    tools = _tools(encoder, definitions)
    try:
        rendered, refusal = encoder.template.render(messages, tools), None
    except OpensOtherwise as error:  # later episodes may not, and their skeletons need its text
        rendered, refusal = Rendered(error.text, error.text), str(error)
    return Written(rendered, encoder.template.omission(messages, tools, rendered), refusal)


@lru_cache(_EPISODES_KEPT)
def _remembered(encoder: Encoder, chat: str, definitions: str) -> Written:
    return _written(encoder, json.loads(chat), definitions)


@lru_cache(_TOOLS_KEPT)
def _tools(encoder: Encoder, definitions: str) -> Any:
    return encoder.escaper.escape(json.loads(definitions))


def listed_windows(windows: Windows) -> Iterable[Window]:
    return zip(*(column.tolist() for column in windows), strict=True)
