import apache_beam as beam
import pytest

from tests.building import read_pairs, snapshot
from turnmill.dataset.folder import Store
from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    ReadConversations,
    WriteEpisodes,
    append_to,
)

pytestmark = pytest.mark.services


@pytest.fixture
def prism(service):
    return "--runner=PrismRunner", f"--prism_location={service('PRISM')}"


def test_the_corpus_gives_the_embedded_runners_dataset(turnmill, prism, corpus_config, published, tmp_path):
    turnmill("run", corpus_config, "--output", "here")
    turnmill("run", corpus_config, "--output", "there", *prism)
    assert published(tmp_path / "there") == published(tmp_path / "here")


def test_so_does_an_append(turnmill, prism, every_stage_config, shard, published, tmp_path):
    (tmp_path / "logs").mkdir()
    config = every_stage_config(tmp_path / "logs")
    for day in range(2):
        (tmp_path / f"logs/{day}.jsonl").write_bytes(shard(day))
        turnmill("run", config, "--output", "here")
        turnmill("run", config, "--output", "there", *prism)
        assert published(tmp_path / "there") == published(tmp_path / "here")
    counts = Store(str(tmp_path / "there")).catalog().counts
    assert all(counts[f"rated_{name}"] for name in ("good", "bad", "correction"))


def test_so_do_steps_cleaning_and_packing(cleans_and_packs_alike, prism):
    cleans_and_packs_alike(prism)


def test_a_workers_error_arrives_as_one_plain_message(turnmill, prism, tmp_path):
    (tmp_path / "cut.json").write_text('[{"messages": [')
    here = turnmill("run", "cut.json", "--output", "here", code=1)
    assert "cut.json" in here.stderr
    assert turnmill("run", "cut.json", "--output", "there", *prism, code=1).stderr == here.stderr


def test_records_are_appended_past_other_transforms(prism, tmp_path):
    rows = [
        {
            "conversation_id": name,
            "turn_id": turn,
            "speaker": ("user", "assistant")[turn],
            "text": f"{name}{turn}",
        }
        for name in "abc"
        for turn in (1, 0)
    ]
    for name, flags in (("here", ["--runner=FnApiRunner"]), ("there", prism)):
        for records in (rows[:3], rows):
            with append_to(tmp_path / name) as dataset, beam.Pipeline(argv=[*flags]) as p:
                read = p | beam.Create(records) | ReadConversations(dataset, name="tickets")
                episodes = read | beam.Reshuffle() | AccumulateEpisodes() | beam.Filter(len)
                episodes | DedupeEpisodes(dataset) | WriteEpisodes(dataset)
    assert sorted(read_pairs(tmp_path / "there")) == [("a0", "a1"), ("b0", "b1"), ("c0", "c1")]
    assert snapshot(tmp_path / "there") == snapshot(tmp_path / "here")
