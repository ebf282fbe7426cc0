"""`turnmill run`."""

from typing import Annotated

import typer

from turnmill.commit.plans import Resume
from turnmill.config import Config
from turnmill.config.code import Function
from turnmill.pipelines.commands.arguments import Input, Output, Paths, config_and_flags
from turnmill.pipelines.process import CLOUD_CLIENTS, importing, without_torch
from turnmill.storage.files import is_remote


def run(
    words: Paths,
    input: Input = None,
    output: Output = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard the dataset, and read all the logs again.")
    ] = False,
    rebuild: Annotated[
        bool,
        typer.Option("--rebuild", help="Apply changed settings to the stored conversations."),
    ] = False,
    from_step: Annotated[
        int | None, typer.Option(min=0, metavar="S", help="Give new data to a trainer that is at step S.")
    ] = None,
    plan: Annotated[
        str | None,
        typer.Option(metavar="ID", help="With --from-step: the trainer's plan, if not the latest."),
    ] = None,
) -> None:
    """Build a dataset, or add what is new to it.

    Any of Beam's flags may follow the paths, such as --runner=DataflowRunner or --direct_num_workers=4.
    --dry_run prints the job's steps and runs none.
    """
    config, flags = config_and_flags(words, input, output)
    # Beam takes a second to import, which other commands and a wrong config need not wait for.
    with importing(without=() if _may_use_cloud(config, flags) else CLOUD_CLIENTS):
        from turnmill.pipelines.commit import commit
        from turnmill.pipelines.display.outcome import print_outcome
        from turnmill.pipelines.display.progress import progress_bar
        from turnmill.pipelines.runners import choose_runner
        from turnmill.pipelines.streaming import run_streams

    if run_streams(config, flags, may_start=not (overwrite or rebuild) and from_step is None):
        return
    runner = choose_runner(config, flags)
    with without_torch(not _has_own_code(config)), progress_bar(shown=runner.is_embedded):
        outcome = commit(
            config, runner=runner, overwrite=overwrite, rebuild=rebuild, resume=Resume(from_step, plan)
        )
    print_outcome(outcome, config.output, overwritten=overwrite or rebuild)


def _has_own_code(config: Config) -> bool:
    steps = (*config.steps, *(step for source in config.sources for step in source.steps))
    return any(isinstance(value, Function) for settings in (*config.sources, *steps) for _, value in settings)


def _may_use_cloud(config: Config, flags: list[str]) -> bool:
    return (
        any(map(is_remote, config.paths))
        or any(source.pubsub for source in config.sources)
        or any("runner" in option for option in (*config.beam, *flags))
    )
