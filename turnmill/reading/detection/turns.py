"""Finding the list of turns, and what its items are."""

from dataclasses import replace
from typing import Any, NamedTuple

from turnmill.reading import names
from turnmill.reading.detection.messages import has_speaker, known_texts, usual_speakers, with_message_fields
from turnmill.reading.detection.sample import Sample, choices, is_scalar, is_string, only
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.turns import speaker_list
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import Path, at, dotted, is_prose, unpacked

_SAMPLE_TURNS = 400
_TURNS_PER_RECORD = 40


class TurnList(NamedTuple):
    path: Path
    items: Sample
    has_speakers: bool  # whether its items have both a speaker and a text
    is_named: bool  # whether turns usually go by its name


def turn_lists(sample: Sample) -> list[TurnList]:
    """The lists that could hold the turns, of those that are most likely to."""
    texts = sample.values(sample.find(sample.given.text))
    if sample.given.turns or (texts and all(isinstance(each, list) and is_string(each[0]) for each in texts)):
        found = turn_list(sample, sample.require("turns" if sample.given.turns else "text"))
        return [found._replace(is_named=True)] if found else []
    lists = [found for path in sample.fields if (found := turn_list(sample, path))]
    worded = [each for each in lists if each.items.kind is dict and known_texts(each.items)]
    strings = [each for each in lists if each.items.kind is str]
    usable = worded + strings if sample.given.text else [each for each in lists if each.items.records]
    best = (
        [each for each in lists if each.has_speakers]
        or [each for each in usable if each.is_named]
        or [each for each in usable if _is_weakly_named(each)]
        or worded
        or [each for each in lists if each.is_named]
        or [each for each in strings if sample.source.layout == "turns" and each.items.mostly((), is_prose)]
    )
    distinct = sample.distinct(each.path for each in best)
    return [each for each in best if each.path in distinct]


def _is_weakly_named(turns: TurnList) -> bool:
    """Under a name such as `data`, objects of no known shape are more likely records."""
    path, items, _, _ = turns
    if not path or plain_name(path[-1]) not in (*names.WEAK_TURNS, *names.CHOSEN):
        return False
    return items.kind is not dict or bool(known_texts(items) or has_speaker(items) or _exchange_fields(items))


def turn_list(sample: Sample, path: Path) -> TurnList | None:
    found = [unpacked(value) for value in sample.values(path)]
    lists = [value for value in found if isinstance(value, list)]
    if 2 * len(lists) < len(found) or not (lists or any(at(record, path) == [] for record in sample.records)):
        return None
    items = sample.of([item for each in lists for item in each[:_TURNS_PER_RECORD]][:_SAMPLE_TURNS])
    name = plain_name(path[-1]) if path else names.TURNS[0]
    if items.kind is dict:
        has_speakers = bool(known_texts(items)) and has_speaker(items)
    elif items.kind is str:
        has_speakers = name in (*names.TURNS, *names.TEXT) and _speaker_list(sample, path) is not None
    else:
        has_speakers = are_speaker_pairs(items.records) and not sample.given.text
    return TurnList(path, items, has_speakers, name in names.TURNS)


def turns_layout(sample: Sample, lists: list[TurnList]) -> Layout:
    only([each.path for each in lists], "list of turns", "turns")
    path, items, _, _ = lists[0]
    source, given = sample.source, sample.given
    if items.kind is str:
        if given.speaker:
            sample.require("speaker")
        return Layout("turns", source, turns=path, speaker=_speaker_list(sample, path))
    if items.kind is list and _are_exchanges(sample, lists[0]):
        return Layout("turns", source, turns=path, context=(("1",),), continuation=("2",))
    if items.kind is list:
        return Layout("turns", source, turns=path, speaker=("1",))
    if not items.records:
        return replace(Layout.of(source, source), name="turns", turns=path)
    of = f"turns under {dotted(path)!r:.40}" if path else "turns"
    parent = items.require("parent", of) if given.parent else None
    layout = Layout("turns", source, turns=path, order=items.require_all("order", of) or None, parent=parent)
    if exchange := _exchange_fields(items):
        return replace(layout, context=exchange[:1], continuation=exchange[1])
    layout = with_message_fields(layout, items, of)
    if layout.speaker is None and not given.text:
        _refuse_other_side(items, layout.text or (), of)
    return layout


def _refuse_other_side(items: Sample, text: Path, of: str) -> None:
    """A field such as `system_transcript` is half of the conversation, which would be lost."""
    sides = (*names.ROLES, *names.CONTINUATION)
    for path, found in items.fields.items():
        is_side = len(path) == 1 and path != text and plain_name(path[0].split("_")[0]) in sides
        if is_side and found and items.mostly(path, is_prose) and len(items.distinct([text, path])) > 1:
            raise AmbiguityError(
                f"has {of} with two texts. Set {choices('text', [text, path])}. If they answer each other, "
                "name `fields.turns`, `context` and `continuation`."
            )


def _are_exchanges(sample: Sample, turns: TurnList) -> bool:
    """Whether lists of two are [prompt, reply]. A short prompt looks like a name, so the list's has a say."""
    if sample.given.speaker is not None or sample.given.continuation:
        return not sample.given.speaker
    firsts = [str(at(item, ("1",))) for item in turns.items.records]
    if all(plain_name(first) in (*names.ROLES, *map(plain_name, sample.source.roles)) for first in firsts):
        return False
    if any(map(is_prose, firsts)):
        return True
    name = plain_name(turns.path[-1]) if turns.path else ""
    if name == "history":
        histories = (each for value in sample.values(turns.path) if isinstance(each := unpacked(value), list))
        if all(len({str(at(item, ("1",))) for item in each}) == len(each) for each in histories):
            return True
    elif len(set(firsts)) < len(firsts) or name in names.UTTERANCE_LISTS:
        return False
    raise AmbiguityError(
        f"has turns that are lists of two, in which {firsts[0]!r:.40} could be a speaker or a prompt. Set "
        "`fields.speaker: 1` for [speaker, text], or `fields.speaker: []` for [prompt, reply]."
    )


def are_speaker_pairs(items: list[Any]) -> bool:
    """Whether these look more like `[speaker, text]` than like `[prompt, reply]`."""
    pairs = [item for item in items if isinstance(item, list) and len(item) == 2 and is_scalar(item[0])]
    if not pairs or 2 * len(pairs) < len(items) or not any(is_string(text) for _, text in pairs):
        return False
    speakers = [str(speaker) for speaker, _ in pairs]
    if all(map(names.is_role, speakers)):
        return True
    are_names = not any(map(is_prose, speakers)) and any(is_prose(text) for _, text in pairs)
    return are_names and (len(set(speakers)) < len(speakers) or len(speakers) < 4)


def _speaker_list(sample: Sample, path: Path) -> Path | None:
    """The list of speakers that runs beside a list of texts."""
    if (name := sample.given.speaker) is not None:
        return (name and (sample.find(name) or sample.find(dotted((*path[:-1], name))))) or None
    record = next(record for record in sample.records if isinstance(unpacked(at(record, path)), list))
    return speaker_list(record, Layout("turns", sample.source, turns=path))


def _exchange_fields(items: Sample) -> tuple[Path, Path] | None:
    given = items.given
    if given.context and given.continuation:
        return items.require("context", "turns", given.context[0]), items.require("continuation", "turns")
    prompts = items.filled(names.CONTEXT, is_string) or items.filled(names.WEAK_CONTEXT, is_string)
    replies = items.filled(names.CONTINUATION, is_string) or items.filled(names.WEAK_CONTINUATION, is_string)
    if given.text or given.speaker or len(prompts) != 1 or len(replies) != 1:
        return None
    (prompt,), (reply,), speaker = prompts, replies, usual_speakers(items)[:1]
    if speaker == replies and plain_name(prompt[0]) in names.TEXT and not items.mostly(reply, is_prose):
        return None  # `agent` names who says the `message`
    # With a speaker, the two are versions of one utterance, such as a source and its translation.
    return (prompt, reply) if speaker in ([], prompts, replies) else None
