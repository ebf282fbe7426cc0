"""How often an episode, a conversation, a text or a benchmark has been shown, when, and if never, why not.

Lookups count retired episodes too, and search the rejects as well as the stored conversations.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import compress, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from turnmill.cleaning.escapes import matching_decoded
from turnmill.cleaning.turns import turn_texts
from turnmill.cleaning.words import BYTES_AT_ONCE, WORD_COLUMNS, conversation_words
from turnmill.config import Source
from turnmill.core.arrays import Flags, Ints, Records, offsets_of, ranges, slices_by_weight, values
from turnmill.core.blocks import TEXT_COLUMNS, Earlier
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import REFUSED, REJECT_HASHES, TOO_LONG
from turnmill.core.originals import ORIGINAL_ID, has_value, original_id
from turnmill.core.strings import WHITE_SPACE, checked_pattern
from turnmill.dataset.chats import CHAT_COLUMNS, find_chats
from turnmill.dataset.rejects import scan_rejects
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.dedupe.protected import ItemIndex, Passages, index_of, read_items
from turnmill.episodes.windows import Windows
from turnmill.exposure.turns import DESCRIBED_COLUMNS, PLACE, REASONS, STATUSES, Describer, Status, statuses
from turnmill.exposure.view import (
    EPISODE,
    LISTED,
    Answer,
    BlockExposure,
    View,
    block_of_episode,
    quoted,
)
from turnmill.planning import Showings

# A block, and which of its turns or conversations were asked for.
_Matches = tuple[BlockExposure, Flags]

_WAITING_EPISODES = 1 << 20

# The rejects of single turns, which lookups find in their stored conversations.
_STORED = (TOO_LONG, REFUSED)
_UNLISTED = ("record", *REJECT_HASHES)
_WORD = re.compile(r"[A-Za-z0-9]+")


def episode_exposure(view: View, episode_id: int) -> Answer:
    shown = view.load(block_of_episode(view.catalog, episode_id), *DESCRIBED_COLUMNS)
    is_own = shown.ids == episode_id
    (turn,) = Describer(view).describe(shown, shown.ends[is_own])
    del turn["times_in_context"]  # of its text, not of the episode
    showings = shown.showings(is_own)
    next_step = next(iter(showings.steps[turn["times"] :].tolist()), None)
    return turn | view.schedule(showings.take(slice(turn["times"]))) | {"next_step": next_step}


def text_exposure(view: View, text: str) -> Answer:
    if not (text := _valid(text, "text").strip(WHITE_SPACE)):
        raise UsageError("The text is empty, and no turn is. Give the whole text of a turn.")
    digest = text_digests([text])[0]
    found = view.scan(lambda shown: (shown, shown.block.per_turn("digest") == digest), "digest", "committed")
    answer = _turns_exposure(view, text, found, _rejects_with_text(view, text), "no turn has this text")
    if answer["turns"]:
        return answer
    # "Never" alone would mislead someone who gave a sentence of a longer turn.
    containing = _matching_turns(view, _pattern(text, is_regex=False))
    if count := sum(len(_new_turns(shown, turns)) for shown, turns in containing):
        contain = "1 turn contains" if count == 1 else f"{count:,} turns contain"
        answer["why"] = f"it is no whole turn, but {contain} it. --contains counts their showings"
    return answer | {"turns_containing": count}


def phrase_exposure(view: View, phrase: str, is_regex: bool) -> Answer:
    """The showings of all the turns that hold the phrase, or a match of the pattern, in any case."""
    pattern = _pattern(_valid(phrase, "text"), is_regex)
    absent = "no turn matches this pattern" if is_regex else "no turn contains this text"
    found = _matching_turns(view, pattern)
    return _turns_exposure(view, phrase, found, _rejects_matching(view, pattern), absent)


def conversation_exposure(view: View, conversation_id: str) -> Answer:
    """Ids may repeat. The counts cover every conversation that has this one, and the first few are listed."""
    tally, describer, count = _Tally(view), Describer(view), 0
    listed: dict[object, list[Answer]] = {}
    for shown, chosen in _conversations(view, _valid(conversation_id, "id")):
        block = shown.block
        is_own = chosen[block.owner]
        tally.add_episodes(shown, is_own[shown.ends])
        tally.add_turns(shown, _new_turns(shown, is_own))
        count += int((block.per_conversation("earlier")[chosen] == Earlier.UNSEEN).sum())
        # A conversation that later shards extended is stored again, under the same identity.
        identities, own_lists = block.per_conversation("identity"), {}
        for index in np.flatnonzero(chosen).tolist():
            key = int(identities[index]) or (shown.number, index)
            if key in listed or len(listed) < LISTED:
                own_lists[index] = listed.setdefault(key, [])
        if len(indices := np.array([*own_lists])):
            turns = ranges(block.offsets[indices], block.per_conversation("size")[indices])
            is_committed = block.per_turn("committed")
            described = describer.describe(view.load(shown.number, *DESCRIBED_COLUMNS), turns)
            for index, turn in zip(turns, described, strict=True):
                _add_turn(own_lists[block.owner[index]], turn, is_committed[index])
    describer.follow_duplicates()
    rejected, rejects = _rejects_of_conversation(view, conversation_id)
    return {
        "conversation_id": conversation_id,
        "matches": count,
        "episodes": tally.episodes,
        "times": tally.times,
        **tally.showings(),
        **tally.outcomes(rejected, "no conversation has this id"),
        "conversations": [*map(_conversation, sorted(listed.values(), key=_ends_in_correction))],
        "rejects": rejects,
    }


class _Tally:
    """Some training episodes and their showings, and what became of some turns."""

    def __init__(self, view: View) -> None:
        self.episodes = self.times = self._seen = self._retired = 0
        self._view = view
        self._earliest: list[Showings] = []
        self._waiting = [np.zeros(0, EPISODE)]  # shown episodes, whose first showings are not yet known
        self._statuses: Counter[str] = Counter()

    def add_episodes(self, shown: BlockExposure, episodes: Flags) -> None:
        """A retired episode counts only under a plan that has it."""
        retired = np.flatnonzero(episodes & shown.is_retired)
        planned = int(np.count_nonzero(shown.times_at(shown.plan.total_steps, retired)))
        self._retired += planned
        self.episodes += int(episodes.sum()) - len(retired) + planned
        self.times += int(shown.times[episodes].sum())
        if (is_shown := episodes & (shown.times > 0)).any():
            self._seen += int(is_shown.sum())
            self._waiting.append(shown.episodes(is_shown))
            if sum(map(len, self._waiting)) > _WAITING_EPISODES:
                self._find_earliest()

    def add_turns(self, shown: BlockExposure, turns: Ints) -> None:
        self._statuses.update(dict(zip(STATUSES, np.bincount(statuses(shown)[turns]).tolist(), strict=False)))

    def showings(self) -> Answer:
        self._find_earliest()
        retired = {"retired": self._retired} if self._retired else {}
        return {"episodes": self.episodes, "seen": self._seen} | retired | self._view.listing(self._earliest)

    def _find_earliest(self) -> None:
        self._earliest.append(self._view.earliest(np.concatenate(self._waiting)))
        del self._waiting[1:]

    def outcomes(self, rejected: int, absent: str) -> Answer:
        counts = self._statuses + Counter({Status.REJECTED: rejected})
        found = [status for status in STATUSES if counts[status]]
        reasons = [REASONS[status] for status in found if status != Status.CONTEXT or len(found) == 1]
        return {
            "statuses": {str(status): counts[status] for status in found},
            "why": None if self.times else "; ".join(reasons) or absent,
        }


def _turns_exposure(
    view: View, text: str, found: Iterable[_Matches], rejected: tuple[int, list[Answer]], absent: str
) -> Answer:
    continuation, context, describer = _Tally(view), _Tally(view), Describer(view)
    listed: list[Answer] = []
    for shown, is_text in found:
        if is_text.any():
            context.add_episodes(shown, shown.windows.total(is_text) > 0)
            continuation.add_episodes(shown, is_text[shown.ends])
            continuation.add_turns(shown, turns := _new_turns(shown, is_text))
            if len(turns := turns[: LISTED - len(listed)]):
                listed += describer.describe(view.load(shown.number, *DESCRIBED_COLUMNS), turns)
    describer.follow_duplicates()
    return {
        "text": text,
        "as_continuation": continuation.times,
        "as_context": context.times,
        "continuation": continuation.showings(),
        "context": context.showings(),
        **continuation.outcomes(rejected[0], absent),
        "turns": listed,
        "rejects": rejected[1],
    }


def _new_turns(shown: BlockExposure, turns: Flags) -> Ints:
    """Those of the turns that no earlier commit has stored too."""
    return np.flatnonzero(turns & ~shown.block.per_turn("committed"))


def _pattern(phrase: str, is_regex: bool) -> str:
    """A pattern without case. A plain phrase is found whichever way its accents were typed."""
    if not phrase.strip(WHITE_SPACE):
        raise UsageError("The text is empty. Give the words to look for.")
    if not is_regex:
        spellings = {phrase, *(unicodedata.normalize(form, phrase) for form in ("NFC", "NFD"))}
        phrase = "|".join(map(re.escape, sorted(spellings)))
    try:
        return f"(?i){checked_pattern(phrase)}"
    except ValueError as error:
        raise UsageError(str(error)) from None


def _matching_turns(view: View, pattern: str) -> Iterator[_Matches]:
    def matches(shown: BlockExposure) -> _Matches:
        return shown, matching_decoded(turn_texts(shown.block.turns), pattern)

    return view.scan(matches, "committed", *TEXT_COLUMNS)


def _conversations(view: View, conversation_id: str) -> Iterator[_Matches]:
    """The blocks that have such a conversation. Of the others, only the ids are read."""
    chats = find_chats(view.store, view.catalog, [conversation_id])

    def has_id(scanned: ScannedBlock) -> tuple[int, Ints]:
        heads = scanned.block.conversations
        chosen = values(pc.equal(heads["id"], conversation_id).fill_null(False))
        if ORIGINAL_ID in heads.column_names:
            chosen = chosen | has_value(heads, "id", conversation_id)
        return scanned.number, np.flatnonzero(chosen | chats.conversations(scanned.block))

    def with_chosen(shown: BlockExposure) -> _Matches:
        return shown, np.isin(np.arange(len(shown.block)), found[shown.number])

    found = {n: own for n, own in scan(view.store, view.catalog, has_id, CHAT_COLUMNS) if len(own)}
    return view.scan(with_chosen, "identity", "earlier", "committed", only=found)


def _add_turn(turns: list[Answer], turn: Answer, is_committed: bool) -> None:
    """A turn that an earlier commit has already is listed once, with its showings in all contexts."""
    for earlier in reversed(turns) if is_committed else ():
        if earlier["turn"] == turn["turn"]:
            earlier["times_in_context"] += turn["times_in_context"]
            return
    turns.append(turn)


def _ends_in_correction(turns: list[Answer]) -> bool:
    return turns[-1].get("rating") == "correction"


def _conversation(turns: list[Answer]) -> Answer:
    return {name: turns[0][name] for name in PLACE} | {
        "times": sum(turn["times"] for turn in turns),
        "turns": [{name: value for name, value in turn.items() if name not in PLACE} for turn in turns],
    }


def _valid(given: str, what: str) -> str:
    try:
        given.encode()
    except UnicodeError:
        raise UsageError(f"The {what} is not valid UTF-8. Check the encoding of your terminal.") from None
    return given


def _rejects_of_conversation(view: View, conversation_id: str) -> tuple[int, list[Answer]]:
    """A record too broken to give its id is found if it has that value anywhere."""
    holds, masked = _holding(conversation_id), original_id(conversation_id)

    def fits(reject: Answer) -> bool:
        known = reject["conversation_id"]
        if known is None:
            return holds(reject["record"])
        return bool(known == conversation_id or reject.get("original_id") == masked)

    return _found_rejects(view, partial(filter, fits), conversation_id, masked)


def _rejects_with_text(view: View, text: str) -> tuple[int, list[Answer]]:
    holds, digest = _holding(text), f"{text_digests([text])[0]:016x}"

    def fits(reject: Answer) -> bool:
        return holds(reject["record"]) or digest in reject.get("turn_hashes", "")

    return _found_rejects(view, partial(filter, fits), text, digest)


def _rejects_matching(view: View, pattern: str) -> tuple[int, list[Answer]]:
    def matches(rejects: list[Answer]) -> Iterable[Answer]:
        records = pa.array([each["record"] or None for each in rejects], pa.large_string())
        return compress(rejects, matching_decoded(records, pattern))

    return _found_rejects(view, matches)


def _found_rejects(
    view: View, choose: Callable[[list[Answer]], Iterable[Answer]], *texts: str
) -> tuple[int, list[Answer]]:
    """How many rejects are chosen, and the first few. Given `texts`, a chosen one holds one of them."""
    # Escaping leaves ASCII words alone, so a line that lacks a text's longest word need not be parsed.
    words = [max(_WORD.findall(text), key=len, default="").encode() for text in texts]
    found = scan_rejects(view.store, view.catalog.all_rejects(), *words, choose=choose)
    rejects = (each for each in found if each["reason"] not in _STORED)
    listed = [{key: each[key] for key in each if key not in _UNLISTED} for each in islice(rejects, LISTED)]
    return len(listed) + sum(1 for _ in rejects), listed


def _holding(value: str) -> Callable[[str], bool]:
    """Whether a record, as its file has it, holds the value whole: quoted, or as a cell of a table."""
    spellings = {json.dumps(value, ensure_ascii=escapes)[1:-1] for escapes in (False, True)}
    quoted = "|".join(map(re.escape, {*spellings, value.replace('"', '""')}))
    in_quotes = re.compile(rf'"\s*(?:{quoted})\s*"(?!\s*:)')
    bare = re.compile(rf"(?:^|[\t,;|:]) *{re.escape(value)} *(?:$|[\t,;|])", re.MULTILINE)
    return lambda record: bool(in_quotes.search(record) or (record[:1] not in "{[" and bare.search(record)))


def evaluation_exposure(view: View, source: Source) -> Answer:
    """Which items of an evaluation set the plan has trained on, how often, and when.

    An episode counts if its own context and continuation hold the item, by the rule of `protect`.
    """
    items = read_items(source, view.store.files)
    index, is_in_training = index_of([items]), np.zeros(len(items.texts), np.bool_)
    # Shown episodes that hold the same items, and how many of them are retired.
    groups: list[tuple[Records, int]] = []
    groups_of: dict[int, list[int]] = defaultdict(list)
    find = partial(_episodes_with_items, index=index)
    for found in view.scan(find, *WORD_COLUMNS, only=lambda record: record.split == "train"):
        for shown, is_retired, held in found:
            is_in_training[held] |= not is_retired.all()
            if (is_shown := shown["times"] > 0).any():
                for item in held.tolist():
                    groups_of[item].append(len(groups))
                groups.append((shown[is_shown], int(is_retired[is_shown].sum())))

    showings = cache(lambda numbers: _item_showings(view, [groups[each] for each in numbers]))
    matches = []
    for item, numbers in sorted(groups_of.items()):
        text = quoted("\n".join(items.texts[item].as_py()))
        matches.append({"item": item + 1, "text": text} | showings(tuple(numbers)))
    is_in_training[[*groups_of]] = False
    return {
        "items": len(items.texts),
        "found": len(matches),
        "not_shown": int(is_in_training.sum()),
        "matches": matches,
    }


def _item_showings(view: View, groups: list[tuple[Records, int]]) -> Answer:
    episodes, retired = np.concatenate([each for each, _ in groups]), sum(count for _, count in groups)
    counts = {"times": int(episodes["times"].sum()), "episodes": len(episodes)}
    return counts | ({"retired": retired} if retired else {}) | view.listing([view.earliest(episodes)])


def _episodes_with_items(shown: BlockExposure, index: ItemIndex) -> list[tuple[Records, Flags, Ints]]:
    """Groups of episodes, which of them are retired, and the items that each of them holds.

    Only a conversation that holds an item is looked into.
    """
    block = shown.block
    if not len(shown.ends):
        return []
    passages, holds = list(index.passages(block, conversation_words(block))), np.zeros(len(block), np.bool_)
    for conversations, _ in index.holdings(passages):
        holds[conversations] = True
    if not len(suspects := np.flatnonzero(holds[block.owner[shown.ends]])):
        return []
    episodes = _episode_passages(Passages.chained(passages), block.windows(shown.ends[suspects]))
    return [
        (shown.episodes(suspects[chosen]), shown.is_retired[suspects[chosen]], items)
        for chosen, items in index.holdings(episodes)
    ]


def _episode_passages(passages: Passages, windows: Windows) -> Iterator[Passages]:
    """Each episode as if it were a conversation."""
    starts = np.stack([windows.start, windows.first], axis=1)
    sizes = np.stack([windows.lead, windows.target + 1], axis=1) - starts
    hashes_before = np.sum([each.offsets for each in passages[:3]], axis=0)
    weights = (hashes_before[starts + sizes] - hashes_before[starts] + sizes).sum(axis=1)
    for some in slices_by_weight(weights, BYTES_AT_ONCE // 4):
        turns = ranges(starts[some].ravel(), sizes[some].ravel())
        yield passages.regrouped(turns, offsets_of(sizes[some].sum(axis=1)))
