"""`turnmill run`: its progress, and then its result, what to act on, and the counts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from turnmill.commit.plans import Resume
from turnmill.config import Config
from turnmill.core.ledger import LEFT_OUT_AS, NO_LOSS_BY, Count
from turnmill.core.terminal import console, excerpt, plain, say, warn
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.funnel import feedback_lines, funnel_sums
from turnmill.dataset.plans import Taught, showings_in_a_pass, taught
from turnmill.exposure.measure import summarize
from turnmill.exposure.report.findings import private_or_lost, wasted_tokens
from turnmill.exposure.report.wording import counted, share
from turnmill.pipelines.commands.arguments import Input, Output, Paths, config_and_flags
from turnmill.pipelines.commands.display import (
    new_table,
    print_findings,
    print_plan,
    print_table,
    print_tokens,
)
from turnmill.pipelines.process import CLOUD_CLIENTS, importing, without_torch
from turnmill.sources.changes import some_of
from turnmill.storage.files import absolute, is_remote

if TYPE_CHECKING:
    from turnmill.pipelines.commit import RunResult

# More columns than this do not fit a terminal, so the sources then get a table of their own.
_SOURCE_COLUMNS = 3
# How the counts begin that are listed below a sum, and are no part of it.
_NOTES: dict[str, str] = {Count.RECORDS: LEFT_OUT_AS, Count.UTTERANCES: NO_LOSS_BY}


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
    --dry_run prints the job's stages and runs none.
    """
    config, flags = config_and_flags(words, input, output)
    # Beam takes a second to import, which other commands and a wrong config need not wait for.
    with importing(without=() if _may_use_cloud(config, flags) else CLOUD_CLIENTS):
        from turnmill.pipelines.commit import commit
        from turnmill.pipelines.runners import choose_runner
        from turnmill.pipelines.streaming import run_streams

    if run_streams(config, flags, may_start=not (overwrite or rebuild) and from_step is None):
        return
    runner = choose_runner(config, flags)
    with without_torch(not config.has_own_code), progress_bar(shown=runner.is_embedded):
        outcome = commit(
            config, runner=runner, overwrite=overwrite, rebuild=rebuild, resume=Resume(from_step, plan)
        )
    print_outcome(outcome, config.output, overwritten=overwrite or rebuild)


def _may_use_cloud(config: Config, flags: list[str]) -> bool:
    return (
        any(map(is_remote, config.paths))
        or any(source.pubsub for source in config.sources)
        or any("runner" in option for option in (*config.beam, *flags))
    )


@contextmanager
def progress_bar(shown: bool) -> Iterator[None]:
    from turnmill.transforms._common import listening  # which imports Beam

    terminal = console(stderr=True)
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=terminal, transient=True, disable=not (shown and terminal.is_terminal))
    task = bar.add_task("Starting", total=None)

    def advance(activity: str, finished: int, total: int) -> None:
        if not bar.live.is_started:
            bar.start()  # only now, since workers cannot be forked once its thread runs
        restarts = activity != bar.tasks[0].description
        bar.update(
            task, description=activity, total=total, advance=finished, completed=0 if restarts else None
        )

    try:
        with listening(advance):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()


def print_outcome(outcome: "RunResult", output: str, *, overwritten: bool) -> None:
    before, after, gone, copies, thinned = outcome
    if copies:
        warn(f"These files were skipped, since each is a copy of a log beside it: {some_of(copies)}")
    if gone:
        names = some_of([record.path for record in gone])
        warn(f"These files are gone from the input, and their episodes stay in the dataset: {names}")
    if thinned:
        warn(
            f"Some rows of feedback have left these files, and still count: {some_of(thinned)}. "
            "To take a rating back, give its key a row with no score."
        )
    if after is None:
        return
    say(f"{_news(None if overwritten else before, after)} {output}. See report.html there.\n")
    store = Store(absolute(output))
    summary, measures = summarize(store, after), after.plan().measures
    assert measures  # or there would be no summary
    repeats, tokens = showings_in_a_pass(store, after), measures.tokens
    print_findings(private_or_lost(store, after, measures))
    if tokens:
        tokens = replace(
            tokens, sources={name: use.repeated(repeats.get(name, 1)) for name, use in tokens.sources.items()}
        )
        print_findings(wasted_tokens(tokens.total, after.settings))
    print_plan(summary)
    if (last := after.plan().plan.segments[-1]).top_up:
        console().print(
            f"From step {last.first_step:,}, the plan has {counted(last.steps, 'more step')}, with the "
            "episodes that are still due a showing and the old ones that batches.replay adds."
        )
    if len(repeats) > 1 or set(repeats.values()) != {1}:
        print_mixture(repeats, taught(store, after))
    if tokens:
        print_tokens(tokens, after.settings)
    print_funnel(after)


def print_mixture(repeats: dict[str, float], of_sources: Taught) -> None:
    """What each source teaches in a pass, the largest first."""
    amounts = Counter({name: round(of_sources.amounts[name] * times) for name, times in repeats.items()})
    unit = "tokens with loss" if of_sources.is_in_tokens else "bytes of continuations"
    rows = (
        [excerpt(name, 30), f"{repeats[name]:.4g}", f"{amount:,}", share(amount, amounts.total())]
        for name, amount in amounts.most_common()
    )
    print_table(["training source"], ["repeat", f"{unit} in a pass", "share"], rows)


def print_funnel(catalog: Catalog) -> None:
    total = catalog.funnel()
    sources = {excerpt(name, 30): catalog.funnel(name) for name in catalog.sources}
    columns = [*sources.items()] if len(sources) <= _SOURCE_COLUMNS else []
    if len(columns) != 1:
        columns.append(("all", total))

    def cells(name: str) -> list[str]:
        return [f"{counts[name]:,}" for _, counts in columns]

    table = new_table([""], [name for name, _ in columns])
    for each in funnel_sums(total):
        for sign, name, words in each.lines():
            if total[name] or sign in ("", "=") or name == Count.MERGED:
                table.add_row(plain(f"{sign} {words}".strip()), *cells(name))
        prefix = _NOTES.get(each.whole[0])
        for name in sorted(name for name in total if prefix and name.startswith(prefix)):
            table.add_row(f"  {excerpt(name, 60)}", *cells(name), style="dim")
        if Count.MERGED in each.dropped:
            table.add_row("  merge share", *(_merge_share(counts) for _, counts in columns), style="dim")
        table.add_section()
    for name, words in feedback_lines(total).items():
        table.add_row(words, *cells(name))
    console().print(table)

    if len(sources) > _SOURCE_COLUMNS:
        rows = []
        for name, counts in sources.items():
            written = (f"{counts[split]:,}" for split in ("train", "validation"))
            rows.append([name, f"{counts[Count.RECORDS]:,}", _merge_share(counts), *written])
        print_table(["source"], ["records", "merge share", "train", "validation"], rows)


def _merge_share(counts: Counter[str]) -> str:
    return share(counts[Count.MERGED], counts[Count.UTTERANCES])


def _news(before: Catalog | None, after: Catalog) -> str:
    if before is None:
        return f"Wrote {counted(after.episodes('train'), 'training episode')} to"
    if before == after:
        return "Nothing is new, and nothing changed in"
    if before.commit == after.commit:
        return "No data is new. Brought the plan and the report up to date in"
    added = after.next_id("train") - before.next_id("train")
    retired = before.episodes("train") + added - after.episodes("train")
    news = f"Added {counted(added, 'training episode')}"
    return f"{news} and retired {retired:,} in" if retired else f"{news} to"
