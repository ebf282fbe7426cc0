"""Any Beam transform may stand between two of Turnmill's, and is a step only if it changes something."""

from dataclasses import replace

import apache_beam as beam
import numpy as np
import pytest

from tests.building import block_of, build, chat, message_records, read_pairs, snapshot, write_messages
from turnmill.commit.other_transforms import account_for, traced
from turnmill.config.steps import StepRecord
from turnmill.core.blocks import with_columns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.dataset.recipe import _repeats
from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    Drop,
    MeasureExposure,
    MergeSpeakerTurns,
    PlanBatches,
    ReadConversations,
    WriteEpisodes,
    append_to,
)


def test_blocks_are_accounted_for_by_their_data():
    block = block_of(message_records([chat("a", "b"), chat("c", "d")]))

    def counts(*after):
        accounts = account_for([traced(block)[1]], [traced(each)[1] for each in after], "X")
        return sum((each.ledger for each in accounts), type(block.ledger)()).counts

    def with_text(*texts):
        return replace(block, turns=with_columns(block.turns, text=list(texts)))

    assert counts(with_text(*"abcd")) == {}
    assert counts(with_text(*"abcD")) == counts(block, block) == {"blocks changed by X": 1}
    halved = block.select(np.array([True, False]))
    assert counts(halved) == {"blocks changed by X": 1, "conversations": 1, "dropped by X": 1}
    assert counts() == {**block.ledger.counts, "conversations": 2, "dropped by X": 2}


def test_transforms_that_change_nothing_give_the_bytes_of_the_command(tmp_path, logs, out):
    write_messages(logs / "a.jsonl", [chat("a", "b"), chat("c", "d")])
    sources = logs, write_messages(tmp_path / "short.jsonl", [chat("alone")])  # an empty block, with a reject
    with append_to(out, *sources) as dataset, beam.Pipeline("FnApiRunner") as p:
        read = p | ReadConversations(dataset) | beam.Reshuffle()
        halves = read | beam.Partition(lambda block, _: len(block) % 2, 2)
        (
            [half | f"Merge {n}" >> MergeSpeakerTurns() for n, half in enumerate(halves)]
            | beam.Flatten()
            | AccumulateEpisodes()
            | beam.Filter(len)
            | DedupeEpisodes(dataset)
            | "Same draft" >> beam.Map(lambda draft: draft)
            | WriteEpisodes(dataset)
            | PlanBatches()
            | MeasureExposure()
        )
    assert build(sources, tmp_path / "command").counts["short"] == 1
    assert snapshot(out) == snapshot(tmp_path / "command")


@pytest.mark.slow
def test_a_filter_becomes_a_step_once_it_drops_a_block(logs, out):
    def append(name, conversations, label="Small"):
        write_messages(logs / name, conversations)
        with append_to(out, logs) as dataset, beam.Pipeline("FnApiRunner") as p:
            small = p | ReadConversations(dataset) | label >> beam.Filter(lambda block: len(block) < 2)
            small | AccumulateEpisodes() | DedupeEpisodes(dataset) | WriteEpisodes(dataset)
        return Store(str(out)).catalog()

    assert append("0.jsonl", [chat("a", "b")]).sources["logs"].steps == ()
    counts = append("1.jsonl", [chat("c", "d"), chat("e", "f")]).counts
    assert [counts[name] for name in ("records", "conversations", "dropped by Small")] == [3, 3, 2]
    assert [step.name for step in append("2.jsonl", [chat("g", "h")]).sources["logs"].steps] == ["Small"]
    assert read_pairs(out) == [("a", "b"), ("g", "h")]
    with pytest.raises(UsageError, match=r"were \[Small\], are none"):
        build([logs], out)
    with pytest.raises(UsageError, match=r"were \[Small\], are \[Other\].*same labels"):
        append("3.jsonl", [chat("i", "j")], "Other")


@pytest.mark.parametrize(
    ("now", "is_same"),
    [("Map(<lambda at job.py:12>)", True), ("Log | Map(<lambda at job.py:9>)", True), ("Reshuffle", False)],
)
def test_a_recorded_transform_is_known_by_its_label(now, is_same):
    assert (
        _repeats([StepRecord("Reshuffle | Map(<lambda at job.py:9>)", "")], [StepRecord(now, "")]) == is_same
    )


def test_an_error_in_a_users_pipeline_is_a_plain_message(logs):
    with pytest.raises(RuntimeError, match="No file matches") as failure, beam.Pipeline("FnApiRunner") as p:
        p | ReadConversations(logs / "none.jsonl")
    assert "turnmill-error:" not in str(failure.value)


@pytest.mark.slow
def test_branches_with_different_steps_are_counted_once_and_cannot_be_repeated(logs, out):
    write_messages(logs / "a.jsonl", [chat("a", "b"), chat("c", "d")])
    with beam.Pipeline("FnApiRunner") as p:
        read = p | ReadConversations(logs)
        dropping = read | "All" >> beam.Filter(len) | Drop(matches="c")
        merging = read | "None" >> beam.Filter(lambda _: False) | MergeSpeakerTurns()
        (dropping, merging) | beam.Flatten() | AccumulateEpisodes() | WriteEpisodes(out)
    counts = Store(str(out)).catalog().counts
    assert [counts.get(name) for name in ("records", "conversations", "dropped by None")] == [2, 2, None]
    with pytest.raises(UsageError, match="only the pipeline that built it"):
        build([logs], out, steps=[{"drop": {"matches": "c"}}])
