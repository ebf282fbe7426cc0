"""Records that hold a list of turns."""

from typing import Any

from turnmill.blocks import Role
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.messages import has_content, speaker_text, text_of, turns_of
from turnmill.reading.layouts.transcripts import turn_of_string
from turnmill.reading.problems import Reason, RecordError
from turnmill.reading.values import Path, at, dotted, is_prose, unpacked


def read_turns(record: Any, layout: Layout) -> Conversation:
    items = list_at(record, layout.turns)
    if layout.items == "strings":
        return Conversation(_turns_of_strings(items, record, layout))
    if layout.items == "speaker_pairs":
        speakers_and_texts = ((speaker_text(speaker), text) for speaker, text in map(_two, items))
        return Conversation(
            [Turn(text_of(text), each, layout.roles[each]) for each, text in speakers_and_texts]
        )
    if layout.items == "exchanges":
        return Conversation([turn for item in items for turn in turns_of_exchange(item, layout)])
    if not all(isinstance(item, dict) for item in items):
        raise RecordError(Reason.WRONG_TYPE, "a turn is not an object")
    bare = [item for item in items if not has_content(item, layout)]
    if bare and len(bare) == len(items):
        raise RecordError(Reason.MISSING_FIELD, f"no turn has {dotted(layout.texts[0])!r}")
    if any(_says_something(item, layout) for item in bare):
        raise RecordError(Reason.MISSING_FIELD, f"a turn has words, but no {dotted(layout.texts[0])!r}")
    return Conversation([turn for item in items for turn in turns_of(item, layout)])


def _says_something(message: dict[str, Any], layout: Layout) -> bool:
    return any(is_prose(value) for key, value in message.items() if (key,) not in layout.speakers)


def _turns_of_strings(items: list[Any], record: Any, layout: Layout) -> list[Turn]:
    if layout.speaker_list is None:
        return [turn_of_string(text_of(item), layout) for item in items]
    speakers = [speaker_text(speaker) for speaker in list_at(record, layout.speaker_list)]
    if len(speakers) != len(items):
        raise RecordError(Reason.WRONG_TYPE, f"there are {len(items)} turns but {len(speakers)} speakers")
    return [Turn(text_of(item), each, layout.roles[each]) for item, each in zip(items, speakers, strict=True)]


def turns_of_exchange(item: Any, layout: Layout) -> list[Turn]:
    if isinstance(item, dict) and layout.context:
        prompt, reply, message = at(item, layout.context[0]), at(item, layout.continuation), item
    else:
        (prompt, reply), message = _two(item), None
    turns = [
        Turn(text_of(prompt), None, Role.USER, message),
        Turn(text_of(reply), None, Role.ASSISTANT, message),
    ]
    system = None if ("system",) in (*layout.context, layout.continuation) else at(message, ("system",))
    return [Turn(system, None, Role.SYSTEM, message), *turns] if system and isinstance(system, str) else turns


def list_at(record: Any, path: Path | None) -> list[Any]:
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
