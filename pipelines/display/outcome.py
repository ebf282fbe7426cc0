"""What a run says when it ends: the result, then what to act on, then the counts."""

from collections import Counter

from turnmill.core.ledger import LEFT_OUT_AS, NO_LOSS_BY, Count
from turnmill.core.terminal import console, excerpt, plain, say, warn
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.funnel import funnel_sums
from turnmill.exposure.report.warnings import private_or_lost, wasted_tokens
from turnmill.exposure.report.wording import counted, share
from turnmill.exposure.summary import summarize
from turnmill.pipelines.commit import RunResult
from turnmill.pipelines.display.parts import new_table, print_findings, print_table
from turnmill.pipelines.display.summary import print_plan, print_tokens
from turnmill.sources.changes import some_of
from turnmill.storage.files import absolute

# More columns than this do not fit a terminal, so the sources then get a table of their own.
_SOURCE_COLUMNS = 3
# How the counts begin that are listed below a sum, and are no part of it.
_NOTES: dict[str, str] = {Count.RECORDS: LEFT_OUT_AS, Count.UTTERANCES: NO_LOSS_BY}


def print_outcome(outcome: RunResult, output: str, *, overwritten: bool) -> None:
    before, after, gone, copies = outcome
    if copies:
        warn(f"These files only repeat a shard beside them, and were not read again: {some_of(copies)}")
    if gone:
        names = some_of([record.path for record in gone])
        warn(f"These shards are gone from the input, and their rows are kept: {names}")
    if after is None:
        return
    say(f"{_news(None if overwritten else before, after)} {output}. See report.html there.\n")
    summary, measures = summarize(after), after.plan().measures
    assert measures  # or there would be no summary
    print_findings(private_or_lost(Store(absolute(output)), after, measures))
    if measures.tokens:
        print_findings(wasted_tokens(measures.tokens.total, after.settings))
    print_plan(summary)
    if measures.tokens:
        print_tokens(measures.tokens, after.settings)
    print_funnel(after)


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
