"""What several commands take."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated

import typer

from turnmill.config import Config, config_for_paths, is_config_path, load_config
from turnmill.core.errors import UsageError

Dataset = Annotated[str, typer.Argument(metavar="DIR", help="The output folder of a run.")]
PlanId = Annotated[
    str | None, typer.Option("--plan", metavar="ID", help="An earlier plan. Default: the current one.")
]
CheckpointPath = Annotated[
    str | None,
    typer.Option(
        "--checkpoint", metavar="PATH", help="Ask about this checkpoint, or the latest in a model's folder."
    ),
]
Input = Annotated[str | None, typer.Option(metavar="PATH", help="Replace the path of the only source.")]
Output = Annotated[str | None, typer.Option(metavar="DIR", help="Where the dataset goes.")]
Paths = Annotated[list[str], typer.Argument(metavar="CONFIG | FILE...", help="A config, or data files.")]

# Flags that a command does not know are Beam's.
BEAM_FLAGS = {"ignore_unknown_options": True}


def config_and_flags(words: Sequence[str], input: str | None, output: str | None) -> tuple[Config, list[str]]:
    """The config that the leading paths give, and the Beam flags that follow them."""
    paths = list(takewhile(lambda word: not word.startswith("-"), words))
    flags = list(words[len(paths) :])
    if not paths:
        raise UsageError("Name a config or data files, before any Beam flags.")
    if any(map(is_config_path, paths)):
        if len(paths) > 1:
            raise UsageError(
                f"Give one config and nothing else, but got {len(paths)} paths. "
                "To read other files with a config, quote their pattern: --input 'data/*.jsonl'."
            )
        return load_config(paths[0], input=input, output=output), flags
    if input:
        raise UsageError("--input goes with a config. With data files, just list them all.")
    if not output:
        raise UsageError("Say where the dataset should go, with --output DIR.")
    return config_for_paths(paths, output), flags
