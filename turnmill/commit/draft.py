"""The draft of a commit: the last catalog, with the staged blocks and their counts added."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from turnmill.commit.new_shards import with_read_shards
from turnmill.commit.other_transforms import counted_once
from turnmill.commit.screening import require_no_looser, with_stricter_rules
from turnmill.commit.source_checks import check_sources
from turnmill.commit.staging import Receipt, discard_receipts
from turnmill.commit.transaction import Transaction
from turnmill.config import Config
from turnmill.config.steps import StepRecord
from turnmill.core.errors import TurnmillError, UsageError
from turnmill.core.ledger import Count, count_of_reason
from turnmill.dataset.catalog import Catalog, SourceRecord
from turnmill.dataset.folder import Draft
from turnmill.dataset.funnel import funnel_sums
from turnmill.dataset.recipe import OWN_RECORDS, Recipe, effective_steps, require_same_recipes
from turnmill.dataset.rejects import without_retracted
from turnmill.sources.matching import is_rewritten_feedback
from turnmill.sources.parts import Workload
from turnmill.sources.records import SeenRange

# What a reader has to tell beside its blocks. Its receipts are of ordered rows and of a killed run's blocks.
Found = Workload | SeenRange | Receipt

FOREIGN_BLOCKS = (
    "A dataset takes only the blocks of ReadConversations(dataset). Read your own records with "
    "ReadConversations(dataset, name=...), and change blocks with dataclasses.replace."
)


def require_appendable(
    transaction: Transaction, recipes: Mapping[str, Recipe], record_sources: Collection[str] = ()
) -> None:
    """Refuse, before anything is read, a pipeline whose episodes would not fit the dataset."""
    config, base, before = transaction.config, transaction.base, transaction.before
    with_origins = {
        name: recipe._replace(steps=(OWN_RECORDS, *recipe.steps)) if name in record_sources else recipe
        for name, recipe in recipes.items()
    }
    require_same_recipes(with_origins, base, config.output)
    require_no_looser(base, config.overlap)
    for recipe in recipes.values():
        applied = {step.checksum for step in recipe.steps}
        if missed := [step.label for step in config.steps if step.checksum not in applied]:
            raise UsageError(
                f"The pipeline leaves out the config's step {missed[0]}. Apply ApplySteps(config.steps)."
            )
    for name, record in before.sources.items() if before and not base.commit else ():
        if record.seen and name not in record_sources and before and before.holds_text_of(name):
            raise TurnmillError(
                f"--overwrite would lose data: {config.output} holds the source {name!r}, whose records came "
                "from a pipeline. Use --rebuild, overwrite it from that pipeline, or name a new folder."
            )


def draft_commit(
    transaction: Transaction,
    recipes: Mapping[str, Recipe],
    staged: Sequence[Receipt],
    *found: Iterable[Found],
) -> Draft:
    """The draft of a transaction with the blocks that it staged, and with what its readers found."""
    config, told = transaction.config, [each for some in found for each in some]
    taken_up = [each for each in told if isinstance(each, Receipt)]
    if any(each.recipe != recipes.get(each.source) for each in staged):
        raise UsageError(f"{FOREIGN_BLOCKS} All the blocks of a source must pass through the same steps.")
    if stale := [each for each in taken_up if each.recipe not in (None, recipes[each.source])]:
        discard_receipts(transaction.store, stale)
        raise TurnmillError(
            "A run that did not finish had other steps or settings. Its work is discarded now. Run again."
        )
    catalog, growing, has_rewritten = configured(transaction.base, config), set[str](), False
    for workload in (each for each in told if isinstance(each, Workload)):
        catalog = with_read_shards(catalog, transaction, workload)
        growing |= {part.source for part in workload.parts} & config.sources_by_name.keys()
        has_rewritten |= any(map(is_rewritten_feedback, workload.shards))
    ranges = sorted(each for each in told if isinstance(each, SeenRange))
    sources = dict(catalog.sources)
    for name in {each.source for each in ranges if each.new_records}:
        sources[name] = replace(
            sources[name], seen=tuple(each.hashes for each in ranges if each.source == name)
        )
        growing.add(name)
    for name in growing:  # a field that new data is read without is no longer there for all of its source
        fields, wanted = sources[name].fields, config.wanted(config.sources_by_name[name])
        sources[name] = replace(sources[name], fields={each: fields.get(each, False) for each in wanted})

    draft = transaction.draft()._replace(catalog=replace(catalog, sources=sources))
    draft = with_receipts(draft, [*counted_once(staged), *taken_up], [*recipes])
    if draft.has_new_data:
        draft = draft._replace(has_rewritten_feedback=has_rewritten)
        # The pipeline says what it applies, so that is recorded even where no block came to show it.
        _, episodes, split = next(iter(recipes.values()))
        draft = draft.having(config=draft.catalog.config | {"episodes": episodes, "split": split})
        draft = _with_steps(draft, {name: recipe.steps for name, recipe in recipes.items()}, catalog)
    return with_stricter_rules(draft, config.overlap)


def as_first_commit(empty: Draft, receipts: Sequence[Receipt]) -> Draft:
    """The draft of blocks that come with no config. It records the one that they amount to."""
    draft = with_receipts(empty, counted_once(receipts))
    if not (records := draft.catalog.sources):
        return draft
    # Where branches applied different steps to a source, the transforms that split it stay as a step.
    split = {
        each.source for each in receipts if each.recipe and each.recipe.steps != records[each.source].steps
    }
    draft = _with_steps(draft, {name: records[name].steps for name in records.keys() - split}, empty.catalog)
    config = Config(sources=tuple(record.source for record in records.values()), output=empty.store.root)
    return draft.having(config=config.recorded() | draft.catalog.config, kept=config.kept)


def configured(catalog: Catalog, config: Config) -> Catalog:
    """The catalog with the config's present settings."""
    sources = dict(catalog.sources)
    for source in config.sources:
        sources[source.name] = replace(sources.get(source.name, SourceRecord({})), settings=source.recorded())
    # These are recorded by the stages that apply them.
    keys = ("episodes", "split", "batches", "exposure")
    applied = {key: catalog.config[key] for key in keys if key in catalog.config}
    return replace(
        catalog, config=config.recorded() | applied, kept=catalog.kept or config.kept, sources=sources
    )


def with_receipts(draft: Draft, staged: Iterable[Receipt], source_order: Sequence[str] = ()) -> Draft:
    """The draft of the next commit, whose new blocks have yet to be compared with the others."""
    ranks = {name: rank for rank, name in enumerate(source_order)}
    receipts = sorted(staged, key=lambda each: (ranks.get(each.source, 0), _reading_order(each)))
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
    check_sources(draft, sources, [each for each in receipts if not each.feedback])

    blocks = (*catalog.blocks, *(block for receipt in receipts for block in receipt.blocks))
    recipe = next((receipt.recipe for receipt in receipts if receipt.recipe), None)
    extensions = tuple(receipt.extensions for receipt in receipts if receipt.extensions)
    draft = draft._replace(
        removed=tuple(mark for receipt in receipts for mark in receipt.removed),
        removed_calls=tuple(call for receipt in receipts for call in receipt.removed_calls),
    )
    return draft._replace(has_new_data=True, extensions=extensions).having(
        commit=catalog.commit + 1,
        config=catalog.config | ({"episodes": recipe.episodes, "split": recipe.split} if recipe else {}),
        sources=sources,
        blocks=tuple(sorted(blocks, key=lambda block: block.split == "validation")),
        rows=(*catalog.rows, *(receipt.rows for receipt in receipts if receipt.rows)),
        feedback=(*catalog.feedback, *(receipt.feedback for receipt in receipts if receipt.feedback)),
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


def _with_steps(draft: Draft, applied: Mapping[str, Sequence[StepRecord]], base: Catalog) -> Draft:
    sources = dict(draft.catalog.sources)
    for name, steps in applied.items():
        recorded = base.sources[name].steps if name in base.sources else ()
        sources[name] = replace(sources[name], steps=effective_steps(steps, sources[name].counts, recorded))
    return draft.having(sources=sources)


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
    # Format 2 stored a guess at what resent history is. Only the config says that now.
    known = [{key: value for key, value in each.items() if key != "history"} for each in before.readings]
    readings = (*known, *(each for each in new.readings if each not in known))
    return replace(_plus(before, new.counts, new.reasons), fields=fields, steps=steps, readings=readings)


def _plus(record: SourceRecord, counts: Mapping[str, int], reasons: Mapping[str, int]) -> SourceRecord:
    def added(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
        return {name: n for name in sorted({*old, *new}) if (n := old.get(name, 0) + new.get(name, 0))}

    return replace(record, counts=added(record.counts, counts), reasons=added(record.reasons, reasons))
