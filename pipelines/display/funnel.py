"""The closing table of a run."""

from collections import Counter

from rich import box
from rich.table import Table

from turnmill.ledger import Count
from turnmill.store.catalog import Catalog
from turnmill.store.funnel import FUNNEL
from turnmill.terminal import console, excerpt

# More columns than this do not fit a terminal, so the sources then get a table of their own.
_SOURCE_COLUMNS = 3


def print_funnel(catalog: Catalog) -> None:
    total = catalog.funnel()
    sources = {excerpt(name, 30): catalog.funnel(name) for name in catalog.sources}
    columns = [*sources.items()] if len(sources) <= _SOURCE_COLUMNS else []
    if len(columns) != 1:
        columns.append(("all", total))

    table = _table("", *(name for name, _ in columns))
    for each in FUNNEL:
        for sign, name, words in each.lines():
            if total[name] or sign in ("", "=") or name == Count.MERGED:
                table.add_row(f"{sign} {words}".strip(), *(f"{counts[name]:,}" for _, counts in columns))
        if Count.MERGED in each.dropped:
            table.add_row("  merge share", *(_merge_share(counts) for _, counts in columns), style="dim")
        table.add_section()
    console().print(table)

    if len(sources) > _SOURCE_COLUMNS:
        table = _table("source", "records", "merge share", "train", "validation")
        for name, counts in sources.items():
            written = (f"{counts[split]:,}" for split in ("train", "validation"))
            table.add_row(name, f"{counts[Count.RECORDS]:,}", _merge_share(counts), *written)
        console().print(table)


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE)
    for name in numbers:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _merge_share(counts: Counter[str]) -> str:
    return f"{counts[Count.MERGED] / max(counts[Count.UTTERANCES], 1):.1%}"
