"""Which items of an evaluation set a plan has trained on, how often, and when."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from turnmill.cleaning.words import BYTES_AT_ONCE, WORD_COLUMNS, Ragged, Words, conversation_words
from turnmill.config import Source
from turnmill.core.arrays import Ints, Records, offsets_of, ranges, records, slices_by_weight, split_by
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import BlockRecord
from turnmill.dataset.retiring import unerased_ids
from turnmill.dedupe.items import index_of, read_items
from turnmill.dedupe.protected import ItemIndex
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.windows import Windows
from turnmill.exposure.view import Answer, View, quoted
from turnmill.planning.rows import Gaps

# A training episode, the row that holds it, and the step by which it has had all its `times`.
_EPISODE = np.dtype([(name, "<i8") for name in ("turn", "id", "row", "stop", "times")])


def evaluation_exposure(view: View, source: Source) -> Answer:
    """An episode counts if its own context and continuation hold the item, by the rule of `protect`."""
    items = read_items(source, view.store.files)
    index, is_in_training = index_of([items]), np.zeros(len(items.texts), np.bool_)
    groups: list[Records] = []  # of episodes that have been shown, and that hold the same items
    groups_of: dict[int, list[int]] = defaultdict(list)
    for record in view.catalog.blocks_of("train"):
        block = load_block(view.store, record, ("skipped", "row", *WORD_COLUMNS))
        for episodes, held in _holding(block, _episodes(view, record, block), index):
            is_in_training[held] |= (block.per_turn("outcome")[episodes["turn"]] == Outcome.KEPT).any()
            if len(shown := episodes[episodes["times"] > 0]):
                for item in held.tolist():
                    groups_of[item].append(len(groups))
                groups.append(shown)

    showings = cache(lambda numbers: _showings(view, np.concatenate([groups[each] for each in numbers])))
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


def _episodes(view: View, record: BlockRecord, block: Episodes) -> Records:
    """Retired ones too: the model has seen them all the same, until the plan was made anew without them."""
    turns, ids = block.rows(Outcome.KEPT, Outcome.RETIRED), unerased_ids(record)
    rows = record.first_row + block.per_turn("row")[turns].astype(np.int64) if record.rows else ids
    episodes = records(_EPISODE, turn=turns, id=ids, row=rows, stop=view.step)
    for retirement in record.retired:
        without = [each.first_step for each in view.plan.segments if each.as_of >= retirement.commit]
        episodes["stop"][Gaps([retirement.ids]).holds(ids)] = min([view.step, *without])
    for stop in np.unique(episodes["stop"]).tolist():
        own = episodes["stop"] == stop
        episodes["times"][own] = view.plan.row_times(rows[own], stop)
    return episodes


def _showings(view: View, episodes: Records) -> Answer:
    parts = [
        view.earliest(some["row"], some["id"], int(some["times"].sum()), stop)
        for stop, some in split_by(episodes, episodes["stop"])
    ]
    return {"times": int(episodes["times"].sum()), "episodes": len(episodes)} | view.listing(parts)


def _holding(block: Episodes, episodes: Records, index: ItemIndex) -> Iterator[tuple[Records, Ints]]:
    """Episodes, and the items that each of them holds. Only a conversation that holds one is looked into."""
    if not len(episodes):
        return
    words, holds = list(conversation_words(block)), np.zeros(len(block), np.bool_)
    for conversations, _ in index.holdings(words):
        holds[conversations] = True
    if len(suspects := episodes[holds[block.owner[episodes["turn"]]]]):
        turns = Ragged.chained(each.turns for each in words)
        for chosen, items in index.holdings(_episode_words(turns, block.windows(suspects["turn"]))):
            yield suspects[chosen], items


def _episode_words(turns: Ragged, windows: Windows) -> Iterator[Words]:
    """Each episode as if it were a conversation."""
    starts = np.stack([windows.start, windows.first], axis=1)
    sizes = np.stack([windows.lead, windows.target + 1], axis=1) - starts
    weights = (turns.offsets[starts + sizes] - turns.offsets[starts] + sizes).sum(axis=1)
    for some in slices_by_weight(weights, BYTES_AT_ONCE // 4):
        rows = ranges(starts[some].ravel(), sizes[some].ravel())
        yield Words(turns.take(rows), offsets_of(sizes[some].sum(axis=1)), np.zeros(len(rows), np.bool_))
