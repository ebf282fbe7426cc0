"""The streaming job, which lands a config's Pub/Sub sources as shards for `watch` to commit."""

from collections.abc import Sequence
from typing import cast

import apache_beam as beam
import msgspec

from turnmill.config import Config, Source
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.terminal import excerpt, warn
from turnmill.dataset.folder import signature
from turnmill.pipelines.runners import LostContact, choose_runner
from turnmill.pipelines.runners.choice import is_dataflow, read_options
from turnmill.pipelines.runners.dataflow import DataflowJob, DataflowLauncher
from turnmill.sources.streaming.inbox import JOURNAL, require_pubsub
from turnmill.storage.files import Files, join
from turnmill.transforms import LandMessages

# Two readers of a subscription would each get a part of every conversation. This file names the job,
# and keeps `watch` and other jobs off.
_JOB_MARK = ".landed-by-dataflow"


class LandSubscriptions(beam.PTransform):
    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self._sources = sources

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        landed = (
            begin
            | f"ReadFromPubSub {source.name}" >> _reader(source.pubsub.subscription)
            | f"LandMessages {source.name}" >> LandMessages(source)
            for source in self._sources
            if source.pubsub
        )
        return tuple(landed) | beam.Flatten()


def _reader(subscription: str) -> beam.PTransform:
    try:
        return beam.io.ReadFromPubSub(subscription=subscription)
    except ValueError as error:
        raise UsageError(f"Dataflow cannot read {subscription}. {error}") from error


def subscribed(config: Config) -> list[Source]:
    return [source for source in config.sources if source.pubsub]


def streams_on_dataflow(config: Config, flags: Sequence[str]) -> bool:
    """Of the runners that keep state safely, only Dataflow has a Pub/Sub reader for Python."""
    return bool(subscribed(config)) and is_dataflow(read_options(config.beam, flags)[0])


def run_streams(config: Config, flags: Sequence[str], *, may_start: bool) -> bool:
    """What `turnmill run` does about Pub/Sub sources, and whether that was all."""
    if may_start and streams_on_dataflow(config, flags):
        _start(config, flags)
        return True
    for source in subscribed(config):
        warn(
            f"This run reads what has landed in {source.path[0]}, and pulls no messages. "
            "To pull and commit them as they come, use `turnmill watch`."
        )
    return False


def _start(config: Config, flags: Sequence[str]) -> None:
    """Submit the job, unless another reads one of its subscriptions, and wait until it runs."""
    sources, files = subscribed(config), Files()
    marks = [join(source.path[0], _JOB_MARK) for source in sources]

    def runner_for(name: str) -> DataflowLauncher:
        named = config.model_copy(update={"beam": {"job_name": name} | config.beam})
        return cast(DataflowLauncher, choose_runner(named, flags, streaming=True))

    subscriptions = sorted(source.pubsub.subscription for source in sources if source.pubsub)
    runner = runner_for(f"turnmill-{signature(subscriptions)[:8]}")
    if runner.is_dry_run:
        runner.run(lambda pipeline: pipeline | LandSubscriptions(sources))
        return
    for source in sources:
        if files.walk(journal := join(source.path[0], JOURNAL)):
            raise UsageError(
                f"{journal} holds conversations that a local watch has not landed. "
                "Let `turnmill watch CONFIG --runner=DirectRunner` release them first."
            )
    before = {mark: files.read(mark) for mark in marks if files.stat(mark)}
    for mark, data in before.items():
        if (other := _active_job(mark, data, runner)) is not None:
            runner = runner_for(other.name) if runner.is_update else runner
            if not runner.is_update or other.name != runner.job.name:
                raise UsageError(
                    f"{other} lands messages beside {mark} already, and two jobs would each get a part of "
                    "every conversation. Replace it with --update, or drain it first: "
                    f"{other.command('drain')}"
                )

    def record(job: DataflowJob) -> None:
        for mark in marks:
            files.write(mark, msgspec.json.encode(job._asdict()))

    record(runner.job)  # first, so that no job runs without one
    runner.on_submitted = record
    try:
        runner.run(lambda pipeline: pipeline | LandSubscriptions(sources))
    except LostContact:
        raise
    except TurnmillError:
        files.delete(mark for mark in marks if mark not in before)
        for mark, data in before.items():
            files.write(mark, data)
        raise
    for source in sources:
        warn(f"The job lands messages in {source.path[0]}. To commit them, keep `turnmill watch` running.")


def _active_job(mark: str, data: bytes, runner: DataflowLauncher) -> DataflowJob | None:
    try:
        job = DataflowJob(**msgspec.json.decode(data))
        # The service has taken a template's own name only if no other job has it.
        is_this_launch = runner.is_template and not job.id and job == runner.job
        return job if not is_this_launch and runner.is_active(job) else None
    except (msgspec.DecodeError, TypeError, OSError) as error:
        if runner.is_update:
            return None  # the service refuses to update a job that does not run
        raise TurnmillError(
            f"{mark} says that a job was started on this subscription, and whether it still runs cannot be "
            f"told ({excerpt(str(error), 200)}). Once that job is drained, delete the file."
        ) from error


def sources_to_pull(config: Config, flags: Sequence[str]) -> list[Source]:
    """The Pub/Sub sources that no streaming job lands."""
    pulled, has_job = [], streams_on_dataflow(config, flags)
    for source in subscribed(config):
        mark = join(source.path[0], _JOB_MARK)
        if Files().stat(mark):
            warn(f"A Dataflow job lands {source.name!r}. To pull here instead, drain it and delete {mark}.")
        elif has_job:
            warn(f"{source.name!r} is left to a Dataflow job. Start that with `turnmill run`.")
        else:
            require_pubsub()
            pulled.append(source)
    return pulled
