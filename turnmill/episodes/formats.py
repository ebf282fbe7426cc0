"""The turns of a conversation as each format has them, and the way back.

Merging and steps run before the format is known, so they leave tool calls apart and results as logged. Text
format then trims the results and drops the empty ones. Chat format makes one turn of each reply, and puts
results in the order of their calls. A stored block notes what was changed, so that a rebuild can start from
the merged turns, in either format and with new steps.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.gather import HAS_PARTED_REPLIES
from turnmill.cleaning.turns import (
    continues_reply,
    continues_turn,
    is_said,
    join_turns,
    keep_turns,
    with_decoded_arguments,
)
from turnmill.core.arrays import Flags, Ints, changes, offsets_of, run_offsets, run_sums, values, whole
from turnmill.core.blocks import Conversations, Kind, Role, Turns, stacked, with_columns
from turnmill.core.ledger import Count
from turnmill.core.marks import with_marks
from turnmill.core.strings import WHITE_SPACE, trim
from turnmill.episodes.block import EPISODE_SCHEMA, LOGGED, SOURCE_TOOLS
from turnmill.episodes.results import result_order
from turnmill.reading.messages.tool_calls import tools_in

AnyTurns = TypeVar("AnyTurns", bound=Conversations)


def in_format(block: AnyTurns, format: str) -> AnyTurns:
    """The block with its turns as this format has them. Applying it again changes nothing."""
    shaped = _with_source_tools(_in_chat(block) if format == "chat" else _in_text(block))
    heads = shaped.conversations
    heads = heads.select([name for name in heads.column_names if name != HAS_PARTED_REPLIES])
    return replace(block, conversations=heads, turns=shaped.turns, ledger=shaped.ledger)


def as_merged(block: Conversations) -> Conversations:
    """A stored block as it was before `in_format`, whose counts its ledger takes back."""
    block = with_decoded_arguments(block)  # formats 1 and 2 stored them as they were read
    heads, added = block.conversations, {*EPISODE_SCHEMA.names, LOGGED}
    turns = block.turns.select([name for name in block.turns.column_names if name not in added])
    heads = heads.select([name for name in heads.column_names if name != SOURCE_TOOLS])
    if LOGGED not in block.turns.column_names:
        return Conversations(heads, turns, **block.about())

    is_changed = values(block.turns[LOGGED].is_valid())
    notes = map(msgspec.json.decode, block.turns[LOGGED].drop_null().to_pylist())
    changed = zip(turns.filter(is_changed).to_pylist(), notes, strict=True)
    groups = [[turn | part for part in parts] for turn, parts in changed]
    parts, counts = [part for group in groups for part in group], np.ones(len(turns), np.int64)
    counts[is_changed] = [*map(len, groups)]

    starts = offsets_of(counts)
    firsts = np.repeat(starts[block.offsets[block.owner[is_changed]]], counts[is_changed])
    positions = np.array([part["position"] for part in parts], np.int64)
    indices = np.concatenate([starts[:-1][~is_changed], firsts + positions])
    turns = stacked([turns.filter(~is_changed), pa.Table.from_pylist(parts, turns.schema)])
    heads = with_columns(heads, size=run_sums(counts, block.offsets).astype(np.int32))
    empty = sum(_is_empty_result(part) for group in groups if len(group) > 1 for part in group)
    ledger = block.ledger.plus(_counts(-empty, len(groups) + empty - len(parts)))
    return Conversations(heads, turns.take(np.argsort(indices)), **block.about(ledger=ledger))


def _in_text(block: Conversations) -> Conversations:
    if not (block.per_turn("role") == Role.TOOL).any():
        return block
    trimmed = replace(block, turns=with_columns(block.turns, text=trim(whole(block.turns["text"]))))
    said, is_trimmed = (
        is_said(trimmed.turns),
        values(pc.not_equal(trimmed.turns["text"], block.turns["text"])),
    )
    if said.all() and not is_trimmed.any():
        return block
    spoken, opens = keep_turns(trimmed, said), said.copy()
    if isinstance(block, Turns):  # an empty result may have stood between two turns of one speaker
        opens[said] = ~continues_turn(spoken)
    joined = join_turns(spoken, opens[said])
    # An empty result is noted on the turn before it, or else on its conversation's first.
    into = np.maximum(np.cumsum(opens) - 1, joined.offsets[block.owner])
    return _noted(block, _counted(block, joined, said, opens), into, is_trimmed | ~opens)


def _in_chat(block: Conversations) -> Conversations:
    opens = ~continues_reply(block)
    joined = join_turns(block, opens)
    order, into = result_order(joined), np.cumsum(opens) - 1
    is_moved = order != np.arange(len(order))
    if opens.all() and not is_moved.any():
        return block

    # `remove` knows a conversation by its mark as it was read, which depends on the order of its text.
    heads = with_columns(with_marks(block).conversations, size=joined.conversations["size"])
    ordered = _committed_in_place(
        replace(joined, conversations=heads, turns=joined.turns.take(order)), np.bincount(into) > 1
    )
    counted = _counted(block, ordered, np.ones(len(opens), np.bool_), opens)
    return _noted(block, counted, np.argsort(order)[into], ~opens | is_moved[into])


def _committed_in_place(block: Conversations, is_joined: Flags) -> Conversations:
    """The block in which turns count as committed only while they are where an earlier commit stored them."""
    if (is_new := ~block.per_turn("committed")).all():
        return block
    if HAS_PARTED_REPLIES in block.conversations.column_names:
        is_new |= is_joined & block.per_conversation(HAS_PARTED_REPLIES)[block.owner]
    new_before = offsets_of(is_new)
    committed = new_before[1:] == new_before[block.offsets[block.owner]]
    return replace(block, turns=with_columns(block.turns, committed=committed))


def _counted(before: Conversations, after: Conversations, said: Flags, opens: Flags) -> Conversations:
    if not isinstance(before, Turns):  # merging was left out, so no utterance was counted
        return after
    new = ~before.per_turn("committed")
    counts = _counts(int((new & ~said).sum()), int((new & said & ~opens).sum()))
    return replace(after, ledger=after.ledger.plus(counts))


def _counts(empty: int, merged: int) -> dict[Count, int]:
    return {Count.EMPTY_UTTERANCES: empty, Count.MERGED: merged, Count.TURNS: -empty - merged}


def _noted(before: Conversations, after: Conversations, into: Ints, is_changed: Flags) -> Conversations:
    """`after`, in which each changed turn notes the turns of `before` that went `into` it."""
    # A conversation that was gathered from rows is rebuilt from those.
    has_no_rows = values(before.conversations["identity"].is_null())[before.owner]
    is_noted = has_no_rows & (np.diff(after.offsets)[before.owner] > 0)
    chosen = np.flatnonzero(is_noted & np.isin(into, into[is_noted & is_changed]))
    if not len(chosen):
        return after
    # The parts of one turn are neighbours.
    offsets = run_offsets(changes(into[chosen]))
    indices = into[chosen[offsets[:-1]]]
    parts = with_columns(before.turns.take(chosen), position=before.position[chosen]).to_pylist()
    logged: list[bytes | None] = [None] * after.turns.num_rows
    for index, turn, (start, stop) in zip(
        indices, after.turns.take(indices).to_pylist(), pairwise(offsets), strict=True
    ):
        logged[index] = msgspec.json.encode([_differences(part, turn) for part in parts[start:stop]])
    return replace(after, turns=with_columns(after.turns, **{LOGGED: pa.array(logged, pa.string())}))


def _differences(part: dict[str, Any], turn: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in part.items() if name not in turn or value != turn[name]}


def _is_empty_result(turn: dict[str, Any]) -> bool:
    return not (turn["text"].strip(WHITE_SPACE) or turn["reasoning"] or turn["calls"])


def _with_source_tools(block: Conversations) -> Conversations:
    if not (block.origin and block.origin.tools):
        return block
    heads = block.conversations
    lacks = values(heads["tools"].is_null()) & (block.per_conversation("kind") != Kind.EXPERIENCE)
    definitions = pa.array([tools_in(block.origin.tools)], pa.string()).dictionary_encode()
    tools = definitions.take(pa.array(np.zeros(len(block), np.int32), mask=~lacks))
    return replace(block, conversations=with_columns(heads, **{SOURCE_TOOLS: tools}))
