"""`turnmill remove`."""

import sys
from typing import Annotated, Any

import typer

from turnmill.core.errors import UsageError
from turnmill.core.terminal import warn
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.pipelines.process import CLOUD_CLIENTS, importing
from turnmill.storage.files import absolute, is_remote


def remove(
    dataset: Dataset,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="Conversations with this value in a kept field."),
    ] = None,
    conversation: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Conversations with this id.")
    ] = None,
    shard: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="All of one log file, as the `shard` column names it."),
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="All of one source.")] = None,
    from_step: Annotated[
        int | None, typer.Option(min=0, metavar="S", help="Let a trainer that is at step S go on.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase conversations from a dataset for good.

    It shows what matches and asks first. Later runs do not add them again.
    """
    output = absolute(dataset)
    with importing(without=() if is_remote(output) else CLOUD_CLIENTS):
        from turnmill.commit.removal.selection import Selector
        from turnmill.pipelines import removal
        from turnmill.pipelines.display.removal import print_removed, print_selection

    def confirm(*found: Any) -> bool:
        print_selection(*found)
        return yes or _asks()

    selector = Selector.of(where or [], conversation or [], shard or [], source)
    after = removal.remove(output, selector, confirm, from_step)
    if after is None:
        warn("Nothing was removed.")
        raise typer.Exit(1)
    print_removed(after, output, selector)


def _asks() -> bool:
    sys.stdout.flush()
    print("Erase this for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise UsageError(
            "There was no answer, so nothing was removed. Give --yes to remove without being asked."
        )
    return answer.strip().lower() in ("y", "yes")
