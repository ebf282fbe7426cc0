"""Finding what joins messages into conversations: an id and an order, or the links of a tree."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.config.source import Dates
from turnmill.core.arrays import Ints
from turnmill.reading import names
from turnmill.reading.detection.sample import (
    Sample,
    choices,
    has_speaker,
    is_scalar,
    known_texts,
    usual_texts,
    with_message_fields,
)
from turnmill.reading.layouts import order
from turnmill.reading.layouts.checks import in_field
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.rows import filled_down
from turnmill.reading.names import Use, plain_name, use_of
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import Path, as_key, at, dotted, is_prose

_ROWS_AT_ONCE = 4096
_SAMPLE_NODES = 400
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")


def look_like_rows(sample: Sample) -> bool:
    given = sample.given
    if sample.kind is not dict or not (known_texts(sample) or given.speaker or given.order):
        return False
    is_grouped = given.id == () or any(map(sample.repeats, conversation_ids(sample)))
    return has_speaker(sample) or is_grouped or bool(given.order or given.speaker)


def conversation_ids(sample: Sample) -> list[Path]:
    texts = usual_texts(sample)[:1]
    weak = sample.filled(names.WEAK_CONVERSATION_ID, lambda value: is_scalar(value) and not is_prose(value))
    return sample.filled(names.CONVERSATION_ID, is_scalar) + [path for path in weak if path not in texts]


def rows_layout(sample: Sample) -> Layout:
    return with_id_and_order(with_message_fields(Layout("rows", sample.source), sample, "rows"), sample)


def with_id_and_order(layout: Layout, sample: Sample) -> Layout:
    layout = replace(layout, id=_row_id(sample))
    path = next(iter(layout.id or ()), ())
    keys = [as_key(at(row, path)) for row in sample.records]
    # A spreadsheet's merged cells are saved with their value in the first row only.
    is_merged = path and keys[0] and 3 * keys.count(None) > len(keys) and not sample.repeats(path)
    layout = replace(layout, fill_down=layout.source.fill_down or bool(is_merged and not layout.continuation))
    return replace(layout, order=_order(sample, layout))


def copied_columns(layout: Layout, sample: Sample) -> tuple[str, ...]:
    """The columns of text that all rows of a conversation repeat. They describe it, and nobody said them."""
    extras, owners = layout.message_extras(key for (key,) in sample.top()), _owners(sample, layout).tolist()
    parts = (*extras.get("system", ()), *extras.get("tools", ()))
    copied = []
    for key in (key for key in extras.get("open", ()) if use_of(key) == Use.UNKNOWN and key not in parts):
        cells = {(owner, as_key(row.get(key))) for owner, row in zip(owners, sample.records, strict=True)}
        if len(cells) == len({*owners}) < len(owners):
            copied += [key] * any(any(in_field((key,), cell, layout)) for _, cell in cells)
    return tuple(copied)


def refuse_contrary_order(sample: Sample, layout: Layout) -> None:
    """Refuses rows that go against the order that was decided on. An export may list the newest first."""
    if layout.given.order is not None or layout.preset or sample.kind is not dict:
        return
    places, owners = np.arange(len(sample.records)), _owners(sample, layout)
    others = [_with_date(sample, time) for time in sample.filled(names.SENT, is_scalar)]
    if not layout.order:
        others += [(path,) for path in sample.filled(names.WEAK_ORDER, is_scalar)]
    elif (name := plain_name(layout.order[0][0])) not in names.POSITION or name.startswith("turn"):
        return
    else:
        places = _parsed(sample, layout.order).whole
    for time in others:
        times = _parsed(sample, time)
        rows = np.lexsort((times.whole, places, owners))
        rows = rows[(times.is_read & ~order.may_pass_midnight(_hours(sample, time), owners))[rows]]
        steps = np.diff(times.whole[rows])[np.diff(owners[rows]) == 0]
        if 10 * np.count_nonzero(steps < 0) > len(steps):
            other = choices("order", layout.order) if layout.order else "`fields.order: []`"
            raise AmbiguityError(
                f"has rows that go against the order of {dotted(time[-1])!r}. Set "
                f"{choices('order', time[-1:])} to sort them by it, or {other} to leave them as they are."
            )


def dates_in(layout: Layout, sample: Sample, later: Iterable[Any]) -> Dates | None:
    """Whether dates have the day or the month first. It may take many rows to find a day above 12."""
    texts = _texts(sample, layout.order or ()).drop_null()
    # Minutes and seconds look like a time of day, until they pass 24.
    times = texts.filter(order.parse_order(texts, day_first=True).is_read)
    if len(times) and not np.isnan(order.hours_of(times)).any():
        return "time_of_day"
    if layout.source.dates or not any(re.match(order.YEAR_LAST, text) for text in texts.to_pylist()):
        return layout.source.dates
    rows = chain(sample.records, later)
    while some := [order.order_text(row, layout.order or ()) for row in islice(rows, _ROWS_AT_ONCE)]:
        texts = pa.concat_arrays([texts, pa.array(some, pa.string())])
        if len(shown := order.shows_day_first(texts[-len(some) :])) > 1:
            raise AmbiguityError(
                "has some dates with the day first and some with the month first. Mend them, or set "
                "`dates: day_first` or `dates: month_first`, which rejects the others."
            )
        if shown:
            return "day_first" if shown.pop() else "month_first"
    order.refuse_ambiguous_dates(texts)
    return None


def _row_id(sample: Sample) -> tuple[Path, ...]:
    if sample.given.id is not None:
        return sample.require_all("id", "rows")
    found = conversation_ids(sample) or sample.named(names.CONVERSATION_ID, is_scalar)[:1]
    # A plain `id` is as often the utterance's own.
    found = found or [path for path in sample.filled(names.RECORD_ID, is_scalar) if sample.repeats(path)]
    if not found:
        raise AmbiguityError(
            "has one utterance a row, but no column that is known to name its conversation. The columns "
            f"are: {sample.listing()}. Name one or more in `fields.id`, or set `fields.id: []` if the "
            "file is one conversation."
        )
    if len(found) > 1 and plain_name(found[0][0]) != names.CONVERSATION_ID[0]:
        groupings = [{as_key(at(record, path)) for record in sample.records} for path in found]
        if len({len(each) for each in groupings}) > 1:
            raise AmbiguityError(f"has rows that several ids group differently. Set {choices('id', found)}.")
    return (found[0],)


def _order(sample: Sample, layout: Layout) -> tuple[Path, ...] | None:
    """The fields that order the rows, or None where no field could."""
    if layout.given.order is not None:
        paths = sample.require_all("order", "rows")
        return _with_date(sample, *paths) if len(paths) == 1 else paths
    # A turn's id may be a random string, and `order` may be a customer's.
    for path in sample.filled(names.POSITION, is_scalar):
        found = _parsed(sample, (path,))
        is_read = 2 * np.count_nonzero(found.is_read) > len(sample.values(path))
        if is_read and (plain_name(path[0]) != "order" or found.whole[found.is_read].min() < 100):
            return (path,)
    # A date alone would make two equal utterances on one day a repeated row.
    times = sample.filled(names.TIME, is_scalar) + sample.filled(names.DATE, lambda value: ":" in str(value))
    owners = _owners(sample, layout)
    for path in times:
        # A ticket's `created_at` may be copied to each of its rows.
        distinct = len({*zip(owners.tolist(), _texts(sample, (path,)).to_pylist(), strict=True)})
        is_copied = distinct == owners.max() + 1 <= len(owners) - 10
        if not is_copied or plain_name(path[0]) in ("timestamp", "ts"):
            time = _with_date(sample, path)
            return () if order.only_midnight_goes_back(_hours(sample, time), owners) else time
    return () if sample.filled(names.IN_MESSAGE["order"]) else None


def _owners(sample: Sample, layout: Layout) -> Ints:
    rows = filled_down(sample.records, layout) if layout.fill_down else sample.records
    keys = [repr([as_key(at(row, path)) for path in layout.id or ()]) for row in rows]
    return np.unique(keys, return_inverse=True)[1]


def _texts(sample: Sample, paths: tuple[Path, ...]) -> pa.Array:
    return pa.array([order.order_text(row, paths) for row in sample.records], pa.string())


def _hours(sample: Sample, paths: tuple[Path, ...]) -> order.Hours:
    return order.hours_of(_texts(sample, paths))


def _parsed(sample: Sample, paths: tuple[Path, ...]) -> order.Order:
    texts = _texts(sample, paths)
    return order.parse_order(texts, day_first=False not in order.shows_day_first(texts))


def _with_date(sample: Sample, time: Path) -> tuple[Path, ...]:
    """A time of day goes with the date in another column."""
    is_clock = sample.mostly(time, lambda value: ":" in str(value)[:3])
    # A `day` may be a weekday.
    days = sample.filled(names.DATE[1:], lambda value: bool(_DATE.match(str(value))))
    dates = [path for path in [*sample.filled(names.DATE[:1], is_scalar), *days] if path != time]
    return (dates[0], time) if is_clock and dates else (time,)


def nested_tree_layout(sample: Sample) -> Layout | None:
    roots = [sample.require("turns")] if sample.given.turns else [(), *sample.fields]
    known = [plain_name(sample.given.replies)] if sample.given.replies else names.REPLIES
    for path in sample.fields:
        if not path or plain_name(path[-1]) not in known or path[:-1] not in roots:
            continue
        nodes = [node for node in sample.values(path[:-1]) if isinstance(node, dict)]
        replies = [reply for found in sample.values(path) if isinstance(found, list) for reply in found]
        are_messages = bool(known_texts(sample.of(replies[:_SAMPLE_NODES])))
        is_bare = not sample.values(path) and any(node.get(path[-1]) == [] for node in nodes)
        if (are_messages or is_bare) and known_texts(sample.of(nodes)):
            layout = Layout("tree", sample.source, turns=path[:-1], replies=path[-1:])
            return with_message_fields(layout, sample.of([*nodes, *replies][:_SAMPLE_NODES]), "messages")
    return None


def linked_tree_layout(sample: Sample) -> Layout | None:
    fields, usual = sample.given, next(iter(sample.named(names.PARENT, is_scalar)), None)
    parent = sample.require("parent") if fields.parent else usual
    is_forced = bool(fields.parent) or sample.source.layout == "tree"
    if parent is None or not (is_forced or (known_texts(sample) and not fields.order)):
        return None
    given = sample.require_all("id")
    message_id = sample.find(fields.message_id) or _message_id(sample, parent, given)
    ids = [path for path in given if path != message_id] or conversation_ids(sample)[:1]
    if message_id is None and is_forced:
        raise AmbiguityError(
            f"has no field that {dotted(parent)!r} points to, among: {sample.listing()}. "
            "Name it in `fields.message_id`."
        )
    if message_id is None or not (is_forced or _form_trees(sample, parent, ids)):
        return None
    layout = Layout("tree", sample.source, id=tuple(ids) or None, parent=parent, message_id=message_id)
    return with_message_fields(layout, sample, "rows")


def _message_id(sample: Sample, parent: Path, given: tuple[Path, ...]) -> Path | None:
    """The field whose values the parents have."""
    parents = {as_key(value) for value in sample.values(parent)}
    named = [*given[-1:], *sample.filled(names.MESSAGE_ID, is_scalar)]
    others = [path for path in sample.fields if len(path) == 1 and not sample.repeats(path)]
    hits = {
        path: len(parents.intersection(map(as_key, sample.values(path))))
        for path in [*named, *others]
        if path != parent and plain_name(path[-1]) not in names.CONVERSATION_ID
    }
    best = max(hits, key=hits.__getitem__, default=None)
    return best if best in named or (best and hits[best]) else None


def _form_trees(sample: Sample, parent: Path, ids: list[Path]) -> bool:
    """In a chat where only some messages quote another, the links are not the conversation."""
    roots = [record for record in sample.records if as_key(at(record, parent)) is None]
    if not ids:
        return 3 * len(roots) <= 2 * len(sample.records)
    per_conversation = Counter(tuple(as_key(at(root, path)) for path in ids) for root in roots)
    return bool(sample.values(parent)) and max(per_conversation.values(), default=0) <= 1
