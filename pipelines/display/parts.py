"""The look that all results share."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Table

from turnmill.core.terminal import console, excerpt
from turnmill.exposure.report.warnings import Finding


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
        console().print(advice + (f" {excerpt(quote, 300)}" if quote else ""), end="\n\n")
