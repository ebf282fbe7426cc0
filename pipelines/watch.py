"""`turnmill watch`: a loop around the commit pipeline, since no local runner can watch a folder."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from turnmill.config import Config, Source
from turnmill.pipelines.commit import writing
from turnmill.pipelines.runners import Runner
from turnmill.pipelines.watcher import Reporter, Watcher
from turnmill.sources.streaming.inbox import Inbox
from turnmill.sources.streaming.subscription import pulling
from turnmill.storage.files import Files


def watch(
    config: Config,
    runner: Runner,
    reporter: Reporter,
    *,
    pulled: Sequence[Source],
    from_step: int | None,
    is_stopping: Callable[[], bool],
) -> None:
    """Commit what arrives until Ctrl-C or `is_stopping`, and then bring the plan up to date."""
    with suppress(KeyboardInterrupt), ExitStack() as lock, ExitStack() as stack:
        watcher = Watcher(lock.enter_context(writing(config, runner)), reporter, from_step)
        inboxes, subscriptions = {}, []
        for source in pulled:
            assert source.pubsub
            inbox = inboxes[source.name] = Inbox(source, source.pubsub, Files())
            stack.callback(_close, source.name, inbox, reporter)
            subscriptions.append(
                stack.enter_context(pulling(source.pubsub.subscription, inbox, reporter.warn))
            )
        while not is_stopping():
            for subscription in subscriptions:
                subscription.check()
            if watcher.has_lost_lock:
                reporter.warn(
                    f"{config.output} was removed. Starting again with the shards that are there now."
                )
                lock.close()
                _wait_for_removal(config.output, config.watch.settle_seconds)
                watcher = watcher.started_again(lock.enter_context(writing(config, runner)))
            pause = watcher.poll(inboxes)
            from_step = watcher.from_step
            time.sleep(pause)
    # A lost lock also arrives as Ctrl-C. Letting go of it first tells the two apart.
    with writing(config, runner) as writer:
        Watcher(writer, reporter, from_step).finish(pulled)


def _wait_for_removal(output: str, quiet_seconds: float) -> None:
    """Until the folder stops changing, or the new dataset would lose files too."""
    before = None
    while (found := Files().walk(output)) != before:
        before = found
        time.sleep(quiet_seconds)


def _close(name: str, inbox: Inbox, reporter: Reporter) -> None:
    inbox.close()
    if inbox.held:
        reporter.warn(f"Unfinished conversations of {name!r}, kept for the next watch: {inbox.held:,}.")
