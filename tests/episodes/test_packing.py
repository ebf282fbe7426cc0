"""Rows, from blocks whose tokens are spelled out."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from turnmill.core.blocks import LABEL, with_columns
from turnmill.episodes.bin_packing import best_fit
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import (
    TokenRows,
    episode_rows,
    join_blocks,
    row_count,
    with_rows,
    with_tree_sizes,
)
from turnmill.episodes.prefix_tree import common_start, prefix_tree, sequences_of

X = -100


def block_of(*conversations):
    """Each is a source and then its episodes: the tokens reused, those added, and how many get loss."""
    episodes = [each for _, *own in conversations for each in own]
    heads = {
        "source": pa.array([source for source, *_ in conversations]).cast(LABEL),
        "size": [len(each) - 1 for each in conversations],
    }
    turns = {
        "outcome": np.full(len(episodes), Outcome.KEPT, np.uint8),
        "reused": [reused for reused, _, _ in episodes],
        "token_ids": pa.array([ids for _, ids, _ in episodes], pa.list_(pa.int32())),
        "loss_tokens": [loss for _, _, loss in episodes],
        "tokens": [reused + len(ids) for reused, ids, _ in episodes],
    }
    return Episodes(pa.table(heads), pa.table(turns))


def dropping(block, *turns):
    outcomes = block.per_turn("outcome").copy()
    outcomes[list(turns)] = Outcome.DUPLICATE
    return replace(block, turns=with_columns(block.turns, outcome=outcomes))


def rows_of(block):
    return TokenRows.of(block).table(np.arange(row_count(block))).to_pylist()


CHAT = ("a", (0, [1, 2, 3], 1), (3, [4, 5, 6], 2), (6, [7, 8], 1))
PAIR = ("a", (0, [11, 12], 1))


def test_a_row_holds_whole_sequences_with_the_labels_of_their_kept_episodes():
    assert rows_of(with_rows(dropping(block_of(CHAT, PAIR), 1), 10)) == [
        {
            "input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 11, 12],
            "labels": [X, X, 3, X, X, X, X, 8, X, 12],
            "position_ids": [0, 1, 2, 3, 4, 5, 6, 7, 0, 1],
            "places": [0, 1, 2],
            "loss_tokens": [1, 1, 1],
        }
    ]


def test_an_end_token_that_the_next_episode_lacks_is_only_a_label():
    [row] = rows_of(with_rows(block_of(("a", (0, [1, 2, 0], 2), (2, [9, 3, 0], 2))), 10))
    assert (row["input_ids"], row["labels"]) == ([1, 2, 9, 3, 0], [X, 2, 0, 3, 0])


def test_sources_share_no_row_and_joined_blocks_keep_their_rows():
    first = with_rows(block_of(PAIR, ("b", (0, [21, 22], 1)), PAIR), 10)
    second = with_rows(block_of(CHAT, PAIR), 8)
    joined = join_blocks([first, second], [0, 3])
    assert episode_rows(joined).tolist() == [0, 1, 2, 3, 3, 3, 4]
    assert [row["labels"] for row in rows_of(joined)] == [
        row["labels"] for block in (first, second) for row in rows_of(block)
    ]


def test_a_retired_episode_loses_its_labels_and_moves_no_row():
    retired = dropping(with_rows(block_of(PAIR, CHAT), 8), 0, 1, 3)
    assert [(row["input_ids"], row["labels"], row["places"]) for row in rows_of(retired)] == [
        ([1, 2, 3, 4, 5, 6], [X, X, X, X, 5, 6], [0]),
        ([], [], []),
    ]


def test_best_fit_fills_rows_and_overfills_none():
    sizes = np.random.default_rng(0).integers(20, 900, 2000)
    filled = np.bincount(best_fit(sizes, 2048), sizes)
    assert filled.max() <= 2048
    assert filled.mean() > 0.99 * 2048


def line_lengths(block):
    """What the trainers feed for each row."""
    return [len(prefix_tree(sequences_of(row)).input_ids) for row in rows_of(block) if row["places"]]


def answering(start, answer):
    return (0, [*start, *answer], len(answer))


def test_a_shared_start_counts_once_in_a_tree_row():
    block = block_of(*[("a", answering([1, 2, 3, 4, 5, 6 + n], [20, 21])) for n in range(4)])
    assert line_lengths(with_rows(block, 17)) == [11, 11]
    assert line_lengths(with_rows(block, 17, as_trees=True)) == [17]
    assert line_lengths(with_rows(block, 16, as_trees=True)) == [14, 8]


def test_conversations_go_with_those_that_share_most():
    tasks = [[task] * 100 for task in (1, 2, 3)]
    block = block_of(*[("a", answering([*task, 10 + n], [9] * 9)) for n in range(4) for task in tasks])
    assert episode_rows(with_rows(block, 250, as_trees=True)).tolist() == [0, 1, 2] * 4


def test_a_conversation_over_the_limit_feeds_only_its_start_again():
    history = [*range(100, 140)]
    rewritten = ("a", *(answering(history[: 10 * n], [1, 2, 3, 4, 5]) for n in range(1, 5)))
    assert episode_rows(with_rows(block_of(rewritten), 60, as_trees=True)).tolist() == [0, 0, 0, 0]
    assert episode_rows(with_rows(block_of(rewritten), 59, as_trees=True)).tolist() == [0, 1, 1, 1]


def random_conversation(rng, earlier):
    """It may open like an earlier one. Each episode folds, rewrites its history, or starts a new window."""

    def words(most):
        return rng.integers(0, 2, rng.integers(1, most)).tolist()

    history, episodes = earlier[rng.integers(len(earlier))][: rng.integers(150)], []
    for _ in range(rng.integers(1, 6)):
        kept = rng.choice([len(history), len(history), rng.integers(len(history) + 1)])
        reused = kept if episodes and kept == len(history) else 0
        answer = words(12)
        history = [*history[:kept], *words(12), *answer]
        episodes.append((reused, history[reused:], len(answer)))
    earlier.append(history)
    return (str(rng.choice(["a", "b"], p=[0.95, 0.05])), *episodes)


@pytest.mark.parametrize("seed", range(20))
def test_tree_rows_fit_and_are_counted_as_they_are_fed(seed):
    rng, earlier = np.random.default_rng(seed), [[*range(70)], [*range(5, 45)]]
    conversations = [random_conversation(rng, earlier) for _ in range(40)]
    block = block_of(*conversations)
    block = dropping(block, *np.flatnonzero(rng.random(block.turns.num_rows) < 0.2))
    limit = block.per_turn("tokens").max() + rng.integers(300)
    packed = with_rows(block, limit, as_trees=True)
    assert max(line_lengths(packed)) <= limit

    kept, rows = packed.turns_with(Outcome.KEPT), episode_rows(packed)
    sources = [conversations[number][0] for number in packed.owner[kept]]
    assert np.unique(rows).tolist() == [*range(len({*zip(rows, sources, strict=True)}))]
    for number in np.unique(packed.owner[kept]):
        alone = packed.select(np.arange(len(packed)) == number)
        if sum(len(row["labels"]) for row in rows_of(alone)) <= limit:
            assert len(set(episode_rows(alone))) == 1

    for each in packed, dropping(packed, *kept[rng.random(len(kept)) < 0.3]):
        computed = with_tree_sizes(each).per_turn("computed")[each.turns_with(Outcome.KEPT)]
        assert [size for size in np.bincount(episode_rows(each), computed) if size] == line_lengths(each)


def borrowing(block):
    """The same episodes, each without all that it has in common with the one before, up to its answer."""
    last, own = [], []
    for episode in block.turns.to_pylist():
        ids = last[: episode["reused"]] + episode["token_ids"]
        common = common_start(np.array(last), np.array(ids[: -episode["loss_tokens"] - 1]))
        own.append(ids[episode["reused"] or common :])
        last = ids
    return replace(block, turns=with_columns(block.turns, token_ids=pa.array(own, pa.list_(pa.int32()))))


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_the_same_when_episodes_borrow_their_starts(seed):
    rng, earlier = np.random.default_rng(seed), [[*range(70)]]
    block = block_of(*(random_conversation(rng, earlier) for _ in range(20)))
    block = dropping(block, *np.flatnonzero(rng.random(block.turns.num_rows) < 0.3))
    is_out, results = (rng.random(block.turns.num_rows) < 0.2).take, []
    for each in block, borrowing(block):
        packed = with_tree_sizes(with_rows(each, 400, as_trees=seed % 2))
        some = TokenRows.of(packed).table(np.arange(row_count(packed)), is_out)
        results.append((rows_of(packed), packed.turns["computed"], some))
    assert results[0] == results[1]
