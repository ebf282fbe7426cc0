"""`turnmill remove`."""

import sys
from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated

import numpy as np
import typer

from turnmill.commit.filtering import unfilled_budgets
from turnmill.commit.selection import SameText, Selection, Selector, same_text, unsearched_sources
from turnmill.core.arrays import Records
from turnmill.core.errors import UsageError
from turnmill.core.terminal import excerpt, say, warn
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import plan_of_rows
from turnmill.dataset.scan import ScannedBlock, scan
from turnmill.exposure.report.wording import counted
from turnmill.exposure.view import BlockExposure, View
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.pipelines.commands.display import print_table
from turnmill.pipelines.process import CLOUD_CLIENTS, importing
from turnmill.storage.files import absolute, is_remote

_EXAMPLES, _STEPS = 10, 12


def remove(
    dataset: Dataset,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUE", help="Conversations with this value in a kept field."),
    ] = None,
    conversation: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Conversations with this id.")
    ] = None,
    shard: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="All of one log file, as the `shard` column names it."),
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="All of one source.")] = None,
    from_step: Annotated[
        int | None, typer.Option(min=0, metavar="S", help="Keep the first S steps, for a trainer to resume.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Erase conversations from a dataset for good.

    It shows what matches and asks first. Later runs do not add them again.
    """
    output = absolute(dataset)
    with importing(without=() if is_remote(output) else CLOUD_CLIENTS):
        from turnmill.pipelines import removal

    remaining: list[SameText] = []

    def confirm(store: Store, catalog: Catalog, selection: Selection) -> bool:
        _print_selection(store, catalog, selection)
        if where or conversation:
            remaining.extend(same_text(store, catalog, selection))
        return yes or _asks()

    selector = Selector.of(where or [], conversation or [], shard or [], source)
    after = removal.remove(output, selector, confirm, from_step)
    if after is None:
        warn("Nothing was removed.")
        raise typer.Exit(1)
    _print_removed(after, output, selector, remaining)


def _asks() -> bool:
    sys.stdout.flush()
    print("Erase this for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        raise UsageError(
            "There was no answer, so nothing was removed. Give --yes to remove without being asked."
        )
    return answer.strip().lower() in ("y", "yes")


def _print_selection(store: Store, catalog: Catalog, selection: Selection) -> None:
    counts, rows = selection.counts, sum(int(each.sum()) for each in selection.rows.values())
    parts = [
        f"{counted(counts['conversations'], 'conversation')}, with {counts['train']:,} training "
        f"and {counts['validation']:,} validation episodes",
        *[counted(rows, "stored row")] * bool(rows),
        *[counted(counts["corrections"], "correction")] * bool(counts["corrections"]),
        *[counted(counts["rejects"], "reject")] * bool(counts["rejects"]),
    ]
    say(f"This matches {'; '.join(parts)}.")
    if selection.conversations:
        examples = islice(_examples(store, catalog, selection), _EXAMPLES)
        print_table(["conversation", "source", "shard", "begins"], ["record"], examples)
    if counts["train"] and catalog.plans:
        showings = (_showings(store, catalog, record.id, selection) for record in catalog.plans)
        print_table(["plan", "at steps"], ["showings"], showings)
    for note in _notes(catalog, selection):
        say(note)


def _print_removed(catalog: Catalog, output: str, selector: Selector, remaining: list[SameText]) -> None:
    unsearched = unsearched_sources(catalog, selector)
    done = f"Removed from the sources that have {selector.field}" if unsearched else "Removed"
    say(f"{done}. {output} now has {catalog.episodes('train'):,} training episodes.")
    if unsearched:
        say(f"These sources do not keep that field, so they could not be searched: {', '.join(unsearched)}.")
    if selector.field and (waiting := sum(each.unmatched for each in catalog.feedback_keys.values())):
        say(
            f"The feedback under {counted(waiting, 'key')} names no stored reply. A correction there was "
            f"searched only if its row has the field {selector.field}."
        )
    if remaining:
        say(f"Much the same text remains in {counted(len(remaining), 'other conversation')}:")
        first = sorted(remaining, key=lambda each: each.source not in unsearched)[:_EXAMPLES]
        lines = ((*(excerpt(name or "", 40) for name in names), str(record)) for *names, record in first)
        print_table(["conversation", "source", "shard"], ["record"], lines)
        say("To remove one of those too, give its --conversation and --source.")
    if selector.field:
        say(f"Later runs leave out every conversation with that {selector.field}, new ones too.")
    for name, room in unfilled_budgets(catalog).items():
        say(
            f"Source {name!r} is now {room:,} short of its max_conversations. New logs will take those "
            "places. To fill them from the stored conversations now, run `turnmill run CONFIG --rebuild`."
        )
    if catalog.plans and catalog.plan().stands_in_for:
        say("To resume a trainer that stopped at step S, first run `turnmill run CONFIG --from-step S`.")
    say(
        "Turnmill cannot reach the logs themselves, exports and other copies, a reader's cache on another "
        "machine or in another folder, a bucket's soft-deleted or older objects, or a trained model. "
        "The text may still be in those."
    )


def _examples(store: Store, catalog: Catalog, selection: Selection) -> Iterator[tuple[str, ...]]:
    def described(each: ScannedBlock) -> list[tuple[str, ...]]:
        block = each.block.select(selection.conversations[each.number])
        heads = block.conversations.select(["id", "source", "shard", "record"])[:_EXAMPLES].to_pylist()
        texts = block.turns["text"].take(block.offsets[: len(heads)]).to_pylist()
        return [
            (*(excerpt(each or "", 40) for each in (*names, text)), str(record))
            for (*names, record), text in zip(map(dict.values, heads), texts, strict=True)
        ]

    seen, columns = set(), ("id", "source", "shard", "record", "text")
    for line in chain.from_iterable(scan(store, catalog, described, columns, only=selection.conversations)):
        if line not in seen:  # a conversation that grew is stored again
            seen.add(line)
            yield line


def _showings(store: Store, catalog: Catalog, plan_id: str, selection: Selection) -> list[str]:
    """Retired episodes count too, since the plans from before their retirement have shown them."""

    def selected(shown: BlockExposure) -> Records:
        return shown.episodes(selection.conversations[shown.number][shown.block.owner[shown.ends]])

    plan = plan_of_rows(store, catalog, plan_id)
    view = View(store, catalog, plan, plan.total_steps)
    episodes = np.concatenate([*view.scan(selected, only=selection.conversations)])
    total, steps = int(episodes["times"].sum()), view.listing([view.earliest(episodes)])["steps"]
    distinct = list(dict.fromkeys(steps))
    listed = ", ".join(map(str, distinct[:_STEPS])) + ", …" * (len(distinct) > _STEPS or total > len(steps))
    return [plan_id + " (current)" * (plan_id == catalog.plan().id), listed, f"{total:,}"]


def _notes(catalog: Catalog, selection: Selection) -> Iterator[str]:
    selector = selection.selector
    if unsearched := unsearched_sources(catalog, selector):
        yield f"These sources have no {selector.field}, so they are not searched: {', '.join(unsearched)}."
    if selector.column == "shard" and len(selection.cut):
        yield (
            "Some of these conversations also have records in other files. Those records stay, and the "
            "episodes are made again from them."
        )
    if selector.column == "shard" and len(selection.ended):
        yield (
            "Some of these conversations also have records in other files. Those are erased too, because "
            "their episodes cannot be made again without the config's steps."
        )
