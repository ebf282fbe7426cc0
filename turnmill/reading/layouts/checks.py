"""The two checks of every conversation, whatever read it: no field is left unread, and no text is structure.

A field is judged by its value, at any depth, unless its name says that it only describes the message. What it
holds must be in the conversation's turns.
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile, pairwise
from operator import is_not
from typing import Any

from turnmill.core.blocks import Role
from turnmill.reading.layouts.building import Turn, Unread
from turnmill.reading.layouts.flags import forbids_training
from turnmill.reading.layouts.layout import Extras, Layout
from turnmill.reading.messages.content_parts import OWN_RESULT_KEYS, RESULT_KEYS, kind_of
from turnmill.reading.messages.envelopes import words_and_calls
from turnmill.reading.messages.html_text import html_text
from turnmill.reading.messages.tool_calls import ARGUMENT_KEYS, ID_KEYS, NAME_KEYS, calls_in, name_key
from turnmill.reading.messages.turn_markers import END_TOKEN, rendered_pair, without_end_token
from turnmill.reading.names import ROLES, SOUGHT_IN_METADATA, SYSTEM_PROMPT, Use, plain_name, use_of
from turnmill.reading.problems import AmbiguityError, LeftOut, Reason, RecordError, refuse_too_many, setting
from turnmill.reading.values import (
    Path,
    as_json,
    at,
    dotted,
    first_of,
    is_sentence,
    spelled,
    trimmed,
    unpacked,
)

_FLAG, _TEXT, _CALL, _RESULT = "a flag", "text", "a tool's call or definition", "a tool's call or result"
# The keys of a part or a call that the reader always takes, or that only say how the call is shown.
_READ = frozenset(("type", "text", "value", "index", "message", *NAME_KEYS, *ARGUMENT_KEYS, *ID_KEYS))
_WRAPPERS = ("parts", "content", "function", "custom")
_NOTHING = re.compile(r"(?i)\W*(none|null|nan|n/a|false|true|no|yes|auto|[\d.]+)?\W*")
_NO_WORDS = re.compile(r"<[^<>]*>|[\W_]")
_NAMED_AT_ONCE = 4


def account_for(turns: Sequence[Turn], found: Iterable[Unread]) -> None:
    """Obey the flags among a message's leftovers, and note on its last turn what its turns do not hold."""
    said = None
    for each in found:
        if each.kind == _FLAG:
            for turn in turns:
                turn.masked = True
        elif not (said := said or _Said(turns)).holds(each):
            turns[-1].unread += (each,)


def refuse_unread(turns: Sequence[Turn], layout: Layout) -> None:
    """Raises AmbiguityError, unless what one message left unread only repeats another."""
    said = _Said(turns)
    lost = ((turn, each) for turn in turns for each in turn.unread if not said.holds(each))
    if (found := next(lost, None)) is None:
        return
    turn, first = found
    keys = [*dict.fromkeys(each.key for each in turn.unread if not said.holds(each))][:_NAMED_AT_ONCE]
    is_settable = turn.role == Role.ASSISTANT and not layout.preset and first.path == (first.key,)
    is_text, holder, remedy = is_settable and first.kind == _TEXT, "message", ""
    if turn.message is None:
        sides = setting("fields.context", [first.key, *map(spelled, layout.context or ())])
        holder, remedy = "record", f" If it belongs to the prompt, set {sides}." * is_text
    elif is_text and isinstance(turn.message.get(first.key), str):
        remedy = f" If it is the reasoning, set {setting('fields.reasoning', first.key)}."
    raise AmbiguityError(
        f"has a {holder} with {first.kind} in {dotted(first.path)!r:.80}, which would be left unread. If it "
        f"is only metadata, set {setting('ignore', keys)}.{remedy} To make it a part of the "
        "conversation, convert the records with `reader: FILE:FUNCTION`."
    )


def in_message(
    message: dict[str, Any], read: Sequence[Any], layout: Layout, extras: Extras, is_step: bool = False
) -> Iterator[Unread]:
    """What a message holds beside the values in `read`, which the reader has taken."""
    for key in extras.get("open", ()):
        if (value := message[key]) and value not in read and not _is_passed_over(key, value, layout):
            yield from in_field((key,), value, layout, is_step)
    # Here a `name` is the speaker's, so it takes a name such as `tool` to make the message a call.
    if "open" in extras and (name := name_key(message)) and name != "name" and not layout.ignores(name):
        yield Unread((name,), name, _CALL, f'"name":{as_json(message[name])}')


def _is_passed_over(key: str, value: Any, layout: Layout) -> bool:
    """Whoever names `fields.text` has chosen it from the texts of a message, such as its translations."""
    is_rival = isinstance(value, str) and use_of(key) == Use.UNKNOWN and not value.startswith(("[", "{"))
    return is_rival and layout.given.text is not None and plain_name(key) not in SYSTEM_PROMPT


def spells_out(value: Any, prompt: Any) -> bool:
    """Whether a field is its record's prompt once more, in some template."""
    return isinstance(value, str) and isinstance(prompt, str) and prompt.strip() in value


def in_parts(parts: Any, path: Path, layout: Layout) -> Iterator[Unread]:
    """What content parts or calls hold beside what the reader takes from them."""
    for part in parts if isinstance(parts, list) else [parts]:
        for key, value in part.items() if isinstance(part, dict) else ():
            if key in _READ or (key == "function" and type(value) is dict and value.keys() <= _READ):
                continue
            if key in RESULT_KEYS and kind_of(part) in ("result", "mark"):
                continue
            if not layout.ignores(key) and forbids_training(key, value, is_part=True):
                yield Unread((*path, key), key, _FLAG, "")
            elif ((kind := kind_of({"type": key})) == "call" or key in _WRAPPERS) and type(value) is not str:
                yield from in_parts(value, (*path, key), layout)
            elif kind != "result":
                yield from in_field((*path, key), value, layout, is_step=key in OWN_RESULT_KEYS)


def in_field(
    path: Path, value: Any, layout: Layout, is_step: bool = False, key: str = ""
) -> Iterator[Unread]:
    """In a step, such as a tool's result, any word counts. `key` is the outermost field that is not known."""
    use = use_of(path[-1])
    if use == Use.METADATA or layout.ignores(path[-1]):
        return
    if use == Use.HOLDER:
        for inner in value if isinstance(value, dict) else ():
            if use_of(inner) in SOUGHT_IN_METADATA:
                yield from in_field((*path, inner), value[inner], layout)
        return
    if use == Use.TRACE and not is_step:
        yield from calls_within(path, value, layout, key)
        return
    key, is_step, value = key or path[-1], is_step or use == Use.STEP, unpacked(value)
    if isinstance(value, list):
        for item in value:
            yield from in_field(path, item, layout, is_step, key)
    elif isinstance(value, str):
        is_code = use == Use.CODE and layout.name != "rows" and " " in value
        if not _NOTHING.fullmatch(value[:40]) if is_step else is_code or is_sentence(value):
            yield Unread(path, key, _RESULT if is_step else _TEXT, value)
    elif isinstance(value, dict) and (name := name_key(value)):
        yield Unread(path, key, _CALL, f'"name":{as_json(value[name])}')
    elif isinstance(value, dict):
        for inner, held in value.items():
            if not (is_step or layout.ignores(inner)) and forbids_training(inner, held):
                yield Unread((*path, inner), key, _FLAG, "")
            else:
                yield from in_field((*path, inner), held, layout, is_step, key)


def calls_within(path: Path, value: Any, layout: Layout, key: str = "") -> Iterator[Unread]:
    """The whole calls in a field that may otherwise say anything."""
    found = in_field((*path[:-1], ""), value, layout, key=key or path[-1])
    return (each._replace(path=path) for each in found if each.kind == _CALL)


class _Said:
    """All that some turns hold, to look for copies in."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns, self._texts = turns, dict[tuple[bool, bool], str]()

    def holds(self, unread: Unread) -> bool:
        """A copy may be inside JSON, or differ in its markup, case and spacing."""
        text, is_step = unread.text, unread.kind == _RESULT
        if text in self._text(is_step) or as_json(text)[1:-1] in self._text(is_step):
            return True
        return unread.kind == _TEXT and _bare_words(text) in self._text(is_step, is_bare=True)

    def _text(self, is_step: bool, is_bare: bool = False) -> str:
        """A reply that repeats a tool's result is no copy of that step."""
        if (is_step, is_bare) not in self._texts:
            parts = [part for each in self._turns for part in (each.calls, each.tools)]
            for turn in self._turns:
                parts += [turn.text, turn.reasoning] if turn.role == Role.TOOL or not is_step else []
            text = "\n".join(filter(None, parts))
            self._texts[is_step, is_bare] = _bare_words(text) if is_bare else text
        return self._texts[is_step, is_bare]


def _bare_words(text: str) -> str:
    return _NO_WORDS.sub("", html.unescape(text)).casefold()


# A text may really be a placeholder, a call, a whole prompt, printed messages or HTML. Each is taken apart,
# given no loss, or rejected. `ignore` with the name of the text's field turns that off.


# A marker has a few plain words. Quotes or an equals sign would make it JSON or HTML.
_WITHIN = r"""[^\[\]<>()"'=\n]{0,60}"""
_SECRET = r"redacted|masked|filtered"
_LACKING = (
    rf"\b(?:{_SECRET}|truncated|omitted|hidden|circular|too (?:large|long|big)|exceed|no content|interrupted"
    r"|(?:not |non-?|un)(?:logged|recorded|captured|stored|serializ))"
)
# People write asides in round brackets, so there a marker must come to its point at once.
_PLACEHOLDER = (
    rf"(?i:[\[<]+{_WITHIN}{_LACKING}{_WITHIN}[\]>]+|\((?:\w+ )?{_LACKING}{_WITHIN}\)"
    r"|[*_]*(?:redacted|truncated)(?:[-_ ]by[-_ ]\w+)?[*_]*)\s*$"
    r"|\[object Object\]$|<[^\n]{1,120} at 0x[0-9a-fA-F]+>$|<[\w.]+ (?:object[^\n<>]{0,80}|\[\d+\])>$"
    r"|attachment://\w+$"
)
_CUT = r"truncated|\d (?:more )?(?:char|byte|token)\w* (?:omitted|skipped)|\d more char"
_CUT_AT_END = (
    rf"(?i:[\[<]{_WITHIN}(?:{_CUT}|too (?:large|long|big)){_WITHIN}[\]>]"
    rf"|(?:\(\d*|(?:\.\.\.|…)\s*\({_WITHIN})(?:{_CUT}){_WITHIN}\))$"
)
# Only a text with this word is searched for a cut in its middle.
CUT_WORD = "truncated"
_CUT_BY_LOGGER = re.compile(r"\(litellm_truncated (?:skipped )?\d|\.\.\.truncated by litellm")
_COUNT = r"\d[\d,]* (?:more )?(?:char|byte|token)\w*"
# In quotes, or in round brackets with no ellipsis, a mark is what the reply speaks of.
_CUT_WITHIN = re.compile(
    r"""(?<![`"'])(?:[\[<]|[.…]{2} ?\(|\([.…])[.… ]*"""
    rf"""(?:{_COUNT} truncated|truncated:? {_COUNT})[.… ]*[\]>)](?![`"'])"""
)
# Python prints an object on one line, and uses double quotes only around an apostrophe. Code seldom does.
_PRINTED = (
    r"""role=['<].{0,40} content="""
    r"""|(?:content|id|model|parts)=[^\n]*\b(?:role=['<]|additional_kwargs=|choices=\[)"""
    r"""|(?:[\[({]*["']?\w+["']?[=:] ?)?[\[(]*"""  # the name of a list of them
    r"\w{0,40}(?:Message|Completion|Request|Response|Result|Generation|Choice|Content|Block|Part)\w{0,40}"
    r"""\(\w+=(?:['<\[]|None|"[^"\n]*')[^\n]*$"""
)
# What follows a whole list or object is a question about it.
_SERIALIZED = (
    r"""(?:\{\s*["']messages["']:\s*)?\[?\s*\{\s*(?:["']content["']:.*?)?"""
    r"""["'](?:role["']:\s*["'](?:system|user|assistant)|type["']:\s*["']human)["']"""
)
_ASKED_ABOUT = r"""[\]})]\s+\w[^"'=\]})]*$"""
_CALLS = r"""\[?\s*\{.*["'](?:function|function_?[cC]all|tool_?(?:call|use|Use|CallId))["']"""
_LABELS = ("system", "developer", "user", "human")
_LABEL = rf"(?:### |\[)?(?i:({'|'.join(_LABELS)}|assistant|ai|tool))(?:\]:?|:)"
_FLATTENED = rf"\n*{_LABEL}.*\n{_LABEL}|<\||<s>|<bos>|<start_of_turn>|\[INST\]"
_MARKUP = r"<(?:p|div|html)[ >].*(?:</\w+>|<br ?/?>)\s*$"

# Only a text that starts or ends like this is looked at.
OPENERS = (
    *("[", "{", "<|", "<s", "<b", "\n\n", "### ", "role=", "content=", "id='", "model='", "parts=["),
    *("attachment:", "REDACTED", "redacted", "TRUNCATED"),
    *(f"{case(label)}:" for label in _LABELS for case in (str, str.title, str.upper)),
)
CLOSERS = ("]", ")", ">", ">\n", "__", "**")
_STARTS = re.compile(f"(?s){_PLACEHOLDER}|{_PRINTED}|{_SERIALIZED}|{_CALLS}|{_FLATTENED}|{_MARKUP}")
_ENDS = re.compile(f"{_CUT_AT_END}|{END_TOKEN}")
_ARE_CALLS = re.compile(f"(?s){_CALLS}")
_IS_MARKUP = re.compile(f"(?s){_MARKUP}")
_LAST_CHARACTERS = 120


def checked(turns: list[Turn], layout: Layout) -> list[Turn]:
    """The turns that any layout or preset gave, made well formed. Raises RecordError or AmbiguityError."""
    if not layout.is_trained_on:
        _take_words_from_html([] if layout.ignores(layout.text_name) else turns, layout)
        return turns
    cut = [
        turn
        for turn in turns
        if CUT_WORD in turn.text or CUT_WORD in (turn.calls or "") or CUT_WORD in (turn.reasoning or "")
    ]
    if cut and not layout.ignores(layout.text_name):
        _mask_cuts(cut, turns)
    suspects = [
        turn for turn in turns if turn.unread or turn.text.startswith(OPENERS) or turn.text.endswith(CLOSERS)
    ]
    if not suspects:
        return turns
    if any(turn.unread for turn in suspects):
        refuse_unread(turns, layout)
    # A tool may answer with anything. Only a result that follows a question may be something else.
    answers = {id(turn) for before, turn in pairwise(turns) if before.role == Role.USER}
    suspects = [turn for turn in suspects if turn.role != Role.TOOL or id(turn) in answers]
    marked = {id(turn) for turn in suspects if may_be_structure(turn.text)}
    if not marked or layout.ignores(layout.text_name):
        return turns
    _take_words_from_html(suspects, layout)
    for place, turn in enumerate(turns):
        if id(turn) in marked:
            _mend(turn, turns[place + 1 : place + 2], layout)
    return turns if layout.source.layout == "pairs" else _with_prompt_taken_apart(turns, layout)


def may_be_structure(text: str) -> bool:
    is_closed = text.endswith(CLOSERS)
    if is_closed and _ENDS.search(text[-_LAST_CHARACTERS:]):
        return True
    return (is_closed or text.startswith(OPENERS)) and bool(_STARTS.match(text))


def take_calls_from_text(turn: Turn) -> None:
    """For a reply that is known to call tools. Its text stays if it spells no calls."""
    words, calls = words_and_calls(turn.text)
    with suppress(RecordError):
        if not turn.calls and (found := calls_in(_listed(calls))):
            turn.text, turn.calls = words, as_json(found)


def may_be_cut(text: str, role: int) -> bool:
    return bool(_CUT_BY_LOGGER.search(text) or (role == Role.ASSISTANT and _CUT_WITHIN.search(text)))


def _mask_cuts(suspects: list[Turn], turns: list[Turn]) -> None:
    """A reply with a part cut out gets no loss. Nor does any turn after a cut that names its logger.

    Other marks in a question or a result are mostly the agent's own, so the model saw them too.
    """
    for turn in suspects:
        if _CUT_BY_LOGGER.search(f"{turn.text}{turn.reasoning}{turn.calls}"):
            for each in dropwhile(partial(is_not, turn), turns):
                each.masked = True
        elif may_be_cut(turn.text, turn.role):
            turn.masked = True
        else:
            continue
        turn.left_out = turn.left_out or LeftOut.NO_HISTORY


def _take_words_from_html(turns: list[Turn], layout: Layout) -> None:
    """Help desks and forums store a message's `body` as HTML. A model's reply may be meant to be HTML."""
    if layout.source.html or (layout.text_name.lower().endswith("body") and layout.speaker != ("role",)):
        for turn in filter(_is_html, turns):
            turn.text = html_text(turn.text)


def refuse_html(turns: Iterable[Turn], layout: Layout) -> None:
    """Refuse a source's first turns if half of people's are HTML, unless a model answers in plain text."""
    people, replies = list[bool](), list[bool]()
    for turn in (each for each in turns if each.role not in (Role.TOOL, Role.SYSTEM)):
        is_model = turn.role == Role.ASSISTANT and turn.speaker != "agent"  # which is as often a person
        (replies if is_model else people).append(_is_html(turn))
    is_stored_so = people and all(2 * sum(each) >= len(each) for each in (people, replies))
    if is_stored_so and not (layout.preset or layout.source.html or layout.ignores(layout.text_name)):
        raise AmbiguityError(
            f"has messages in {layout.text_name!r:.40} that are HTML from start to end. If that is only "
            "how they are stored, set `html: words`. If the HTML is meant, set "
            f"{setting('ignore', [layout.text_name])}."
        )


def _is_html(turn: Turn) -> bool:
    return turn.role != Role.TOOL and bool(_IS_MARKUP.match(turn.text))


def _mend(turn: Turn, after: list[Turn], layout: Layout) -> None:
    text, is_asking = turn.text, turn.role in (Role.USER, Role.SYSTEM)
    if turn.role == Role.TOOL:
        if _are_calls(text):  # a tracer gave it the wrong role
            turn.role, turn.speaker, turn.call_id, turn.masked = Role.ASSISTANT, "assistant", None, True
            take_calls_from_text(turn)
    elif turn.role == Role.ASSISTANT and _are_calls(text):
        take_calls_from_text(turn)
    elif re.match(_PLACEHOLDER, text):
        # People are asked for secrets, and a reply to one that was redacted is still a good reply.
        if not (is_asking and re.search(_SECRET, text.lower())):
            for each in [turn, *after] if is_asking else [turn]:
                each.masked = True
            turn.left_out = turn.left_out or LeftOut.NO_HISTORY
    elif _is_printed(text, is_asking):
        raise _printed(layout)
    elif is_asking or not (ending := _ENDS.search(text, max(0, len(text) - _LAST_CHARACTERS))):
        return
    elif re.match(_CUT_AT_END, ending[0]):
        turn.masked, turn.left_out = True, turn.left_out or LeftOut.CUT_OFF
    elif turn.role == Role.ASSISTANT and not re.search(r"\w $", text[: ending.start()][-2:]):
        turn.text = without_end_token(text)  # after a word and a space, the reply is speaking of the token


def _is_printed(text: str, is_asking: bool) -> bool:
    """A reply may be meant to be the JSON of messages, if it is whole."""
    is_serialized = re.match(f"(?s){_SERIALIZED}", text) and (is_asking or unpacked(text) is text)
    is_printed = is_serialized or re.match(_PRINTED, text)
    return bool(is_printed) and not re.search(_ASKED_ABOUT, text[-4 * _LAST_CHARACTERS :])


def _printed(layout: Layout) -> RecordError:
    return RecordError(
        Reason.WRONG_TYPE,
        "a turn's text is messages as a program prints them. Take them apart with "
        f"`reader: FILE:FUNCTION`, or set {setting('ignore', [layout.text_name])} to read it as it is.",
    )


def _listed(text: Any) -> list[Any]:
    value = unpacked(text)
    listed = at(value, ("tool_calls",)) or value
    calls = listed if isinstance(listed, list) else [listed]
    return [at(each, ("functionCall",)) or at(each, ("toolUse",)) or each for each in calls]


def _are_calls(text: str) -> bool:
    """Only an API gives a call an id. A name and arguments alone may be the JSON that was asked for."""
    calls = _listed(text) if _ARE_CALLS.match(text) else []
    is_wrapped = bool(re.match(r'\[?\s*\{\s*"functionCall"', text))  # Gemini's have no id
    return bool(calls) and all(
        isinstance(each, dict)
        and (is_wrapped or first_of(each, ID_KEYS))
        and (at(each, ("function", "name")) or name_key(each))
        for each in calls
    )


def _with_prompt_taken_apart(turns: list[Turn], layout: Layout) -> list[Turn]:
    """The only question may be a whole chat, flattened. The replies in it are only history."""
    first = int(turns[0].role == Role.SYSTEM)
    if [turn.role for turn in turns[first:]] != [Role.USER, Role.ASSISTANT]:
        return turns
    prompt = turns[first]
    found = _labelled(prompt.text) or rendered_pair(prompt.text, "") * prompt.text.startswith(("<", "["))
    said = [(ROLES.get(who.lower(), Role.UNKNOWN), who, text) for who, text in found if trimmed(text)]
    roles = [role for role, _, _ in said]
    is_chat = said and all(roles) and (Role.USER, Role.SYSTEM) not in pairwise(roles)
    if not is_chat or roles[-1] not in (Role.USER, Role.TOOL):
        return turns
    if Role.TOOL in roles:  # the calls that it answers were not written out
        raise _printed(layout)
    apart = [
        Turn(trimmed(text), speaker, role, prompt.message, masked=prompt.masked or role == Role.ASSISTANT)
        for role, speaker, text in said
    ]
    return [*turns[:first], *apart, turns[-1]]


def _labelled(text: str) -> list[tuple[str, str]]:
    if not (text.startswith(OPENERS) and re.match(rf"\n*{_LABEL}", text)):
        return []
    _, *pieces = re.split(f"(?m)^{_LABEL}", text)
    refuse_too_many(len(pieces) // 2, "a prompt")
    return [*zip(pieces[::2], pieces[1::2], strict=True)] if len(pieces) > 2 else []
