"""Where presets meet the general reader: which of them a source may use, and what their results become."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from turnmill.blocks import Role
from turnmill.config import Source
from turnmill.errors import UsageError
from turnmill.reading import names
from turnmill.reading.formats.arrow import is_arrow_side_file
from turnmill.reading.formats.batches import Batch, Format, ValueBatch
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.layouts.building import Conversation
from turnmill.reading.layouts.flags import MASKING, effects_in, is_bad
from turnmill.reading.layouts.layout import Layout, role_key
from turnmill.reading.layouts.messages import refuse_attachment, turns_of
from turnmill.reading.layouts.turns import turns_of_messages
from turnmill.reading.names import plain_name
from turnmill.reading.presets import PRESETS, preset_of_file, preset_of_records
from turnmill.reading.presets.preset import FilePreset, Found, Preset, RecordPreset, Request
from turnmill.reading.presets.resent import history_of, resent_places
from turnmill.reading.presets.spellings.tool_calls import tools_in
from turnmill.reading.problems import AmbiguityError, LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.shards import Span
from turnmill.reading.values import Path, as_key, at, path_to

_RECORDS_AT_ONCE = 256


class _Results(list[Any]):
    """A record that its file's preset has read already."""


class PresetFile(Format):
    def __init__(self, stored: ShardFile, preset: FilePreset) -> None:
        self._stored, self.preset, self.name = stored, preset, preset.title

    def batches(self, span: Span, needed: Sequence[Path] | None = None) -> Iterator[Batch]:
        records = ((line, _listed(found)) for line, found in self.preset.read(self._stored))
        while some := list(islice(records, _RECORDS_AT_ONCE)):
            yield ValueBatch.numbered(span.shard, some)


def is_open_to_presets(source: Source) -> bool:
    """A config that says how to read the records is followed."""
    named = source.fields.model_copy(update={"id": None, "records": None, "label": None}).names()
    return source.preset is None and source.layout == "auto" and not (named or source.delimiter)


def file_preset(stored: ShardFile, source: Source) -> FilePreset | None:
    if isinstance(named := PRESETS.get(source.preset or ""), FilePreset):
        return named
    if source.reader or source.pubsub or source.fields.id is not None:
        return None
    # ParlAI text has no fields of its own, so these are what a config can say of it.
    may_be_parlai = source.layout == "turns" and {*source.fields.names()} <= {"messages", "role", "content"}
    if not is_open_to_presets(source) and (source.preset or source.delimiter or not may_be_parlai):
        return None
    try:
        found: Preset | None = preset_of_file(stored)
    except AmbiguityError:
        if not may_be_parlai:
            raise
        found = PRESETS["parlai"]
    return found if isinstance(found, FilePreset) and (found.name == "parlai" or not may_be_parlai) else None


def is_of_whole_file(layout: Layout) -> bool:
    return isinstance(PRESETS.get(layout.preset or ""), FilePreset)


def record_preset(records: Sequence[Any], source: Source) -> RecordPreset | None:
    return preset_of_records(records) if is_open_to_presets(source) else None


def is_side_file(name: str, layouts: Sequence[Layout]) -> bool:
    """Whether a file belongs to an export, but holds none of its conversations."""
    return is_arrow_side_file(name) or any(
        PRESETS[each.preset].is_side_file(name) for each in layouts if each.preset
    )


def layout_of_preset(name: str, blank: Layout) -> Layout:
    """The layout of what the preset gives."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. The presets are: {', '.join(PRESETS)}, and none.")
    layout = replace(blank, preset=name, speaker=("speaker",), text=("content",), order=())
    return (
        replace(layout, name="rows", id=(("id",),), order=(("order",),))
        if PRESETS[name].gives == "rows"
        else layout
    )


def with_history(layout: Layout, records: Sequence[Any]) -> Layout:
    """With what a source's first records show about the history in its requests."""
    preset = PRESETS.get(layout.preset or "")
    if layout.history or not isinstance(preset, RecordPreset):
        return layout
    return replace(layout, history=layout.source.history or history_of(records, preset))


def read_by_preset(record: Any, layout: Layout) -> list[Conversation | LeftOut]:
    preset: Preset = PRESETS[layout.preset or ""]
    if isinstance(record, _Results):
        return [_converted(each, None, layout) for each in record]
    if isinstance(preset, FilePreset) or not isinstance(record, dict):
        raise MismatchError(Reason.OTHER_FIELDS, f"it is not from {preset.title}")
    if not (layout.source.preset or _is_event(record) or preset.fits(record)):
        raise MismatchError(Reason.OTHER_FIELDS, f"it is not from {preset.title}")
    effects = [*effects_in(record, layout, is_message=False)]
    if LeftOut.SKIPPED in effects:
        return [LeftOut.SKIPPED]
    found, resent = list[Conversation | LeftOut](), set[int]()
    for each in preset.read(record):
        if not isinstance(each, Request):
            found.append(_converted(each, record, layout, resent))
            continue
        refuse_attachment(record, layout.record_extras(record))
        effects = [*effects_in(record, layout.as_pair, is_message=False)]
        if (layout.source.history or layout.history) == "context":
            resent = {id(each.messages[place]) for place in resent_places(each)}
    effects += [LeftOut.BAD] * is_bad(at(record, path_to(layout.source.fields.label or "", [record])))
    reason = next((each for each in effects if isinstance(each, LeftOut) and each in MASKING), None)
    if reason and (reason == LeftOut.BAD or reason not in found):
        for turn in (turn for each in found if isinstance(each, Conversation) for turn in each.turns[-1:]):
            turn.masked, turn.left_out = True, reason
    return found


def _is_event(record: dict[str, Any]) -> bool:
    """A log also holds failed calls and other events, but a source may have whole conversations beside it."""
    messages = record.get("messages")
    is_answered = isinstance(messages, list) and at(messages[-1:], ("1", "role")) == "assistant"
    return not is_answered and any(plain_name(key) in names.LOGGED for key in record)


def _listed(found: Found | RecordError) -> _Results | RecordError:
    try:
        return found if isinstance(found, RecordError) else _Results(found)
    except RecordError as error:
        return error


def _converted(
    found: Any, record: Any, layout: Layout, resent: Container[int] = ()
) -> Conversation | LeftOut:
    """`resent` has the `id` of each message that is only context."""
    if isinstance(found, LeftOut):
        return found
    record = found.get("record", record)
    if layout.name == "rows":
        row = {key: value for key, value in found.items() if key != "record"}
        return Conversation(turns_of(row, layout), record=record)
    turns = turns_of_messages(found["messages"], layout)
    for turn in turns:
        # Where a message has both, its speaker only tells people of one role apart.
        is_both = turn.speaker and "speaker" in turn.message and turn.message.get("role")
        if is_both and role_key(turn.speaker or "") not in layout.roles.given:
            turn.role = layout.roles_in("role")[turn.message["role"]]
        if id(turn.message) in resent and turn.role == Role.ASSISTANT and not turn.left_out:
            turn.masked, turn.left_out = True, LeftOut.RESENT
        turn.message = record
    tools = tools_in(found.get("tools"))
    return Conversation(
        turns, family=found.get("family"), tools=tools, id=as_key(found.get("id")), record=record
    )
