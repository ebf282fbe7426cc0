"""What a template makes of an episode of certain shapes, with work that does not grow with its history.

A skeleton is a rendered episode, cut into pieces, that still has its placeholders. A long episode's skeleton
is that of the episode before it with a new end. An excerpt of the chat, rendered with and without the latest
messages, shows which end gives way to which. So a template may rewrite what was said since the user's last
turn, as Qwen3's does with reasoning. One that looks further back gets wider excerpts, which have the chat's
first call and its last two answers. One that depends on still more, such as a message's number, fails
`excerpts_for` or the check of a block's sample, and then sees every episode whole.
"""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from turnmill.core.blocks import Role
from turnmill.episodes.chat import Message
from turnmill.episodes.tokenizer import Encoder
from turnmill.episodes.tokens.messages import BlockMessages
from turnmill.episodes.tokens.pieces import Pieces
from turnmill.episodes.tokens.placeholders import Copying, Shapes, Slot, words_and_slots
from turnmill.episodes.tokens.template import (
    CONTEXT_LEFT_OUT,
    TOOLS,
    Refused,
    shared_start,
)

# A piece is a number: its frame's, shifted by this much, plus that of the first message that it shows.
FRAME_SHIFT = 32
MESSAGE_MASK = (1 << FRAME_SHIFT) - 1
# In place of a slot's message. Some templates write the system prompt into the last request.
SYSTEM_PROMPT = -1

_RENDERED_WHOLE = 6  # messages, which no excerpt would shorten
_MESSAGES_KEPT = 256
# A letter for each message. A request is a user's turn that the template has no cause to take for less.
_SYSTEM, _REQUEST, _ANSWER, _CALL, _RESULT, _OTHER = (each.encode() for each in "sqacro")
_LETTERS = {Role.SYSTEM: _SYSTEM, Role.ASSISTANT: _ANSWER, Role.UNKNOWN: _ANSWER, Role.TOOL: _RESULT}

# Given a chat's letters, ever longer choices of messages that may show what those in a range change and add.
Excerpts = Callable[[bytes, int, int], Iterator[list[int]]]

# A chat in which each kind of step comes twice. A capital answer has reasoning, and a digit makes that many
# calls. What templates most often refuse comes last.
_PROBE = "s qa qA qa q1ra q1r1rA q1rA qa q2rr1ra q2rrA"


class Frame(NamedTuple):
    """A piece's own words, with a slot between each two. Slots count messages from the piece's first."""

    words: tuple[str, ...]
    slots: tuple[Slot, ...]
    reach: int  # the last message of a slot, or -1
    is_special: bool  # the tokenizer adds its special tokens to it


class Skeleton(NamedTuple):
    text: "array[int]"  # its pieces, or none if the template writes nothing
    shared: int  # how many of those the prompt starts with
    prompt_end: "array[int]"  # the prompt's other pieces
    omission: str | None = None
    refusal: str | None = None


class Skeletons:
    """Those of one block's shapes."""

    def __init__(
        self, shapes: Shapes, messages: BlockMessages, pieces: Pieces, excerpts: Excerpts | None
    ) -> None:
        """Without `excerpts`, each skeleton is rendered whole."""
        self.shapes, self._messages, self._pieces, self._excerpts = shapes, messages, pieces, excerpts
        self.frames: list[Frame] = []
        self.size = 0  # about the bytes that it holds
        self._numbers: dict[Frame, int] = {}
        self._known: dict[tuple[int, tuple[int, ...]], Skeleton] = {}
        self._message = lru_cache(_MESSAGES_KEPT)(shapes.message)
        self._of_texts: dict[tuple[str, bool, bool], int] = {}
        roles = shapes.roles[shapes.examples]
        letters = np.where(shapes.is_plain[shapes.examples], _REQUEST, _OTHER)
        for role, letter in _LETTERS.items():
            letters[roles == role] = letter
        letters[(letters == _ANSWER) & shapes.has_calls[shapes.examples]] = _CALL
        self._letters = letters.tobytes()

    def of(self, tools: int, shapes: tuple[int, ...]) -> Skeleton:
        """The skeleton of an episode whose messages have these shapes."""
        if not self._excerpts:
            return self._rendered(tools, shapes)
        letters, ends = bytes(map(self._letters.__getitem__, shapes)), [len(shapes)]
        answers = letters.replace(_CALL, _ANSWER)
        while (
            ends[-1] > _RENDERED_WHOLE
            and (tools, shapes[: ends[-1]]) not in self._known
            and (earlier := answers.rfind(_ANSWER, 1, ends[-1] - 1) + 1)
        ):
            ends.append(earlier)
        skeleton = self._rendered(tools, shapes[: ends[-1]])
        for done, end in pairwise(reversed(ends)):
            callers = self._callers(shapes, done, end)
            excerpts = (
                sorted({*kept, *callers}) if callers else kept for kept in self._excerpts(letters, done, end)
            )
            spliced = (
                self._spliced(skeleton, tools, tuple([shapes[each] for each in kept]), kept, end - done)
                for kept in excerpts
            )
            # A text of so few pieces has no end that could be replaced on its own.
            if len(skeleton.text) in (1, 2) or not (longer := next(filter(None, spliced), None)):
                return self._rendered(tools, shapes)
            skeleton = longer
        return self._remembered(tools, shapes, skeleton)

    def _callers(self, shapes: tuple[int, ...], done: int, end: int) -> list[int]:
        """The earlier messages with calls that those from `done` to `end` answer late, or by a reused id."""
        sought = filter(None, map(self.shapes.callers.get, shapes[done:end]))
        return [
            next((place for place in reversed(range(done)) if shapes[place] in each), 0) for each in sought
        ]

    def _spliced(
        self, earlier: Skeleton, tools: int, excerpt: tuple[int, ...], kept: Sequence[int], new: int
    ) -> Skeleton | None:
        """`earlier` with the last `new` messages of an excerpt. None if that does not end as it does."""
        after = self._rendered(tools, excerpt)
        if not (after.text and earlier.text):
            return after if after == earlier else None
        if not (before := self._rendered(tools, excerpt[:-new]).text):
            return None
        if earlier.omission not in (None, CONTEXT_LEFT_OUT) and not after.omission:
            return None  # the one omission may have hidden the other
        same = min(shared_start(before, after.text), after.shared, len(before) - 1)
        old, text, prompt_end = (
            self._moved(each, kept) for each in (before[same:], after.text[same:], after.prompt_end)
        )
        if old is None or text is None or prompt_end is None or earlier.text[-len(old) :] != old:
            return None
        stays = len(earlier.text) - len(old)
        shared, omission = stays + after.shared - same, after.omission or earlier.omission
        return Skeleton(earlier.text[:stays] + text, shared, prompt_end, omission, after.refusal)

    def _moved(self, pieces: "array[int]", kept: Sequence[int]) -> "array[int] | None":
        """An excerpt's pieces at their places in the whole chat. None if one spans a gap."""
        moved = array("q")
        for piece in pieces:
            first, reach = piece & MESSAGE_MASK, self.frames[piece >> FRAME_SHIFT].reach
            if reach > 0 and kept[first + reach] - kept[first] != reach:
                return None
            moved.append(piece if reach < 0 else piece - first + kept[first])
        return moved

    def whole(self, tools: int, shapes: tuple[int, ...]) -> Skeleton:
        """`of` by rendering all the messages."""
        is_result = [self._letters[shape] == _RESULT[0] for shape in shapes]
        callers = accumulate((0 if each else place for place, each in enumerate(is_result)), max)
        try:
            return self._cut([*map(self._message, shapes, range(len(shapes)), callers)], tools)
        except Refused as error:
            return Skeleton(array("q"), 0, array("q"), refusal=str(error))

    def _rendered(self, tools: int, shapes: tuple[int, ...]) -> Skeleton:
        return self._known.get((tools, shapes)) or self._remembered(tools, shapes, self.whole(tools, shapes))

    def _cut(self, messages: list[Message], tools: int) -> Skeleton:
        may_recur = not self.shapes.is_literal
        rendered, omission, refusal = self._messages.write(messages, tools, may_recur=may_recur)
        prompt, text = map(self._pieces.cut, rendered)
        shared, has_system = shared_start(prompt, text), messages[0]["role"] == "system"
        own, other = self._framed(text, 0, has_system), self._framed(prompt, shared, has_system)
        return Skeleton(own, shared, other, omission, refusal)

    def _remembered(self, tools: int, shapes: tuple[int, ...], skeleton: Skeleton) -> Skeleton:
        self.size += 8 * (len(shapes) + len(skeleton.text))
        self._known[tools, shapes] = skeleton
        return skeleton

    def _framed(self, texts: list[str], start: int, has_system: bool) -> "array[int]":
        keys = [(texts[number], not number, has_system) for number in range(start, len(texts))]
        for key in keys:
            if key not in self._of_texts:
                self._of_texts[key] = self._piece(*key)
                self.size += 2 * len(key[0])
        return array("q", map(self._of_texts.__getitem__, keys))

    def _piece(self, text: str, is_first: bool, has_system: bool) -> int:
        words, slots = ([text], []) if self.shapes.is_literal else words_and_slots(text)
        shown = [slot.message for slot in slots if slot.message or not has_system]
        first = min(shown, default=0)
        counted = (
            Slot(message - first if message or not has_system else SYSTEM_PROMPT, part, item, is_escaped)
            for message, part, item, is_escaped in slots
        )
        is_special = self._pieces.opens_specially and is_first
        frame = Frame(tuple(words), tuple(counted), max(shown, default=-1) - first, is_special)
        if self._numbers.setdefault(frame, len(self.frames)) == len(self.frames):
            self.frames.append(frame)
        return self._numbers[frame] << FRAME_SHIFT | first


def excerpts_for(encoder: Encoder, pieces: Pieces, copying: Copying) -> Excerpts | None:
    """The shortest excerpts with which a varied chat gets the skeletons that it gets whole, if any do."""
    for probe in (_PROBE, _PROBE.removeprefix("s")):
        letters = probe.replace(" ", "")
        table = pa.Table.from_struct_array(pa.array(_probe_messages(letters)))
        tools = pa.array([json.dumps(TOOLS)]).dictionary_encode()
        messages = BlockMessages(encoder, table, np.zeros(len(table), np.int64), tools, True)
        shapes = Shapes(messages, copying, literal=False)
        ends = [end for end, letter in enumerate(letters, 1) if letter in "aA12"]
        chats = [tuple(shapes.of_turns[:end].tolist()) for end in ends]
        if Skeletons(shapes, messages, pieces, None).of(0, chats[0]).text:
            for excerpts in (near_excerpts, _wide_excerpts):
                spliced = Skeletons(shapes, messages, pieces, excerpts)
                if all(spliced.of(0, chat) == spliced.whole(0, chat) for chat in chats):
                    return excerpts
            return None
    return near_excerpts


def _probe_messages(letters: str) -> Iterator[Message]:
    ids: list[str] = []
    for place, letter in enumerate(letters):
        role = {"s": Role.SYSTEM, "q": Role.USER, "r": Role.TOOL}.get(letter, Role.ASSISTANT)
        thought = "So." if letter == "A" else None
        message: Message = {"role": role.value, "content": "Tea.", "reasoning_content": thought}
        if letter.isdigit():
            ids = [f"call{place:04}{number}" for number in range(int(letter))]
            function = {"name": "probe", "arguments": '{"key": "Tea."}'}
            calls = [{"id": each, "type": "function", "function": function} for each in ids]
            message |= {"content": "", "tool_calls": calls}
        yield message | {"tool_call_id": ids.pop(0) if letter == "r" else None}


def near_excerpts(letters: bytes, done: int, end: int) -> Iterator[list[int]]:
    """The `Excerpts` for the messages from `done` to `end`, which go back to the last request or two."""
    letters = letters.replace(_CALL, _ANSWER)
    head = [*range(len(letters) - len(letters.lstrip(_SYSTEM)))]
    request = letters.rfind(_REQUEST, 0, done)
    if not letters[done:end].translate(None, _ANSWER + _RESULT):
        opening, last = ([*head, request] if request >= 0 else head or [0]), done - 1
        for first in (last, letters.rfind(_ANSWER, 0, last)):
            if first > opening[-1]:
                yield [*opening, *range(first, end)]
    for first in (request, letters.rfind(_REQUEST, 0, max(request, 0))):
        if first >= 0:
            yield [*head, *range(first, end)]


def _wide_excerpts(letters: bytes, done: int, end: int) -> Iterator[list[int]]:
    """`near_excerpts` with the first call and result, and all from the last answer but one.

    DeepSeek V3 writes a chat's first call like no other, and LFM2.5 shows the reasoning of the last answer.
    """
    answers, result = letters.replace(_CALL, _ANSWER), letters.find(_RESULT, 0, done)
    before = max(answers.rfind(_ANSWER, 0, done - 1), 0)
    steps = {letters.find(_CALL, 0, done), max(result - 1, -1), before}
    added = {
        *steps,
        *(letters.rfind(_REQUEST, 0, max(each, 0)) for each in steps),
        result,
        *range(before, done),
    }
    return (sorted({*kept, *added} - {-1}) for kept in near_excerpts(letters, done, end))
