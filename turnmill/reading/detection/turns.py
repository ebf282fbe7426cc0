"""Finding the turns of a record: a list of them, the two sides of a pair, or a bare statement."""

from dataclasses import replace
from typing import Any, NamedTuple

from turnmill.reading import names
from turnmill.reading.detection.rows import conversation_ids, with_id_and_order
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
    with_message_fields,
)
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.turns import are_messages, speaker_list
from turnmill.reading.messages.content_parts import has_parts
from turnmill.reading.messages.turn_markers import NEXT_UTTERANCE, is_separated, looks_rendered, rendered_pair
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, setting
from turnmill.reading.values import Path, at, dotted, is_prose, spelled, unpacked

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
        if not sample.given.turns and _are_parts(sample, path, items):
            return None
    elif items.kind is str:
        has_speakers = name in (*names.TURNS, *names.TEXT) and _speaker_list(sample, path) is not None
    else:
        has_speakers = are_speaker_pairs(items.records) and not sample.given.text
    return TurnList(path, items, has_speakers, name in names.TURNS)


def _are_parts(sample: Sample, path: Path, items: Sample) -> bool:
    """Whether a list is the content of one message, whose role stands beside it."""
    roles = sample.values((*path[:-1], "role"))
    is_message = bool(roles) and all(map(names.is_role, roles)) and not items.filled(names.USUAL_SPEAKERS)
    return is_message and all(map(has_parts, items.records))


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


def pairs_layout(sample: Sample) -> Layout | None:
    given = sample.given
    if given.continuation:
        replies = [sample.require("continuation")]
    else:
        replies = sample.filled(names.CHOSEN, lambda value: len(str(value)) > 1)[:1]
        replies = replies or sample.filled(names.CONTINUATION) or sample.named(names.CONTINUATION)[:1]
        replies = replies or sample.filled(NEXT_UTTERANCE, is_separated)
    if given.context:
        # All but one of its parts may be missing from the first records.
        sample.require("context", name=next(filter(sample.find, given.context), given.context[0]))
        context = [sample.find(name) or (name,) for name in given.context]
        replies = [path for path in replies if path not in context]
    else:
        context = _context(sample, replies) if replies else []
    if not context or not replies:
        sides = _unnamed_sides(sample)
        return Layout("pairs", sample.source, context=(sides[0],), continuation=sides[1]) if sides else None
    replies = replies if sample.source.is_trained_on else replies[:1]  # an item has only the context
    reply = only(sample.distinct(replies), "field that could be the reply", "continuation") or ()
    _refuse_unusable_sides(sample, context[0], reply)
    _refuse_envelopes(sample, context[0], reply)
    layout = Layout("pairs", sample.source, context=tuple(context), continuation=reply)
    turns = turn_list(sample, context[0])
    if turns and turns.has_speakers and turns.items.kind is dict:
        layout = with_message_fields(layout, turns.items, "turns")
    refuse_objects(sample, context[0], reply)
    return layout


def refuse_objects(sample: Sample, context: Path, reply: Path) -> None:
    """Refuse a pair whose side is an object of no known shape, since every record would be rejected."""
    for part, path in (("context", context), ("continuation", reply)):
        found = [value for value in sample.values(path) if isinstance(value, dict)]
        is_known = any(map(has_parts, found)) or (part != "context" and any(map(are_messages, found)))
        if 2 * len(found) > len(sample.records) and not is_known:
            way = choices(part, [*paths_to_prose(found[0], path)]) or f"`fields.{part}` to a field inside it"
            raise AmbiguityError(f"has an object in {dotted(path)!r}, where the words should be. Set {way}.")


def as_exchanges(layout: Layout, sample: Sample) -> Layout:
    """Pairs that name their session are its exchanges, unless each brings its own history."""
    asked, given, context = sample.source.layout, sample.given, (layout.context or [()])[0]
    sessions = not given.id and sample.filled(names.CONVERSATION_ID, lambda value: not is_prose(value))
    is_asked = asked == "rows" or (given.order and (given.id or conversation_ids(sample)))
    has_history = sample.filled(names.IN_RECORD["history"]) or plain_name(context[-1]) == "context"
    is_prompt = sample.mostly(context, lambda value: is_string(value) and value[:1] not in "[<")
    if is_asked or (sessions and asked == "auto" and is_prompt and not has_history):
        return with_id_and_order(replace(layout, name="rows"), sample)
    return replace(layout, id=tuple(sample.filled(names.CONVERSATION_ID)[:1]) or None)


def _refuse_unusable_sides(sample: Sample, context: Path, reply: Path) -> None:
    options = (
        [] if sample.given.continuation or not sample.source.is_trained_on else sample.filled(names.CHOICES)
    )
    if options and all(len(str(value)) < 2 for value in sample.values(reply)):
        raise AmbiguityError(
            f"has questions whose {dotted(reply)!r} only points into their {dotted(options[0])!r}. "
            f"Write the answers out, or set {choices('continuation', [reply])} to read it as it is."
        )
    for record in sample.records if sample.source.layout != "pairs" else ():
        prompt, said = at(record, context), at(record, reply)
        if looks_rendered(prompt) and not rendered_pair(prompt, said if is_string(said) else ""):
            raise AmbiguityError(
                f"has a chat template's tokens in {dotted(context)!r}, either in a prompt that stops within "
                "a turn or from a template that Turnmill does not know. Convert the pairs to `messages`, or "
                "set `layout: pairs` to read such prompts as they are, tokens and all."
            )


def _refuse_envelopes(sample: Sample, context: Path, reply: Path) -> None:
    """A reply may be meant to be JSON, but not one that answers the JSON of a `request`."""
    is_detected = sample.source.layout == "auto" and not sample.given.continuation
    are_objects = (
        sample.mostly(path, lambda cell: isinstance(unpacked(cell), dict)) for path in (context, reply)
    )
    if is_detected and plain_name(context[-1]) == "request" and all(are_objects):
        raise AmbiguityError(
            f"has an API's JSON in {dotted(context)!r} and {dotted(reply)!r}. Take the words out with "
            "`reader: FILE:FUNCTION`, or set `layout: pairs` to train on the JSON."
        )


def _context(sample: Sample, replies: list[Path]) -> list[Path]:
    found = [path for path in sample.filled(names.CONTEXT) if path not in replies]
    if len(found) > 1:
        found = [path for path in found if plain_name(path[0]) != "history"]
    inputs = sample.named(names.INSTRUCTION_INPUT) or [("input",)]
    if found and plain_name(found[0][0]) == "instruction" and set(found[1:]) <= set(inputs):
        return [found[0], *inputs]
    if not found and any(sample.mostly(path, is_string) for path in replies):
        weak = [path for path in sample.filled(names.WEAK_CONTEXT, is_string) if path not in replies]
        found = [path for path in weak if sample.mostly(path, is_prose)] or weak
    if len(found := sorted(sample.distinct(found or sample.named(names.CONTEXT)[:1]))) > 1:
        raise AmbiguityError(
            f"has more than one field that could be the context. Set {choices('context', found)}, "
            f"or join them with {setting('fields.context', [*map(spelled, found)])}."
        )
    return found


def _unnamed_sides(sample: Sample) -> list[Path] | None:
    """The two columns of words in a table that has no header."""
    is_asked = sample.source.layout == "pairs"
    columns = [path for path in sample.fields if path and path[0].isdecimal()]
    is_named = len(columns) < len(sample.fields) or sample.given.context or sample.given.continuation
    rows = [[*record.values()] for record in sample.records if isinstance(record, dict)]
    if sample.kind is list and is_asked:
        columns = [(str(number + 1),) for number in range(len(sample.records[0]))]
    elif is_named or (not is_asked and (len(columns) != 2 or are_speaker_pairs(rows))):
        return None
    prose = [path for path in columns if sample.mostly(path, is_prose)]
    return columns if is_asked and len(columns) == 2 else prose if len(prose) == 2 else None


def text_layout(sample: Sample, wanted: tuple[str, ...]) -> Layout | None:
    if (text := () if sample.kind is str else _statement_field(sample)) is None:
        return None
    is_asked, kept = sample.source.layout == "text", [*map(sample.find, wanted)]
    others = [path for path in sample.top() if path != text[:1] and not _is_metadata(sample, path, kept)]
    if others and not is_asked:
        listed = ", ".join(f"{dotted(path)!r:.40}" for path in others[:8])
        raise AmbiguityError(
            f"has {dotted(text)!r:.40} beside {listed}, which could be a speaker or a reply. Name it in "
            "`fields.speaker` or `fields.continuation`, or set `layout: text` to read bare statements."
        )
    if not is_asked and all(map(looks_rendered, sample.values(text) or [""])):
        raise AmbiguityError(
            "has chats in a template that Turnmill does not know. Convert them to `messages`, or "
            "set `layout: text` to read each text as a statement, tokens and all."
        )
    return Layout("text", sample.source, text=text or None)


def _statement_field(sample: Sample) -> Path | None:
    if sample.given.text:
        return sample.require("text")
    found = sample.filled(names.TEXT, is_string) or sample.named(names.TEXT, is_string)[:1]
    if not found and (sample.source.layout == "text" or len(sample.top()) == 1):
        strings = [path for path in sample.top() if sample.mostly(path, is_string)]
        found = strings if len(strings) == 1 else [path for path in strings if sample.mostly(path, is_prose)]
    return only(sample.distinct(found), "text field", "text")


def _is_metadata(sample: Sample, path: Path, kept: list[Path | None]) -> bool:
    """Whether a field can be neither a speaker nor a reply."""
    name, found = plain_name(path[0]), sample.fields[path]
    if name in names.METADATA:
        is_reply = name in names.WEAK_METADATA and sample.mostly(path, is_prose)
        has_speaker = any((*path, key) in sample.fields for key in names.USUAL_SPEAKERS)
        return not (is_reply or has_speaker or any(map(names.is_role, found)))
    return all(isinstance(value, float) for value in found) or (path in kept and name not in names.KNOWN)
