"""What several commands print: tables, findings, the plan and its tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from turnmill.config import EpisodeSettings
from turnmill.core.terminal import console, excerpt
from turnmill.episodes.token_use import TokenSummary
from turnmill.exposure.report.findings import Finding
from turnmill.exposure.report.wording import counted, how_often, percentile_words, share, token_table

_COUNTS = 12

_PLANS_NAMED = 5


def new_table(texts: Sequence[str], numbers: Sequence[str] = ()) -> Table:
    """Columns of text, and then of numbers. A cell that is too wide folds, and is never cut short."""
    table = Table(box=box.SIMPLE)
    for name in texts:
        table.add_column(name, overflow="fold")
    for name in numbers:
        table.add_column(name, justify="right", overflow="fold")
    return table


def print_table(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    table = new_table(texts, numbers)
    for row in rows:
        table.add_row(*row)
    console().print(table)


def print_findings(findings: Iterable[Finding]) -> None:
    for headline, advice, setting, _, quote in findings:
        console().print(f"{headline}. Setting: {setting}", style="bold")
        console().print(advice + (f"\n> {excerpt(quote, 300)}" if quote else ""), end="\n\n")


def subject_of(subject: dict[str, Any], plan: str) -> str:
    """Whether an answer is about what a trainer did, or only about what was planned."""
    if "checkpoint" in subject:
        return f"This is about the checkpoint {subject['checkpoint']}."
    said = f"This is about plan {plan}. For what a trainer really saw, add --checkpoint."
    if not (others := subject.get("other_plans")):
        return said
    earlier = f" and {len(others) - _PLANS_NAMED:,} earlier ones" * (len(others) > _PLANS_NAMED)
    return f"{said}\nThe dataset's other plans are {', '.join(others[::-1][:_PLANS_NAMED])}{earlier}."


def print_plan(summary: dict[str, Any]) -> None:
    validation = summary["validation"]
    lines, is_packed = Table.grid(padding=(0, 2)), "rows" in summary
    size = counted(summary["batch_size"], "row") if is_packed else f"{summary['batch_size']:,}"
    lines.add_row(
        "Training set",
        f"{counted(summary['episodes'], 'episode')} from "
        f"{counted(summary['conversations'], 'conversation')}, "
        f"{summary['episodes_per_conversation']:.2f} each"
        + (f", in {counted(summary['rows'], 'row')}" if is_packed else ""),
    )
    lines.add_row(
        f"Plan {summary['plan']}",
        f"{counted(summary['total_steps'], 'step')} of {size}: "
        f"{summary['steps_per_pass']:,} a pass, {summary['steps_per_epoch']:,} an epoch",
    )
    if summary["step"] < summary["total_steps"]:
        lines.add_row(
            f"At step {summary['step']:,}",
            f"{summary['passes_done']:.2f} passes done, "
            f"{share(summary['epoch_fraction'])} of epoch {summary['epoch']} (counting from 0)",
        )
        lines.add_row("Shown so far", _showings(summary["shown"]))
    lines.add_row("Shown by the end", _showings(summary["shown_by_end"]))
    if retired := summary.get("retired"):
        episodes, showings = counted(retired["episodes"], "episode"), counted(retired["showings"], "showing")
        lines.add_row("Retired since", f"{episodes} more, with {showings}")
    held_out, evaluated = validation["episodes"], validation["per_evaluation"]
    rows = validation.get("rows", held_out)
    amount = counted(held_out, "episode") + f" in {counted(rows, 'row')}" * is_packed
    covers = f"{amount}; one evaluation covers {evaluated:,} ({share(evaluated, rows)})"
    lines.add_row("Validation", covers if held_out else "none")
    console().print(lines)


def print_tokens(summary: TokenSummary, settings: EpisodeSettings, *, with_showings: bool = False) -> None:
    headings, lines = token_table(summary, settings, with_showings=with_showings)
    # A terminal is too narrow for all the columns, so they go into several tables.
    width = 3 if settings.pack else 4
    for some in (slice(start, start + width) for start in range(0, len(headings), width)):
        rows = (["all" if name is None else excerpt(name, 30), *cells[some]] for name, cells in lines)
        print_table(["training source"], headings[some], rows)
    if summary.lengths:
        console().print(f"Tokens in an episode: {percentile_words(summary.lengths)}\n")


def _showings(shown: dict[str, int]) -> str:
    counts = [f"{counted(episodes, 'episode')} {how_often(int(times))}" for times, episodes in shown.items()]
    return "; ".join(counts if len(counts) <= _COUNTS else [*counts[: _COUNTS - 1], "…", counts[-1]])
