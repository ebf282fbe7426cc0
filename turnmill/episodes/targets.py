"""Which conversations give episodes, which of their turns end one, and which split each goes to."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.core.arrays import Flags, Hashes, Ints, run_any, run_sums, values, whole
from turnmill.core.blocks import FIELD_PREFIX, Conversations, Earlier, Kind, Role
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import combine, contents_of, scramble
from turnmill.core.ledger import TOO_SHORT, Count, Reject
from turnmill.core.limits import REJECT_CHARACTERS
from turnmill.core.marks import marked_rejects
from turnmill.core.originals import NO_VALUE, original_ids, value_digests
from turnmill.core.terminal import excerpt
from turnmill.episodes.formats import in_format
from turnmill.episodes.windows import next_turn_where
from turnmill.reading.reply_keys import key_digests

_SPEAKERS_LISTED = 20


def usable_in_format(block: Conversations, settings: EpisodeSettings) -> Conversations:
    """The block in its format, less its dialogues of too few turns and all else with an empty side.

    A dialogue that only its format makes too short stays, with no target, for a rebuild in the other format.
    One that was gathered from rows need not, since its rows are stored.
    """
    block = replace(block, ledger=block.ledger.plus({Count.CONVERSATIONS: len(block)}))
    block = in_format(_without_unusable(block, settings, np.ones(len(block), np.bool_)), settings.format)
    may_go = values(block.conversations["identity"].is_valid()) | (block.per_conversation("size") == 0)
    return _without_unusable(block, settings, may_go)


def _without_unusable(block: Conversations, settings: EpisodeSettings, may_be_short: Flags) -> Conversations:
    kind, size = block.per_conversation("kind"), block.per_conversation("size")
    said = run_sums(block.per_turn("role") != Role.SYSTEM, block.offsets)
    short = (kind == Kind.DIALOGUE) & (size < settings.min_turns) & may_be_short
    empty_side = ((kind == Kind.FACT) & (said < 2)) | ((kind == Kind.EXPERIENCE) & (size < 1))
    counts = {Count.SHORT: short.sum(), Count.EMPTY_SIDE: empty_side.sum()}
    rejects = [
        *_conversation_rejects(block, short, TOO_SHORT, f"fewer than {settings.min_turns} merged turns"),
        *_conversation_rejects(block, empty_side, "empty side", "nothing but white space"),
    ]
    return replace(block.select(~short & ~empty_side), ledger=block.ledger.plus(counts, rejects))


def find_targets(block: Conversations, settings: EpisodeSettings) -> Flags:
    """The turns that may be a continuation."""
    role = block.per_turn("role")
    kind = block.per_conversation("kind")[block.owner]
    opening = _is_first_after_system_prompts(block)
    spoken = (role != Role.SYSTEM) & (role != Role.TOOL) & ~(opening & (role == Role.USER))
    if settings.assistant_only:
        _require_roles(block, (role == Role.UNKNOWN) & (kind == Kind.DIALOGUE))
        spoken &= role == Role.ASSISTANT
    size = block.per_conversation("size")[block.owner]
    spoken &= (block.position > 0) & (size >= settings.min_turns)
    targets = np.where(kind == Kind.DIALOGUE, spoken, block.position == size - 1)
    open_targets: Flags = targets & ~block.per_turn("masked") & ~block.per_turn("committed")
    return open_targets


def count_outcomes(block: Conversations, targets: Flags) -> dict[Count, int]:
    earlier, has_target = block.per_conversation("earlier"), run_any(targets, block.offsets)
    extended, got_first = earlier != Earlier.UNSEEN, has_target & (earlier == Earlier.NO_EPISODE)
    role, new = block.per_turn("role"), ~block.per_turn("committed")
    system_replies = (role[1:] == Role.SYSTEM) & (role[:-1] == Role.USER) & (block.position[1:] > 0)
    return {
        Count.EXTENDED: extended.sum(),
        Count.NO_TARGET: (~extended & ~has_target).sum() - got_first.sum(),
        Count.CONVERSATIONS_USED: (~extended & has_target).sum() + got_first.sum(),
        Count.SYSTEM_REPLIES: (system_replies & new[1:]).sum(),
        Count.ASSISTANT_TURNS: ((role == Role.ASSISTANT) & new).sum(),
    }


def rejects_of(block: Conversations, chosen: Ints, reason: str, detail: str, texts: pa.Array) -> list[Reject]:
    """A reject for each of these conversations, which quotes a list of its texts."""
    heads = block.conversations.take(chosen)
    places = heads.select(["shard", "record", "id"]).to_pylist()
    records = (msgspec.json.encode(each).decode()[:REJECT_CHARACTERS] for each in texts.to_pylist())
    return [
        Reject(place["shard"], place["record"], reason, detail, record, place["id"], original_id=original)
        for place, record, original in zip(places, records, original_ids(heads), strict=True)
    ]


def _conversation_rejects(block: Conversations, dropped: Flags, reason: str, detail: str) -> list[Reject]:
    chosen = np.flatnonzero(dropped)
    if not len(chosen):
        return []
    texts = pa.LargeListArray.from_arrays(block.offsets, whole(block.turns["text"]))
    return marked_rejects(
        rejects_of(block, chosen, reason, detail, texts.take(chosen)), block.select(dropped)
    )


def _is_first_after_system_prompts(block: Conversations) -> Flags:
    flags = np.zeros(block.turns.num_rows + 1, np.bool_)
    flags[next_turn_where(block.per_turn("role") != Role.SYSTEM, block.offsets[:-1])] = True
    return flags[:-1]


def _require_roles(block: Conversations, unmapped: Flags) -> None:
    if not unmapped.any():
        return
    speakers = pc.unique(block.turns["speaker"].filter(unmapped).cast(pa.string())).to_pylist()
    names = sorted(repr(excerpt(name, 40)) if name else "turns with no speaker" for name in speakers)
    more = f" and {len(names) - _SPEAKERS_LISTED} more" if len(names) > _SPEAKERS_LISTED else ""
    raise UsageError(
        f"Source {block.source!r}: only assistant turns are targets, but these speakers have no role: "
        f"{', '.join(names[:_SPEAKERS_LISTED])}{more}. "
        "Map each to user, assistant, system or tool under the source's `roles`."
    )


def choose_split(block: Conversations, digests: Hashes, settings: SplitSettings) -> pa.Array:
    """Whether each conversation is in validation. One whose split is decided already keeps it."""
    if block.origin and block.origin.split:
        return pa.array(np.full(len(block), block.origin.split == "validation"))
    decided = whole(block.conversations["validation"])
    if not settings.validation or not decided.null_count:
        return decided.fill_null(False)
    hashes = _content_hashes(block, digests)
    if settings.by:
        hashes = _field_hashes(block, settings.by, otherwise=hashes)
    return pc.coalesce(decided, scramble(hashes) < np.uint64(settings.validation * 2.0**64))


def _content_hashes(block: Conversations, digests: Hashes) -> Hashes:
    hashes = contents_of(block, digests)
    family = whole(block.conversations["family"])
    if family.null_count == len(family):
        return hashes
    return np.where(values(family.is_valid()), value_digests(block.conversations, "family"), hashes)


def _field_hashes(block: Conversations, names: tuple[str, ...], otherwise: Hashes) -> Hashes:
    """Hashes of each field's first value. Conversations that have none of them are unrelated."""
    for name in names:
        if name not in block.fields:
            raise UsageError(f"split.by names {name!r}, which was not read. Add it to the source's keep.")
    digests = [_first_values(block, key_digests(block.turns, FIELD_PREFIX + name)) for name in names]
    has_any = np.any([each != NO_VALUE for each in digests], axis=0)
    return np.where(has_any, combine(*digests), otherwise)


def _first_values(block: Conversations, digests: Hashes) -> Hashes:
    firsts = next_turn_where(digests != NO_VALUE, block.offsets[:-1])
    return np.append(digests, np.uint64(NO_VALUE))[np.where(firsts < block.offsets[1:], firsts, -1)]
