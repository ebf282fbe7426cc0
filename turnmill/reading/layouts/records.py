"""One record, read by one layout: its turns, and then what stands beside them."""

import re
from collections.abc import Iterable
from typing import Any

from turnmill.blocks import Kind, Role
from turnmill.reading import names
from turnmill.reading.layouts.building import Conversation, Turn
from turnmill.reading.layouts.flags import MASKING, effects_in, is_bad
from turnmill.reading.layouts.layout import Layout, Others
from turnmill.reading.layouts.messages import refuse_attachment
from turnmill.reading.layouts.pairs import read_pair, read_statement
from turnmill.reading.layouts.rows import read_row, require_place
from turnmill.reading.layouts.transcripts import read_transcript
from turnmill.reading.layouts.trees import read_nested_tree
from turnmill.reading.layouts.turns import read_turns
from turnmill.reading.names import plain_name
from turnmill.reading.presets.spellings.content_parts import text_of
from turnmill.reading.presets.spellings.tool_calls import tools_in
from turnmill.reading.problems import AmbiguityError, LeftOut, MismatchError, Reason, RecordError, setting
from turnmill.reading.values import at, dotted, first_of, is_prose, path_to, trimmed

_MEDIA_SLOT = re.compile("<(image|audio|video)>")
_READERS = {"turns": read_turns, "pairs": read_pair, "transcript": read_transcript, "text": read_statement}


def read_record(record: Any, layout: Layout) -> Iterable[Conversation | LeftOut]:
    """Raises RecordError, or AmbiguityError for what it would leave unread. A row is a conversation here."""
    if layout.name == "tree" and not layout.is_linked:
        return read_nested_tree(record, layout)
    if layout.name in ("rows", "tree"):
        require_place(record, layout)
        if layout.continuation is None:
            return read_row(record, layout)
    conversation = _READERS.get(layout.name, read_pair)(record, layout)
    if not isinstance(record, dict):
        return [conversation]
    # What goes with nested turns may stand beside them, or at the top.
    path = layout.turns or (layout.context or [()])[0]
    beside = (
        record | holder if len(path) > 1 and isinstance(holder := at(record, path[:-1]), dict) else record
    )
    others = layout.record_extras(beside)
    if others.keys() <= {"id"} and not (layout.label or layout.system or layout.opening or layout.reasoning):
        return [conversation]
    _require_fit(conversation.turns, beside, layout, others)
    effects = [
        *effects_in(beside, layout, is_message=False),
        *[LeftOut.BAD] * is_bad(at(record, layout.label)),
    ]
    if LeftOut.SKIPPED in effects:
        return [LeftOut.SKIPPED]
    _refuse_media(conversation.turns, beside, others)
    if conversation.kind != Kind.EXPERIENCE:
        _add_what_is_beside(conversation, beside, layout, others)
        _refuse_unread(conversation.turns, beside, layout, others)
    if any(each in MASKING for each in effects):
        for turn in conversation.turns:
            turn.masked = True
    left_out = [each for each in effects if isinstance(each, LeftOut)][:1]
    return [conversation, *left_out, *[LeftOut.REJECTED] * bool(others.filled("rejected", beside))]


def _require_fit(turns: list[Turn], record: dict[str, Any], layout: Layout, others: Others) -> None:
    """Some fields make a record one of another shape, unless the config has settled that."""
    fields, is_open, groups = layout.source.fields, layout.source.layout == "auto", list[str]()
    if layout.name == "text" and is_open:
        groups = ["reply", "turns", "speaker"]
    elif layout.name in ("pairs", "rows") and not fields.context and len(turns) == 2:
        groups = ["context"]
    elif (
        layout.name == "turns"
        and is_open
        and not fields.turns
        and turns
        and turns[-1].role in (Role.USER, Role.TOOL)
    ):
        groups = ["reply"]
    if layout.name == "pairs" and is_open and len(turns) == 2 and not layout.id:
        groups.append("session")
    said = [turn.text for turn in turns]
    for key in filter(None, (others.filled(group, record) for group in groups)):
        if record[key] not in said:
            raise MismatchError(Reason.OTHER_FIELDS, f"it has {key!r}, which the others lack")


def _refuse_media(turns: list[Turn], record: dict[str, Any], others: Others) -> None:
    if others.filled("image", record):
        raise RecordError(Reason.MEDIA, "the record has an image")
    # A text may link to the recording that it was taken from.
    is_linked = others.filled("recording", record) or others.filled("attachment", record)
    if is_linked and any(_MEDIA_SLOT.search(turn.text) for turn in turns):
        raise RecordError(Reason.MEDIA, "the text refers to the record's image, audio or video")
    if is_linked and any(turn.role == Role.ASSISTANT for turn in turns):
        refuse_attachment(record, others)


def _add_what_is_beside(
    conversation: Conversation, record: dict[str, Any], layout: Layout, others: Others
) -> None:
    turns = conversation.turns
    conversation.tools = tools_in(others.value("tools", record))
    if turns and (last := turns[-1]).role == Role.ASSISTANT:
        thought, refusal = (
            at(record, layout.reasoning) or others.value("reasoning", record),
            others.value("refusal", record),
        )
        last.reasoning = last.reasoning or (thought if isinstance(thought, str) else None)
        last.text = last.text or (refusal if isinstance(refusal, str) else "")
    first = next((place for place, turn in enumerate(turns) if turn.role != Role.SYSTEM), len(turns))
    if trimmed(text := text_of(at(record, layout.opening))) and text not in [
        each.text for each in turns[: first + 1]
    ]:
        is_greeting = first < len(turns) and turns[first].role == Role.USER
        turns.insert(first, Turn(text, role=Role.ASSISTANT if is_greeting else Role.USER))
    prompts = [at(record, layout.system), *(record[key] for key in others.get("system", ()))]
    texts = (
        first_of(each, ("parts", "text", "content")) if isinstance(each, dict) else each for each in prompts
    )
    prompt = next((each for each in texts if each and isinstance(each, str | list)), None)
    if trimmed(text := text_of(prompt)) and not (first and turns[0].text == text):
        turns.insert(0, Turn(text, role=Role.SYSTEM))


def _refuse_unread(turns: list[Turn], record: dict[str, Any], layout: Layout, others: Others) -> None:
    """By name, since most sentences beside a conversation only describe it."""
    rival = others.filled("rival", record) if layout.name in ("pairs", "rows") else None
    if rival and is_prose(record[rival]) and not layout.source.fields.continuation:
        raise AmbiguityError(
            f"has a second reply in {rival!r}. If it is the one to train on, set "
            f"{setting('fields.continuation', rival)}. If not, set {setting('ignore', [rival])}."
        )
    roles = [turn.role for turn in turns if turn.role != Role.SYSTEM]
    is_listed = layout.name in ("turns", "transcript") and bool(roles)
    # A ticket's first words stand beside its comments.
    is_ticket = "subject" in record or layout.turns in (("comments",), ("replies",))
    is_opened = is_listed and (roles[0] == Role.USER or (roles[0] == Role.UNKNOWN and not is_ticket))
    is_answered = not is_listed or roles[-1] == Role.ASSISTANT
    prompts = [*others.get("instructions", ())]
    for key in (key for key in others.get("metadata", ()) if isinstance(record[key], dict)):
        prompts += [f"{key}.{inner}" for inner in layout.record_extras(record[key]).get("system", ())]
    openings = others.get("opening", ()) if is_listed else ()
    replies = () if is_answered else others.get("reply", ())
    suspects = [
        *((key, "system") for key in prompts if layout.ends_in_a_reply),
        *((key, "opening") for key in openings if not is_opened or plain_name(key) in names.OPENING),
        *((key, "continuation") for key in replies if plain_name(key) in names.PLAIN_REPLIES),
    ]
    for key, part in suspects:
        if not is_prose(text := at(record, path_to(key, [record]))) or any(
            trimmed(text) in turn.text for turn in turns
        ):
            continue
        what = {"system": "system prompt", "opening": "first turn", "continuation": "reply"}[part]
        remedy = setting(f"fields.{part}", key)
        if part == "continuation":
            if layout.source.fields.turns or layout.source.fields.text:
                continue
            remedy = f"{setting('fields.context', dotted(layout.turns or layout.text or ()))} and {remedy}"
        raise AmbiguityError(
            f"has text in {key!r} that would be left unread. If it is the {what}, set {remedy}. "
            f"If it is only metadata, set {setting('ignore', key.split('.')[-1:])}."
        )
