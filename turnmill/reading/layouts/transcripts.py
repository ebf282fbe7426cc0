"""Conversations in one string, whose turns start with a label or a token, or end in a separator."""

import re
from itertools import pairwise
from typing import Any

from turnmill.config import Source
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.labels import (
    TIME,
    is_with_a_model,
    labels_in,
    opening_label,
)
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.sequence import has_newest_first
from turnmill.reading.names import plain_name
from turnmill.reading.presets.spellings.chat_templates import looks_rendered, rendered_turns
from turnmill.reading.presets.spellings.ubuntu import is_separated, pieces_of, separator_in
from turnmill.reading.problems import LeftOut, MismatchError, Reason
from turnmill.reading.values import NO_FIELD, at, dotted, is_prose, trimmed, unpacked

_STAMPED = re.compile(rf"[ \t\u200e]*{TIME}[ \t]")
# A line that is only a time, or a subtitle's number and times. A bare `10:30` may be an answer.
_STAMP_LINES = re.compile(rf"(?m)^(?:(?:\d+\n)?{TIME} --> .*|(?=[\[(]|\S+:\d\d:){TIME} *)$\n?")
_EDGE_STAMP = re.compile(rf"\A\s*(?=[\[(]){TIME}|(?=[\[(]){TIME}\s*\Z")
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
_CHARACTERS_JUDGED = 20_000
_TITLE_LINES = 5


def read_transcript(record: Any, layout: Layout) -> Conversation:
    text, source = unpacked(at(record, layout.text or ())), layout.source
    if isinstance(text, list) and all(isinstance(line, str) for line in text):
        text = "\n".join(text)
    if not isinstance(text, str):
        reason = Reason.MISSING_FIELD if text is None else Reason.WRONG_TYPE
        raise MismatchError(reason, f"{dotted(layout.text or ())!r} should be a transcript")
    text = text.replace("\r\n", "\n")
    if separator := source.separator or separator_in(text):
        return Conversation(turns_of_strings(pieces_of(text, separator), layout))
    if rendered := rendered_turns(text):
        return Conversation(spoken_turns(rendered, layout))
    found = labels_in(text, source)
    is_chance = len(found) == 1 and source.layout == "auto" and not layout.roles[found[0].speaker]
    if (is_chance or not found) and trimmed(text):
        raise MismatchError(Reason.NO_LABELS, "no line starts with a speaker. Set `speakers` or `separator`.")
    stops = [*(label.start for label in found), len(text)]
    turns = [Turn(text[: stops[0]])] if trimmed(text[: stops[0]]) else []
    for label, stop in zip(found, stops[1:], strict=True):
        turns.append(Turn(text[label.stop : stop], label.speaker, layout.roles[label.speaker]))
    if is_with_a_model(found):
        return Conversation(turns)  # whose answers may hold anything
    stamps = [
        stamp[0].strip(" \t\u200e[]()") for label in found if (stamp := _STAMPED.match(text, label.start))
    ]
    if len(stamps) == len(turns) > 1 and layout.order is None and has_newest_first(stamps, layout):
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
    found = labels_in(prompt, source) if prompt.rstrip().endswith(":") else []
    if len(found) < 2 or trimmed(prompt[: found[0].start] + prompt[found[-1].stop :]):
        return []
    if not all(plain_name(label.speaker) in names.ROLES for label in found):
        return []
    said = [prompt[one.stop : other.start] for one, other in pairwise(found)]
    return [*zip((label.speaker for label in found), [*said, reply.removeprefix(prompt)], strict=True)]


def spoken_turns(rendered: list[tuple[str, str]], layout: Layout) -> list[Turn]:
    return [Turn(said, speaker, layout.roles[speaker]) for speaker, said in rendered if trimmed(said)]


def turns_of_strings(texts: list[str], layout: Layout) -> list[Turn]:
    """With their labels as the speakers, if most of them start with one."""
    found = [None if layout.speaker == NO_FIELD else opening_label(text, layout.source) for text in texts]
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
    if (
        (source.separator in text)
        if source.separator
        else separator_in(text) or len(rendered_turns(text)) > 1
    ):
        return True
    found = labels_in(text[:_CHARACTERS_JUDGED], source)
    speakers = [plain_name(label.speaker) for label in found]
    if len(set(speakers)) < 2 or text.count("\n", 0, found[0].start) > _TITLE_LINES:
        return False
    # The headings of a form look like labels too, but they are not roles and never come back.
    if is_named or len(set(speakers)) < len(speakers) or sum(name in names.ROLES for name in speakers) > 1:
        return True
    lines = [line for line in text.split("\n") if line.strip()]
    return len(lines) == len(found) and all(is_prose(line.partition(":")[2]) for line in lines)


def is_transcript_file(text: str, source: Source) -> bool:
    """Among statements, a few lines start with `Update:` by chance."""
    if source.speakers or source.separator or separator_in(text):
        return True
    text = text[:_CHARACTERS_JUDGED]
    found, lines = labels_in(text, source), sum(bool(line.strip()) for line in text.split("\n"))
    if 1 < len(found) == lines:
        return True
    has_roles = any(plain_name(label.speaker) in names.ROLES for label in found)
    return is_transcript(text, source) and (has_roles or 4 * len(found) >= lines)


def is_plainly_transcript(text: str, source: Source) -> bool:
    """Whether a text is one even among statements. With `User :`, it may be a prompt that someone typed."""
    label = opening_label(text, source)
    is_labelled = bool(label and not text[: label.stop].endswith(" :")) and is_transcript_file(text, source)
    return is_labelled or looks_rendered(text) or is_separated(text)
