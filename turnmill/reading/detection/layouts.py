"""Choosing among the layouts."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from turnmill.core.blocks import Role
from turnmill.reading import names
from turnmill.reading.detection import rows
from turnmill.reading.detection.sample import (
    Sample,
    choices,
    has_speaker,
    is_scalar,
    is_string,
    known_texts,
    only,
    paths_to_prose,
    usual_speakers,
)
from turnmill.reading.detection.turns import (
    TurnList,
    are_speaker_pairs,
    as_exchanges,
    pairs_layout,
    refuse_objects,
    text_layout,
    turn_lists,
    turns_layout,
)
from turnmill.reading.layouts.flags import ERROR, flag_text, is_bad, is_trl
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.transcripts import is_transcript, is_transcript_file
from turnmill.reading.messages.turn_markers import is_rendered
from turnmill.reading.names import Use, plain_name
from turnmill.reading.problems import AmbiguityError, FileError, setting
from turnmill.reading.values import NO_FIELD, Path, at, dotted, is_prose, path_of, path_to, unpacked

_TRANSCRIPTS_JUDGED = 20
_YES_OR_NO = ("", "1", "true", "0", "-1", "false")
_FAILURES_BY_CHANCE = 4
_REPLY_WORDS = ("result", "choices", "candidates")
_ADVICE = {
    "turns": "Name the list of turns in `fields.turns`.",
    "tree": "Name the link from a row to its parent in `fields.parent`. Nested messages need `replies`.",
    "transcript": "Name the transcript in `fields.text`.",
    "pairs": "Name the two sides in `fields.context` and `fields.continuation`. If the first row is no "
    "header, name columns by number, from 1.",
    "text": "Name the statement in `fields.text`.",
    "rows": "Each row should be an object.",
    "items": "Name the field that holds the items in `fields.text`, or with `exposure --field`.",
    "auto": (
        "Say what they are in a config: `fields.turns` for a list of turns; `fields.id`, `speaker` and "
        "`text` for one utterance a row; `fields.context` and `continuation` for pairs; or "
        "`fields.text` and the layout `text` for statements."
    ),
}


def detect_layout(sample: Sample, wanted: tuple[str, ...], later: Iterable[Any]) -> Layout:
    """Raises FileError. `later` are further records, for what only few of them show."""
    if (layout := _chosen(sample, wanted)) is None:
        asked = sample.source.layout
        kind = "known layout" if asked == "auto" else f"layout {asked!r}"
        advice = _ADVICE[asked if sample.source.is_trained_on else "items"]
        raise FileError(f"has records that fit no {kind}. They have: {sample.listing()}. {advice}")
    layout = as_exchanges(layout, sample) if layout.name == "pairs" else layout
    layout = replace(layout, wanted=wanted, **_optional_parts(layout, sample))
    _refuse_errors_everywhere(layout, sample)
    if (layout.name == "rows" or layout.is_linked) and not layout.continuation:
        layout = replace(layout, ignore=rows.copied_columns(layout, sample))
    if layout.name == "rows" and layout.order:
        return replace(layout, dates=rows.dates_in(layout, sample, later))
    labels = [] if sample.given.label or not layout.ends_in_a_reply else sample.filled(("label",))
    classes = (key for (key,) in labels if _has_classes(layout, sample, key, later))
    return replace(layout, ignore=(*layout.ignore, *classes))


def _chosen(sample: Sample, wanted: tuple[str, ...]) -> Layout | None:
    given, asked = sample.given, sample.source.layout
    if asked == "tree" or (asked == "auto" and (given.replies or (given.parent and not given.turns))):
        return (None if given.parent else rows.nested_tree_layout(sample)) or rows.linked_tree_layout(sample)
    has_sides = (given.context or given.continuation) and not given.turns
    if asked == "pairs" or (asked in ("auto", "rows") and has_sides):
        return pairs_layout(sample)
    if asked == "turns":
        return turns_layout(sample, lists) if (lists := turn_lists(sample)) else None
    if asked == "rows":
        pairs = None if given.text or has_speaker(sample) else pairs_layout(sample)
        return pairs or (rows.rows_layout(sample) if sample.kind is dict else None)
    if asked == "transcript":
        return transcript_layout(sample)
    found = rows.nested_tree_layout(sample) or _automatic(sample) if asked == "auto" else None
    return found or text_layout(sample, wanted)


def _automatic(sample: Sample) -> Layout | None:
    """A list with a usual name comes first, and then a pair, rows, any other list, and a transcript."""
    if sample.kind is list and are_speaker_pairs(sample.records):
        raise AmbiguityError(
            "has one [speaker, text] a line, and nothing that names a conversation. Put each conversation "
            "in a list of its own, or set `layout: pairs` if these are prompts and replies."
        )
    given, lists = sample.given, turn_lists(sample)
    if any(each.is_named for each in lists):
        return _turns_or_pair(sample, lists)
    is_other = given.turns or given.speaker or given.text or sample.source.separator
    if pairs := None if is_other else _only_pairs(sample, lists):
        return pairs
    transcript = transcript_layout(sample)
    if not transcript and rows.look_like_rows(sample):
        return rows.linked_tree_layout(sample) or rows.rows_layout(sample)
    if lists and (lists[0].has_speakers or not (transcript or known_texts(sample))):
        return _turns_or_pair(sample, lists)
    return transcript or rows.linked_tree_layout(sample)


def _only_pairs(sample: Sample, lists: list[TurnList]) -> Layout | None:
    """Refuses pairs whose records could as well be read in another way."""
    if (pairs := pairs_layout(sample)) is None:
        return None
    sides, texts = [*(pairs.context or ()), pairs.continuation or ()], known_texts(sample)
    # A pair's side may quote a dialogue, and its `text` may spell the pair out.
    keys = [path[0] for path in sample.filled(names.TURNS, is_string) if path not in sides]
    transcript = transcript_layout(sample.of([{k: at(each, (k,)) for k in keys} for each in sample.records]))
    has_id = sample.given.id is not None or rows.conversation_ids(sample)
    is_utterance = sides[0] in texts and has_id and not transcript and rows.look_like_rows(sample)
    if is_utterance and not any(map(is_prose, sample.values(sides[-1]))):
        return None  # a short `response` or `bot` only describes it
    spoken = [each.path for each in lists if each.has_speakers and each.path not in sides]
    if turns := [path for path in spoken if plain_name(dotted(path)) not in names.IN_RECORD["history"]][:1]:
        other, remedy = f"a list of turns in {dotted(turns[0])!r:.40}", choices("turns", turns)
    elif transcript:
        other, remedy = f"a transcript in {dotted(transcript.text or ())!r:.40}", "`layout: transcript`"
    # Beside a prompt and its reply, a `user_id` says whose exchange it is.
    elif texts and any(not each[0].lower().startswith("user") for each in usual_speakers(sample)[:1]):
        other, remedy = "a speaker with a text", choices("text", texts[:1])
    else:
        return pairs
    named = " and ".join(repr(dotted(path)) for path in sides)
    raise AmbiguityError(f"has both a pair, in {named}, and {other}. Set `layout: pairs` or {remedy}.")


def _turns_or_pair(sample: Sample, lists: list[TurnList]) -> Layout:
    """Turns may stop at the user, with the answer in a field of its own."""
    asked = [each for each in lists if not (each.path and names.is_reply(each.path[-1]))] or lists
    turns, (path, items, _, _) = turns_layout(sample, asked), asked[0]
    lasts = [each[-1] for each in map(unpacked, sample.values(path)) if isinstance(each, list) and each]
    roles = {turns.roles[str(at(last, turns.speaker))] for last in lasts}
    if sample.given.turns or items.kind is not dict or not roles or roles - {Role.USER, Role.TOOL}:
        return turns_layout(sample, lists)
    beside = [each for each in sample.top() if each != path[:1]]
    if len(replies := [each for each in beside if names.is_reply(each[0])]) == 1:
        refuse_objects(sample, path, replies[0])
        return replace(turns, name="pairs", turns=(), context=(path,), continuation=replies[0])
    replies = replies or [*_possible_replies(sample, turns, beside)]
    if replies:
        raise AmbiguityError(
            f"has turns that stop at the user, and text beside them. Set {choices('context', [path])} and "
            f"{choices('continuation', replies)}. If there is no reply, name the turns in `fields.turns`."
        )
    return turns


def _possible_replies(sample: Sample, turns: Layout, beside: list[Path]) -> Iterator[Path]:
    """If turns have no reply at all, any sentence may be it. Beside an agent's run, its name must say so."""
    lists = [each for each in map(unpacked, sample.values(turns.turns)) if isinstance(each, list) and each]
    roles = ({turns.roles[str(at(turn, turns.speaker))] for turn in each} for each in lists)
    are_answered = all(Role.ASSISTANT in each for each in roles)
    asked = (*names.SYSTEM_PROMPT, *names.CONTEXT, *names.IN_RECORD["tools"])
    for top in beside if turns.ends_in_a_reply else ():
        for path in paths_to_prose(unpacked(sample.values(top)[0]), top):
            is_metadata = (
                names.use_of(key) in (Use.METADATA, Use.HOLDER) or turns.ignores(key) for key in path
            )
            is_named = any(
                names.is_reply(word) or word in _REPLY_WORDS for word in names.words_of(dotted(path))
            )
            if (
                not any(is_metadata)
                and {*map(plain_name, path)}.isdisjoint(asked)
                and (is_named or not are_answered)
            ):
                yield path


def transcript_layout(sample: Sample) -> Layout | None:
    source, name = sample.source, sample.given.turns or sample.given.text
    is_asked = source.layout == "transcript" or sample.given.turns or source.separator or source.speakers
    if name and sample.kind is dict:
        paths = [sample.require("text", name=name)] if is_asked or sample.find(name) else []
    else:
        paths = [path for path in sample.fields if len(path) < 3 and sample.fields[path]]
    found = [path for path in paths if _holds_transcripts(sample, path)]
    if not found and is_asked:
        found = paths if len(paths) == 1 else sample.filled(names.TRANSCRIPTS)[:1]
    known = [path for path in found if not path or plain_name(path[-1]) in names.TRANSCRIPTS]
    text = only(sample.distinct(known or found), "transcript", "text")
    return None if text is None else Layout("transcript", source, text=text or None)


def _holds_transcripts(sample: Sample, path: Path) -> bool:
    source, judged = sample.source, sample.values(path)[:_TRANSCRIPTS_JUDGED]
    if not path and len(judged) == 1 and is_string(judged[0]):
        return is_rendered(judged[0]) or is_transcript_file(judged[0], source)
    is_named = bool(path) and plain_name(path[-1]) in names.TURNS
    return bool(judged) and 2 * sum(is_transcript(text, source, is_named) for text in judged) >= len(judged)


def _optional_parts(layout: Layout, sample: Sample) -> dict[str, Any]:
    """Most come only from the config, and may first appear in a later record."""
    given, lists = sample.given, [each for each in sample.values(layout.turns) if isinstance(each, list)]
    listed = sample.of([item for items in lists for item in items[:9]])
    parts: dict[str, Any] = {
        part: sample.find(name) or listed.find(name) or path_of(name)
        for part in ("person", "message_id", "system", "opening", "reasoning")
        if (name := getattr(given, part))
    }
    if given.label is not None:
        found = given.label and (listed.find(given.label) or path_to(given.label, sample.among))
        parts["label"] = (
            (sample.find(given.label) or found or sample.require("label")) if given.label else NO_FIELD
        )
    if given.speaker == "":
        parts["speaker"] = NO_FIELD
    if given.order == ():
        parts["order"] = ()
    if layout.name != "rows" and not layout.is_linked:
        named = [sample.find(name) or path_of(name) for name in given.id or ()]
        # A record's id is found by its name as it is read, unless that is one such as `ticket`.
        ids = [] if sample.filled(names.CONVERSATION_ID, is_scalar) else rows.conversation_ids(sample)[:1]
        parts["id"] = tuple(named or layout.id or (path for path in ids if path != layout.text)) or None
    return parts


def _refuse_errors_everywhere(layout: Layout, sample: Sample) -> None:
    """An error marks a failed call. But in data about mending code, it is what each prompt is about."""
    keys = layout.record_extras(key for (key,) in sample.top()).get("flag", ())
    for key in keys if layout.ends_in_a_reply and layout.is_trained_on else ():
        errors = sum(map(is_prose, sample.values((key,)))) if re.fullmatch(ERROR, plain_name(key)) else 0
        if errors == len(sample.records) > _FAILURES_BY_CHANCE:
            raise AmbiguityError(
                f"has text in {key!r} in all its first records, so each would be left out as a failed call. "
                f"If they did not fail, set {setting('ignore', [key])}. If they did, remove them."
            )


def _has_classes(layout: Layout, sample: Sample, key: str, later: Iterable[Any]) -> bool:
    """Labels that are all 0 may be the first of several classes, in a file that is sorted by them."""
    seen = {flag_text(value) for value in sample.values((key,))}
    if seen == {"0"}:
        texts = (flag_text(at(record, (key,))) for record in later)
        seen.add(next((text for text in texts if text not in _YES_OR_NO), ""))
    classes = seen.difference(_YES_OR_NO)
    unclear = ("0", "-1") if is_trl(layout.context, layout.continuation) else ("0", "-1", "false")
    is_counted = any(each.isdecimal() for each in classes) or not seen.isdisjoint(unclear)
    return bool(classes) and is_counted and not any(map(is_bad, classes))
