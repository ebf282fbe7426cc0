"""Rows, from blocks whose tokens are spelled out."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.core.blocks import LABEL, with_columns
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.packing import TokenRows, best_fit, episode_rows, join_blocks, row_count, with_rows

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
