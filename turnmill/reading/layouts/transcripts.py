"""Conversations in one string, whose turns start with a label or a token, or end in a separator."""

import re
from collections import Counter
from itertools import islice, pairwise
from typing import Any, NamedTuple

from turnmill.config import Source
from turnmill.core.limits import MAX_UTTERANCES
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import has_newest_first, sort_keys
from turnmill.reading.messages.turn_markers import (
    HH_RLHF_LABEL,
    HH_RLHF_OPENING,
    is_separated,
    looks_rendered,
    pieces_of,
    rendered_turns,
    separator_in,
    without_end_token,
)
from turnmill.reading.names import plain_name
from turnmill.reading.problems import LeftOut, MismatchError, Reason, refuse_too_many
from turnmill.reading.values import NO_FIELD, at, dotted, is_prose, trimmed, unpacked

_TIME = (
    r"[\[(]?(?:[\d/.-]{6,10},?[\ T])?\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?:\s?[AaPp][Mm]|Z|[+-]\d\d:\d\d)?[\])]?"
)
_LABEL = re.compile(
    rf"""
    (?: ^[ \t\ufeff\u200e]*+ (?P<stamp> {_TIME}[ \t]+(?:-\ )?)? | (?=\#\#\#\ (?:Human|Assistant):) )
    (?: \[ (?P<square> [^\W\d][^\[\]\n]{{0,39}} ) \] (?!\() :?
      | < (?P<angle> [^\W\d][^<>\s]{{0,39}} ) > :?
      | (?:\#{{1,3}}\ ?|\*\*)?
        (?P<colon> [^\W\d][\w.'\u2019\#\ -]{{0,39}}? (?:\ \([^\W\d][^()\n]{{0,29}}\))?
          | (?(stamp) [^\s:][^:\n]{{0,39}}? | (?!)) )  # after a time stamp, anything is a name
        \#? (?:\ {_TIME})? (?:\*\*)? \ ? [:\uff1a] (?!//|(?<=\d:)\d) (?:\*\*)?
    )""",
    re.VERBOSE | re.MULTILINE,
)
_IN_ONE_LINE = re.compile(
    r"(?:\A|(?<=\s))(?P<colon>User|Human|Customer|Client|Caller|Assistant|Agent|Bot|AI):"
)
# For Arrow, which need show Python only the texts that start like this or hold a separator.
MAY_BE_LABELLED = r"^\s*[^\n]{1,80}[:\]>\x{ff1a}]"
_STAMPED = re.compile(rf"[ \t\u200e]*{_TIME}[ \t]")
# A line that is only a time, or a subtitle's number and times. A bare `10:30` may be an answer.
_STAMP_LINES = re.compile(rf"(?m)^(?:(?:\d+\n)?{_TIME} --> .*|(?=[\[(]|\S+:\d\d:){_TIME} *)$\n?")
_EDGE_STAMP = re.compile(rf"\A\s*(?=[\[(]){_TIME}|(?=[\[(]){_TIME}\s*\Z")
_NOTICE = re.compile(
    r"""(?ix) \W* (?:
        (?:[^\s.,!?]+\ ){1,4}? (?:has\ )? (?:joined|left|entered|quit) (?:\ the)?
        \ (?:chat|conversation|call|room|channel|meeting)
      | (?:the\ )? (?:chat|conversation|call|session)\ (?:has\ |was\ )?
        (?:started|ended|closed|transferred) .{0,40}
    ) \W*
    | [-*=_(\[]+ \ ? (?:[^\s.,!?]+\ ){1,4}? (?:has\ )? (?:joined|left|is\ typing) \W* [-*=_)\]]
    | [-=\u2014]{2,} \ \w.{0,60} \ [-=\u2014]{2,} \s*
    | (?:\*\*\*|-!-)\ .*\b(?:joined|left|quit)\b.*"""
)
# What a terminal is told, in a transcript that was saved from one.
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_CHARACTERS_JUDGED = 20_000
_TITLE_LINES = 5


class _Label(NamedTuple):
    """What starts a turn, such as `Ana:` or `[10:02] <bo>`."""

    speaker: str
    name: str  # as `plain_name` has it
    style: str | None
    start: int
    stop: int


def read_transcript(record: Any, layout: Layout) -> Conversation:
    text, source = unpacked(at(record, layout.text or ())), layout.source
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    if not isinstance(text, str):
        reason = Reason.MISSING_FIELD if text is None else Reason.WRONG_TYPE
        raise MismatchError(reason, f"{dotted(layout.text or ())!r} should be a transcript")
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    if separator := source.separator or separator_in(text):
        return Conversation(turns_of_strings(pieces_of(text, separator), layout))
    if rendered := rendered_turns(text):
        return Conversation(spoken_turns(rendered, layout))
    found = _labels_in(text, source)
    is_chance = len(found) == 1 and source.layout == "auto" and not layout.roles[found[0].speaker]
    if (is_chance or not found) and trimmed(text):
        raise MismatchError(Reason.NO_LABELS, "no line starts with a speaker. Set `speakers` or `separator`.")
    stops = [*(label.start for label in found), len(text)]
    turns = [Turn(text[: stops[0]])] if trimmed(text[: stops[0]]) else []
    for label, stop in zip(found, stops[1:], strict=True):
        turns.append(
            Turn(without_end_token(text[label.stop : stop]), label.speaker, layout.roles[label.speaker])
        )
    if _is_with_a_model(found):
        return Conversation(turns)  # whose answers may hold anything
    matches = (_STAMPED.match(text, label.start) for label in found)
    stamps = [match[0].strip(" \t\u200e[]()") for match in matches if match]
    may_be_reversed = len(stamps) == len(turns) > 1 and layout.order is None
    if may_be_reversed and has_newest_first(stamps, sort_keys(stamps, source.dates)):
        turns.reverse()
    return Conversation(_without_notices(turns, is_stamped=2 * len(stamps) > len(found)))


def _without_notices(turns: list[Turn], is_stamped: bool) -> list[Turn]:
    """Where every utterance starts with its time, so does a line that nobody said."""
    kept = []
    for turn in turns:
        first, *lines = ("\n" * (turn.speaker is None) + turn.text).split("\n")
        lines = _STAMP_LINES.sub("", "\n".join(lines)).split("\n")
        notices = {line for line in lines if _NOTICE.fullmatch(line) or (is_stamped and _STAMPED.match(line))}
        turn.text = "\n".join([first, *(line for line in lines if line not in notices)])
        kept += [turn] if turn.speaker or trimmed(turn.text) else []
        kept += [Turn("", left_out=LeftOut.NOTICE) for line in lines if line in notices]
    if 2 * sum(bool(_EDGE_STAMP.search(turn.text)) for turn in turns) > len(turns):
        for turn in kept:
            turn.text = _EDGE_STAMP.sub("", turn.text)
    return kept


def labelled_pair(prompt: str, reply: str, source: Source) -> list[tuple[str, str]]:
    """The turns of a prompt that is a transcript, and ends with the label of the reply's speaker."""
    found = _labels_in(prompt, source) if prompt.rstrip().endswith(":") else []
    is_chat = len(found) == _with_roles(found) > 1
    if not is_chat or trimmed(prompt[: found[0].start] + prompt[found[-1].stop :]):
        return []
    said = [prompt[one.stop : other.start] for one, other in pairwise(found)]
    return [*zip((label.speaker for label in found), [*said, reply.removeprefix(prompt)], strict=True)]


def spoken_turns(rendered: list[tuple[str, str]], layout: Layout) -> list[Turn]:
    turns = (Turn(said, speaker, layout.roles[speaker]) for speaker, said in rendered)
    return [turn for turn in turns if not turn.is_empty()]


def turns_of_strings(texts: list[str], layout: Layout) -> list[Turn]:
    """A turn for each text. If most of the texts start with a label, the labels are the speakers."""
    found = [None if layout.speaker == NO_FIELD else _opening_label(text, layout.source) for text in texts]
    labelled = [label for label in found if label]
    is_chance = len(labelled) == 1 and not layout.roles[labelled[0].speaker]
    if is_chance or 2 * len(labelled) <= len(texts):
        return [Turn(text) for text in texts]
    return [
        Turn(text[label.stop :], label.speaker, layout.roles[label.speaker]) if label else Turn(text)
        for text, label in zip(texts, found, strict=True)
    ]


def is_transcript(text: Any, source: Source, is_named: bool = False) -> bool:
    """`is_named` says that transcripts usually go by the name of its field."""
    if not isinstance(text, str):
        return False
    if source.separator in text if source.separator else separator_in(text) or len(rendered_turns(text)) > 1:
        return True
    found = _labels_in(text := _COLOUR.sub("", text[:_CHARACTERS_JUDGED]), source)
    if len({label.name for label in found}) < 2 or text.count("\n", 0, found[0].start) > _TITLE_LINES:
        return False
    # The headings of a form look like labels too, but they are not roles and never come back.
    if is_named or _recur(found) or _with_roles(found) > 1:
        return True
    lines = [line for line in text.split("\n") if line.strip()]
    return len(lines) == len(found) and all(is_prose(line.partition(":")[2]) for line in lines)


def is_transcript_file(text: str, source: Source) -> bool:
    """Among statements, a few lines start with `Update:` by chance."""
    if source.speakers or source.separator or separator_in(text):
        return True
    text = _COLOUR.sub("", text[:_CHARACTERS_JUDGED])
    found, lines = _labels_in(text, source), sum(bool(line.strip()) for line in text.split("\n"))
    is_dense = _with_roles(found) > 0 or 4 * len(found) >= lines
    return 1 < len(found) == lines or (is_dense and is_transcript(text, source))


def is_plainly_transcript(text: str, source: Source) -> bool:
    """Whether a text is one even among statements. With `User :`, it may be a prompt that someone typed."""
    label = _opening_label(text, source)
    is_labelled = bool(label and not text[: label.stop].endswith(" :")) and is_transcript_file(text, source)
    return is_labelled or looks_rendered(text) or is_separated(text)


def _opening_label(text: str, source: Source) -> _Label | None:
    space = len(text) - len(text.lstrip())
    found = _candidates(text[space : space + 100], source)
    return found[0]._replace(stop=space + found[0].stop) if found and found[0].start == 0 else None


def _labels_in(text: str, source: Source) -> list[_Label]:
    """The labels that start turns."""
    if text.startswith(HH_RLHF_OPENING) and not source.speakers:
        return _matches(HH_RLHF_LABEL, text)
    candidates = _candidates(text, source)
    if len(candidates) == 1 and _IN_ONE_LINE.match(text) and not source.speakers:
        return _matches(_IN_ONE_LINE, text)
    # A heading above the conversation may be written in another style.
    styles = dict.fromkeys(label.style for label in candidates)
    groups = [[label for label in candidates if label.style == style] for style in styles] or [[]]
    found = next((each for each in groups if _recur(each) or _with_roles(each)), groups[0])
    known = {*map(plain_name, source.roles), *names.ROLES, *names.THIRD_PARTIES}
    if _is_with_a_model(found) and not source.speakers:
        return [label for label in found if label.name in known]
    known.update(label.name for label in found)
    return [label for label in candidates if label.name in known]


def _matches(pattern: re.Pattern[str], text: str) -> list[_Label]:
    found = list(islice(pattern.finditer(text), 2 * MAX_UTTERANCES))
    refuse_too_many(len(found) // 2 + 1, "a transcript")
    named = ((match[match.lastgroup or 0].strip(), match) for match in found)
    return [_Label(name, plain_name(name), match.lastgroup, *match.span()) for name, match in named]


def _candidates(text: str, source: Source) -> list[_Label]:
    found = _matches(_LABEL, text)
    if listed := {*map(plain_name, source.speakers)}:
        return [label for label in found if label.name in listed]
    given, uses = {*map(plain_name, source.roles)}, Counter(label.speaker for label in found)
    return [
        label
        for label in found
        if label.name in given
        or _could_be_name(label.speaker, uses[label.speaker] > 1 or bool(_STAMPED.match(text, label.start)))
    ]


def _is_with_a_model(found: list[_Label]) -> bool:
    spoken = {label.name for label in found}
    return not spoken.isdisjoint(names.MODEL_LABELS) and not spoken.isdisjoint(names.PROMPTER_LABELS)


def _recur(found: list[_Label]) -> bool:
    return len({label.name for label in found}) < len(found)


def _with_roles(found: list[_Label]) -> int:
    return sum(label.name in names.ROLES for label in found)


def _could_be_name(label: str, is_likely: bool) -> bool:
    """Tells `Dr. Lee:` and `customer service:` from `Step 2:` and `The problem is:`."""
    words = label.partition(" (")[0].split()
    if plain_name(words[0]).rstrip("0123456789") in names.NOT_LABELS or len(words) > 4:
        return False
    is_title = not any(word[0].islower() and word not in names.NAME_PARTICLES for word in words)
    has_role = len(words) == 2 and any(plain_name(word) in (*names.ROLES, "speaker") for word in words)
    is_lower_case = is_likely and len(words) == 2 and not words[0].istitle()
    return len(words) == 1 or is_title or has_role or is_lower_case
