"""Good and bad replies to the same context, as TRL's DPO and KTO trainers take them.

The two replies of a pair may lie in any two blocks. So all wait in a temporary SQLite database, which holds
only a few pages in memory, and whose file has no name that could outlast a killed export.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from turnmill.cleaning.rejected import preferred_turns, rejected_sides
from turnmill.cleaning.turns import trim_turns, turn_texts
from turnmill.core.arrays import Flags, Hashes, is_among
from turnmill.core.blocks import REJECTED, Rating, Role
from turnmill.core.errors import TurnmillError
from turnmill.core.fingerprints import openings, text_digests
from turnmill.core.ledger import LEFT_OUT_AS
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.dataset.shown import Shown
from turnmill.dedupe.duplicates import OPENING_COLUMNS, opens_training
from turnmill.episodes.block import Episodes, tools_of, verdicts
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.ratings import CORRECTS, RATING_COLUMNS, ratings_of
from turnmill.reading.problems import LeftOut
from turnmill.training.export.lines import (
    LINE_COLUMNS,
    ExportedTurn,
    StoredTurns,
    chat_openings,
    template_messages,
)

_COLUMNS = (*LINE_COLUMNS, *RATING_COLUMNS, *OPENING_COLUMNS, REJECTED)
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE contexts (hash BLOB UNIQUE, opening BLOB, shortened BLOB, in_training, tools, prompt);
    CREATE INDEX by_prompt ON contexts (shortened, in_training);
    CREATE TABLE replies (
        context BLOB, hash BLOB, judgement, rival BLOB, in_training, messages,
        UNIQUE (context, hash, judgement, rival, in_training)
    );
"""


class Judgement(IntEnum):
    GOOD = 0  # rated so, or a correction
    BAD = 1
    CHOSEN = 2  # in a preference record, which says only that it is better than its rival
    REJECTED = 3


class JudgedReply(NamedTuple):
    hash: bytes
    judgement: int
    rival: bytes  # the hash of the reply that it corrects or was chosen over, or empty
    number: int = 0  # under which its messages are stored


def pairs_of(replies: list[JudgedReply]) -> list[tuple[JudgedReply, JudgedReply]]:
    """The chosen and the rejected reply of each pair, among the replies to one context.

    A reply meets its own rival. The others that are rated take turns until each is in a pair, since all
    their combinations would let one common prompt fill the export.
    """
    worse = {each.hash: each for each in replies if each.judgement in (Judgement.BAD, Judgement.REJECTED)}
    pairs = {(each.hash, each.rival): (each, worse[each.rival]) for each in replies if each.rival in worse}
    sides = []
    for side, judgement in enumerate((Judgement.GOOD, Judgement.BAD)):
        rated = {each.hash: each for each in replies if each.judgement == judgement}
        paired = {pair[side] for pair in pairs}
        unpaired = [each for each in rated.values() if each.hash not in paired]
        sides.append((len(unpaired), unpaired or [*rated.values()]))
    (good_count, good), (bad_count, bad) = sides
    for one, other in islice(zip(cycle(good), cycle(bad), strict=False), max(good_count, bad_count)):
        pairs.setdefault((one.hash, other.hash), (one, other))
    return [pair for (chosen, rejected), pair in pairs.items() if chosen != rejected]


def labels_of(replies: list[JudgedReply]) -> list[tuple[JudgedReply, bool]]:
    """Each distinct reply, and whether it is good. One that was both chosen and rejected is neither."""
    by_hash = defaultdict(list)
    for each in replies:
        by_hash[each.hash].append(each)
    labelled = []
    for same in by_hash.values():
        rated = [each for each in same if each.judgement in (Judgement.GOOD, Judgement.BAD)]
        labels = {each.judgement in (Judgement.GOOD, Judgement.CHOSEN) for each in rated or same}
        if len(labels) == 1:
            labelled.append((same[0], labels.pop()))
    return labelled


def judged_records(
    store: Store, catalog: Catalog, as_pairs: bool, left_out: Counter[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The split and the record of each line. `left_out` gets the counts of what is in none."""
    with _database() as database:
        counts = (source.counts for source in catalog.sources.values())
        left_out["records"] = sum(each.get(LEFT_OUT_AS + LeftOut.REJECTED, 0) for each in counts)
        for split in ("train", "validation"):
            for each in scan(store, catalog, lambda each: each, _COLUMNS, only=_numbers(catalog, split)):
                left_out["records"] -= _add_block(database, each.block, split == "train")
                left_out["unfit"] += _count_unfit(each.block)
        trained = _trained_openings(database, store, catalog)
        for context, opening, in_training, is_shown, tools, prompt in database.execute(
            """SELECT hash, opening, in_training,
                EXISTS (SELECT 1 FROM contexts WHERE shortened = own.shortened AND in_training), tools, prompt
            FROM contexts AS own ORDER BY rowid"""
        ):
            replies, held_out = _replies_to(database, context, in_training)
            if not in_training and (is_shown or opening in trained):
                replies, held_out = [], len({each.hash for each in replies})
            lines: list[dict[str, Any]]
            if as_pairs:
                lines = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in pairs_of(replies)]
            else:
                lines = [{"completion": reply, "label": label} for reply, label in labels_of(replies)]
            unused = {each.hash for each in replies}
            for line in lines:
                sides = {key: each for key, each in line.items() if isinstance(each, JudgedReply)}
                unused -= {each.hash for each in sides.values()}
                said = {key: _messages(database, each) for key, each in sides.items()}
                record = {"prompt": msgspec.Raw(prompt), **line, **said, "tools": tools}
                yield "train" if in_training else "validation", record
            left_out.update(leaks=held_out, unused=len(unused))


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            yield database
    except sqlite3.OperationalError as error:
        raise TurnmillError(
            f"The export could not write its temporary file: {error}. Set TMPDIR to a folder with room."
        ) from error


def _numbers(catalog: Catalog, split: str) -> list[int]:
    return [number for number, record in enumerate(catalog.blocks) if record.split == split]


def _add_block(database: sqlite3.Connection, block: Episodes, in_training: bool) -> int:
    """Add the block's replies, and return how many preference records gave some."""
    if not (judged := [*_judged_replies(block, in_training)]):
        return 0
    turns, tools, digests = StoredTurns(block), tools_of(block), block.per_turn("digest")
    contexts, plain = chat_openings(block), openings(block, digests)
    windows = block.windows(np.arange(len(digests)))
    for target, reply, stored, indices in judged:
        start, lead, opening, _ = (int(each[target]) for each in windows)
        before, context = [*range(start, lead), *range(opening, target)], contexts[target - 1].tobytes()
        prompt = turns.take(before)
        if not database.execute("SELECT 1 FROM contexts WHERE hash = ?", [context]).fetchone():
            hashes = context, plain[target - 1].tobytes(), xxh3_64_digest(digests[before].tobytes())
            # TRL takes the tools as JSON text, which no loader can mix up with those of other lines.
            offered = tools[block.owner[target]].as_py() or "[]"
            row = *hashes, in_training, offered, _encoded(prompt, Role.USER)
            database.execute("INSERT INTO contexts VALUES (?, ?, ?, ?, ?, ?)", row)
        # The ids that are made up for a reply's calls follow any in its prompt.
        taken = sum(len(turn.calls) + (turn.role == Role.TOOL) for turn in prompt)
        said = _encoded((stored or turns).take(indices, after=taken), Role.ASSISTANT)
        database.execute(
            "INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?, ?, ?)",
            (context, reply.hash, int(reply.judgement), reply.rival, in_training, said),
        )
    return sum(reply.judgement == Judgement.CHOSEN for _, reply, *_ in judged)


def _count_unfit(block: Episodes) -> int:
    """How many rated replies the limit or the template has dropped. Preference records are counted apart."""
    is_unfit = np.isin(verdicts(block), (Outcome.TOO_LONG, Outcome.REFUSED))
    is_unfit &= ratings_of(block) != Rating.NONE
    is_unfit[preferred_turns(block)] = False
    return len(np.unique(chat_openings(block)[is_unfit])) if is_unfit.any() else 0


def _judged_replies(
    block: Episodes, in_training: bool
) -> Iterator[tuple[int, JudgedReply, StoredTurns | None, range]]:
    """Each with the turn that its context leads up to, and its own turns: the block's, or the given ones."""
    standing, ratings, roles = verdicts(block), ratings_of(block), block.per_turn("role")
    is_reply = np.isin(roles, (Role.ASSISTANT, Role.UNKNOWN)) & (block.position > 0) & block.is_valid()
    is_reply &= ~block.is_set("holds", *() if in_training else ("like",))[block.owner]
    is_sound = is_reply & np.isin(standing, (Outcome.KEPT, Outcome.DUPLICATE))
    # Two conversations that share all but their last replies are near-duplicates, and make the best pair.
    may_be_good = is_sound | (is_reply & (standing == Outcome.NEAR_DUPLICATE) & in_training)
    is_good = may_be_good & np.isin(ratings, (Rating.GOOD, Rating.CORRECTION))
    digests = block.per_turn("digest")
    corrects = block.per_turn(CORRECTS) if CORRECTS in block.turns.column_names else np.zeros_like(digests)
    for turn in np.flatnonzero(is_good | (is_reply & (standing == Outcome.BAD))).tolist():
        judgement = Judgement.GOOD if is_good[turn] else Judgement.BAD
        rival = corrects[turn].tobytes() if corrects[turn] and is_good[turn] else b""
        yield turn, JudgedReply(digests[turn].tobytes(), judgement, rival), None, range(turn, turn + 1)

    if not len(preferred := preferred_turns(block)):
        return
    sides = trim_turns(rejected_sides(block, preferred))
    stored, side_digests = StoredTurns(sides), text_digests(turn_texts(sides.turns))
    side_roles = sides.per_turn("role")
    for turn, (start, stop) in zip(preferred.tolist(), pairwise(sides.offsets.tolist()), strict=True):
        own = _answer(roles, turn, block.offsets[block.owner[turn] + 1])
        if start < stop and (is_sound[own] | (roles[own] == Role.TOOL)).all():
            other = _answer(side_roles, start, stop)
            rival = side_digests[other].tobytes()
            yield turn, JudgedReply(digests[own].tobytes(), Judgement.CHOSEN, rival), None, own
            yield turn, JudgedReply(rival, Judgement.REJECTED, b""), stored, other


def _answer(roles: NDArray[np.int8], start: int, stop: int) -> range:
    """The turns from a reply to the last one before the user speaks again, with the results between."""
    last = start
    for turn in range(start + 1, stop):
        if roles[turn] not in (Role.ASSISTANT, Role.TOOL):
            break
        last = turn if roles[turn] == Role.ASSISTANT else last
    return range(start, last + 1)


def _encoded(turns: list[ExportedTurn], last: Role) -> bytes:
    """The turns as JSON. Speakers without a role take turns, so that the last has this one."""
    for turn in reversed(turns):
        turn.role = turn.role or last
        last = Role.ASSISTANT if turn.role == Role.USER else Role.USER
    return msgspec.json.encode(template_messages(turns))


def _trained_openings(database: sqlite3.Connection, store: Store, catalog: Catalog) -> set[bytes]:
    """Those of the held-out contexts with which some training conversation opens, or once did."""
    found = database.execute("SELECT opening FROM contexts WHERE NOT in_training")
    held_out = np.unique(np.fromiter((np.frombuffer(each, np.uint64)[0] for (each,) in found), np.uint64))
    if not len(held_out):
        return set()

    def shared(each: ScannedBlock) -> Hashes:
        block = each.block
        counts: Flags = opens_training(block) | block.owns(Outcome.RETIRED)[block.owner]
        hashes = openings(block, block.per_turn("digest"))[counts]
        return np.unique(hashes[is_among(hashes, held_out)])

    trained = {*held_out[is_among(held_out, Shown.load(store, catalog.shown).hashes)]}
    trained.update(*scan(store, catalog, shared, OPENING_COLUMNS, only=_numbers(catalog, "train")))
    return {each.tobytes() for each in trained}


def _replies_to(
    database: sqlite3.Connection, context: bytes, in_training: bool
) -> tuple[list[JudgedReply], int]:
    """The replies of the context's own split, and how many more validation has to a training context."""
    query = "SELECT hash, judgement, rival, rowid, in_training FROM replies WHERE context = ? ORDER BY rowid"
    found = [(JudgedReply(*row[:-1]), row[-1] == in_training) for row in database.execute(query, [context])]
    # A bad rating holds for all equal replies, in either split.
    bad = {reply.hash for reply, _ in found if reply.judgement == Judgement.BAD}
    is_better = (Judgement.GOOD, Judgement.CHOSEN)
    own = [
        each for each, is_own in found if is_own and not (each.judgement in is_better and each.hash in bad)
    ]
    return own, len({each.hash for each, is_own in found if not is_own} - {each.hash for each in own})


def _messages(database: sqlite3.Connection, reply: JudgedReply) -> msgspec.Raw:
    return msgspec.Raw(
        *database.execute("SELECT messages FROM replies WHERE rowid = ?", [reply.number]).fetchone()
    )
