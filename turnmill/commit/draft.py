"""The draft of a commit: the last catalog, with the staged blocks and their counts added."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from turnmill.commit.recovery import recover
from turnmill.commit.source_checks import check_sources
from turnmill.commit.staging import Receipt
from turnmill.config import Config
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.ledger import Count, count_of_reason
from turnmill.dataset.catalog import FORMAT_VERSION, Catalog, SourceRecord
from turnmill.dataset.folder import Draft, Store, checksum
from turnmill.dataset.funnel import funnel_sums
from turnmill.dataset.rejects import without_retracted


def new_dataset(store: Store, overwrite: bool) -> Draft:
    """An empty draft in a folder that may be written to."""
    store.claim()
    existing = recover(store)
    if existing is not None and not overwrite:
        raise UsageError(f"{store.root} holds a dataset already. Pass overwrite=True, or name a new folder.")
    if existing is not None and store.decode(existing).removals:
        raise UsageError(
            f"Data was removed from {store.root}, and this pipeline could bring it back. "
            "Use append_to(..., overwrite=True), which keeps it out, or name a new folder."
        )
    return Draft(store, Catalog(FORMAT_VERSION), None if existing is None else checksum(existing))


def as_first_commit(empty: Draft, receipts: Sequence[Receipt]) -> Draft:
    """The draft of blocks that come with no config. It records the one that they amount to."""
    draft = with_receipts(empty, receipts)
    sources = tuple(record.source for record in draft.catalog.sources.values())
    if not sources:
        return draft
    config = Config(sources=sources, output=empty.store.root)
    return draft.having(config=config.recorded() | draft.catalog.config, kept=config.kept)


def with_receipts(draft: Draft, staged: Iterable[Receipt]) -> Draft:
    """The draft of the next commit, whose new blocks have yet to be compared with the others."""
    receipts = sorted(staged, key=_reading_order)
    if not receipts:
        return draft
    catalog = draft.catalog
    sources = dict(catalog.sources)
    for receipt in receipts:
        sources[receipt.source] = _added(sources.get(receipt.source), receipt)
    rejects, taken = without_retracted(
        draft, ((each.source, *at) for each in receipts for at in each.retracted)
    )
    for (name, reason), count in taken.items():
        counts = dict.fromkeys([Count.CONVERSATIONS.value, count_of_reason(reason)], -count)
        sources[name] = _plus(sources[name], counts, {reason: -count})
    check_sources(draft, sources, receipts)

    blocks = (*catalog.blocks, *(block for receipt in receipts for block in receipt.blocks))
    recipe = next((receipt.recipe for receipt in receipts if receipt.recipe), None)
    extensions = tuple(receipt.extensions for receipt in receipts if receipt.extensions)
    removed = tuple(mark for receipt in receipts for mark in receipt.removed)
    return draft._replace(has_new_data=True, extensions=extensions, removed=removed).having(
        commit=catalog.commit + 1,
        config=catalog.config | ({"episodes": recipe.episodes, "split": recipe.split} if recipe else {}),
        sources=sources,
        blocks=tuple(sorted(blocks, key=lambda block: block.split == "validation")),
        rows=(*catalog.rows, *(receipt.rows for receipt in receipts if receipt.rows)),
        rejects=(*rejects, *(receipt.rejects for receipt in receipts if receipt.rejects)),
    )


def require_episodes(catalog: Catalog) -> None:
    if catalog.episodes("train"):
        return
    counts = catalog.funnel()
    dropped = {
        name: words
        for each in funnel_sums(counts)
        for name, words in each.dropped.items()
        if name != Count.MERGED
    }
    reasons = dropped | {"validation": "in validation"}
    found = ", ".join(f"{counts[name]:,} {words}" for name, words in reasons.items() if counts[name])
    raise TurnmillError(
        f"No training episodes came of {counts[Count.RECORDS]:,} records{f': {found}' if found else ''}. "
        "`turnmill preview` shows how the input is read."
    )


def _reading_order(receipt: Receipt) -> tuple[int, int, str, list[str]]:
    # Blocks share a place only where users join the output of several readers.
    part, block, *_ = receipt.place
    return part, block, receipt.source, [record.conversations.checksum for record in receipt.blocks]


def _added(before: SourceRecord | None, receipt: Receipt) -> SourceRecord:
    new = receipt.account
    before = before or SourceRecord(new.settings)
    fields = before.fields | {
        name: found or before.fields.get(name, False) for name, found in new.fields.items()
    }
    steps = receipt.recipe.steps if receipt.recipe else before.steps
    readings = (*before.readings, *(each for each in new.readings if each not in before.readings))
    return replace(_plus(before, new.counts, new.reasons), fields=fields, steps=steps, readings=readings)


def _plus(record: SourceRecord, counts: Mapping[str, int], reasons: Mapping[str, int]) -> SourceRecord:
    def added(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
        return {name: n for name in sorted({*old, *new}) if (n := old.get(name, 0) + new.get(name, 0))}

    return replace(record, counts=added(record.counts, counts), reasons=added(record.reasons, reasons))
