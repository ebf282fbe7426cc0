"""A block's episodes as lists of pieces. A piece is tokenized once, however many episodes it is in."""

from functools import cache
from threading import Lock
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import EpisodeSettings
from turnmill.core import tuning
from turnmill.core.arrays import Flags, Ints, changed_where, distinct_runs, offsets_of, ranges, values
from turnmill.episodes.chat import Message
from turnmill.episodes.prefix_tree import common_start
from turnmill.episodes.tokenizer import Encoder, Tokenized, load_encoder
from turnmill.episodes.tokens.messages import BlockMessages, Window, listed_windows
from turnmill.episodes.tokens.pieces import TOKEN_IDS, Pieces
from turnmill.episodes.tokens.placeholders import COPYING_LINES, Copying, Shapes, as_written, copying_of
from turnmill.episodes.tokens.skeletons import (
    FRAME_SHIFT,
    MESSAGE_MASK,
    SYSTEM_PROMPT,
    Excerpts,
    Frame,
    Skeleton,
    Skeletons,
    excerpts_for,
    near_excerpts,
)
from turnmill.episodes.tokens.template import Refused
from turnmill.episodes.windows import Windows

_preparing = Lock()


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
    """Splits any windows of a block's turns. Without `splices`, each skeleton is rendered whole."""

    def __init__(self, messages: BlockMessages, settings: EpisodeSettings, *, splices: bool) -> None:
        self.messages = messages
        # Why a window gives no episode. One that only leaves something out has pieces, and can be measured.
        self.refusals: dict[Window, str] = {}
        self.is_slow = not settings.fast_tokens or messages.encoder.tokenizer.split_special_tokens
        if not self.is_slow:
            with _preparing:
                self._pieces, self._copying, excerpts = _prepared(messages.encoder, messages.is_chat)
            self._excerpts = excerpts if splices else None
            self._shapes: dict[bool, Shapes] = {}
            self._forget()

    def split(self, windows: Windows, *, seeks_omissions: bool) -> PieceLists:
        lists, problems = self._whole(windows) if self.is_slow else self._filled(windows)
        for place, problem in problems.items():
            if seeks_omissions or not lists.size[place]:
                start, lead, first, target = (int(column[place]) for column in windows)
                self.refusals[start, lead, first, target] = problem
        return lists

    def tokenize(self, messages: list[Message], tools: int, *, plainly: bool = False) -> Tokenized:
        """One episode, rendered whole. With `plainly`, its tokens are the encoder's own."""
        rendered, omission, refusal = self.messages.write(messages, tools)
        if refusal:
            raise Refused(refusal)
        special = not self.messages.is_chat
        if plainly or self.is_slow:
            return self.messages.encoder.tokenize(rendered, special)._replace(omission=omission)
        prompt, ids = (values(each.values) for each in self._pieces.tokenize([*rendered], special))
        return Tokenized(ids.tolist(), max(common_start(prompt, ids), 1), omission)

    def lengths(self, texts: pa.Array) -> Ints:
        """How many tokens each of these texts of users has on its own."""
        encoder = self.messages.encoder
        escaped = encoder.escaper.escape_all(texts).to_pylist()
        if self.is_slow:
            return np.array([*map(len, encoder.ids(escaped, False) if escaped else [])], np.int64)
        return np.diff(values(self._pieces.tokenize(escaped).offsets))

    def _whole(self, windows: Windows) -> tuple[PieceLists, dict[int, str]]:
        """Each episode as the encoder gives it, in two pieces."""
        pieces: list[list[int]] = []
        problems = {}
        for place, window in enumerate(listed_windows(windows)):
            try:
                ids, start, problem = self.tokenize(*self.messages.chat(window))
            except Refused as error:
                ids, start, problem = [], 0, str(error)
            pieces += ids[:start], ids[start:]
            if problem is not None:
                problems[place] = problem
        numbers, is_shown = np.arange(len(pieces)), np.array([*map(bool, pieces[::2])], np.int64)
        lists = numbers, numbers[::2], 2 * is_shown, is_shown, 0 * is_shown
        return PieceLists(pa.array(pieces, TOKEN_IDS), *lists), problems

    def _filled(self, windows: Windows) -> tuple[PieceLists, dict[int, str]]:
        if self._store.size + sum(each.size for each in self._skeletons.values()) > tuning.PIECE_BYTES_KEPT:
            self._forget()
        numbers, columns, refused = self._listed(windows, literal=False)
        # The template may have refused or changed a placeholder, and take the text that it stands for.
        if again := [place for place, each in refused.items() if not each.text]:
            more, own, still = self._listed(windows.take(np.array(again)), literal=True)
            own[0] += len(numbers)
            numbers, columns[:, again] = np.concatenate([numbers, more]), own
            refused = {place: each for place, each in refused.items() if each.text}
            refused |= {again[place]: each for place, each in still.items()}
        problems = {place: each.refusal or each.omission or "" for place, each in refused.items()}
        return PieceLists(self._store.pieces(), numbers, *columns), problems

    def _listed(self, windows: Windows, literal: bool) -> tuple[Ints, Ints, dict[int, Skeleton]]:
        """The `numbers` of PieceLists, its other columns, and the skeletons that have a problem."""
        skeletons, (turns, offsets) = self._skeletons_of(literal), self.messages.turns(windows)
        offered = self.messages.offered[windows.target]
        described = np.insert(skeletons.shapes.of_turns[turns], offsets[:-1], offered)
        distinct = distinct_runs(described, offsets + np.arange(len(offsets)))
        runs = (memoryview(each).cast("i") for each in distinct.dictionary.to_pylist())
        found, kinds = [skeletons.of(run[0], tuple(run[1:])) for run in runs], values(distinct.indices)

        sizes = np.array([(len(each.text), each.shared, len(each.prompt_end)) for each in found], np.int64)
        stacked = np.frombuffer(b"".join(each.text + each.prompt_end for each in found), np.int64)
        starts = offsets_of(sizes[:, 0] + sizes[:, 2])[kinds]
        sizes[[each.refusal is not None for each in found]] = 0
        counts = (sizes[:, 0] + sizes[:, 2])[kinds]
        pieces, openings = stacked[ranges(starts, counts)], np.repeat(offsets[:-1], counts)
        numbers = self._numbers(skeletons, literal, pieces, turns, openings)
        has_problem = np.array([(each.refusal, each.omission) != (None, None) for each in found])[kinds]
        refused = {place: found[kinds[place]] for place in np.flatnonzero(has_problem).tolist()}
        return numbers, np.vstack([offsets_of(counts)[:-1], sizes[kinds].T]), refused

    def _numbers(
        self, skeletons: Skeletons, literal: bool, pieces: Ints, turns: Ints, openings: Ints
    ) -> Ints:
        """The numbers in the store of these pieces, whose episodes open at these places among `turns`."""
        frame, first, span = (
            pieces >> FRAME_SHIFT,
            openings + (pieces & MESSAGE_MASK),
            len(self.messages.table),
        )
        used = pa.array(frame).dictionary_encode()
        frames = [skeletons.frames[each] for each in used.dictionary.to_pylist()]
        kind = values(used.indices)
        reach = np.array([max(each.reach, 0) for each in frames], np.int64)[kind]
        has_slots = np.array([bool(each.slots) for each in frames], np.bool_)[kind]
        # A piece is known by its frame, and by the first and the last turn that it shows.
        keys = (2 * frame + literal) * span**2 + (turns[first] * span + turns[first + reach]) * has_slots
        distinct = pa.array(keys).dictionary_encode()
        keys, example = values(distinct.dictionary), np.zeros(len(distinct.dictionary), np.int64)
        example[values(distinct.indices)] = np.arange(len(pieces))
        numbers = self._store.numbers(keys)
        is_special = np.array([each.is_special for each in frames], np.bool_)[kind[example]]
        is_new: Flags = numbers < 0
        for special in (False, True):
            if len(new := np.flatnonzero(is_new & (is_special == special))):
                own = example[new]
                texts = _texts(skeletons.shapes, frames, kind[own], turns, openings[own], first[own])
                numbers[new] = self._store.add(keys[new], self._pieces.tokenize(texts, special))
        return numbers.take(values(distinct.indices))

    def _skeletons_of(self, literal: bool) -> Skeletons:
        messages = self.messages
        if literal not in self._shapes:
            self._shapes[literal] = Shapes(messages, self._copying, literal=literal)
        if literal not in self._skeletons:
            shapes = self._shapes[literal]
            self._skeletons[literal] = Skeletons(shapes, messages, self._pieces, self._excerpts)
        return self._skeletons[literal]

    def _forget(self) -> None:
        self._store, self._skeletons = _TokenStore(), dict[bool, Skeletons]()


def _texts(
    shapes: Shapes, frames: list[Frame], kinds: Ints, turns: Ints, openings: Ints, first: Ints
) -> list[str]:
    """The text of pieces with these kinds of frame, given where their episodes and their messages start."""
    words = pa.array([word for each in frames for word in each.words], pa.string())
    # Each word gets the slot after it. What stands in for a frame's last is left out below.
    slots = np.array([slot for each in frames for slot in (*each.slots, (0, 0, 0, 0))], np.int64)
    sizes = np.array([len(each.words) for each in frames], np.int64)
    lines, counts = ranges(offsets_of(sizes)[kinds], sizes[kinds]), sizes[kinds]
    message, part, item, is_escaped = slots[lines].T
    place = np.where(
        message == SYSTEM_PROMPT, np.repeat(openings, counts), np.repeat(first, counts) + message
    )
    chosen, offsets = shapes.places(turns[place], part, item), offsets_of(counts)
    chosen[offsets[1:] - 1] = len(shapes.roles) - 1  # the text of the blank message
    said = changed_where(shapes.texts.take(chosen), is_escaped > 0, _escaped)
    pairs = pc.binary_join_element_wise(words.take(lines), said, "")
    texts: list[str] = pc.binary_join(pa.LargeListArray.from_arrays(offsets, pairs), "").to_pylist()
    return texts


def _escaped(texts: pa.Array) -> pa.Array:
    return pa.array([as_written(each, is_escaped=True) for each in texts.to_pylist()], texts.type)


class _TokenStore:
    """The tokens of pieces, each under a key. Pieces are numbered as they come."""

    def __init__(self) -> None:
        self._keys, self._numbers = np.array([np.iinfo(np.int64).max]), np.array([-1])  # in order of the keys
        self._offsets, self._ids = np.zeros(1, np.int64), np.zeros(0, np.int32)

    @property
    def size(self) -> int:
        return int(self._offsets[-1]) * self._ids.itemsize

    def pieces(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(self._offsets, self._ids[: self._offsets[-1]])

    def numbers(self, keys: Ints) -> Ints:
        """The number of each key's piece, or -1."""
        places = np.searchsorted(self._keys, keys)
        return np.where(self._keys[places] == keys, self._numbers[places], -1)

    def add(self, keys: Ints, pieces: pa.Array) -> Ints:
        numbers, order = len(self._offsets) - 1 + np.arange(len(keys)), np.argsort(keys)
        places = np.searchsorted(self._keys, keys[order])
        self._keys = np.insert(self._keys, places, keys[order])
        self._numbers = np.insert(self._numbers, places, numbers[order])
        ids, used = values(pieces.flatten()), self._offsets[-1]
        if used + len(ids) > len(self._ids):
            self._ids, old = np.empty(2 * (used + len(ids)), np.int32), self._ids
            self._ids[:used] = old[:used]
        self._ids[used : used + len(ids)] = ids
        self._offsets = np.append(self._offsets, used + np.cumsum(values(pieces.value_lengths())))
        return numbers


def prepare_splitting(settings: EpisodeSettings) -> None:
    """Do now the work that would hold up this process's first block, which is about half a second."""
    if settings.tokenizer and settings.fast_tokens:
        with _preparing:
            pieces, *_ = _prepared(load_encoder(settings), settings.format == "chat")
        pieces.speed_up()


@cache
def _prepared(encoder: Encoder, is_chat: bool) -> tuple[Pieces, Copying, Excerpts | None]:
    """What is learnt of an encoder once in a process."""
    pieces = Pieces(encoder, is_chat)
    if not is_chat:
        return pieces, COPYING_LINES, near_excerpts
    copying = copying_of(encoder.template)
    return pieces, copying, excerpts_for(encoder, pieces, copying)
