"""Messages in which a placeholder stands for each text that the chat template only copies.

Such a message is a shape. A block has few shapes, so a template need see few messages. A text that the
template may look into, such as one with `</think>` in it, stays in its shape as it is.

Some templates match a result with its call by their ids. For those, the two get one placeholder.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import count, islice
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment

from turnmill.core.arrays import Flags, Ints, distinct_runs, offsets_of, owners, string_offsets, values, whole
from turnmill.core.blocks import Role
from turnmill.episodes.chat import Message
from turnmill.episodes.tokens.escaping import arrow_literal
from turnmill.episodes.tokens.messages import BlockMessages
from turnmill.episodes.tokens.pieces import JOINS_A_NEWLINE
from turnmill.episodes.tokens.template import AGENT_RUN, CALLS_AT_ONCE, SHORTEST, TOOLS, ChatTemplate, Refused


class Text(IntEnum):
    """The texts that a message has. Each call has the middle three, and each argument the last two."""

    CONTENT = 0
    REASONING_CONTENT = 1
    NAME = 2
    TOOL_CALL_ID = 3
    CALL_ID = 4
    FUNCTION = 5
    ARGUMENTS = 6
    KEY = 7
    VALUE = 8


# Whether there is one of a text for each turn (0), for each call (1) or for each argument (2).
_LEVELS = np.array([0, 0, 0, 0, 1, 1, 1, 2, 2])


class Slot(NamedTuple):
    """What a placeholder stands for."""

    message: int
    part: int
    item: int  # which of the message's calls or arguments
    is_escaped: bool = False  # the template writes it as JSON does between quotes


_MARK = "Zq9slot"
_MARKED = re.compile(rf"{_MARK}\d*")
# Escaping, a change of case or of white space, and splitting all leave a placeholder broken.
_FILLING = " \"'\\<&>é\t  \r\n\n\n.,:_-"
_SPACES = "".join(each for each in map(chr, range(0x3001)) if each.isspace())
_JSON = json.JSONEncoder(ensure_ascii=False)
_MARKUP = re.compile(r"[<\[/].*\w")


def _placeholder(name: str, is_object: bool) -> Any:
    text = f"{_MARK}{name}{_FILLING}Zq9end"
    return {text: _FILLING, "A": [1.5, None, {"b": True, "a": {}}]} if is_object else text


def as_written(value: Any, is_escaped: bool = False) -> str:
    """A text, or arguments as the `tojson` of templates writes them."""
    if not isinstance(value, str):
        return _JSON.encode(value)
    return _JSON.encode(value)[1:-1] if is_escaped else value


# Each has a group for the placeholder's name: an object, a text, and an escaped text.
_PLACEHOLDER = re.compile(
    "|".join(
        re.escape(as_written(_placeholder("NAME", is_object), is_escaped)).replace("NAME", r"(\d+x\d+x\d+)")
        for is_object, is_escaped in ((True, False), (False, False), (False, True))
    )
)


def words_and_slots(text: str) -> tuple[list[str], list[Slot]]:
    """The words around the placeholders of a rendered text, and what those stand for."""
    split, slots = _PLACEHOLDER.split(text) if _MARK in text else [text], []
    is_changed = any(_MARK.lower() in each.lower() for each in split[::4])
    for of_object, plain, escaped in zip(split[1::4], split[2::4], split[3::4], strict=True):
        message, part, item = map(int, (of_object or plain or escaped).split("x"))
        is_changed |= (part == Text.ARGUMENTS) != bool(of_object)
        slots.append(Slot(message, part, item, bool(escaped)))
    if is_changed:
        raise Refused("The template changes a text that it copied before.")
    return split[::4], slots


def _replaced(message: Message, number: int, new: Callable[[Slot, Any], Any]) -> Message:
    """The message with a new value for each of its parts."""
    result, items = dict(message), count()

    def by_item(arguments: Any) -> Any:
        if not isinstance(arguments, dict):
            return arguments
        return {
            new(Slot(number, Text.KEY, item), key): (
                new(Slot(number, Text.VALUE, item), value) if isinstance(value, str) else value
            )
            for (key, value), item in zip(arguments.items(), items, strict=False)
        }

    for part in (Text.CONTENT, Text.REASONING_CONTENT, Text.NAME, Text.TOOL_CALL_ID):
        if (key := part.name.lower()) in message:
            result[key] = new(Slot(number, part, 0), message[key])
    if "tool_calls" in message:
        result["tool_calls"] = [
            {
                "id": new(Slot(number, Text.CALL_ID, place), call["id"]),
                "type": "function",
                "function": {
                    "name": new(Slot(number, Text.FUNCTION, place), call["function"]["name"]),
                    "arguments": new(
                        Slot(number, Text.ARGUMENTS, place), by_item(call["function"]["arguments"])
                    ),
                },
            }
            for place, call in enumerate(message["tool_calls"])
        ]
    return result


def _placeholder_for(slot: Slot) -> Any:
    return _placeholder("{}x{:d}x{}".format(*slot), slot.part == Text.ARGUMENTS)


class Copying(NamedTuple):
    """Which texts can take the place of a placeholder."""

    parts: Collection[tuple[Text, Role]]
    suspects: str  # a pattern for the texts among those that cannot
    matches_ids: bool = False  # the template may compare a result's id with those of calls


COPYING_LINES = Copying([(Text.CONTENT, Role.UNKNOWN)], f"^$|^[{JOINS_A_NEWLINE}]")


def copying_of(template: ChatTemplate) -> Copying:
    """What the template is seen to copy, but for texts with a string from its source that it may seek."""
    sources = [*template.source.values()] if isinstance(template.source, dict) else [template.source or ""]
    matches_ids = any("tool_call_id" in each for each in sources)
    probes = list(_probes(template, matches_ids))
    seen = {part for probe in probes for part in probe.parts}
    parts = {part for part in seen if all(probe.copies([part]) for probe in probes)}
    if (Text.ARGUMENTS, Role.ASSISTANT) in parts:  # whole, which makes for fewer shapes than one by one
        parts = {each for each in parts if each[0] < Text.KEY}
    texts = [each for each in parts if each[0] in (Text.CONTENT, Text.REASONING_CONTENT, Text.VALUE)]

    tokens = (token for each in sources for token in Environment().lexer.tokenize(each))
    suspects = ["^$"]
    for string in sorted({token.value.strip() for token in tokens if token.test("string")} - {""}):
        said = f"{string} a {string} b {string}"
        is_sought = _MARKUP.search(string) or not all(probe.copies(texts, said) for probe in probes)
        suspects.append(arrow_literal(string) if is_sought else f"^{arrow_literal(string)}$")
    return Copying(parts, "|".join(suspects), matches_ids)


class _Probe:
    """A short chat, which shows whether a template writes texts where it writes their placeholders."""

    def __init__(
        self, template: ChatTemplate, messages: list[Message], tools: Any, matches_ids: bool
    ) -> None:
        self._template, self._messages, self._tools = template, messages, tools
        self._calls = {
            call["id"]: Slot(number, Text.CALL_ID, place)
            for number, message in enumerate(messages if matches_ids else ())
            for place, call in enumerate(message.get("tool_calls", ()))
        }
        self._roles = [Role[each["role"].upper()] for each in messages]
        self._values: dict[Slot, Any] = {}
        self._applied(self._values.setdefault)
        self.parts = {self._part(slot) for slot in self._values}
        self._skeleton = cache(self._with_placeholders)

    def copies(self, parts: Collection[tuple[Text, Role]], text: str | None = None) -> bool:
        """Whether these parts come out as their placeholders do, as they are or if they all say `text`."""
        said = {slot: text or own for slot, own in self._values.items() if own and self._part(slot) in parts}
        try:
            (words, slots), rendered = self._skeleton(*said), self._applied(said.get)
        except Refused:
            return False
        texts = (as_written(said[slot._replace(is_escaped=False)], slot.is_escaped) for slot in slots)
        return rendered == words[0] + "".join(map(add, texts, words[1:]))

    def _with_placeholders(self, *slots: Slot) -> tuple[list[str], list[Slot]]:
        return words_and_slots(self._applied({slot: _placeholder_for(slot) for slot in slots}.get))

    def _applied(self, new: Callable[[Slot, Any], Any]) -> str:
        def value(slot: Slot, own: Any) -> Any:
            return new(self._calls.get(own, slot) if slot.part == Text.TOOL_CALL_ID else slot, own)

        messages = [_replaced(each, number, value) for number, each in enumerate(self._messages)]
        return self._template.apply(messages, self._tools)

    def _part(self, slot: Slot) -> tuple[Text, Role]:
        return Text(slot.part), self._roles[slot.message]


def _probes(template: ChatTemplate, matches_ids: bool) -> Iterator[_Probe]:
    """A chat and an agent's run, each if the template takes it, and with a system prompt if it takes that."""
    asked, answer = SHORTEST[0] | {"name": "Ann"}, SHORTEST[1] | {"name": "Bob", "reasoning_content": "So."}
    system: Message = {"role": "system", "content": "?", "name": "Cy"}
    chats = [([asked, answer] * 2, None), (AGENT_RUN, TOOLS)]
    for messages, tools in [*chats, (CALLS_AT_ONCE, TOOLS)] if matches_ids else chats:
        for opening in ([system], []):
            with suppress(Refused):
                yield _Probe(template, opening + messages, tools, matches_ids)
                break


class Shapes:
    """The shapes of a block's messages, and their `texts`. A `literal` shape has no placeholders."""

    def __init__(self, messages: BlockMessages, copying: Copying, *, literal: bool) -> None:
        table, escaper = messages.table, messages.encoder.escaper
        self.roles, self._matches_ids = values(table["role"]), copying.matches_ids
        keys = {part: part.name.lower() for part in Text if part.name.lower() in table.column_names}
        columns = {part: escaper.escape_all(whole(table[key])) for part, key in keys.items()}
        # For each of `_LEVELS`, the place in a column at which each turn's texts start.
        self._rows = np.tile(np.arange(len(table) + 1, dtype=np.int32), (3, 1))
        self._rows[1:], arguments = 0, []
        if "tool_calls" in table.column_names:
            calls = whole(table["tool_calls"])
            ids, _, functions = calls.flatten().flatten()
            names, written = functions.flatten()
            arguments = escaper.escape([*map(json.loads, written.to_pylist())])
            objects = [each if isinstance(each, dict) else {} for each in arguments]
            self._rows[1] = offsets_of(values(calls.value_lengths().fill_null(0)))
            self._rows[2] = offsets_of(np.array([*map(len, objects)], np.int64))[self._rows[1]]
            columns[Text.CALL_ID], columns[Text.FUNCTION] = map(escaper.escape_all, (ids, names))
            columns[Text.ARGUMENTS] = pa.array(map(_JSON.encode, arguments), pa.string())
            if any(part >= Text.KEY for part, _ in copying.parts):
                columns[Text.KEY] = pa.array([key for each in objects for key in each], pa.string())
                said = (
                    value if isinstance(value, str) else None for each in objects for value in each.values()
                )
                columns[Text.VALUE] = pa.array(said, pa.string())
        self.has_calls: Flags = np.diff(self._rows[1]) > 0
        # A user's text that spells the mark could pass for a placeholder.
        self.is_literal = literal or any(map(_spells_mark, [*columns.values(), messages.definitions]))

        forms, texts = {}, list[pa.Array]()
        self._starts = np.zeros(len(Text), np.int64)
        for part, column in columns.items():
            text = pc.utf8_trim(column, _SPACES)
            suits: Flags = ~values(pc.match_substring_regex(text, copying.suspects).fill_null(True))
            if part == Text.CONTENT:
                self.is_plain = suits
            elif part == Text.ARGUMENTS:
                suits &= np.array([*map(bool, objects)], np.bool_)
            is_copied = np.isin(self.roles, [role for each, role in copying.parts if each == part])
            is_slot = suits & np.repeat(is_copied & (not self.is_literal), np.diff(self._rows[_LEVELS[part]]))
            forms[part], self._starts[part] = _forms(column, text, is_slot), sum(map(len, texts))
            texts.append(text)
        if copying.matches_ids and Text.CALL_ID in forms and not self.is_literal:
            forms |= self._forms_of_ids(columns, forms[Text.CALL_ID], messages.conversations)
        if Text.KEY in forms:
            forms[Text.ARGUMENTS] = _forms_by_item(arguments, forms.pop(Text.KEY), forms.pop(Text.VALUE))
        self._forms = {part: each.dictionary_encode() for part, each in forms.items()}
        self.texts = pa.concat_arrays(texts)
        self.of_turns, self.examples = self._numbered()
        self.callers = self._callers() if copying.matches_ids else {}

    def message(self, shape: int, number: int, caller: int) -> Message:
        """The message of this shape, as the template gets it in this place of a chat.

        `caller` is the place of the last message so far that is no result.
        """

        def value(slot: Slot, form: Any) -> Any:
            if self.is_literal or not isinstance(form, str) or _MARK not in form:
                return form
            if slot.part == Text.TOOL_CALL_ID and self._matches_ids:
                slot = Slot(caller, Text.CALL_ID, int(form.removeprefix(_MARK)))
            placeholder = _placeholder_for(slot)
            return placeholder if slot.part == Text.ARGUMENTS else _MARKED.sub(lambda _: placeholder, form)

        return _replaced(self._form_of(int(self.examples[shape])), number, value)

    def places(self, turns: Ints, parts: Ints, items: Ints) -> Ints:
        """Where these parts of turns are among `texts`."""
        places: Ints = self._starts[parts] + self._rows[_LEVELS[parts], turns] + items
        return places

    def _forms_of_ids(
        self, columns: dict[Text, pa.Array], of_calls: pa.Array, conversations: Ints
    ) -> dict[Text, pa.Array]:
        """Forms that keep equal ids equal. A result's has the mark, and the place of its call in a message.

        An id stays as it is unless just one call in its conversation has it, and only results that follow
        that call.
        """
        turns, is_result = np.arange(len(self.roles)), self.roles == Role.TOOL
        of_results = columns.get(Text.TOOL_CALL_ID, pa.nulls(len(turns), pa.string()))
        called, ids = owners(self._rows[1]), pa.concat_arrays([columns[Text.CALL_ID], of_results])
        codes = values(ids.dictionary_encode().indices.fill_null(-1)).astype(np.int64)
        keys = np.unique(codes * len(turns) + conversations[np.append(called, turns)], return_inverse=True)[1]
        call_keys, result_keys = keys[: len(called)], keys[len(called) :]
        call_of = np.zeros(keys.max() + 1, np.int64)
        call_of[call_keys] = np.arange(len(called))
        answered = np.append(called, -1)[call_of[result_keys]]
        follows = is_result & (answered == np.maximum.accumulate(turns * ~is_result))

        is_slot = np.bincount(call_keys, minlength=len(call_of)) == 1
        is_slot[call_keys[~values(pc.equal(of_calls, _MARK).fill_null(False))]] = False
        is_slot[result_keys[~follows]] = False
        places = pa.array(call_of[result_keys] - self._rows[1][answered]).cast(pa.string())
        marks = pc.binary_join_element_wise(_MARK, places, "")
        return {
            Text.CALL_ID: pc.if_else(is_slot[call_keys], _MARK, columns[Text.CALL_ID]),
            Text.TOOL_CALL_ID: pc.if_else(is_slot[result_keys], marks, of_results),
        }

    def _form_of(self, turn: int) -> Message:
        forms = self._forms
        message = {part.name.lower(): forms[part][turn].as_py() for part in forms if part < Text.CALL_ID}
        for row in range(*self._rows[1, turn : turn + 2]):
            id, name, arguments = (forms[part][row].as_py() for part in forms if part >= Text.CALL_ID)
            function = {"name": name, "arguments": arguments if arguments == _MARK else json.loads(arguments)}
            message.setdefault("tool_calls", []).append({"id": id, "function": function})
        present = {key: value for key, value in message.items() if value is not None}
        return {"role": Role(self.roles[turn]).name.lower()} | present

    def _callers(self) -> dict[int, set[int]]:
        """For each shape of a result whose id has no placeholder, the shapes of the calls with that id."""
        if not {Text.CALL_ID, Text.TOOL_CALL_ID} <= self._forms.keys():
            return {}
        by_id, shapes = defaultdict[str, set[int]](set), self.of_turns[owners(self._rows[1])].tolist()
        for id, shape in zip(self._forms[Text.CALL_ID].to_pylist(), shapes, strict=True):
            by_id[id].add(shape)
        answered = self._forms[Text.TOOL_CALL_ID].take(self.examples).to_pylist()
        return {shape: by_id[id] for shape, id in enumerate(answered) if id and id in by_id}

    def _numbered(self) -> tuple[Ints, Ints]:
        """The number of each turn's shape, and a turn of each shape."""
        codes = {part: values(forms.indices.fill_null(-1)) for part, forms in self._forms.items()}
        columns = [self.roles, *(codes[part] for part in codes if part < Text.CALL_ID)]
        if of_calls := [codes[part] for part in codes if part >= Text.CALL_ID]:
            calls = distinct_runs(np.column_stack(of_calls).ravel(), self._rows[1] * len(of_calls))
            columns.append(values(calls.indices))
        offsets = np.arange(len(self.roles) + 1) * len(columns)
        shapes = distinct_runs(np.column_stack(columns).ravel(), offsets)
        examples = np.zeros(len(shapes.dictionary), np.int64)
        examples[values(shapes.indices)] = np.arange(len(self.roles))
        return values(shapes.indices), examples


def _spells_mark(texts: pa.Array) -> bool:
    return bool(pc.match_substring_regex(texts, _MARK).true_count)


def _forms(column: pa.Array, trimmed: pa.Array, is_slot: Flags) -> pa.Array:
    """The column with the mark for each slot. White space around it stays, as a template may strip that."""
    forms = pc.if_else(is_slot, _MARK, column)
    if (is_padded := is_slot & (np.diff(string_offsets(column)) != np.diff(string_offsets(trimmed)))).any():
        padded = [each.replace(each.strip(), _MARK, 1) for each in column.filter(is_padded).to_pylist()]
        forms = pc.replace_with_mask(forms, pa.array(is_padded), pa.array(padded, forms.type))
    return forms


def _forms_by_item(arguments: list[Any], keys: pa.Array, said: pa.Array) -> pa.Array:
    """The JSON of each call's arguments, made of their forms. Marks in keys get numbers, to differ."""
    items = zip(keys.to_pylist(), said.to_pylist(), strict=True)

    def form(own: dict[str, Any]) -> dict[str, Any]:
        triples = enumerate(zip(own.items(), islice(items, len(own)), strict=True))
        return {
            key if key == old else key.replace(_MARK, f"{_MARK}{number}"): value if text is None else text
            for number, ((old, value), (key, text)) in triples
        }

    return pa.array(
        [_JSON.encode(form(each) if isinstance(each, dict) else each) for each in arguments], pa.string()
    )
