"""`turnmill exposure`."""

import json
from typing import Annotated

import typer

from turnmill.exposure.summary import summarize
from turnmill.files import absolute
from turnmill.pipelines.commands.arguments import Dataset, PlanId
from turnmill.pipelines.display.summary import print_summary
from turnmill.store.folder import Store


def exposure(
    dataset: Dataset,
    step: Annotated[
        int | None, typer.Option(metavar="S", help="After steps 0 to S-1. Default: the end.")
    ] = None,
    plan: PlanId = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how often the model has seen the data at a step."""
    summary = summarize(Store(absolute(dataset)).catalog().plan(plan), step)
    if as_json:
        print(json.dumps(summary))
    else:
        print_summary(summary)
