"""Records that are each a conversation, a pair or a statement, read one at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from turnmill.blocks import Kind, Role
from turnmill.ledger import Count, Reject
from turnmill.reading import names
from turnmill.reading.formats.batches import Batch
from turnmill.reading.layouts.building import Conversation, Turn, refuse_too_many
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import has_content, speaker_text, text_of, turns_of
from turnmill.reading.layouts.tools import tools_in
from turnmill.reading.layouts.transcripts import read_transcript, turn_of_string
from turnmill.reading.layouts.trees import read_nested_tree
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import Path, at, dotted, first_of, is_blank, trimmed, unpacked

_RECORDING_SLOT = re.compile("<(audio|video)>")


def read_one_by_one(
    batch: Batch, layout: Layout, own_layout: Callable[[Any], Layout | None]
) -> Iterator[Conversation | Reject | Count]:
    """`own_layout` is asked about a record that lacks the fields of the rest of its file."""
    yield from batch.rejects
    for index, record in enumerate(batch.values()):
        if isinstance(record, RecordError):
            yield batch.reject(index, record)
            continue
        shard, number = batch.shard(index), int(batch.numbers[index])
        found_id = layout.id_of(record, batch.keys[index] if batch.keys else None)
        if layout.name == "turns" and isinstance(listed := at(record, layout.turns), list):
            refuse_too_many(len(listed), shard, number)
        try:
            conversations = _read(record, layout, own_layout)
        except RecordError as error:
            yield batch.reject(index, error, found_id)
            continue
        yield Count.RECORDS_USED
        for conversation in conversations:
            conversation.id = found_id
            yield conversation.locate(shard, number, record, layout)


def _read(record: Any, layout: Layout, own_layout: Callable[[Any], Layout | None]) -> Iterator[Conversation]:
    if layout.name == "tree":
        return read_nested_tree(record, layout)
    try:
        conversation = _READERS[layout.name](record, layout)
    except RecordError as error:
        other = own_layout(record) if error.reason == Reason.MISSING_FIELD else None
        if other is None:
            raise
        conversation, layout = _READERS[other.name](record, other), other
    if isinstance(record, dict):
        _add_record_extras(conversation, record, layout)
    return iter([conversation])


def _add_record_extras(conversation: Conversation, record: dict[str, Any], layout: Layout) -> None:
    turns = conversation.turns
    if not all(is_blank(record.get(key)) for key in names.IMAGES):
        raise RecordError(Reason.MEDIA, "the record has an image")
    has_recording = not all(is_blank(record.get(key)) for key in names.RECORDINGS)
    if has_recording and any(_RECORDING_SLOT.search(turn.text) for turn in turns):
        raise RecordError(Reason.MEDIA, "the text refers to the record's audio or video")
    if conversation.kind == Kind.EXPERIENCE:
        return
    conversation.tools = tools_in(first_of(record, names.TOOLS))
    prompts = (at(record, path) for path in layout.system_prompts)
    prompt = next((each for each in prompts if isinstance(each, str | list) or at(each, ("parts",))), None)
    if trimmed(text := text_of(prompt)) and not (
        turns and turns[0].role == Role.SYSTEM and turns[0].text == text
    ):
        turns.insert(0, Turn(text, role=Role.SYSTEM))


def _read_turns(record: Any, layout: Layout) -> Conversation:
    items = _list_at(record, layout.turns)
    if layout.items == "strings":
        return Conversation(_turns_of_strings(items, record, layout))
    if layout.items == "speaker_pairs":
        speakers_and_texts = ((speaker_text(speaker), text) for speaker, text in map(_two, items))
        return Conversation(
            [Turn(text_of(text), each, layout.roles[each]) for each, text in speakers_and_texts]
        )
    if layout.items == "exchanges":
        return Conversation([turn for item in items for turn in _exchange(item, layout)])
    if not all(isinstance(item, dict) for item in items):
        raise RecordError(Reason.WRONG_TYPE, "a turn is not an object")
    if items and not any(has_content(item, layout) for item in items):
        raise RecordError(Reason.MISSING_FIELD, f"no turn has {dotted(layout.texts[0])!r}")
    return Conversation([turn for item in items for turn in turns_of(item, layout)])


def _turns_of_strings(items: list[Any], record: Any, layout: Layout) -> list[Turn]:
    if layout.speaker_list is None:
        return [turn_of_string(text_of(item), layout) for item in items]
    speakers = [speaker_text(speaker) for speaker in _list_at(record, layout.speaker_list)]
    if len(speakers) != len(items):
        raise RecordError(Reason.WRONG_TYPE, f"there are {len(items)} turns but {len(speakers)} speakers")
    return [Turn(text_of(item), each, layout.roles[each]) for item, each in zip(items, speakers, strict=True)]


def _exchange(item: Any, layout: Layout) -> list[Turn]:
    if isinstance(item, dict) and layout.context:
        prompt, reply, message = at(item, layout.context[0]), at(item, layout.continuation), item
    else:
        (prompt, reply), message = _two(item), None
    return [
        Turn(text_of(prompt), None, Role.USER, message),
        Turn(text_of(reply), None, Role.ASSISTANT, message),
    ]


def _read_pair(record: Any, layout: Layout) -> Conversation:
    sides, reply = [at(record, path) for path in layout.context], at(record, layout.continuation)
    if not _has_field(record, layout.continuation) or not any(
        _has_field(record, path) for path in layout.context
    ):
        missing = layout.context[0] if _has_field(record, layout.continuation) else layout.continuation
        raise RecordError(Reason.MISSING_FIELD, f"the record has no {dotted(missing or ())!r}")
    history = unpacked(at(record, layout.history or ("history",)))
    is_own = ("history",) not in layout.context and isinstance(history, list)
    turns = _any_turns(history, layout) if is_own else []
    if layout.turns is not None:
        turns += _any_turns(_list_at(record, layout.turns), layout)
        reply = unpacked(reply) if _are_messages(unpacked(reply), layout) else reply
    else:
        parts = [text_of(side) for side in sides]
        prompt = parts[0] if len(parts) == 1 else _on_separate_lines(parts)
        turns.append(Turn(prompt, role=Role.USER))
    if _are_messages(reply, layout):
        turns += _any_turns(reply if isinstance(reply, list) else [reply], layout)
    elif isinstance(reply, list) and len(reply) > 1 and isinstance(reply[0], str):
        raise RecordError(Reason.WRONG_TYPE, "the continuation is a list of several texts")
    else:
        turns.append(Turn(text_of(reply), role=Role.ASSISTANT))
    is_fact = layout.turns is None and len(turns) == 2 and not turns[1].calls
    return Conversation(turns, Kind.FACT if is_fact else Kind.DIALOGUE)


def _on_separate_lines(parts: list[str]) -> str:
    return "\n".join(filter(None, map(trimmed, parts)))


def _are_messages(value: Any, layout: Layout) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(at(first, path) is not None for path in layout.speakers)


def _any_turns(items: list[Any], layout: Layout) -> list[Turn]:
    """The turns of a pair's history, which holds messages, exchanges or strings."""
    turns = []
    for item in items:
        if isinstance(item, list):
            turns += _exchange(item, layout)
        elif not isinstance(item, dict):
            turns.append(Turn(text_of(item)))
        elif _are_messages(item, layout) or has_content(item, layout):
            turns += turns_of(item, layout)
        else:
            turns += _exchange(item, layout)
    return turns


def _read_statement(record: Any, layout: Layout) -> Conversation:
    if layout.text == () and not isinstance(record, str):
        raise RecordError(Reason.WRONG_TYPE, "the record is not a string, as the others are")
    if not _has_field(record, layout.text):
        raise RecordError(Reason.MISSING_FIELD, f"the record has no {dotted(layout.text or ())!r}")
    return Conversation([Turn(text_of(at(record, layout.text)))], Kind.EXPERIENCE)


def _has_field(record: Any, path: Path | None) -> bool:
    """Even if it is null."""
    holder = at(record, path and path[:-1])
    return at(record, path) is not None or bool(path and isinstance(holder, dict) and path[-1] in holder)


def _list_at(record: Any, path: Path | None) -> list[Any]:
    found = unpacked(at(record, path))
    if isinstance(found, list):
        return found
    if found is None or (path == () and isinstance(found, dict)):
        raise RecordError(
            Reason.MISSING_FIELD, f"the record has no {dotted(path) if path else 'list of turns'}"
        )
    raise RecordError(Reason.WRONG_TYPE, f"{dotted(path) if path else 'the record'} is not a list")


def _two(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, list) or len(item) != 2:
        raise RecordError(Reason.WRONG_TYPE, "a turn is not a list of two, as the others are")
    return item[0], item[1]


_READERS: dict[str, Callable[[Any, Layout], Conversation]] = {
    "turns": _read_turns,
    "pairs": _read_pair,
    "transcript": read_transcript,
    "text": _read_statement,
}
