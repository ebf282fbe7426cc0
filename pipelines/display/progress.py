"""The progress of a local run."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from turnmill.core.terminal import console
from turnmill.transforms._common import listening


@contextmanager
def progress_bar(shown: bool) -> Iterator[None]:
    terminal = console(stderr=True)
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=terminal, transient=True, disable=not (shown and terminal.is_terminal))
    task = bar.add_task("Starting", total=None)

    def advance(activity: str, finished: int, total: int) -> None:
        restarts = activity != bar.tasks[0].description
        bar.update(
            task, description=activity, total=total, advance=finished, completed=0 if restarts else None
        )

    with bar, listening(advance):
        yield
