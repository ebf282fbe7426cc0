"""A pipeline of the public transforms appends and resumes as the command does."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import apache_beam as beam
import pyarrow.compute as pc
import pytest
from apache_beam.testing.util import assert_that, equal_to

from tests.building import (
    alternating_rows,
    build,
    chat,
    message_records,
    read_pairs,
    read_summary,
    snapshot,
    write_messages,
    write_rows,
)
from turnmill.core.blocks import with_columns
from turnmill.core.errors import UsageError
from turnmill.dataset.folder import Store
from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    EpisodeRows,
    FilterConversations,
    MapConversations,
    MeasureExposure,
    MergeSpeakerTurns,
    OpenDataset,
    PlanBatches,
    ReadConversations,
    WriteEpisodes,
    append_to,
)

EXAMPLE = Path(__file__).parents[2] / "examples/own_pipeline.py"


def pipeline():
    return beam.Pipeline("FnApiRunner")


def test_the_example_gives_the_bytes_of_the_command_also_after_an_append(tmp_path, logs, monkeypatch):
    settings = {
        "steps": [{"python": f"{EXAMPLE}:no_order_numbers"}],
        "split": {"validation": 0.1},
        "batches": {"size": 8, "epochs": 2},
    }
    monkeypatch.setattr("sys.argv", ["", str(logs), str(tmp_path / "own")])
    for day in range(2):
        write_messages(
            logs / f"{day}.jsonl", [chat(f"order {9990 + n}", f"r{n % 15}.{day}") for n in range(20)]
        )
        write_rows(logs / f"{day}.csv", alternating_rows(range(5), range(day * 2, day * 2 + 2)))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        catalog = build([logs], tmp_path / "command", **settings)
        assert snapshot(tmp_path / "own") == snapshot(tmp_path / "command")
    assert (catalog.commit, catalog.counts["dropped by no_order_numbers"]) == (2, 20)
    assert catalog.counts["extended"] == 5


def append(logs, out, step, fail_after_storing=False):
    with append_to(out, logs) as dataset, pipeline() as p:
        episodes = p | ReadConversations(dataset) | MapConversations(step) | AccumulateEpisodes()
        deduped = episodes | DedupeEpisodes(dataset)
        deduped | (beam.Map(lambda _: 1 / 0) if fail_after_storing else WriteEpisodes(dataset))


def shout(conversation):
    return conversation | {"turns": [turn | {"text": turn["text"].upper()} for turn in conversation["turns"]]}


def test_a_failed_pipeline_is_resumed_unless_its_steps_have_changed(logs, out):
    write_messages(logs / "a.jsonl", [chat("a", "b")])
    with pytest.raises(Exception, match="division"):
        append(logs, out, lambda conversation: conversation, fail_after_storing=True)
    with pytest.raises(RuntimeError, match="had other steps"):
        append(logs, out, shout)
    with pytest.raises(Exception, match="division"):
        append(logs, out, shout, fail_after_storing=True)
    written = max(each.stat().st_mtime_ns for each in (out / "store/blocks").iterdir())
    append(logs, out, shout)
    assert read_pairs(out) == [("A", "B")]
    assert [each.stat().st_mtime_ns for each in (out / "store/blocks").iterdir()] == [written]


def masked_records(p):
    return p | beam.Create(message_records([chat("mail <EMAIL>", "done")])) | MergeSpeakerTurns()


def masked_blocks(p, logs):
    def mask(block):
        text = pc.replace_substring_regex(block.turns["text"], r"\S+@\S+", "<EMAIL>")
        return replace(block, turns=with_columns(block.turns, text=text))

    return p | ReadConversations(logs) | "Mask" >> beam.Map(mask)


@pytest.mark.parametrize(
    ("cleaned", "steps"),
    [
        (lambda p, logs: masked_records(p), "[a pipeline's own records], are none, and only the pipeline"),
        (masked_blocks, "[Mask], are none, and only the pipeline"),
        (lambda p, logs: p | ReadConversations(logs) | FilterConversations(bool), "[bool], are none"),
    ],
)
def test_a_run_refuses_a_dataset_whose_steps_it_cannot_repeat(logs, out, cleaned, steps):
    write_messages(logs / "a.jsonl", [chat("mail ann@example.com", "done")])
    with pipeline() as p:
        cleaned(p, logs) | AccumulateEpisodes(split={"validation": 1e-9}) | WriteEpisodes(out)
    before = snapshot(out)
    with pytest.raises(UsageError, match=re.escape(f"Changed: steps (were {steps}")):
        build([logs], out, split={"validation": 1e-9})
    with pytest.raises(UsageError, match=r"split\.validation \(was 1e-09, is 0\.0\)"):
        build([logs], out)
    assert snapshot(out) == before


def test_a_dataset_that_exists_is_planned_and_measured_again(logs, out):
    write_messages(logs / "a.jsonl", [chat(f"q{n}", f"r{n}") for n in range(6)])
    build([logs], out)
    with pipeline() as p:
        p | OpenDataset(out) | PlanBatches(size=2) | MeasureExposure()
    assert (read_summary(out)["total_steps"], len(Store(str(out)).catalog().plans)) == (3, 2)


@pytest.mark.parametrize("as_blocks", [False, True])
def test_bounded_input_may_be_in_windows(logs, out, as_blocks):
    conversations = [chat("a", "b"), chat("a", "b"), chat("c", "d")]
    with pipeline() as p:
        given = p | (
            ReadConversations(write_messages(logs / "a.jsonl", conversations))
            if as_blocks
            else beam.Create(message_records(conversations))
        )
        windowed = given | beam.WindowInto(beam.window.FixedWindows(10))
        windowed | MergeSpeakerTurns() | AccumulateEpisodes() | DedupeEpisodes() | WriteEpisodes(out)
    assert sorted(read_pairs(out)) == [("a", "b"), ("c", "d")]


def test_budgets_and_caps_hold_without_dedupe(logs, out):
    write_messages(logs / "a.jsonl", [chat(f"q{n}", "same") for n in range(9)])

    def episodes(p):
        return p | ReadConversations(logs, max_conversations=5) | AccumulateEpisodes(max_per_continuation=3)

    with pipeline() as p:
        episodes(p) | WriteEpisodes(out)
    counts = Store(str(out)).catalog().counts
    assert [counts[name] for name in ("over_budget", "capped", "train")] == [4, 2, 3]
    with pytest.raises(RuntimeError, match="Apply it before EpisodeRows"), pipeline() as p:
        episodes(p) | EpisodeRows()


def test_a_turn_that_a_map_empties_is_dropped(logs):
    write_messages(logs / "a.jsonl", [chat("a", "gone", "b", "c")])

    def empty(block):
        return replace(
            block,
            turns=with_columns(block.turns, text=pc.replace_substring(block.turns["text"], "gone", " ")),
        )

    with pipeline() as p:
        rows = (
            p
            | ReadConversations(logs)
            | MergeSpeakerTurns()
            | beam.Map(empty)
            | AccumulateEpisodes()
            | EpisodeRows()
        )
        assert_that(
            rows | beam.Map(lambda row: (row["context"], row["continuation"])), equal_to([("a b", "c")])
        )
