"""How often one episode, conversation or text has been shown, when, and if never, why not."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow.compute as pc

from turnmill.cleaning.text import turn_texts
from turnmill.core.arrays import Flags, Ints, ranges, values
from turnmill.core.blocks import Earlier
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import text_digests
from turnmill.core.originals import ORIGINAL_ID, has_value
from turnmill.core.patterns import checked_pattern, matching
from turnmill.core.strings import WHITE_SPACE
from turnmill.dataset.blocks import load_block
from turnmill.exposure.rejected import rejects_matching, rejects_of_conversation, rejects_with_text
from turnmill.exposure.turns import PLACE, REASONS, STATUSES, Describer, Status, statuses
from turnmill.exposure.view import LISTED, TEXT_COLUMNS, Answer, BlockExposure, View, block_of_episode

# A block's number, the block, and which of its turns or conversations were asked for.
_Matches = tuple[int, BlockExposure, Flags]


def episode_exposure(view: View, episode_id: int) -> Answer:
    shown = view.load(number := block_of_episode(view.catalog, episode_id))
    is_own = shown.ids == episode_id
    (turn,) = Describer(view).describe(number, shown.rows[is_own])
    del turn["times_in_context"]  # of its text, not of the episode
    showings = view.plan.row_showings(shown.plan_rows[is_own], shown.ids[is_own], view.plan.total_steps)
    next_step = next(iter(showings.steps[turn["times"] :].tolist()), None)
    return turn | view.schedule(showings.take(slice(turn["times"]))) | {"next_step": next_step}


def text_exposure(view: View, text: str) -> Answer:
    if not (text := _valid(text, "text").strip(WHITE_SPACE)):
        raise UsageError("The text is empty, and no turn is. Give the whole text of a turn.")
    digest, blocks = text_digests([text])[0], view.blocks("digest", "committed")
    found = ((number, shown, shown.block.per_turn("digest") == digest) for number, shown in blocks)
    answer = _turns_exposure(view, text, found, rejects_with_text(view, text), "no turn has this text")
    if answer["turns"]:
        return answer
    # "Never" alone would mislead someone who gave a sentence of a longer turn.
    containing = _matching_turns(view, _pattern(text, is_regex=False))
    if count := sum(len(_new_turns(shown, turns)) for _, shown, turns in containing):
        contain = "1 turn contains" if count == 1 else f"{count:,} turns contain"
        answer["why"] = f"it is no whole turn, but {contain} it. --contains counts their showings"
    return answer | {"turns_containing": count}


def phrase_exposure(view: View, phrase: str, is_regex: bool) -> Answer:
    """Of all the turns that have the phrase as a part, or a match of the pattern, without case."""
    pattern = _pattern(_valid(phrase, "text"), is_regex)
    absent = "no turn matches this pattern" if is_regex else "no turn contains this text"
    found = _matching_turns(view, pattern)
    return _turns_exposure(view, phrase, found, rejects_matching(view, pattern), absent)


def conversation_exposure(view: View, conversation_id: str) -> Answer:
    """Ids may repeat. The counts cover every conversation that has this one, and the first few are listed."""
    tally, describer, count = _Tally(), Describer(view), 0
    listed: dict[object, list[Answer]] = {}
    for number, shown, chosen in _conversations(view, _valid(conversation_id, "id")):
        block = shown.block
        is_own = chosen[block.owner]
        tally.add_episodes(shown, is_own[shown.rows])
        tally.add_turns(shown, _new_turns(shown, is_own))
        count += int((block.per_conversation("earlier")[chosen] == Earlier.UNSEEN).sum())
        # A conversation that later shards extended is stored again, under the same identity.
        identities, own_lists = block.per_conversation("identity"), {}
        for index in np.flatnonzero(chosen).tolist():
            key = int(identities[index]) or (number, index)
            if key in listed or len(listed) < LISTED:
                own_lists[index] = listed.setdefault(key, [])
        if len(indices := np.array([*own_lists])):
            rows = ranges(block.offsets[indices], block.per_conversation("size")[indices])
            is_committed = block.per_turn("committed")
            for row, turn in zip(rows, describer.describe(number, rows), strict=True):
                _add_turn(own_lists[block.owner[row]], turn, is_committed[row])
    describer.follow_duplicates()
    rejected, rejects = rejects_of_conversation(view, conversation_id)
    return {
        "conversation_id": conversation_id,
        "matches": count,
        "episodes": tally.episodes,
        "times": tally.times,
        **tally.showings(view),
        **tally.outcomes(rejected, "no conversation has this id"),
        "conversations": [_conversation(turns) for turns in listed.values()],
        "rejects": rejects,
    }


class _Tally:
    """Some training episodes and their showings, and what became of some turns."""

    def __init__(self) -> None:
        self.episodes = self.times = 0
        self._shown_ids = [np.zeros(0, np.int64)]
        self._statuses: Counter[str] = Counter()

    def add_episodes(self, shown: BlockExposure, episodes: Flags) -> None:
        self.episodes += int(episodes.sum())
        self.times += int(shown.times[episodes].sum())
        self._shown_ids.append(shown.ids[episodes & (shown.times > 0)])

    def add_turns(self, shown: BlockExposure, rows: Ints) -> None:
        self._statuses.update(dict(zip(STATUSES, np.bincount(statuses(shown)[rows]).tolist(), strict=False)))

    def showings(self, view: View) -> Answer:
        return {"episodes": self.episodes} | view.first_showings(np.concatenate(self._shown_ids), self.times)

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
    continuation, context, describer = _Tally(), _Tally(), Describer(view)
    listed: list[Answer] = []
    for number, shown, is_text in found:
        if is_text.any():
            context.add_episodes(shown, shown.windows.total(is_text) > 0)
            continuation.add_episodes(shown, is_text[shown.rows])
            continuation.add_turns(shown, rows := _new_turns(shown, is_text))
            if len(rows := rows[: LISTED - len(listed)]):
                listed += describer.describe(number, rows)
    describer.follow_duplicates()
    return {
        "text": text,
        "as_continuation": continuation.times,
        "as_context": context.times,
        "continuation": continuation.showings(view),
        "context": context.showings(view),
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
    for number, shown in view.blocks("committed", *TEXT_COLUMNS):
        yield number, shown, matching(turn_texts(shown.block.turns), pattern)


def _conversations(view: View, conversation_id: str) -> Iterator[_Matches]:
    for number, record in enumerate(view.catalog.blocks):
        heads = load_block(view.store, record, ["id", ORIGINAL_ID]).conversations
        chosen = values(pc.equal(heads["id"], conversation_id).fill_null(False))
        if ORIGINAL_ID in heads.column_names:
            chosen = chosen | has_value(heads, "id", conversation_id)
        if chosen.any():
            yield number, view.load(number, "identity", "earlier", "committed"), chosen


def _add_turn(turns: list[Answer], turn: Answer, is_committed: bool) -> None:
    """A turn that an earlier commit has already is listed once, with its showings in all contexts."""
    for earlier in reversed(turns) if is_committed else ():
        if earlier["turn"] == turn["turn"]:
            earlier["times_in_context"] += turn["times_in_context"]
            return
    turns.append(turn)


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
