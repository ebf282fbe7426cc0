"""A prefix tree teaches exactly what its sequences do one by one."""

import numpy as np
import pytest

from tests.training.samples import predictions
from turnmill.episodes.prefix_tree import TokenSequence, prefix_tree, sequences_of, tree_size

NO = -100


def sequence(ids, with_loss):
    return TokenSequence(np.array(ids), np.where(np.isin(np.arange(len(ids)), with_loss), ids, NO))


def test_a_shared_start_stands_once():
    tree = prefix_tree([sequence([1, 2, 5, 6], [3]), sequence([1, 2, 3, 4], [2, 3]), sequence([7, 8], [1])])
    assert tree.input_ids.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert tree.labels.tolist() == [NO, NO, 3, 4, NO, 6, NO, 8]
    assert tree.position_ids.tolist() == [0, 1, 2, 3, 2, 3, 0, 1]
    assert tree.ends.tolist() == [6, 6, 4, 4, 6, 6, 8, 8]


def test_a_token_with_two_labels_stands_twice():
    tree = prefix_tree([sequence([1, 2, 3], [2]), sequence([1, 2, 4], [2])])
    assert tree.input_ids.tolist() == [1, 2, 3, 2, 4]


@pytest.mark.parametrize("retried", [0, 9])
def test_a_retry_shares_a_history_that_has_loss_in_another_sequence(retried):
    assert tree_size([sequence([1, 2, 3, 4, 5], [1, 2, 4]), sequence([1, 2, 3, 6, retried], [4])]) == 7
    assert tree_size([sequence([1, 2, 3, 4, 5], [1, 2, 4]), sequence([1, 2, 3, retried, 6], [4])]) == 7


def test_a_retry_shares_its_history_also_where_another_reply_opens_alike():
    other, chat = sequence([1, 2, 3], [1, 2]), sequence([1, 2, 4, 5, 6, 8], [1, 2, 5])
    assert tree_size([other, chat, sequence([1, 2, 4, 5, 6, 7], [5])]) == 3 + 6 + 2


@pytest.mark.parametrize("share", [True, False])
def test_every_label_is_predicted_from_its_own_context(share):
    rng = np.random.default_rng(0)
    for _ in range(300):
        sequences = [
            TokenSequence(rng.integers(0, 2, size), np.where(rng.random(size) < 0.3, np.arange(size), NO))
            for size in rng.integers(1, 9, rng.integers(1, 8))
        ]
        for each in sequences:
            each.labels[0] = NO
        tree = prefix_tree(sequences, share)
        places = np.arange(len(tree.ends))
        seen = [places[(places <= query) & (query < tree.ends)] for query in places]
        assert all(tree.position_ids[path].tolist() == [*range(len(path))] for path in seen)
        labelled = np.flatnonzero(tree.labels != NO)
        in_order = labelled[np.argsort(tree.label_origins[labelled])]
        assert [(tuple(tree.input_ids[seen[at - 1]]), tree.labels[at]) for at in in_order] == [
            prediction for each in sequences for prediction in predictions(each._asdict())
        ]
        if share:
            assert len(places) == tree_size(sequences)
        else:
            assert [each.input_ids.tolist() for each in sequences_of(tree._asdict())] == [
                each.input_ids.tolist() for each in sequences
            ]
