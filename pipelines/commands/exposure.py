"""`turnmill exposure`."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from turnmill.core.errors import UsageError
from turnmill.exposure.api import Exposure
from turnmill.exposure.view import Answer
from turnmill.pipelines.commands.arguments import Dataset, PlanId
from turnmill.pipelines.display.lookups import (
    print_conversation,
    print_episode,
    print_evaluation,
    print_phrase,
    print_text,
)
from turnmill.pipelines.display.summary import print_summary, print_totals


def exposure(
    dataset: Dataset,
    step: Annotated[
        int | None, typer.Option(metavar="S", help="Count steps 0 to S-1. Default: the whole plan.")
    ] = None,
    plan: PlanId = None,
    episode: Annotated[int | None, typer.Option(metavar="ID", help="Look up a training episode.")] = None,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Look up a conversation.")] = None,
    text: Annotated[str | None, typer.Option(help="Look up the whole text of a turn.")] = None,
    contains: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Look up a part of a turn, without case.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Look up a regular expression, without case.")
    ] = None,
    evaluation: Annotated[
        str | None, typer.Option("--eval", metavar="FILE", help="Look up the items of an evaluation set.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --eval: the field that holds the items.")
    ] = None,
    totals: Annotated[bool, typer.Option("--totals", help="Total by source, role and kept field.")] = False,
    world_size: Annotated[
        int, typer.Option(min=1, metavar="W", help="Say which of W training processes saw it.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how often the model has seen the data at a step."""
    lookups: list[tuple[Any, Callable[..., Answer], Callable[[Answer], None]]] = [
        (episode, Exposure.episode, print_episode),
        (conversation, Exposure.conversation, print_conversation),
        (text, Exposure.text, print_text),
        (contains, Exposure.contains, print_phrase),
        (regex, Exposure.regex, print_phrase),
        (evaluation, partial(Exposure.evaluation, field=field), print_evaluation),
    ]
    if len(asked := [each for each in lookups if each[0] is not None]) + totals > 1:
        raise UsageError(
            "Give only one of --episode, --conversation, --text, --contains, --regex, --eval and --totals."
        )
    if field is not None and evaluation is None:
        raise UsageError("--field names the field of an evaluation set. Give the set with --eval.")
    seen = Exposure(dataset, plan)
    if asked:
        [(sought, look_up, show)] = asked
        answer = look_up(seen, sought, step, world_size=world_size)
    elif totals:
        answer, show = seen.totals(step), partial(print_totals, settings=seen.settings)
    else:
        answer, show = seen.summary(step), print_summary
    if as_json:
        print(json.dumps(answer))
    else:
        show(answer)
