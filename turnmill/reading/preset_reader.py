"""Where presets meet the general reader: which of them a source may use, and what their results become."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from turnmill.config import Source
from turnmill.core.blocks import Role
from turnmill.core.errors import UsageError
from turnmill.reading import names
from turnmill.reading.formats.batches import Batch, Format, ValueBatch
from turnmill.reading.formats.columnar import is_arrow_side_file
from turnmill.reading.formats.shard_file import ShardFile
from turnmill.reading.layouts.building import Conversation, LoggedCall
from turnmill.reading.layouts.checks import checked
from turnmill.reading.layouts.flags import MASKING, Effect, effects_in, flag_text, label_effects, rating_in
from turnmill.reading.layouts.layout import Layout, role_key
from turnmill.reading.layouts.messages import refuse_attachment, turns_of
from turnmill.reading.layouts.turns import turns_of_messages
from turnmill.reading.messages.tool_calls import tools_in
from turnmill.reading.names import plain_name
from turnmill.reading.presets import (
    PARLAI,
    PRESETS,
    FilePreset,
    Found,
    Object,
    RecordPreset,
    Request,
    preset_of_file,
    preset_of_records,
)
from turnmill.reading.problems import AmbiguityError, LeftOut, MismatchError, Reason, RecordError
from turnmill.reading.shards import Span
from turnmill.reading.values import as_key, at, path_of, path_to

_RECORDS_AT_ONCE = 256


class _Results(list[Any]):
    """A record that its file's preset has read already."""


class PresetFile(Format):
    def __init__(self, file: ShardFile, preset: FilePreset) -> None:
        self._file, self.preset, self.name = file, preset, preset.title

    def batches(self, span: Span) -> Iterator[Batch]:
        records = ((line, _listed(found)) for line, found in self.preset.read(self._file))
        while some := list(islice(records, _RECORDS_AT_ONCE)):
            yield ValueBatch.numbered(span.shard, some)


def is_open_to_presets(source: Source) -> bool:
    """A config that says how to read the records is followed."""
    named = source.fields.model_copy(update={"id": None, "records": None, "label": None}).names()
    return source.preset is None and source.layout == "auto" and not (named or source.delimiter)


def file_preset(file: ShardFile, source: Source) -> FilePreset | None:
    if isinstance(named := PRESETS.get(source.preset or ""), FilePreset):
        return named
    if source.preset or source.reader or source.pubsub or source.delimiter or source.fields.id is not None:
        return None
    if is_open_to_presets(source):
        return preset_of_file(file)
    # ParlAI text has no fields of its own, so these are what a config can say of it.
    may_be_parlai = source.layout == "turns" and {*source.fields.names()} <= {"messages", "role", "content"}
    with suppress(AmbiguityError):  # which that setting settles
        may_be_parlai = may_be_parlai and PARLAI.fits(file)
    return PARLAI if may_be_parlai else None


def is_of_whole_file(layout: Layout) -> bool:
    return isinstance(PRESETS.get(layout.preset or ""), FilePreset)


def gives_calls(layout: Layout) -> bool:
    return getattr(PRESETS.get(layout.preset or ""), "gives", None) == "calls"


def record_preset(records: Sequence[Any], source: Source) -> RecordPreset | None:
    return preset_of_records(records) if is_open_to_presets(source) else None


def is_side_file(name: str, layouts: Sequence[Layout]) -> bool:
    """Whether a file belongs to an export, but holds none of its conversations."""
    patterns = (PRESETS[each.preset].side_files for each in layouts if each.preset)
    return is_arrow_side_file(name) or any(each and re.search(each, name) for each in patterns)


def layout_of_preset(name: str, blank: Layout) -> Layout:
    """The layout of what the preset gives."""
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. The presets are: {', '.join(PRESETS)}, and none.")
    layout = replace(blank, preset=name, speaker=("speaker",), text=("content",), order=())
    if PRESETS[name].gives == "rows":
        return replace(layout, name="rows", id=(("id",),), order=(("order",),))
    return replace(layout, id=tuple(map(path_of, blank.source.fields.id or ())) or None)


def read_by_preset(record: Any, layout: Layout) -> list[Conversation | LeftOut]:
    preset = PRESETS[layout.preset or ""]
    if isinstance(record, _Results):
        found = _all_converted(record, None, layout)
        return [LeftOut.SKIPPED if _is_skipped(each, layout) else each for each in found]
    if not (
        isinstance(preset, RecordPreset)
        and isinstance(record, dict)
        and (layout.source.preset or _is_event(record) or preset.fits(Object(record)))
    ):
        raise MismatchError(Reason.OTHER_FIELDS, f"it is not from {preset.title}")
    if LeftOut.SKIPPED in (effects := _flagged(record, layout)):
        return [LeftOut.SKIPPED]
    ignored = dict.fromkeys(filter(layout.ignores, preset.ignorable))
    results = [*preset.read(Object(record | ignored))]
    if any(isinstance(each, Request) for each in results):
        refuse_attachment(record, layout.record_extras(record))
        effects = _flagged(record, layout.as_pair)
    found = _all_converted(results, record, layout)
    reasons = [each for each in effects if isinstance(each, LeftOut) and each not in found]
    masking = [each for each in reasons if each in MASKING]
    for turn in (turn for each in found if isinstance(each, Conversation) for turn in each.turns[-1:]):
        turn.masked, turn.rating = turn.masked or bool(masking), max(turn.rating, rating_in(effects))
        turn.left_out = LeftOut.BAD if LeftOut.BAD in effects else next(iter(masking), turn.left_out)
    return found


def _is_skipped(found: Conversation | LeftOut, layout: Layout) -> bool:
    """Whether `skip` names a value among the fields of a whole session."""
    session = found.record if isinstance(found, Conversation) else None
    held = ((at(session, path_to(name, [session])), given) for name, given in layout.source.skip.items())
    return any(value is not None and flag_text(value) == flag_text(given) for value, given in held)


def _flagged(record: dict[str, Any], layout: Layout) -> list[Effect]:
    """What the record's own fields say: to skip it, or how to treat its last reply."""
    effects, label = [*effects_in(record, layout, is_message=False)], layout.source.fields.label
    return effects + label_effects(at(record, path_to(label, [record]))) if label else effects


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


def _all_converted(results: list[Any], record: Any, layout: Layout) -> list[Conversation | LeftOut]:
    found, request = [], None
    for each in results:
        if isinstance(each, Request):
            request = each
        else:
            found.append(_converted(each, record, layout, request))
    return found


def _converted(
    found: Any, record: Any, layout: Layout, request: Request | None = None
) -> Conversation | LeftOut:
    if isinstance(found, LeftOut):
        return found
    record = found.get("record", record)
    row = {key: value for key, value in found.items() if key != "record"} if layout.name == "rows" else None
    if row and (named := layout.source.fields.id):
        row["id"] = "/".join(as_key(at(record, path_to(name, [record]))) or "" for name in named)
    turns = turns_of(row, layout) if row else turns_of_messages(found["messages"], layout)
    resent = {*map(id, request.resent)} if request else ()
    turns = checked(turns, layout)
    for turn in turns:
        message, turn.message = turn.message, row or record
        # Where a message has both, its speaker only tells people of one role apart.
        has_both = "speaker" in message and "role" in message
        if has_both and role_key(turn.speaker or "") not in layout.roles.given:
            turn.role = names.ROLES.get(message["role"], turn.role)
        if id(message) in resent and turn.role == Role.ASSISTANT:
            turn.is_resent, turn.masked = True, turn.masked or not layout.trains_on_history
    tools = tools_in(found["tools"]) if found.get("tools") else None
    call = LoggedCall(request.id, request.session) if request else None
    return Conversation(
        turns, family=found.get("family"), tools=tools, id=found.get("id"), record=record, call=call
    )
