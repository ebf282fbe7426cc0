"""Joining the logged calls of one chat into one conversation.

A call continues another if its messages start with that one's messages and reply. So the last call of a chat
holds all of its text already. It lacks only what each earlier call alone knows about the turns that it added:
its id, its fields, its reasoning, and whether its reply may be trained on.

Each block of calls therefore waits as it was read, and `share_calls` takes only fingerprints and those facts
from it. They meet in hash partitions, where `link_calls` finds the calls that others continue. `join_calls`
then drops those from their blocks, and writes their facts into the calls that nothing continues. Where two
calls continue the same one, each is a conversation, and dedupe drops the second copy of their shared start.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.turns import keep_turns
from turnmill.core.arrays import (
    Flags,
    Hashes,
    Ints,
    Records,
    changed_where,
    changes,
    is_among,
    offsets_of,
    owners,
    ranges,
    records,
    run_any,
    run_offsets,
    values,
    whole,
)
from turnmill.core.blocks import (
    FIELD_PREFIX,
    IS_RESENT,
    LOGGED_CALL_SCHEMA,
    RATING,
    Conversations,
    Role,
    has_calls,
    logged_ratings,
    stacked,
    with_columns,
)
from turnmill.core.fingerprints import combine, openings, text_digests
from turnmill.core.ledger import LEFT_OUT_AS, Count
from turnmill.core.originals import ORIGINAL_ID, ORIGINAL_PREFIX
from turnmill.core.strings import trim
from turnmill.reading.messages.tool_calls import decoded_arguments
from turnmill.reading.problems import LeftOut

# A block, by its number, has a call that goes on after the turn with this `link`.
RESENT_START = np.dtype([("link", "<u8"), ("home", "<i8")])

_END_OF_THOUGHT = "</think>"
# The columns that calls resend. A waiting block holds each of their values once.
_RESENT_TURNS, _RESENT_HEADS = ("text", "calls"), ("tools",)
# The columns that a turn has from the last call of its chat. It takes all others from the call that added it.
_AS_RESENT = ("speaker", "name", "role", "text", "calls", "call_id", "committed", "link")
_CALL_BITS = 24


class SharedCalls(NamedTuple):
    waiting: Conversations  # each turn has its `link`: a hash of all that the model had seen or said by then
    added: pa.Table  # each turn that a call added, with the `link` of the call's last turn
    starts: Records  # RESENT_START


def share_calls(block: Conversations) -> SharedCalls:
    """A block of calls, taken apart into what waits and what is shuffled."""
    block = _with_columns_as(block, pc.dictionary_encode)
    said, is_call = chat_openings(block), block.per_conversation("is_call")[block.owner]
    links, is_reply = combine(said, _settings_so_far(block)), block.per_turn("role") == Role.ASSISTANT
    last = block.offsets[1:][block.owner] - 1
    resent_before = offsets_of(block.per_turn(IS_RESENT))
    is_added = is_call & (resent_before[:-1] == resent_before[last + 1])

    heads = block.conversations.select(["id", "request_id", "shard", "record"])
    own = heads.take(pa.array(block.owner, mask=~is_added))
    turns = with_columns(
        block.turns,
        **dict(zip(own.column_names, own.columns, strict=True)),
        opening=pa.array(said, mask=~(is_call & is_reply)),
        link=links,
        **{RATING: logged_ratings(block.turns)},
    )
    chosen, home = np.flatnonzero(is_added), block.place.number
    text = whole(turns["text"])
    has_thought = (is_reply & _has_thought(text))[chosen]
    added = with_columns(
        _facts(turns).take(chosen),
        # A request seldom resends the reasoning that stood in a reply's text. All other text is equal.
        text=text.take(pa.array(chosen, mask=~has_thought)).dictionary_decode(),
        link=links[last[chosen]],
        back=(last[chosen] - chosen).astype(np.int32),
        call=(home << _CALL_BITS) + block.owner[chosen],
    )
    starts = np.unique(links[is_call & (np.arange(len(last)) < last)])
    return SharedCalls(replace(block, turns=turns), added, records(RESENT_START, link=starts, home=home))


def link_calls(added: pa.Table, starts: Records) -> tuple[pa.Table, Ints]:
    """The turns of the calls that others continue, for each block that has such a call or resends it.

    Two calls may be equal in all that they say, as when two people greet the model alike. Nothing then shows
    which of them a later call continues, so they stay apart. A record that was logged twice is one call.
    """
    added = added.filter(np.isin(values(added["link"]), starts["link"]))
    added = added.sort_by([("link", "ascending"), ("call", "ascending"), ("back", "ascending")])
    calls = run_offsets(changes(values(added["call"])))
    replies = added.take(calls[:-1])
    links, homes = values(replies["link"]), values(replies["call"]) >> _CALL_BITS
    equals = run_offsets(changes(links))
    firsts = equals[:-1][~run_any(changes(_identities(replies)) & ~changes(links), equals)]

    wanted = np.unique(np.concatenate([starts, records(RESENT_START, link=links, home=homes)]))
    wanted = wanted[is_among(wanted["link"], links[firsts])]
    sent = firsts[np.searchsorted(links[firsts], wanted["link"])]
    sizes = np.diff(calls)[sent]
    return added.take(ranges(calls[sent], sizes)), np.repeat(wanted["home"], sizes)


def join_calls(waiting: Conversations, linked: pa.Table | None) -> Conversations:
    """The chats that end in a waiting block. `linked` is what `link_calls` has for it."""
    block = waiting if linked is None or not len(linked) else _joined(waiting, linked)
    resent = np.count_nonzero(block.per_turn(IS_RESENT) & block.per_turn("masked"))
    block = _with_columns_as(block, lambda column: column.cast(pa.string()))
    return replace(
        block,
        conversations=block.conversations.drop_columns(LOGGED_CALL_SCHEMA.names),
        turns=block.turns.drop_columns([IS_RESENT, "link", *[RATING] * (not block.per_turn(RATING).any())]),
        ledger=block.ledger.plus({LEFT_OUT_AS + LeftOut.RESENT: resent}),
    )


def join_alone(block: Conversations) -> Conversations:
    """The chats of calls that have no others to meet. A block without calls stays as it is."""
    if not has_calls(block):
        return block
    waiting, added, starts = share_calls(block)
    return join_calls(waiting, link_calls(added, starts)[0])


def without_calls(block: Conversations, gone: Flags) -> Conversations:
    """Joined chats as their other calls give them. `gone` flags the turns that the calls to leave out added.

    Such a turn stays where a later call resends it, but gets no loss and keeps nothing of its own call.
    """
    stays = values(block.turns["record"].is_valid()) & ~gone
    following = np.minimum.accumulate(np.where(stays, np.arange(len(stays)), len(stays))[::-1])[::-1]
    is_said = following < block.offsets[1:][block.owner]
    is_resent, turns, own = ~stays & is_said, block.turns, np.arange(len(stays))
    is_reply = is_resent & gone & (block.per_turn("role") == Role.ASSISTANT)
    columns = {
        name: turns[name].take(
            np.where(is_resent, following, own)
            if name.removeprefix(ORIGINAL_PREFIX).startswith(FIELD_PREFIX)
            else pa.array(own, mask=is_resent)
        )
        for name in _facts(turns).column_names
        if name not in ("opening", RATING)
    }
    text = whole(turns["text"])
    columns |= {
        "masked": block.per_turn("masked") | is_reply,
        "text": changed_where(text, is_reply & _has_thought(text.dictionary_encode()), after_thought),
    }
    left = keep_turns(replace(block, turns=with_columns(turns, **columns)), is_said)
    left = left.select(np.diff(left.offsets) > 0)
    # A conversation is named by its last call.
    last = left.turns.take(left.offsets[1:] - 1)
    named = {name: last[name] for name in ("id", ORIGINAL_ID, "shard", "record") if name in last.column_names}
    return replace(left, conversations=with_columns(left.conversations, **named))


def chat_openings(block: Conversations) -> Hashes:
    """For each turn of some calls, a hash of their session and of what has been said up to and including it.

    It leaves out what a chat may change from call to call: system prompts, tools, reasoning, and the ids of
    tool calls. Datasets store these hashes, so they must never change.
    """
    role = block.per_turn("role")
    text, calls = (whole(block.turns[name]).dictionary_encode() for name in ("text", "calls"))
    words = text_digests(_with_values(text, trim(text.dictionary)))
    if len(thoughts := np.flatnonzero((role == Role.ASSISTANT) & _has_thought(text))):
        words[thoughts] = text_digests(after_thought(text.take(thoughts).dictionary_decode()))
    asked = text_digests(_with_values(calls, _without_ids(calls.dictionary)))
    so_far = _so_far(block, combine(words, asked, role.astype(np.uint64)), role != Role.SYSTEM)
    return combine(so_far, text_digests(block.conversations["session"])[block.owner])


def _settings_so_far(block: Conversations) -> Hashes:
    """For each turn, a hash of what else the model had seen by then: tools, system prompts and names."""
    role = block.per_turn("role")
    seen = np.where(role == Role.ASSISTANT, np.uint64(0), text_digests(block.turns["name"]))
    prompts = whole(block.turns["text"]).filter(role == Role.SYSTEM)
    distinct = prompts.indices.dictionary_encode()
    seen[role == Role.SYSTEM] += text_digests(
        _with_values(distinct, prompts.dictionary.take(distinct.dictionary))
    )
    return combine(openings(block, seen), text_digests(block.conversations["tools"])[block.owner])


def _so_far(block: Conversations, digests: Hashes, counted: Flags) -> Hashes:
    """For each turn, a hash of the counted turns of its conversation up to and including it."""
    only = keep_turns(replace(block, turns=block.turns.select(["role"])), counted)
    sums, before = np.append(np.uint64(0), openings(only, digests[counted])), np.cumsum(counted)
    return np.where(before > only.offsets[block.owner], sums[before], np.uint64(0))


def _joined(block: Conversations, linked: pa.Table) -> Conversations:
    linked = linked.sort_by([("link", "ascending"), ("back", "ascending")])
    offsets = run_offsets(changes(values(linked["link"])))
    links, calls = (values(linked[name])[offsets[:-1]] for name in ("link", "call"))

    def linked_turns(block: Conversations) -> tuple[Ints, Ints]:
        """The turns in which a continued call ends, and the number of each such call."""
        own = block.per_turn("link")
        turns = np.flatnonzero(is_among(own, links) & block.per_conversation("is_call")[block.owner])
        return turns, np.searchsorted(links, own[turns])

    turns, found = linked_turns(block)
    is_last = turns == block.offsets[1:][block.owner[turns]] - 1
    continued = block.owner[turns[is_last]]
    repeats = np.count_nonzero(calls[found[is_last]] != (block.place.number << _CALL_BITS) + continued)
    ledger = block.ledger.plus({Count.REPEATED_ROWS: repeats, Count.RECORDS_USED: -repeats})
    block = block.select(~np.isin(np.arange(len(block)), continued))

    # Where two calls added one turn, the earlier one is written last.
    turns, found = (each[::-1] for each in linked_turns(block))
    sizes = np.diff(offsets)[found]
    added, origins = ranges(offsets[found], sizes), np.arange(block.turns.num_rows)
    origins[turns[owners(offsets_of(sizes))] - values(linked["back"])[added]] = len(origins) + added
    own = _with_columns_as(block, lambda column: column.cast(pa.string()))
    facts = stacked([_facts(own.turns), _facts(linked.drop_columns(["back", "call"]))]).take(origins)

    is_linked = origins >= len(origins)
    is_reply = is_linked & (block.per_turn("role") == Role.ASSISTANT)
    text = whole(own.turns["text"])
    text = changed_where(text, is_reply & _has_thought(whole(block.turns["text"])), after_thought)
    if linked["text"].null_count < len(linked):
        text = pc.coalesce(
            whole(linked["text"]).take(pa.array(origins - len(origins), mask=~is_linked)), text
        )
    columns = dict(zip(facts.column_names, facts.columns, strict=True))
    return replace(own, turns=with_columns(own.turns, **columns, text=text), ledger=ledger)


def _facts(turns: pa.Table) -> pa.Table:
    return turns.select([name for name in turns.column_names if name not in _AS_RESENT])


def _identities(replies: pa.Table) -> Hashes:
    """A hash of all that tells one call from another which says the same, apart from where it was logged."""
    about = replies.drop_columns(["shard", "record", "opening", "link", "back", "call"])
    return combine(*(text_digests(column.cast(pa.string())) for column in about.columns))


def _with_columns_as(block: Conversations, convert: Callable[[pa.Array], pa.Array]) -> Conversations:
    def converted(table: pa.Table, names: Sequence[str]) -> pa.Table:
        return with_columns(table, **{name: convert(whole(table[name])) for name in names})

    heads, turns = converted(block.conversations, _RESENT_HEADS), converted(block.turns, _RESENT_TURNS)
    return replace(block, conversations=heads, turns=turns)


def _with_values(encoded: pa.DictionaryArray, distinct: pa.Array) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(encoded.indices, distinct)


def _has_thought(text: pa.DictionaryArray) -> Flags:
    found: Flags = values(pc.match_substring_regex(text.dictionary, _END_OF_THOUGHT))[values(text.indices)]
    return found


def after_thought(texts: pa.Array) -> pa.Array:
    return trim(pc.replace_substring_regex(texts, f"(?s)^.*{_END_OF_THOUGHT}", ""))


def _without_ids(calls: pa.Array) -> pa.Array:
    """A client may number tool calls anew, and write their arguments in another order or spacing."""
    plain = (
        [(call["name"], decoded_arguments(call["arguments"])) for call in msgspec.json.decode(each)]
        for each in calls.to_pylist()
    )
    return pa.array((msgspec.json.encode(each, order="sorted") for each in plain), pa.string())
