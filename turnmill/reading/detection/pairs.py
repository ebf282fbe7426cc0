"""Finding the two sides of a pair, or a bare statement."""

from dataclasses import replace

from turnmill.reading import names
from turnmill.reading.detection.messages import with_message_fields
from turnmill.reading.detection.rows import conversation_ids, with_id_and_order
from turnmill.reading.detection.sample import Sample, choices, is_string, only, paths_to_prose
from turnmill.reading.detection.turns import are_speaker_pairs, turn_list
from turnmill.reading.layouts.layout import Layout
from turnmill.reading.layouts.pairs import are_messages
from turnmill.reading.messages.chat_templates import looks_rendered, rendered_pair
from turnmill.reading.messages.ubuntu import NEXT_UTTERANCE, is_separated
from turnmill.reading.names import plain_name
from turnmill.reading.problems import AmbiguityError, setting
from turnmill.reading.values import Path, at, dotted, is_prose, spelled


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
    reply = only(sample.distinct(replies), "field that could be the reply", "continuation") or ()
    _refuse_unusable_sides(sample, context[0], reply)
    layout = Layout("pairs", sample.source, context=tuple(context), continuation=reply)
    turns = turn_list(sample, context[0])
    if turns and turns.has_speakers and turns.items.kind is dict:
        layout = with_message_fields(layout, turns.items, "turns")
    refuse_objects(sample, context[0], reply)
    return layout


def refuse_objects(sample: Sample, context: Path, reply: Path) -> None:
    """For a side that is an object of no known shape, every record would be rejected."""
    for part, path in (("context", context), ("continuation", reply)):
        found = [value for value in sample.values(path) if isinstance(value, dict)]
        has_parts = any("parts" in each or "type" in each for each in found)
        is_known = has_parts or (part != "context" and any(map(are_messages, found)))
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
    options = [] if sample.given.continuation else sample.filled(names.CHOICES)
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
