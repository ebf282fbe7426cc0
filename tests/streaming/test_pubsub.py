"""The command and the streaming job against Google's fake Pub/Sub, and a watch on a bucket."""

import json
import signal
import time
import uuid
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from google.cloud import pubsub_v1

from tests.building import build, read_pairs, read_rejects
from tests.streaming.helpers import (
    SUBSCRIPTION,
    config_of,
    marker,
    message_source,
    pairs_of,
    traffic,
    utterance,
    whole,
)
from turnmill.dataset.folder import Store
from turnmill.pipelines.streaming import LandSubscriptions
from turnmill.sources.streaming.inbox import Inbox
from turnmill.storage.files import Files

pytestmark = pytest.mark.services

SPLIT = {"validation": 0.3}
KILL_ON_CALL = """
import os, signal
from google.cloud.pubsub_v1 import SubscriberClient
from turnmill.pipelines.commit import Writer
from turnmill.sources.streaming.inbox import Inbox
from turnmill.sources.streaming.inbox import GrowingShard
{} = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def topic(service):
    service("PUBSUB")
    name = f"t{uuid.uuid4().hex}"
    path, subscription = f"projects/my-project/topics/{name}", f"projects/my-project/subscriptions/{name}"
    publisher = pubsub_v1.PublisherClient()
    publisher.create_topic(name=path)
    with pubsub_v1.SubscriberClient() as subscriber:
        subscriber.create_subscription(name=subscription, topic=path, ack_deadline_seconds=10)

    def publish(bodies):
        for sent in [publisher.publish(path, body) for body in bodies]:
            sent.result()

    def settings(path="messages", **pubsub):
        return {"sources": [{"path": path, "pubsub": {"subscription": subscription, **pubsub}}]}

    return SimpleNamespace(publish=publish, settings=settings, subscription=subscription)


def trained(output):
    store = Store(str(output))
    return store.catalog().episodes("train") if store.find("dataset.json") else 0


@pytest.mark.parametrize(
    "point",
    ["Inbox._write", "SubscriberClient.acknowledge", "GrowingShard.add", "Inbox._compact", "Writer.commit"],
)
def test_a_kill_between_pull_and_commit_loses_nothing(topic, watch_command, tmp_path, point):
    clean, noisy = traffic(0, 30)
    (tmp_path / "all.jsonl").write_bytes(b"\n".join(clean))
    expected = build([tmp_path / "all.jsonl"], tmp_path / "at-once", split=SPLIT)
    settings = topic.settings() | {"split": SPLIT}
    topic.publish(noisy[:-25])
    assert watch_command(settings, KILL_ON_CALL.format(point)).end() == -signal.SIGKILL
    topic.publish(noisy[-25:])
    watch = watch_command(settings)
    watch.until(f"Now {expected.episodes('train')} in training and {expected.episodes('validation')} in")
    assert watch.stop(signal.SIGTERM) == 0
    for name in ("train", "validation"):
        assert sorted(read_pairs(tmp_path / "out", name)) == sorted(read_pairs(tmp_path / "at-once", name))
    assert read_rejects(tmp_path / "out") == []


def test_idle_time_end_markers_restarts_and_bad_messages(topic, watch_command, tmp_path):
    out, watch = tmp_path / "out", watch_command(topic.settings(grace_seconds=1))
    topic.publish([marker("a"), b"\xff", utterance("a", 1), utterance("b", 0), utterance("a", 0)])
    watch.until(lambda: trained(out) == 1)
    assert watch.stop(signal.SIGINT) == 0
    assert "kept for the next watch: 1" in watch.said
    topic.publish([utterance("a", 1), utterance("a", 2), utterance("b", 1), whole("x", "y")])
    watch = watch_command(topic.settings(idle_seconds=3))
    watch.until(lambda: trained(out) == 4)
    assert watch.stop(signal.SIGTERM) == 0
    assert sorted(read_pairs(out)) == [*pairs_of("a0", "a1", "a2"), ("b0", "b1"), ("x", "y")]
    assert len(read_rejects(out)) == 1
    assert list((tmp_path / "messages/.held").iterdir()) == []


def test_a_missing_subscription_is_named(topic, watch_command):
    watch = watch_command(topic.settings(subscription="projects/my-project/subscriptions/absent"))
    assert watch.end() == 2
    assert "There is no subscription projects/my-project/subscriptions/absent" in watch.said


def test_messages_and_files_in_a_bucket(topic, watch_command, new_bucket):
    bucket = new_bucket("gs")
    sources = [*topic.settings(f"{bucket}/messages")["sources"], {"path": f"{bucket}/logs"}]
    watch = watch_command({"sources": sources, "output": f"{bucket}/out"})
    for count in (1, 2):
        topic.publish([whole("question", f"answer {count}")])
        watch.until(f"Now {count} in training")
    Files().write(f"{bucket}/logs/a.jsonl", whole("from", "a file"))
    watch.until("Now 3 in training")
    assert watch.stop(signal.SIGTERM) == 0
    assert json.loads(Files().read(f"{bucket}/out/exposure/summary.json"))["episodes"] == 3


def test_the_streaming_job_lands_what_watch_commits(topic, watching, tune, tmp_path):
    tune(LANDING_SECONDS=1)
    source = message_source(tmp_path / "messages", {"subscription": topic.subscription, "idle_seconds": 3})
    topic.publish([utterance("a", 1, end=True), utterance("b", 1), utterance("a", 0), utterance("b", 0)])
    pipeline = beam.Pipeline(BundleBasedDirectRunner(), PipelineOptions(["--streaming"]))
    pipeline | LandSubscriptions([source])
    job, watch = pipeline.run(), watching(config_of(source, tmp_path / "out"))
    try:
        for _ in range(600):
            watch.wait()
            if trained(tmp_path / "out") == 2:
                break
            time.sleep(0.1)
    finally:
        job.cancel()
    assert sorted(read_pairs(tmp_path / "out")) == [("a0", "a1"), ("b0", "b1")]


@pytest.mark.slow
def test_an_outage_is_reported_once_and_releases_nothing(watch_command, tmp_path):
    source = message_source(tmp_path / "messages")
    Inbox(source, source.pubsub, Files()).receive([utterance("a", 0), utterance("a", 1)], 0)
    settings = {
        "sources": [{"path": "messages", "pubsub": {"subscription": SUBSCRIPTION, "idle_seconds": 2}}]
    }
    watch = watch_command(settings, "import os; os.environ['PUBSUB_EMULATOR_HOST'] = '127.0.0.1:9'")
    watch.until("could not be reached")
    time.sleep(4)
    assert watch.stop(signal.SIGTERM) == 0
    assert watch.said.count("could not be reached") == 1
    assert "kept for the next watch: 1" in watch.said
