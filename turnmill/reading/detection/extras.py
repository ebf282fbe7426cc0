"""The parts of a layout that stand beside a record's words."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from turnmill.reading import names
from turnmill.reading.detection.rows import conversation_ids, dates_in
from turnmill.reading.detection.sample import Sample
from turnmill.reading.layouts.flags import ERROR, flag_text, is_bad
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.names import plain_name
from turnmill.reading.presets.spellings.trl import is_trl
from turnmill.reading.problems import AmbiguityError, setting
from turnmill.reading.values import NO_FIELD, at, is_prose, path_of

_YES_OR_NO = ("", "1", "true", "0", "-1", "false")
_FAILURES_BY_CHANCE = 4


def completed(layout: Layout, sample: Sample, later: Iterable[Any]) -> Layout:
    """`later` are further records, for what only few of them show."""
    source, fields = layout.source, layout.source.fields
    listed = Sample(
        [item for items in sample.values(layout.turns) if isinstance(items, list) for item in items[:9]]
    )
    parts: dict[str, Any] = {
        # It may first appear in a later record.
        part: sample.find(name) or listed.find(name) or path_of(name)
        for part in ("person", "message_id", "system", "opening", "reasoning")
        if (name := getattr(fields, part))
    }
    if fields.label is not None:
        parts["label"] = sample.require(fields.label, "label") if fields.label else NO_FIELD
    if fields.speaker == "":
        parts["speaker"] = NO_FIELD
    if fields.order == ():
        parts["order"] = ()
    if layout.name != "rows" and not layout.is_linked:
        given = [sample.find(name) or path_of(name) for name in fields.id or ()]
        weak = [
            path for path in conversation_ids(sample)[:1] if plain_name(path[0]) not in names.CONVERSATION_ID
        ]
        parts["id"] = tuple(given or layout.id or weak * (weak != [layout.text])) or None
    layout = replace(layout, **parts)
    _refuse_errors_everywhere(layout, sample)
    if layout.name == "rows" and layout.order:
        return replace(layout, dates=dates_in(layout, sample, later))
    labels = [] if source.fields.label or not layout.ends_in_a_reply else sample.filled(("label",))
    return replace(layout, ignore=tuple(key for (key,) in labels if _has_classes(layout, sample, key, later)))


def _refuse_errors_everywhere(layout: Layout, sample: Sample) -> None:
    """An error marks a failed call. But in data about mending code, it is what each prompt is about."""
    keys = layout.record_extras(path[0] for path in sample.fields if len(path) == 1).get("flag", ())
    for key in keys if layout.ends_in_a_reply else ():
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
