"""The public transforms in other people's pipelines."""

import json
import runpy
from collections import Counter
from importlib.resources import files
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.yaml import main as beam_yaml

from tests import reference
from tests.building import (
    build,
    chat,
    random_conversations,
    read_pairs,
    read_rejects,
    read_rows,
    read_summary,
    write_messages,
)
from turnmill.commit.verify import find_damage
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    EpisodeRows,
    FilterEpisodes,
    MeasureExposure,
    MergeSpeakerTurns,
    PlanBatches,
    ReadConversations,
    WriteEpisodes,
)

EXAMPLES = Path(__file__).parents[2] / "examples"


def pipeline():
    return beam.Pipeline("FnApiRunner")


def pairs(blocks):
    return blocks | EpisodeRows() | beam.Map(lambda row: (row["context"], row["continuation"]))


def test_the_seven_transforms_give_what_the_command_gives(tmp_path):
    data = write_messages(tmp_path / "chats.jsonl", random_conversations(0, 150), topic="t")
    source, split, batches = (
        {"keep": ["topic"], "max_conversations": 100, "repeat": 1.5},
        {"validation": 0.2},
        {"size": 5},
    )
    own, expected = tmp_path / "own", tmp_path / "command"
    p = pipeline()
    (
        p
        | ReadConversations(data, **source)
        | MergeSpeakerTurns()
        | AccumulateEpisodes(split=split, max_per_continuation=12)
        | DedupeEpisodes()
        | WriteEpisodes(own)
        | PlanBatches(**batches)
        | MeasureExposure()
    )
    found = p.run().metrics().query(MetricsFilter().with_namespace("turnmill"))["counters"]
    counts = build(
        [{"path": data, **source}],
        expected,
        split=split,
        batches=batches,
        episodes={"max_per_continuation": 12},
    ).counts

    for folder in ("episodes/train", "episodes/validation", "manifests"):
        assert read_rows(own, folder) == read_rows(expected, folder)
    assert (read_summary(own), read_rejects(own)) == (read_summary(expected), read_rejects(expected))
    assert Store(str(own)).catalog().counts == counts
    assert find_damage(Store(str(own)), Store(str(own)).catalog()) == []
    metrics = Counter()
    for each in found:
        metrics[each.key.metric.name] += each.committed
    for name in ("records", "merged", "short", "duplicate", "leak", "capped", "over_budget"):
        assert metrics[name] == counts[name]
    assert metrics["train_episodes"] == counts["train"]


def test_dicts_rows_and_json_are_records():
    turns = [
        beam.Row(role="user", content="a"),
        beam.Row(role="user", content="b"),
        beam.Row(role="assistant", content="c"),
    ]
    records = [
        beam.Row(id="row", messages=turns),
        {"id": "dict", "messages": [{"role": "user", "content": "d"}, {"role": "assistant", "content": "e"}]},
        json.dumps(
            {"messages": [{"role": "user", "content": "d"}, {"role": "assistant", "content": "e"}]}
        ).encode(),
    ]
    with pipeline() as p:
        blocks = (
            p
            | beam.Create(range(3))
            | beam.Map(records.__getitem__)
            | MergeSpeakerTurns()
            | AccumulateEpisodes()
            | DedupeEpisodes()
        )
        assert_that(pairs(blocks), equal_to([("a b", "c"), ("d", "e")]))


def test_records_give_the_same_ids_in_any_order(tmp_path):
    conversations = [chat(f"q{n}", f"r{n}", "bye") for n in range(30)]
    rows = [
        {"conversation_id": c, "turn_id": t, "speaker": who, "text": text}
        for c, turns in enumerate(conversations)
        for t, (who, text) in enumerate(turns)
    ]
    for name, records in (("forwards", rows), ("backwards", rows[::-1])):
        with pipeline() as p:
            (
                p
                | beam.Create(records)
                | ReadConversations()
                | AccumulateEpisodes()
                | WriteEpisodes(tmp_path / name)
            )
    assert read_rows(tmp_path / "forwards") == read_rows(tmp_path / "backwards")
    assert sorted(read_pairs(tmp_path / "forwards")) == sorted(reference.dataset(conversations)[0])


def test_utterances_without_an_order_are_refused():
    rows = [{"conversation_id": 1, "speaker": who, "text": "hi"} for who in ("user", "assistant")]
    with pytest.raises(RuntimeError, match=r"fields\.order"), pipeline() as p:
        p | beam.Create(rows) | ReadConversations()


def test_a_filtered_episode_is_counted_and_its_turn_stays_as_context(tmp_path):
    data = write_messages(tmp_path / "a.jsonl", [chat("a", "rude", "c")])
    with pipeline() as p:
        episodes = p | ReadConversations(data) | beam.Map(lambda block: block) | AccumulateEpisodes()
        episodes | FilterEpisodes(lambda row: row["continuation"] != "rude") | WriteEpisodes(tmp_path / "out")
    assert read_pairs(tmp_path / "out") == [("a\nrude", "c")]
    assert Store(str(tmp_path / "out")).catalog().counts["removed"] == 1

    with pytest.raises(RuntimeError, match="overwrite=True"), pipeline() as p:
        p | ReadConversations(data) | AccumulateEpisodes() | WriteEpisodes(tmp_path / "out")


def test_wrong_settings_fail_when_the_transform_is_made():
    with pytest.raises(UsageError, match="Did you mean 'min_turns'"):
        AccumulateEpisodes(min_turn=3)


def test_a_kept_field_cannot_replace_a_column():
    with pytest.raises(UsageError, match="own columns"):
        ReadConversations("a.jsonl", keep=["context"])


def test_a_kept_field_cannot_hide_behind_the_split(tmp_path):
    data = write_messages(tmp_path / "a.jsonl", [chat("a", "b")], split="dev")
    with pytest.raises(RuntimeError, match="keeps 'split'"), pipeline() as p:
        p | ReadConversations(data, keep=["split"]) | AccumulateEpisodes() | EpisodeRows()


def test_merging_twice_counts_once(tmp_path):
    data = write_messages(tmp_path / "a.jsonl", [[("user", "a"), ("user", " "), *chat("b", "c")]])
    with pipeline() as p:
        merged = p | ReadConversations(data) | MergeSpeakerTurns() | "Again" >> MergeSpeakerTurns()
        merged | AccumulateEpisodes() | WriteEpisodes(tmp_path / "out")
    counts = Store(str(tmp_path / "out")).catalog().counts
    assert [counts[name] for name in ("utterances", "empty_utterances", "merged", "turns")] == [4, 1, 1, 2]


@pytest.mark.parametrize("late", [DedupeEpisodes(), WriteEpisodes("out"), EpisodeRows(), PlanBatches()])
def test_a_missing_step_is_named_while_the_pipeline_is_built(late):
    with pytest.raises(UsageError, match=r"Apply \w+Episodes before it"):
        pipeline() | ReadConversations("a.jsonl") | late


def test_the_example_with_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", str(EXAMPLES / "corpus/support.jsonl"), str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "own_pipeline.py"), run_name="__main__")
    assert Store(str(tmp_path)).catalog().counts["dropped by no_order_numbers"] == 8
    assert not any("48213" in context for context, _ in read_pairs(tmp_path))


def test_the_yaml_example(tmp_path):
    variables = {
        "provider": str(files("turnmill.transforms") / "provider.yaml"),
        "input": str(EXAMPLES / "corpus/support.jsonl"),
        "output": str(tmp_path),
    }
    beam_yaml.run(
        [
            f"--yaml_pipeline_file={EXAMPLES / 'beam_yaml.yaml'}",
            f"--jinja_variables={json.dumps(variables)}",
            "--runner=FnApiRunner",
        ]
    )
    assert {row["topic"] for row in read_rows(tmp_path)} == {"repairs", "rentals", "sales"}
    assert read_summary(tmp_path)["batch_size"] == 8


def test_a_pool_field_that_was_not_read_is_an_error(tmp_path):
    data = write_messages(tmp_path / "a.jsonl", [chat("a", "b")], topic="t")
    p = pipeline()
    written = p | ReadConversations(data) | AccumulateEpisodes() | WriteEpisodes(tmp_path / "out")
    written | PlanBatches() | MeasureExposure(cell="topic")
    with pytest.raises(RuntimeError, match="'topic', which was not read"):
        p.run()
