"""Exposure at a step as a whole, for people: the plan, the pool and the totals."""

from typing import Any

import msgspec
from rich.table import Table

from turnmill.config import EpisodeSettings
from turnmill.core.terminal import console, excerpt
from turnmill.episodes.token_use import TokenSummary
from turnmill.exposure.report.tokens import token_table
from turnmill.exposure.report.warnings import wasted_tokens
from turnmill.exposure.report.wording import counted, how_often, percentile_words, share
from turnmill.pipelines.display.parts import print_findings, print_table

_COUNTS, _VALUES = 12, 20
_AMOUNTS = ("episodes", "seen", "showings", "bytes_shown", "tokens_shown")


def print_summary(summary: dict[str, Any]) -> None:
    """Print what `turnmill.exposure.summary.summarize` gives."""
    print_plan(summary)
    _print_pool(summary["pool"])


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
    held_out, evaluated = validation["episodes"], validation["per_evaluation"]
    rows = validation.get("rows", held_out)
    amount = counted(held_out, "episode") + f" in {counted(rows, 'row')}" * is_packed
    covers = f"{amount}; one evaluation covers {evaluated:,} ({share(evaluated, rows)})"
    lines.add_row("Validation", covers if held_out else "none")
    console().print(lines)


def print_totals(answer: dict[str, Any], settings: EpisodeSettings) -> None:
    console().print(f"At step {answer['step']:,} of {answer['total_steps']:,}, in plan {answer['plan']}")
    for heading, rows in (("source", answer["source"]), ("role", answer["role"]), *answer["fields"].items()):
        # Packed episodes share their tokens, so the sum of their lengths is not what a model is fed.
        amounts = [name for name in _AMOUNTS if name in rows[0] and not (settings.pack and "tokens" in name)]
        lines = []
        for row in rows[:_VALUES]:
            value = "(no value)" if row["value"] is None else excerpt(row["value"], 60)
            lines.append([value, *(f"{row[name]:,}" for name in amounts)])
        print_table([excerpt(heading, 40)], [name.replace("_", " ") for name in amounts], lines)
        if len(rows) > _VALUES:
            console().print(f"These are the {_VALUES} most shown of {len(rows):,}. --json lists them all.")
    if "tokens" in answer:
        tokens = msgspec.convert(answer["tokens"], TokenSummary)
        print_tokens(tokens, settings, with_showings=True)
        print_findings(wasted_tokens(tokens.total, settings))


def print_tokens(summary: TokenSummary, settings: EpisodeSettings, *, with_showings: bool = False) -> None:
    headings, lines = token_table(summary, settings, with_showings=with_showings)
    # The two columns of showings get a table of their own, since a terminal is too narrow for all.
    for some in (slice(-2), slice(-2, None)) if with_showings else (slice(None),):
        rows = (["all" if name is None else excerpt(name, 30), *cells[some]] for name, cells in lines)
        if headings:
            print_table(["training source"], headings[some], rows)
    if summary.lengths:
        console().print(f"Tokens in an episode: {percentile_words(summary.lengths)}\n")


def _showings(shown: dict[str, int]) -> str:
    counts = [f"{how_often(int(times))}: {episodes:,}" for times, episodes in shown.items()]
    return "; ".join(counts if len(counts) <= _COUNTS else [*counts[: _COUNTS - 1], "…", counts[-1]])


def _print_pool(pool: dict[str, Any]) -> None:
    out, pairs = console(), sum(pool["histogram"])
    if not pairs:
        out.print("\nPool: no cell has two or more candidates.\n")
        return
    out.print(
        f"\nPool: {pool['cells']:,} cells have two or more candidates, "
        f"{pool['mean_candidates']:.2f} on average. "
        f"A pair is carried by c = {pool['mean_count']:.3f} training episodes on average, "
        f"and {share(pool['never_shown_share'])} of pairs are never shown."
    )
    rows = []
    for c, count in enumerate(pool["histogram"]):
        means = (f"{pool[key][c]:.2f}" if count else "-" for key in ("sightings", "sightings_by_epoch_end"))
        label = f"{c}+" if c == len(pool["histogram"]) - 1 else str(c)
        rows.append([label, f"{count:,}", share(count, pairs), *means])
    print_table([], ["c", "pairs", "share", "sightings so far", "by the epoch's end"], rows)
