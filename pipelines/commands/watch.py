"""`turnmill watch`."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from turnmill.core.ledger import Count
from turnmill.core.terminal import say, warn
from turnmill.dataset.catalog import Catalog
from turnmill.exposure.report.wording import counted
from turnmill.pipelines.commands.arguments import Input, Output, config_and_flags
from turnmill.pipelines.process import without_torch


def watch(
    words: Annotated[
        list[str], typer.Argument(metavar="CONFIG | FOLDER... [BEAM FLAGS]", show_default=False)
    ],
    input: Input = None,
    output: Output = None,
    from_step: Annotated[
        int | None,
        typer.Option(min=0, metavar="S", help="Give the data so far to a trainer that is at step S."),
    ] = None,
) -> None:
    """Add log files and Pub/Sub messages to a dataset as they arrive.

    It goes on until Ctrl-C.
    """
    config, flags = config_and_flags(words, input, output)
    with _stop_signals() as is_stopping, without_torch(not config.has_own_code):
        # Beam takes a second to import, which other commands and a wrong config need not wait for.
        from turnmill.pipelines import watch as watching
        from turnmill.pipelines.commit import commit
        from turnmill.pipelines.runners import choose_runner
        from turnmill.pipelines.streaming import sources_to_pull

        reporter = _Terminal()
        # A job on a cluster takes minutes to start, so the commits run here whatever the config names.
        runner = choose_runner(config, [*flags, "--runner=DirectRunner"])
        if runner.is_dry_run:
            commit(config, runner=runner)
            return
        pulled = sources_to_pull(config, flags)
        places = [each.pubsub.subscription for each in pulled if each.pubsub]
        places += [path for each in config.sources if each not in pulled for path in each.path]
        reporter.warn(f"Watching {', '.join(places)}. Ctrl-C stops.")
        watching.watch(config, runner, reporter, pulled=pulled, from_step=from_step, is_stopping=is_stopping)
    reporter.warn("Stopped.")


class _Terminal:
    def __init__(self) -> None:
        self._has_explained_plan = False

    def warn(self, message: str) -> None:
        warn(message)

    def committed(self, before: Catalog | None, after: Catalog) -> None:
        if before is None or before.commit != after.commit:
            added = after.funnel()
            added.subtract(before.funnel() if before else {})
            rejects = sum(added[each] for each in (Count.MALFORMED, Count.MEDIA, Count.LATE))
            self._print(
                f"Commit {after.commit}: {counted(added[Count.RECORDS], 'record')}, {rejects:,} rejected, "
                f"{added['train']:+,} training episodes. Now {after.episodes('train'):,} in training and "
                f"{after.episodes('validation'):,} in validation."
            )
        if not after.plans:
            return
        record = after.plan()
        if not (before and before.plans and before.plan().id == record.id):
            steps = counted(record.plan.total_steps, "step")
            episodes = counted(record.plan.episodes, "episode")
            self._print(f"Plan {record.id}: {steps} over {episodes}.")
        if len(record.plan.segments) > 1 and not self._has_explained_plan:
            self._has_explained_plan = True
            self.warn(
                f"New episodes are stored, but plan {record.id} does not get them, since a trainer may be "
                "following it. To add them, start watch again with --from-step and the trainer's next step. "
                "With --from-step 0, watch makes a new plan whenever the dataset grows."
            )

    def _print(self, news: str) -> None:
        say(f"{time.strftime('%H:%M:%S')} {news}")


@contextmanager
def _stop_signals() -> Iterator[Callable[[], bool]]:
    """SIGTERM acts as Ctrl-C does. Python drops an interrupt that hits a finalizer, so it is noted too."""
    received = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
