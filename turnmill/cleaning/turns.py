"""Making turns of utterances: trimming them, and merging those that one speaker says in a row.

Tool calls stay apart and results stay as they were logged, since the formats differ on them.
"""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.core.arrays import (
    Flags,
    Ints,
    changed_where,
    changes,
    offsets_of,
    run_offsets,
    run_sums,
    string_offsets,
    values,
    whole,
)
from turnmill.core.blocks import (
    FIELD_PREFIX,
    IS_AS_MASKED,
    RATING,
    Conversations,
    Kind,
    Rating,
    Role,
    Turns,
    label_codes,
    logged_ratings,
    with_columns,
)
from turnmill.core.ledger import Count, Ledger
from turnmill.core.marks import with_marks
from turnmill.core.strings import WHITE_SPACE, trim
from turnmill.reading.messages.tool_calls import decoded_arguments
from turnmill.reading.reply_keys import with_merged_keys, with_read_keys
from turnmill.reading.values import as_json


def merge_speaker_turns(block: Conversations) -> Turns:
    """Trim each utterance, drop the empty ones, and join each run by one speaker with spaces."""
    if isinstance(block, Turns):
        return block
    found = (name for name in block.fields if block.turns[FIELD_PREFIX + name].null_count < len(block.turns))
    block = replace(block, ledger=block.ledger + Ledger(found_fields=tuple(found)))
    return _merge(with_read_keys(block), is_counted=False)


def merge_again(block: Turns) -> Turns:
    """Trim and merge turns that were counted already, after something has changed them."""
    return _merge(block, is_counted=True)


def _merge(block: Conversations, is_counted: bool) -> Turns:
    spoken = trim_turns(block)
    opens = ~continues_turn(spoken)
    # What an earlier commit read was counted then.
    new = ~spoken.per_turn("committed")
    empty = block.turns.num_rows - spoken.turns.num_rows
    utterances = empty + np.count_nonzero(new)
    counts = {
        Count.UTTERANCES: 0 if is_counted else utterances,
        Count.EMPTY_UTTERANCES: empty,
        Count.MERGED: np.count_nonzero(new & ~opens),
        Count.TURNS: np.count_nonzero(new & opens) - (utterances if is_counted else 0),
    }
    merged = join_turns(spoken, opens)
    return Turns(merged.conversations, merged.turns, **block.about(ledger=block.ledger.plus(counts)))


def trim_turns(block: Conversations) -> Conversations:
    """Trim the turns and drop the empty ones, except for tool results. Decode the arguments of calls."""
    block, is_result = with_decoded_arguments(block), block.per_turn("role") == Role.TOOL
    turns = trim_columns(block.turns)
    if is_result.any():
        turns = with_columns(
            turns, text=pc.if_else(is_result, whole(block.turns["text"]), whole(turns["text"]))
        )
    block = replace(block, turns=turns)
    stays = is_result | is_said(block.turns)
    return block if stays.all() else keep_turns(block, stays)


def trim_columns(turns: pa.Table) -> pa.Table:
    reasoning = whole(turns["reasoning"])
    if reasoning.null_count < len(reasoning):
        reasoning = _null_if_empty(trim(reasoning))
    return with_columns(turns, text=trim(whole(turns["text"])), reasoning=reasoning)


def is_said(turns: pa.Table) -> Flags:
    """The trimmed turns that have text, reasoning or a call."""
    has_text = np.diff(string_offsets(whole(turns["text"]))) > 0
    said: Flags = has_text | values(turns["reasoning"].is_valid()) | values(turns["calls"].is_valid())
    return said


def with_decoded_arguments(block: Conversations) -> Conversations:
    """Readers do not decode them, since `remove` knows a conversation by its calls as they were read."""
    calls = whole(block.turns["calls"])
    if calls.null_count == len(calls):
        return block
    has_text = values(pc.match_substring(calls, '"arguments":"').fill_null(False))
    if (decoded := changed_where(calls, has_text, _decoded_calls)).equals(calls):
        return block
    return replace(with_marks(block), turns=with_columns(block.turns, calls=decoded))


def _decoded_calls(calls: pa.Array) -> pa.Array:
    lists = map(msgspec.json.decode, calls.to_pylist())
    decoded = (
        [call | {"arguments": decoded_arguments(call["arguments"])} for call in each] for each in lists
    )
    return pa.array(map(as_json, decoded), pa.string())


def keep_turns(block: Conversations, chosen: Flags) -> Conversations:
    return _with_turns(block, block.turns.filter(chosen), chosen)


def continues_turn(block: Conversations) -> Flags:
    """The utterances that merge into the one before."""
    speaker, name = _folded(block.turns["speaker"]), _folded(block.turns["name"])
    mergeable = (
        (speaker >= 0)
        & (block.per_turn("role") != Role.TOOL)
        & values(block.turns["calls"].is_null())
        & (block.per_conversation("kind") == Kind.DIALOGUE)[block.owner]
    )
    continues: Flags = mergeable & ~changes(block.owner, speaker, name, _flags(block), mergeable)
    return continues


def continues_reply(block: Conversations) -> Flags:
    """The turns that chat format joins to the one before: the assistant's, of one name and one flag."""
    is_reply = block.per_turn("role") == Role.ASSISTANT
    keys = (block.owner, is_reply, _folded(block.turns["name"]), _flags(block))
    continues: Flags = is_reply & ~changes(*keys)
    return continues


def join_turns(block: Conversations, opens: Flags) -> Conversations:
    """The block with one turn for each run that begins where `opens` is true."""
    block = with_merged_keys(block, opens)
    return block if opens.all() else _with_turns(block, _joined(block.turns, opens), opens)


def _flags(block: Conversations) -> Ints:
    """A number for each utterance, which differs where one is to be trained on and another is not."""
    ratings = logged_ratings(block.turns)
    flags: Ints = np.where(block.per_turn("masked"), -1, ratings * (ratings != Rating.GOOD))
    return flags


def _folded(column: pa.ChunkedArray) -> Ints:
    """A number for each label, equal where they are equal trimmed and without case; -1 for none."""
    codes, names = label_codes(column)
    numbers = {"": -1}
    folded = [numbers.setdefault((name or "").strip(WHITE_SPACE).casefold(), len(numbers)) for name in names]
    return np.array([*folded, -1])[codes]


def _joined(turns: pa.Table, opens: Flags) -> pa.Table:
    """One turn for each run, which takes what it does not join from its first utterance."""
    offsets = run_offsets(opens)
    if RATING in turns.column_names:  # a good rating of any part is one of the whole
        ratings = np.maximum.reduceat(logged_ratings(turns), offsets[:-1])
        turns = with_columns(turns, **{RATING: np.repeat(ratings, np.diff(offsets))})
    if IS_AS_MASKED in turns.column_names:
        is_alone = opens & np.append(opens[1:], True)
        turns = with_columns(turns, **{IS_AS_MASKED: values(turns[IS_AS_MASKED].fill_null(False)) & is_alone})
    rest = turns.drop_columns(["text", "reasoning", "calls", "committed"])
    return with_columns(
        pa.table({name: _filtered(whole(rest[name]), opens) for name in rest.column_names}),
        text=_join_runs(whole(turns["text"]), offsets),
        reasoning=_null_if_empty(_join_runs(whole(turns["reasoning"]), offsets)),
        calls=_join_calls(whole(turns["calls"]), opens),
        # A turn that has grown since the last commit is a new turn.
        committed=whole(turns["committed"]).take(offsets[1:] - 1),
    ).select(turns.column_names)


def _filtered(column: pa.Array, chosen: Flags) -> pa.Array:
    # Most optional columns are all null, and a slice of those costs nothing.
    return column[: np.count_nonzero(chosen)] if column.null_count == len(column) else column.filter(chosen)


def _join_calls(calls: pa.Array, opens: Flags) -> pa.Array:
    if calls.null_count == len(calls):
        return _filtered(calls, opens)
    listed = _null_if_empty(_join_runs(pc.utf8_slice_codeunits(calls, 1, -1), run_offsets(opens), ","))
    return pc.binary_join_element_wise("[", listed, "]", "")


def _join_runs(strings: pa.Array, offsets: Ints, separator: str = " ") -> pa.Array:
    if strings.null_count == len(strings):
        return strings[: len(offsets) - 1]
    present = np.diff(string_offsets(strings)) > 0
    if not present.all():
        strings, offsets = strings.filter(present), offsets_of(present)[offsets]
    return pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), strings), separator)


def _null_if_empty(strings: pa.Array) -> pa.Array:
    if strings.null_count == len(strings):
        return strings
    return pc.if_else(pc.equal(strings, ""), None, strings)


def _with_turns(block: Conversations, turns: pa.Table, remaining: Flags) -> Conversations:
    sizes = run_sums(remaining, block.offsets).astype(np.int32)
    return replace(block, conversations=with_columns(block.conversations, size=sizes), turns=turns)


def turn_texts(turns: pa.Table) -> pa.Array:
    """Each turn in text format: its reasoning, its text, and a line of JSON for each tool call."""
    text, reasoning, calls = (whole(turns[name]) for name in ("text", "reasoning", "calls"))
    if reasoning.null_count == calls.null_count == len(text):
        return text
    lines = pa.array([each and _call_lines(each) for each in calls.to_pylist()], pa.string())
    # Joining skips nulls, and needs one part that is not.
    said = pc.if_else(pc.and_(pc.equal(text, ""), pc.or_(reasoning.is_valid(), calls.is_valid())), None, text)
    return pc.binary_join_element_wise(reasoning, said, lines, "\n", null_handling="skip")


def _call_lines(calls: str) -> str:
    # Ids are left out: they are random, and would make equal calls differ.
    shown = ({"name": call["name"], "arguments": call["arguments"]} for call in msgspec.json.decode(calls))
    return "\n".join(msgspec.json.encode(call).decode() for call in shown)
