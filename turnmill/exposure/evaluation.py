"""Which items of an evaluation set a plan has trained on, how often, and when."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from turnmill.cleaning.words import BYTES_AT_ONCE, WORD_COLUMNS, conversation_words
from turnmill.config import Source
from turnmill.core.arrays import Flags, Ints, Records, offsets_of, ranges, slices_by_weight
from turnmill.dedupe.passages import Passages
from turnmill.dedupe.protected import ItemIndex, index_of, read_items
from turnmill.episodes.windows import Windows
from turnmill.exposure.view import Answer, BlockExposure, View, quoted


def evaluation_exposure(view: View, source: Source) -> Answer:
    """An episode counts if its own context and continuation hold the item, by the rule of `protect`."""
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

    showings = cache(lambda numbers: _showings(view, [groups[each] for each in numbers]))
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


def _showings(view: View, groups: list[tuple[Records, int]]) -> Answer:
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
