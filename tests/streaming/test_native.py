"""The transforms on unbounded input."""

import json
import time
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.io.gcp.gcsio import GcsIO
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.testing.util import assert_that, equal_to
from typer.testing import CliRunner

from tests.building import build, read_pairs, read_rejects
from tests.streaming.helpers import config_of, marker, message_source, pairs_of, traffic, utterance, whole
from turnmill.config import load_config
from turnmill.core.errors import UsageError
from turnmill.episodes.columns import episode_table
from turnmill.pipelines import cli, streaming
from turnmill.sources.streaming.inbox import land, named
from turnmill.sources.streaming.messages import MessageReader
from turnmill.storage.files import Files
from turnmill.transforms import (
    AccumulateEpisodes,
    AssembleConversations,
    DedupeEpisodes,
    LandMessages,
    MergeSpeakerTurns,
    ReadConversations,
    WriteEpisodes,
)

CONFIGS = Path(__file__).parents[2] / "configs"
# Deadlines count from the present at the earliest, so these streams run a day ahead of it.
START = int(time.time()) + 86_400


def new_pipeline():
    return beam.Pipeline(BundleBasedDirectRunner(), PipelineOptions(["--streaming"]))


@pytest.fixture(params=["direct", pytest.param("prism", marks=pytest.mark.services)])
def runner(request, service):
    """A new pipeline, and how its stream must end."""
    if request.param == "direct":
        # This runner lets the watermark pass timers that have yet to fire, so it cannot show a drain.
        return new_pipeline(), (1_000_000, 1000, 1000)
    flags = ["--streaming", "--runner=PrismRunner", f"--prism_location={service('PRISM')}"]
    return beam.Pipeline(options=PipelineOptions(flags)), ()


def stream_of(*events, start=START):
    """A list is messages, and a number is seconds of silence. The end is a drain."""
    stream, now = Stream(coder=beam.coders.BytesCoder()).advance_watermark_to(start), start
    for event in events:
        if isinstance(event, list):
            stream.add_elements(event)
        else:
            stream.advance_watermark_to(now := now + event)
    return stream.advance_watermark_to_infinity()


def check_pairs(episodes, expected):
    rows = episodes | beam.FlatMap(
        lambda block: [(row["context"], row["continuation"]) for row in episode_table(block).to_pylist()]
    )
    assert_that(rows, equal_to(expected))


def test_utterances_are_assembled_extended_and_never_repeated(runner):
    pipeline, ending = runner
    events = stream_of(
        [utterance("a", 2, end=True), utterance("b", 1), marker("b"), b"bad", whole("x", "y")],
        100,
        [utterance("a", 0), utterance("a", 1), utterance("a", 1), utterance("b", 0), utterance("c", 3)],
        20,
        [utterance("a", 1), utterance("a", 3), utterance("c", 0)],
        700,
        [utterance("c", 2), utterance("c", 4), utterance("b", 2)],
        *ending,
    )
    with pipeline:
        blocks = pipeline | events | AssembleConversations()
        expected = [*pairs_of("a0", "a1", "a2", "a3"), *pairs_of("b0", "b1", "b2"), ("x", "y")]
        # The first of these was out before the late utterance came. No later one lacks that.
        expected += [("c0", "c3"), ("c0 c2", "c3"), ("c0 c2\nc3", "c4")]
        check_pairs(blocks | MergeSpeakerTurns() | AccumulateEpisodes(), expected)
        reasons = blocks | beam.FlatMap(lambda block: [each.reason for each in block.ledger.rejects])
        assert_that(reasons, equal_to(["unusable message"]), label="Rejects")


def test_old_timestamps_tear_no_conversation_apart(runner):
    pipeline, ending = runner
    turns = [[utterance("a", turn)] for turn in range(3)]
    events = stream_of(turns[2], 3600, turns[1], 3600, turns[0], START, *ending, start=0)
    with pipeline:
        rows = pipeline | events | beam.Map(lambda body: beam.Row(**json.loads(body)))
        blocks = rows | AssembleConversations()
        check_pairs(blocks | MergeSpeakerTurns() | AccumulateEpisodes(), pairs_of("a0", "a1", "a2"))


@pytest.mark.slow
def test_a_conversation_keeps_its_split_as_it_grows():
    releases = ([utterance(f"c{n}", turn) for n in range(12) for turn in turns] for turns in ((0, 1), (2,)))
    with new_pipeline() as pipeline:
        splits = (
            pipeline
            | stream_of(next(releases), 700, next(releases), 700, 700)
            | AssembleConversations()
            | AccumulateEpisodes(split={"validation": 0.5})
            | beam.FlatMap(lambda block: block.conversations.select(["id", "validation"]).to_pylist())
        )

        def check(found):
            distinct = {(each["id"], each["validation"]) for each in found}
            assert (len(found), len(distinct), len({split for _, split in distinct})) == (24, 12, 2)

        assert_that(splits, check)


@pytest.mark.parametrize(
    "windows",
    [
        beam.window.GlobalWindows(),
        beam.window.FixedWindows(10),
        beam.window.SlidingWindows(20, 10),
        beam.window.Sessions(5),
    ],
    ids=lambda windows: type(windows).__name__,
)
def test_dedupe_spans_windows_and_the_whole_job(runner, windows):
    first, second = [whole("a", "b", "c"), whole("a", "b")], [whole("a", "b", "d"), whole("alone")]
    with runner[0] as pipeline:
        episodes = (
            pipeline
            | stream_of(first, 86_400, second)
            | beam.Map(json.loads)
            | beam.WindowInto(windows)
            | MergeSpeakerTurns()
            | AccumulateEpisodes()
            | DedupeEpisodes()
        )
        is_sliding = isinstance(windows, beam.window.SlidingWindows)
        assert episodes.windowing.windowfn == (beam.window.GlobalWindows() if is_sliding else windows)
        check_pairs(episodes, [("a", "b"), ("a\nb", "c"), ("a\nb", "d")])


@pytest.mark.parametrize(
    ("source", "episodes", "named_setting"),
    [
        ({}, {"split": {"validation": 0.1}}, "split.validation"),
        ({}, {"max_per_continuation": 3}, "max_per_continuation"),
        ({"split": "validation"}, {}, "split: validation"),
        ({"max_conversations": 5}, {}, "max_conversations"),
    ],
)
@pytest.mark.parametrize("reader", [AssembleConversations, ReadConversations])
def test_dedupe_refuses_what_a_stream_cannot_honour_before_it_starts(reader, source, episodes, named_setting):
    blocks = new_pipeline() | stream_of() | reader(**source) | AccumulateEpisodes(**episodes)
    with pytest.raises(UsageError, match=named_setting):
        blocks | "A user's step" >> beam.Map(lambda block: block) | DedupeEpisodes()


@pytest.mark.parametrize("reader", [AssembleConversations, ReadConversations, MergeSpeakerTurns])
def test_a_stream_is_not_written_as_a_dataset(reader, tmp_path):
    blocks = new_pipeline() | stream_of() | reader() | AccumulateEpisodes() | DedupeEpisodes()
    with pytest.raises(UsageError, match="LandMessages"):
        blocks | WriteEpisodes(str(tmp_path))


@pytest.mark.slow
def test_landed_shards_commit_as_one_file_does_and_a_drain_loses_nothing(runner, watching, tmp_path):
    pipeline, ending = runner
    clean, noisy = traffic(3, 25)
    unfinished = [utterance("open", 0), utterance("open", 1)]
    (tmp_path / "all.jsonl").write_bytes(b"\n".join([*clean, *unfinished]))
    (tmp_path / "all-whole.jsonl").write_bytes(whole("x", "y"))
    build([tmp_path / "all*"], tmp_path / "at-once", split={"validation": 0.3})
    source = message_source(tmp_path / "messages")
    with pipeline:
        events = stream_of(noisy[:60], 100, [*noisy[60:], b"bad", whole("x", "y")], 100, unfinished, *ending)
        pipeline | events | LandMessages(source)
    watching(config_of(source, tmp_path / "out", split={"validation": 0.3})).wait()
    for name in ("train", "validation"):
        assert sorted(read_pairs(tmp_path / "out", name)) == sorted(read_pairs(tmp_path / "at-once", name))
    assert len(read_rejects(tmp_path / "out")) == 1


def test_a_write_that_is_retried_changes_nothing(tmp_path):
    source = message_source(tmp_path)
    messages = map(MessageReader(source, source.pubsub).read, [whole("a", "b"), utterance("c", 0), b"bad"])
    shard = named(list(messages), 1.5)
    path = land(shard, source, Files())
    (first,) = Files().walk(str(tmp_path))
    assert (land(shard, source, Files()), Files().walk(str(tmp_path))) == (path, [first])


def test_a_dry_run_prints_the_streaming_graph(monkeypatch):
    monkeypatch.setattr(GcsIO, "is_soft_delete_enabled", lambda *args: False)
    quick = "--experiments=disable_logging_submission_environment"
    arguments = ["run", str(CONFIGS / "dataflow-streaming.yaml"), "--dry_run", quick]
    printed = CliRunner().invoke(cli.app, arguments, catch_exceptions=False).stdout
    for part in ("ReadFromPubSub", "LandMessages", "Dry run for DataflowRunner"):
        assert part in printed


def test_watch_leaves_a_subscription_to_the_job_that_was_started_on_it(tmp_path):
    config = config_of(message_source(tmp_path / "messages"), tmp_path / "out")
    assert streaming.sources_to_pull(config, []) == list(config.sources)
    assert streaming.sources_to_pull(config, ["--runner=DataflowRunner"]) == []
    Files().write(f"{tmp_path}/messages/.landed-by-dataflow", b"")
    assert streaming.sources_to_pull(config, []) == []


def test_a_local_run_commits_what_has_landed_and_points_to_watch(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(whole("a", "b"))
    arguments = ["run", str(CONFIGS / "pubsub.yaml"), f"--input={tmp_path}", f"--output={tmp_path}/out"]
    assert "turnmill watch" in CliRunner().invoke(cli.app, arguments, catch_exceptions=False).stderr
    assert read_pairs(tmp_path / "out") == [("a", "b")]
    assert load_config(str(CONFIGS / "watch.yaml")).sources[0].pubsub is None
