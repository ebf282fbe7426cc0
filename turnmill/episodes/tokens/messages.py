"""A block's episodes one at a time, and escaped, as the encoder takes them."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Flags, values, whole
from turnmill.core.blocks import Conversations
from turnmill.episodes.block import tools_of
from turnmill.episodes.chat import Message, for_template, message_lists, message_table
from turnmill.episodes.tokenizer import Tokenized, load_encoder
from turnmill.episodes.tokens.template import Rendered

# The `start`, `lead`, `first` and `target` of one of `Windows`.
Window = tuple[int, int, int, int]

_TURNS_AT_ONCE = 64  # become Python objects together
_CHUNKS_KEPT = 256
_TOOLS_KEPT = 64


class TextEpisodes:
    def __init__(self, block: Conversations, texts: pa.Array, settings: EpisodeSettings) -> None:
        self.encoder = load_encoder(settings)
        self.texts = self.encoder.escaper.escape_all(texts)
        self.roles = np.zeros(len(texts), np.int8)

    def are_bare(self) -> Flags:
        """The turns that are a role and a text, and no more."""
        return np.ones(len(self.texts), np.bool_)

    def render(self, window: Window) -> Rendered:
        return self.encoder.render_text(*self._sides(window))

    def omission(self, window: Window, rendered: Rendered) -> str | None:
        return None

    def tokenize(self, window: Window) -> Tokenized:
        return self.encoder.tokenize_text(*self._sides(window))

    def _sides(self, window: Window) -> tuple[str | None, str]:
        start, lead, first, target = window
        *context, continuation = (
            self.texts[start:lead].to_pylist() + self.texts[first : target + 1].to_pylist()
        )
        return "\n".join(context) if context else None, continuation


class ChatEpisodes:
    """As `TextEpisodes`. Rendering raises `Refused` where the template does."""

    def __init__(self, block: Conversations, texts: pa.Array, settings: EpisodeSettings) -> None:
        self.encoder, self._block, self._table = load_encoder(settings), block, message_table(block)
        self.texts = self.encoder.escaper.escape_all(whole(self._table["content"]))
        self.roles = values(self._table["role"])
        self._offered = tools_of(block)
        self._tools = lru_cache(_TOOLS_KEPT)(self._escaped_tools)
        self._chunks: dict[int, list[Message]] = {}

    def are_bare(self) -> Flags:
        bare: Flags = np.append(values(self._offered.is_null())[self._block.owner], False)
        for name in set(self._table.column_names) - {"role", "content"}:
            bare &= values(self._table[name].is_null())
        return bare

    def render(self, window: Window) -> Rendered:
        return self.encoder.template.render(*self.chat(window))

    def omission(self, window: Window, rendered: Rendered) -> str | None:
        return self.encoder.template.omission(*self.chat(window), rendered)

    def tokenize(self, window: Window) -> Tokenized:
        return self.encoder.tokenize_chat(*self.chat(window))

    def chat(self, window: Window) -> tuple[list[Message], Any]:
        start, lead, first, target = window
        prompt = [*range(start, lead), *range(first, target)] or [len(self._table) - 1]  # the blank message
        tools = self._offered[self._block.owner[target]].as_py()
        return [*map(self._message, (*prompt, target))], tools and self._tools(tools)

    def _escaped_tools(self, tools: str) -> Any:
        return self.encoder.escaper.escape(json.loads(tools))

    def _message(self, turn: int) -> Message:
        chunk, place = divmod(turn, _TURNS_AT_ONCE)
        if chunk not in self._chunks:
            if len(self._chunks) == _CHUNKS_KEPT:
                self._chunks.clear()
            rows = np.arange(turn - place, min(turn - place + _TURNS_AT_ONCE, len(self._table)))
            listed = message_lists(self._table, rows, np.array([0, len(rows)]), shared=False)
            self._chunks[chunk] = self.encoder.escaper.escape([*map(for_template, listed.values.to_pylist())])
        return self._chunks[chunk][place]
