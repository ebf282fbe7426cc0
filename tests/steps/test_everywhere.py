"""Steps do the same in a preview, a watch, a stream, Beam YAML, and on ordered rows that grow."""

import json
from importlib.resources import files

import pytest
from apache_beam.testing.util import assert_that
from apache_beam.yaml import main as beam_yaml

from tests.building import build, chat, configure, read_pairs, write_messages, write_rows
from tests.steps.test_python import texts, tidy  # noqa: F401
from tests.streaming.conftest import watching  # noqa: F401
from tests.streaming.helpers import utterance, whole
from tests.streaming.test_native import new_pipeline, stream_of
from turnmill import Exposure
from turnmill.commit.preview import preview_source
from turnmill.storage.files import Files
from turnmill.transforms import ApplySteps, AssembleConversations

# ruff: noqa: F811  (the fixtures are imported)

CHATS = [chat("buy spam", "no"), chat("it is hunter2", "ok")]


def test_in_a_preview(logs, out, tidy):
    config = configure([write_messages(logs / "a.jsonl", CHATS)], out, steps=[tidy])
    preview = preview_source(config.sources[0], config, Files())
    assert [(each["context"], each["continuation"]) for each in preview.episodes] == [("it is", "ok")]
    assert preview.ledger.counts["dropped by tidy"] == 1


@pytest.mark.slow
def test_in_a_watch(watching, logs, out, tidy):
    watch = watching(configure([logs], out, steps=[tidy, "mask"]))
    write_messages(logs / "ann@example.com.jsonl", CHATS)
    watch.wait()
    write_messages(logs / "ann@example.com.jsonl", [*CHATS, chat("spam", "a"), chat("b hunter2", "c")])
    watch.wait()
    watch.wait(60)
    assert (read_pairs(out), watch.warnings) == ([("it is", "ok"), ("b", "c")], [])
    assert {each.commit: each.counts["dropped by tidy"] for each in watch.commits} == {1: 1, 2: 2}


def test_in_a_stream(tidy):
    messages = [whole("spam", "no"), utterance("c", 1, "ok", end=True), utterance("c", 0, "a hunter2")]

    def check(blocks):
        assert [each for block in blocks for each in texts(block)] == [["a", "ok"]]
        assert sum(block.ledger.counts["dropped by tidy"] for block in blocks) == 1

    with new_pipeline() as pipeline:
        stream = pipeline | stream_of(messages, 1000, 1000)
        assert_that(stream | AssembleConversations() | ApplySteps([tidy]), check)


@pytest.mark.slow
def test_in_beam_yaml(logs, out, tidy):
    chain = [
        {"type": "ReadConversations", "config": {"path": str(write_messages(logs / "a.jsonl", CHATS))}},
        {"type": "MapConversations", "config": {"function": tidy["python"]}},
        {"type": "ApplySteps", "config": {"steps": [{"replace": {"pattern": "ok", "with": "fine"}}]}},
        {"type": "AccumulateEpisodes"},
        {"type": "WriteEpisodes", "config": {"output": str(out)}},
    ]
    providers = [{"include": str(files("turnmill.transforms") / "provider.yaml")}]
    spec = json.dumps({"providers": providers, "pipeline": {"type": "chain", "transforms": chain}})
    beam_yaml.run([f"--yaml_pipeline={spec}", "--runner=FnApiRunner"])
    assert read_pairs(out) == [("it is", "fine")]


def test_a_row_meets_a_masks_function_once_and_a_turn_without_loss_is_counted_once(logs, out):
    def pseudonym(text):
        return text.replace("Ann", "Ann-1")

    steps = [{"no_loss": {"matches": "^ok$"}, "name": "curt"}, {"mask": {"python": pseudonym}}]
    write_rows(logs / "0.csv", [("c", 0, "user", "Ann"), ("c", 1, "assistant", "ok"), ("c", 2, "user", "so")])
    build([logs], out, steps=steps)
    write_rows(logs / "1.csv", [("c", 3, "assistant", "Bye Ann")])
    for rebuild in (False, True):
        assert build([logs], out, steps=steps, rebuild=rebuild).counts["turns given no loss by curt"] == 1
        assert read_pairs(out) == [("Ann-1\nok", "so"), ("Ann-1\nok\nso", "Bye Ann-1")]
    assert "given no loss by curt" in Exposure(out).text("ok")["turns"][0]["why"]
    assert "Turns given no loss by curt" in (out / "report.html").read_text()
