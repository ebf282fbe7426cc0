"""What `turnmill remove` says before it asks, and when it is done."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from turnmill.commit.filtering import unfilled_budgets
from turnmill.commit.removal.selection import Selection, Selector
from turnmill.core.terminal import excerpt, say
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import load_plan
from turnmill.exposure.report.wording import counted
from turnmill.exposure.view import View
from turnmill.pipelines.commands.display import print_table

_EXAMPLES, _STEPS = 10, 12


def print_selection(store: Store, catalog: Catalog, selection: Selection, rejects: int) -> None:
    rows = sum(int(each.sum()) for each in selection.rows.values())
    parts = [
        f"{counted(selection.counts.total(), 'conversation')}, with {len(selection.episode_ids):,} training "
        f"and {selection.validation:,} validation episodes",
        *[counted(rows, "stored row")] * bool(rows),
        *[counted(rejects, "reject")] * bool(rejects),
    ]
    say(f"This matches {'; '.join(parts)}.")
    if selection.conversations:
        examples = islice(_examples(store, catalog, selection), _EXAMPLES)
        print_table(["conversation", "source", "shard", "begins"], ["record"], examples)
    if len(selection.episode_ids) and catalog.plans:
        showings = (_showings(store, catalog, record.id, selection) for record in catalog.plans)
        print_table(["plan", "at steps"], ["showings"], showings)
    for note in _notes(catalog, selection):
        say(note)


def print_removed(catalog: Catalog, output: str, selector: Selector) -> None:
    say(f"Removed. {output} now has {catalog.episodes('train'):,} training episodes.")
    if selector.field:
        say(f"Later runs leave out every conversation with that {selector.field}, new ones too.")
    for name, room in unfilled_budgets(catalog).items():
        say(
            f"Source {name!r} is now {room:,} short of its max_conversations. New logs fill that up, and "
            "`turnmill run CONFIG --rebuild` does so from the stored ones."
        )
    if catalog.plans and catalog.plan().stands_in_for:
        say("A trainer that is at step S goes on under the plan of `turnmill run CONFIG --from-step S`.")
    say(
        "This cannot reach the logs themselves, exports and other copies, the reader's cache on other "
        "machines or in another folder, a bucket's soft-deleted or older objects, or a trained model."
    )


def _examples(store: Store, catalog: Catalog, selection: Selection) -> Iterator[tuple[str, ...]]:
    seen = set()
    for number, chosen in selection.conversations.items():
        block = load_block(store, catalog.blocks[number], ("id", "source", "shard", "record", "text"))
        for row in np.flatnonzero(chosen).tolist():
            names = [block.conversations[name][row].as_py() for name in ("id", "source", "shard", "record")]
            if tuple(names) not in seen:  # a conversation that grew is stored again
                seen.add(tuple(names))
                text = block.turns["text"][int(block.offsets[row])].as_py()
                yield *(excerpt(each or "", 40) for each in (*names[:3], text)), str(names[3])


def _showings(store: Store, catalog: Catalog, plan_id: str, selection: Selection) -> list[str]:
    plan, ids = load_plan(store, catalog, plan_id), selection.episode_ids
    total = int(plan.row_times(plan.table.rows_of(ids), plan.total_steps).sum())
    steps = View(store, catalog, plan, plan.total_steps).first_showings(ids, total)["steps"]
    distinct = list(dict.fromkeys(steps))
    listed = ", ".join(map(str, distinct[:_STEPS])) + ", …" * (len(distinct) > _STEPS or total > len(steps))
    return [plan_id + " (current)" * (plan_id == catalog.plan().id), listed, f"{total:,}"]


def _notes(catalog: Catalog, selection: Selection) -> Iterator[str]:
    selector = selection.selector
    if selector.field and (
        blind := [name for name, each in catalog.sources.items() if selector.field not in each.fields]
    ):
        yield f"These sources did not keep {selector.field}, so they are not searched: {', '.join(blind)}."
    if selector.column == "shard" and len(selection.cut):
        yield "A conversation keeps its rows in other shards, and its episodes are made again from those."
    if selector.column == "shard" and len(selection.cut) < len(selection.identities):
        yield "A conversation that went through steps goes whole, with its rows in other shards."
