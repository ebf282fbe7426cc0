"""Finding what ties messages together: an id and an order, replies, or a parent."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa

from turnmill.config import Source
from turnmill.reading import names
from turnmill.reading.detection.messages import has_speaker, known_texts, message_fields
from turnmill.reading.detection.sample import Sample, is_prose, is_scalar
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.order import parse_order, shows_day_first
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError
from turnmill.reading.values import Path, as_key, at, dotted

_SAMPLE_NODES = 400


def look_like_rows(sample: Sample, source: Source) -> bool:
    fields = source.fields
    if sample.kind is not dict or not (known_texts(sample, fields) or fields.speaker or fields.order):
        return False
    is_grouped = fields.id == () or any(map(sample.repeats, conversation_ids(sample)))
    return has_speaker(sample, fields) or is_grouped or bool(fields.order or fields.speaker)


def conversation_ids(sample: Sample) -> list[Path]:
    return sample.filled(names.CONVERSATION_ID, lambda value: is_scalar(value) and not is_prose(value))


def rows_layout(sample: Sample, source: Source) -> Layout:
    message = message_fields(sample, source.fields, "rows")
    return Layout(
        "rows", source, id=_row_id(sample, source), order=_order(sample, source), **message._asdict()
    )


def _row_id(sample: Sample, source: Source) -> tuple[Path, ...]:
    if source.fields.id is not None:
        return tuple(sample.require(name, "id", "rows") for name in source.fields.id)
    found = conversation_ids(sample) or sample.named(names.CONVERSATION_ID, is_scalar)[:1]
    # A plain `id` is as often the utterance's own.
    found = found or [path for path in sample.filled(names.RECORD_ID, is_scalar) if sample.repeats(path)]
    if not found:
        raise AmbiguityError(
            f"has one utterance a row, but no column that is known to name its conversation. The columns are: "
            f"{sample.listing()}. Name one or more in `fields.id`, or set `id: []` if the file is one conversation."
        )
    if len(found) > 1 and plain_name(found[0][0]) != names.CONVERSATION_ID[0]:
        groupings = [{as_key(at(record, path)) for record in sample.records} for path in found]
        if len({len(each) for each in groupings}) > 1:
            listed = " and ".join(repr(dotted(path)) for path in found)
            raise AmbiguityError(
                f"has rows that {listed} group differently. Name one or more in `fields.id`."
            )
    return (found[0],)


def _order(sample: Sample, source: Source) -> tuple[Path, ...]:
    if source.fields.order is not None:
        return (
            _with_date(sample, sample.require(source.fields.order, "order", "rows"))
            if source.fields.order
            else ()
        )
    # A turn's id may be a random string, and `order` may be a customer's.
    positions = [path for path in sample.filled(names.POSITION, is_scalar) if _counts_up(sample, path)]
    # A date alone would make two equal utterances on one day a repeated row.
    times = sample.filled(names.TIME, is_scalar)
    times += [
        path for path in sample.filled(names.DATE) if sample.mostly(path, lambda value: ":" in str(value))
    ]
    times = [path for path in times if not _is_constant_in_conversations(sample, path, source)]
    return (positions[0],) if positions else _with_date(sample, times[0]) if times else ()


def _counts_up(sample: Sample, path: Path) -> bool:
    texts = pa.array([as_key(value) for value in sample.values(path)], pa.string())
    is_numeric = parse_order(texts, day_first=True).is_read.mean() > 0.5
    return bool(is_numeric) and (
        plain_name(path[0]) != "order" or min(map(len, texts.drop_null().to_pylist())) < 3
    )


def _is_constant_in_conversations(sample: Sample, path: Path, source: Source) -> bool:
    """As a ticket's `created_at` is, when it is copied to each of its rows."""
    if plain_name(path[0]) in ("timestamp", "ts"):
        return False
    ids = _row_id(sample, source)
    keys = [tuple(as_key(at(record, each)) for each in ids) for record in sample.records]
    timed = {(key, as_key(at(record, path))) for key, record in zip(keys, sample.records, strict=True)}
    return len(timed) == len(set(keys)) and len(keys) - len(timed) >= 10


def _with_date(sample: Sample, time: Path) -> tuple[Path, ...]:
    """A time of day goes with the date in another column."""
    is_clock = sample.mostly(time, lambda value: ":" in str(value)[:3])
    dates = [path for path in sample.filled(names.DATE[:1], is_scalar) if path != time]
    return (dates[0], time) if is_clock and dates else (time,)


def day_comes_first(order_texts: pa.Array) -> bool | None:
    shown = shows_day_first(order_texts)
    if len(shown) > 1:
        raise AmbiguityError(
            "has some dates with the day first and some with the month first. Mend them, or set the source's "
            "`dates` to day_first or month_first, which rejects the others."
        )
    return next(iter(shown), None)


def nested_tree_layout(sample: Sample, source: Source) -> Layout | None:
    roots = [sample.require(source.fields.turns, "turns")] if source.fields.turns else [(), *sample.fields]
    for path in sample.fields:
        if not path or plain_name(path[-1]) not in names.REPLIES or path[:-1] not in roots:
            continue
        nodes = [node for node in sample.values(path[:-1]) if isinstance(node, dict)]
        replies = [reply for found in sample.values(path) if isinstance(found, list) for reply in found]
        are_messages = bool(known_texts(Sample(replies[:_SAMPLE_NODES]), source.fields))
        is_bare = not sample.values(path) and any(node.get(path[-1]) == [] for node in nodes)
        if (are_messages or is_bare) and known_texts(Sample(nodes), source.fields):
            message = message_fields(Sample([*nodes, *replies][:_SAMPLE_NODES]), source.fields, "messages")
            return Layout("tree", source, turns=path[:-1], replies=path[-1:], **message._asdict())
    return None


def linked_tree_layout(sample: Sample, source: Source) -> Layout | None:
    fields = source.fields
    parent = (
        sample.require(fields.parent, "parent")
        if fields.parent
        else next(iter(sample.named(names.PARENT, is_scalar)), None)
    )
    is_forced = bool(fields.parent) or source.layout == "tree"
    if parent is None or not (is_forced or (known_texts(sample, fields) and not fields.order)):
        return None
    given = [sample.require(name, "id") for name in fields.id or ()]
    message_id = _message_id(sample, parent, given)
    ids = [path for path in given if path != message_id] or conversation_ids(sample)[:1]
    if message_id is None and is_forced:
        raise AmbiguityError(
            f"has no field that {dotted(parent)!r} points to, among: {sample.listing()}. Name it in `fields.id`."
        )
    if message_id is None or not (is_forced or _form_trees(sample, parent, ids)):
        return None
    layout = Layout("tree", source, id=tuple(ids), parent=parent, message_id=message_id)
    return replace(layout, **message_fields(sample, fields, "rows")._asdict())


def _message_id(sample: Sample, parent: Path, given: list[Path]) -> Path | None:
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
