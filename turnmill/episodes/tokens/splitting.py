"""A block's episodes as lists of pieces. A piece is tokenized once, however many episodes it is in."""

import json
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from itertools import chain, repeat
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Flags, Ints, offsets_of, ranges, split_by, values, whole
from turnmill.core.blocks import Conversations
from turnmill.episodes.block import tools_of
from turnmill.episodes.chat import Message, for_template, message_lists, message_table
from turnmill.episodes.tokenizer import Encoder, Tokenized, load_encoder
from turnmill.episodes.tokens.pieces import TOKEN_IDS, Frame, Pieces, Skeleton, Skeletons
from turnmill.episodes.tokens.template import Refused, Rendered, shared_start
from turnmill.episodes.windows import Windows

# The `start`, `lead`, `first` and `target` of one of `Windows`.
Window = tuple[int, int, int, int]

_TURNS_AT_ONCE = 64  # become Python objects together
_CHUNKS_KEPT = 256
_TOOLS_KEPT = 64

_preparing = Lock()

# The pieces of an episode's prompt, those of its whole text, and what the template leaves out of it.
_Split = tuple[list[int], list[int], str | None]


class TextEpisodes:
    """Gives the encoder a block's episodes in text format, escaped and one at a time."""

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
    """Gives the encoder a block's chat episodes, escaped and one at a time. It may raise `Refused`."""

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
            turns = np.arange(turn - place, min(turn - place + _TURNS_AT_ONCE, len(self._table)))
            listed = message_lists(self._table, turns, np.array([0, len(turns)]), shared=False)
            self._chunks[chunk] = self.encoder.escaper.escape([*map(for_template, listed.values.to_pylist())])
        return self._chunks[chunk][place]


class PieceLists(NamedTuple):
    """From its `start`, `numbers` has an episode's `size` pieces, and then `other` more.

    Its prompt is its first `shared` pieces and then those others. One that cannot be rendered has none.
    """

    pieces: pa.Array  # the token ids of each
    numbers: Ints
    start: Ints
    size: Ints
    shared: Ints
    other: Ints


class Splitter:
    """Splits any windows of a block's turns."""

    def __init__(self, block: Conversations, texts: pa.Array, settings: EpisodeSettings) -> None:
        is_chat = settings.format == "chat"
        self.episodes = (ChatEpisodes if is_chat else TextEpisodes)(block, texts, settings)
        # Why a window gives no episode. One that only leaves something out has pieces, and can be measured.
        self.refusals: dict[Window, str] = {}
        self._is_chat = is_chat
        self._is_slow = not settings.fast_tokens or self.episodes.encoder.tokenizer.split_special_tokens
        if not self._is_slow:
            with _preparing:
                self._pieces, self._skeletons = _prepared(self.episodes.encoder, is_chat)
            unsuited = ~(self.episodes.are_bare() & self._skeletons.suit(self.episodes.texts))
            self._unsuited_before = offsets_of(unsuited)

    def split(self, windows: Windows, *, seeks_omissions: bool) -> PieceLists:
        if self._is_slow:
            return self._tokenized(windows)
        before, (start, lead, first, target) = self._unsuited_before, windows
        suited = np.flatnonzero(
            (before[lead] == before[start]) & (before[target + 1] == before[first]) & (target > start)
        )
        filled, found = self._filled(windows.take(suited))
        others = np.setdiff1d(np.arange(len(target)), suited[found], assume_unique=True)
        rendered = self._rendered(windows.take(others), seeks_omissions)
        order = np.argsort(np.concatenate([suited[found], others]), kind="stable")
        rendered = rendered._replace(
            numbers=rendered.numbers + len(filled.pieces), start=rendered.start + len(filled.numbers)
        )
        numbers, *per_episode = map(np.concatenate, zip(filled[1:], rendered[1:], strict=True))
        pieces = pa.concat_arrays([filled.pieces, rendered.pieces])
        return PieceLists(pieces, numbers, *(column[order] for column in per_episode))

    def lengths(self, texts: pa.Array) -> Ints:
        """How many tokens each of these texts of users has on its own."""
        encoder = self.episodes.encoder
        escaped = encoder.escaper.escape_all(texts).to_pylist()
        if self._is_slow:
            return np.array([*map(len, encoder.ids(escaped, False) if escaped else [])], np.int64)
        return np.diff(values(self._pieces.tokenize(escaped).offsets))

    def _filled(self, windows: Windows) -> tuple[PieceLists, Ints]:
        """The lists of the windows whose roles have a skeleton, and which those are."""
        start, lead, first, target = windows
        spans = np.column_stack([lead - start, target + 1 - first])
        turns = ranges(np.column_stack([start, first]).ravel(), spans.ravel())
        offsets = offsets_of(spans.sum(axis=1))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.episodes.roles[turns])]
        roles = pa.Array.from_buffers(pa.large_binary(), len(target), buffers).dictionary_encode()
        skeletons = [*map(self._skeletons.of_roles, roles.dictionary.to_pylist())]
        frames, lines, sizes = _stacked(skeletons)
        found = np.flatnonzero(sizes[values(roles.indices), 0])
        kinds = values(roles.indices)[found]
        count, size, shared = sizes[kinds].T

        # A piece is known by its frame and by the turns in its slots.
        chosen, own_turns = ranges(offsets_of(sizes[:, 0])[kinds], count), np.repeat(offsets[found], count)
        frame, opening, closing = (column[chosen] for column in lines)
        span = len(self.episodes.texts)
        keys = pa.array((frame * span + turns[own_turns + opening]) * span + turns[own_turns + closing])
        distinct = keys.dictionary_encode()
        pieces, places = self._tokenize_frames(frames, values(distinct.dictionary), span)
        numbers = places[values(distinct.indices)]
        return PieceLists(pieces, numbers, offsets_of(count)[:-1], size, shared, count - size), found

    def _tokenize_frames(self, frames: list[Frame], keys: Ints, span: int) -> tuple[pa.Array, Ints]:
        """The token ids of these pieces, frame by frame, and the place of each piece among them."""
        tokenized, places, count = [pa.array([], TOKEN_IDS)], np.zeros(len(keys), np.int64), 0
        for number, own in split_by(np.arange(len(keys)), keys // span**2):
            (head, *words), is_special = frames[number]
            slots = (self.episodes.texts.take(turns % span) for turns in (keys[own] // span, keys[own]))
            parts = [part for pair in zip(words, slots, strict=False) for part in reversed(pair)]
            texts = pc.binary_join_element_wise(head, *parts, "").to_pylist() if words else [head]
            tokenized.append(self._pieces.tokenize(texts, is_special))
            places[own] = count + np.arange(len(texts))
            count += len(texts)
        return pa.concat_arrays(tokenized), places

    def _rendered(self, windows: Windows, seeks_omissions: bool) -> PieceLists:
        """Each episode rendered on its own, and cut into pieces."""
        known: dict[tuple[str, bool], int] = {}  # each piece, and whether it gets special tokens

        def numbered(text: str) -> list[int]:
            pieces = zip(self._pieces.cut(text), chain([not self._is_chat], repeat(False)), strict=False)
            return [known.setdefault(piece, len(known)) for piece in pieces]

        def split(window: Window) -> _Split:
            rendered = self.episodes.render(window)
            omission = self.episodes.omission(window, rendered) if seeks_omissions else None
            return numbered(rendered.prompt), numbered(rendered.text), omission

        lists = self._one_by_one(windows, split)
        flags = np.array([flag for _, flag in known], np.bool_)
        tokenized = [
            self._pieces.tokenize([text for text, own in known if own == flag], flag)
            for flag in (False, True)
        ]
        pieces = pa.concat_arrays(tokenized).take(np.argsort(np.argsort(flags, kind="stable")))
        return PieceLists(pieces, *lists)

    def _tokenized(self, windows: Windows) -> PieceLists:
        """Each episode as the encoder gives it, in two pieces."""
        pieces: list[list[int]] = []

        def split(window: Window) -> _Split:
            ids, start, omission = self.episodes.tokenize(window)
            pieces.extend((ids[:start], ids[start:]))
            return [len(pieces) - 2], [len(pieces) - 2, len(pieces) - 1], omission

        lists = self._one_by_one(windows, split)
        return PieceLists(pa.array(pieces, TOKEN_IDS), *lists)

    def _one_by_one(self, windows: Windows, split: Callable[[Window], _Split]) -> list[Ints]:
        """All of PieceLists but the pieces themselves."""
        numbers: list[int] = []
        lines = []
        for window in listed_windows(windows):
            try:
                prompt, text, refusal = split(window)
            except Refused as error:
                prompt, text, refusal = [], [], str(error)
            if refusal is not None:
                self.refusals[window] = refusal
            shared = shared_start(prompt, text)
            lines.append((len(numbers), len(text), shared, len(prompt) - shared))
            numbers += text + prompt[shared:]
        return [np.array(numbers, np.int64), *np.array(lines, np.int64).reshape(-1, 4).T]


def listed_windows(windows: Windows) -> Iterable[Window]:
    return zip(*(column.tolist() for column in windows), strict=True)


@cache
def _prepared(encoder: Encoder, is_chat: bool) -> tuple[Pieces, Skeletons]:
    pieces = Pieces(encoder, is_chat)
    return pieces, Skeletons(encoder, pieces, is_chat)


def _stacked(skeletons: list[Skeleton | None]) -> tuple[list[Frame], Ints, Ints]:
    """Their frames, the columns of their pieces end to end, and each one's count, `size` and `shared`."""
    frames: dict[Frame, int] = {}
    lines, sizes = [np.zeros((0, 3), np.int64)], np.zeros((len(skeletons), 3), np.int64)
    for number, skeleton in enumerate(skeletons):
        if skeleton:
            renumbered = np.array([frames.setdefault(frame, len(frames)) for frame in skeleton.frames])
            lines.append(np.column_stack([renumbered[skeleton.pieces[:, 0]], skeleton.pieces[:, 1:]]))
            sizes[number] = len(skeleton.pieces), skeleton.size, skeleton.shared
    return list(frames), np.concatenate(lines).T.copy(), sizes
