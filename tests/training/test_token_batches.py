"""`token_batch` gives exactly the manifests' episodes, as the encoder gives them one by one."""

import pickle
from collections import Counter

import pytest

from tests.building import read_rows, read_summary
from tests.training.samples import build_sample, manifest_steps, predictions, records, write_records
from turnmill import TurnmillError, open_dataset
from turnmill.commit.verify import find_damage
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_whole_plan
from turnmill.episodes.tokenizer import load_encoder


def assert_same_loss(data, row, split="train"):
    episodes = data.episodes(row["episode_ids"], split).to_pylist()
    examples = map(load_encoder(data.settings).example, episodes)
    assert sorted(predictions(row)) == sorted(each for example in examples for each in predictions(example))
    assert len({each["source"] for each in episodes}) == 1
    assert len(row["input_ids"]) <= data.settings.max_tokens
    # Nothing is fed after the last token with loss in a sequence.
    ends = [n - 1 for n, position in enumerate(row["position_ids"]) if position == 0]
    assert all(row["labels"][end] != -100 for end in ends)


def assert_rows_hold_their_episodes(data, step, lines):
    rows = data.token_batch(step).to_pylist()
    assert [
        (slot, each, row["is_padding"]) for slot, row in enumerate(rows) for each in row["episode_ids"]
    ] == [(line["slot"], line["episode_id"], line["is_padding"]) for line in lines]
    assert [each for rank in range(2) for each in data.token_batch(step, rank, 2).to_pylist()] == rows
    halves = [each for rank in range(2) for each in data.batch(step, rank, 2)["episode_id"].to_pylist()]
    assert halves == [line["episode_id"] for line in lines]
    for row in rows:
        assert_same_loss(data, row)


@pytest.mark.parametrize(
    ("format", "pack"),
    [("text", True), *(pytest.param("chat", pack, marks=pytest.mark.slow) for pack in (True, False))],
)
def test_rows_follow_the_manifests_through_appends_and_compaction(tmp_path, tokenizer, tune, format, pack):
    tune(SMALL_FILES=2, CACHE_FILE_BYTES=1 if format == "text" else 1 << 30)
    episodes = {
        "format": format,
        "tokenizer": tokenizer,
        "max_tokens": 300 if format == "chat" else 150,
        "pack": pack,
    }
    settings = {"episodes": episodes, "split": {"validation": 0.3}, "exposure": {"evaluation_batches": 1}}
    output = build_sample(tmp_path, 10, **settings)
    first, before = open_dataset(output), read_rows(output, "manifests")
    write_records(tmp_path / "logs/1.jsonl", records(6, 1))
    build_sample(tmp_path, from_step=2, **settings)
    data, manifest = pickle.loads(pickle.dumps(open_dataset(output))), read_rows(output, "manifests")

    assert [each for each in manifest if each["step"] < 2] == [each for each in before if each["step"] < 2]
    assert (
        open_dataset(output, plan=first.plan_id).token_batch(1) == first.token_batch(1) == data.token_batch(1)
    )
    later = Counter(line["episode_id"] for line in manifest if line["step"] >= 2 and not line["is_padding"])
    assert later == Counter(range(data.count()))
    for step in range(data.total_steps):
        assert_rows_hold_their_episodes(data, step, [line for line in manifest if line["step"] == step])
    assert [each for table in data.batches() for each in table["episode_id"].to_pylist()] == [
        line["episode_id"] for line in manifest
    ]
    catalog = Store(str(output)).catalog()
    assert any(len(block.tallies) > 1 for block in catalog.blocks), "nothing was compacted"
    assert find_damage(Store(str(output)), catalog) == []

    held = [
        row for table in data.validation_batches(everything=True, tokens=True) for row in table.to_pylist()
    ]
    held = [row for row in held if not row["is_padding"]]
    assert sorted(each for row in held for each in row["episode_ids"]) == [*range(data.count("validation"))]
    for row in held:
        assert_same_loss(data, row, "validation")
    assert (
        read_summary(output)["validation"]["per_evaluation"]
        == len(data.validation_rows())
        == min(4, len(held))
    )


def test_tokens_need_a_tokenizer(tmp_path):
    with pytest.raises(TurnmillError, match="without a tokenizer"):
        open_dataset(build_sample(tmp_path, 2)).token_batch(0)


def test_manifests_of_many_files_read_each_block_once(tmp_path, tokenizer, tune, monkeypatch):
    tune(MANIFEST_LINES_A_FILE=1, MANIFEST_TASKS=2)
    episodes = {"tokenizer": tokenizer, "max_tokens": 200, "pack": True}
    output = build_sample(tmp_path, 8, tools=False, size=2, episodes=episodes)
    data, store, reads = open_dataset(output), Store(str(output)), Counter()
    assert len(store.catalog().manifests) == data.total_steps > 2
    steps = [data.batch(step)["episode_id"].to_pylist() for step in data.steps()]
    assert manifest_steps(output) == steps

    opened = Store.open
    monkeypatch.setattr(Store, "open", lambda self, file: reads.update([file.path]) or opened(self, file))
    plan = load_whole_plan(store, store.catalog())
    assert [plan.manifest(step, step + 1)["episode_id"].to_pylist() for step in data.steps()] == steps
    assert [*reads.values()] == [1] * len(store.catalog().blocks)
