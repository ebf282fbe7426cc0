"""A caller says what a block's episodes are now, and the ids follow."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.building import block_of, chat, message_records
from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.dataset.blocks import COUNT_COLUMNS, load_block, save_block
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.history import revise, with_revisions
from turnmill.dataset.parquet import numbered_blocks
from turnmill.episodes.accumulate import accumulate_episodes
from turnmill.episodes.block import verdicts
from turnmill.episodes.outcomes import Outcome


def episodes_of(*chats):
    block = block_of(message_records(chats))
    return accumulate_episodes(block, EpisodeSettings(targets="assistant"), SplitSettings())


class Dataset:
    def __init__(self, folder, split):
        self.store, self.split = Store(str(folder)), split
        block = episodes_of(chat("a", "b", "c", "d"), chat("e", "f"))
        self.catalog = Catalog(FORMAT_VERSION, 1, blocks=(save_block(self.store, block, split, 1),))

    def judge(self, text, verdict, *added):
        """A commit that gives every stored turn with this text the verdict."""
        catalog, revisions = replace(self.catalog, commit=self.catalog.commit + 1), []
        for number, record in enumerate(catalog.blocks):
            was = load_block(self.store, record, ("text", *COUNT_COLUMNS))
            now = np.where(np.array(was.turns["text"]) == text, np.uint8(verdict), verdicts(was))
            revision = revise(self.store, record, catalog.commit, was, was.with_outcomes(now), *added)
            revisions.append((number, revision))
            added = ()
        self.draft = with_revisions(Draft(self.store, catalog), revisions)
        self.catalog = replace(self.draft.catalog, blocks=tuple(numbered_blocks(self.draft.catalog)))

    def live(self):
        found = {}
        for record in self.catalog.blocks:
            block = load_block(self.store, record)
            texts = block.turns["text"].take(block.turns_with(Outcome.KEPT)).to_pylist()
            found |= zip(record.ids().tolist(), texts, strict=True)
        return found


def test_a_training_episode_leaves_and_returns_under_a_new_id_each_time(tmp_path):
    data = Dataset(tmp_path, "train")
    for new_id in (3, 4):
        data.judge("b", Outcome.REMOVED)
        assert data.live() == {1: "d", 2: "f"}
        assert Outcome.REMOVED in verdicts(load_block(data.store, data.catalog.blocks[new_id - 3]))
        for _ in range(2):
            data.judge("b", Outcome.KEPT)
            assert data.live() == {1: "d", 2: "f", new_id: "b"}
    assert [each.ids for record in data.catalog.blocks for each in record.retired] == [((0, 1),), ((3, 4),)]
    assert [record.unerased_ids().tolist() for record in data.catalog.blocks] == [[0, 1, 2], [3], [4]]


def test_validation_changes_in_place_and_is_judged_again(tmp_path):
    data = Dataset(tmp_path, "validation")
    data.judge("b", Outcome.REMOVED)
    assert (data.live(), data.draft.reopened) == ({0: "d", 1: "f"}, set())
    data.judge("b", Outcome.KEPT)
    assert data.live() == {0: "b", 1: "d", 2: "f"}
    assert data.draft.reopened == {data.catalog.blocks[0].conversations}


@pytest.mark.parametrize(("split", "ids"), [("train", [0, 1, 3]), ("validation", [0, 1, 2])])
def test_a_corrected_reply_is_added_at_the_end(tmp_path, split, ids):
    data = Dataset(tmp_path, split)
    data.judge("f", Outcome.REMOVED, episodes_of(chat("e", "better")))
    assert data.live() == dict(zip(ids, ["b", "d", "better"], strict=True))


def test_context_cannot_become_an_episode(tmp_path):
    data = Dataset(tmp_path, "train")
    data.judge("a", Outcome.KEPT)
    assert data.live() == {0: "b", 1: "d", 2: "f"}
