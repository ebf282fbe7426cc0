"""`turnmill batch`."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from turnmill.files import absolute
from turnmill.pipelines.commands.arguments import Dataset, PlanId
from turnmill.store.fetch import fetch_episodes
from turnmill.store.folder import Store
from turnmill.terminal import console, excerpt

_SHOWN = 120


def batch(
    dataset: Dataset,
    step: Annotated[int, typer.Option(metavar="S", help="The step, from 0.")],
    rank: Annotated[int, typer.Option(metavar="R", help="Show only this rank's slots.")] = 0,
    world_size: Annotated[int, typer.Option(metavar="W", help="The number of ranks.")] = 1,
    plan: PlanId = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show the episodes of one training step."""
    store = Store(absolute(dataset))
    catalog = store.catalog()
    ids, is_padding = catalog.plan(plan).plan.batch(step, rank, world_size)
    rows = fetch_episodes(store, catalog, ids).append_column("is_padding", [is_padding]).to_pylist()
    if as_json:
        for row in rows:
            print(json.dumps(row))
        return
    table = Table("slot", "episode", "end of context", "continuation", box=box.SIMPLE)
    for slot, row in enumerate(rows, rank * len(rows)):
        context, continuation = _sides(row)
        padding = " (padding)" * row["is_padding"]
        ending = "…" * (len(context) > _SHOWN) + excerpt(context[-_SHOWN:], _SHOWN)
        table.add_row(str(slot), f"{row['episode_id']}{padding}", ending, excerpt(continuation, _SHOWN))
    console().print(table)


def _sides(row: dict[str, Any]) -> tuple[str, str]:
    if "context" in row:
        return row["context"] or "", row["continuation"]
    prompt, completion = ("\n".join(map(_message, row[side])) for side in ("prompt", "completion"))
    return prompt, completion


def _message(message: dict[str, Any]) -> str:
    called = (call["function"] for call in message["tool_calls"] or ())
    parts = (message["content"], *(f"{each['name']}({each['arguments']})" for each in called))
    return f"{message['role']}: {' '.join(filter(None, parts))}"
