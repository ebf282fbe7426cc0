"""Adding staged blocks to a catalog, and the checks that only a whole source can fail."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from msgspec.structs import replace

from turnmill.commit.recovery import recover
from turnmill.commit.rejects import without_retracted
from turnmill.commit.source_checks import require_some_episode
from turnmill.commit.staging import EXAMPLES, Receipt
from turnmill.config import Config
from turnmill.errors import ShardError, TurnmillError, UsageError
from turnmill.ledger import Count, count_of_reason
from turnmill.reading.roles import refuse_misspelt_roles
from turnmill.store.catalog import FORMAT_VERSION, BlockRecord, Catalog, SourceRecord
from turnmill.store.folder import Draft, Store, checksum
from turnmill.store.funnel import funnel_sums
from turnmill.terminal import excerpt

# Fewer malformed records say little about an append, which may be a single line.
_FEWEST_TO_FAIL = 10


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
    for name in dict.fromkeys(receipt.source for receipt in receipts):
        own = [receipt for receipt in receipts if receipt.source == name]
        _check_rejects(name, sources[name], own)
        # The catalog does not say who spoke in earlier commits.
        if not catalog.funnel(name)[Count.TURNS]:
            refuse_misspelt_roles(sources[name].source, [receipt.speakers for receipt in own])
        _check_system(name, sources[name])
    _check_fields(sources)
    for name in dict.fromkeys(receipt.source for receipt in receipts):
        if not (catalog.blocks and catalog.funnel(name)[Count.TURNS]):  # a rebuild has counts and no blocks
            require_some_episode(draft.store, name, [each for each in receipts if each.source == name])

    blocks = (*catalog.blocks, *(block for receipt in receipts for block in receipt.blocks))
    recipe = next((receipt.recipe for receipt in receipts if receipt.recipe), None)
    extensions = tuple(receipt.extensions for receipt in receipts if receipt.extensions)
    return draft._replace(has_new_data=True, extensions=extensions).having(
        commit=catalog.commit + 1,
        config=catalog.config | ({"episodes": recipe.episodes, "split": recipe.split} if recipe else {}),
        sources=sources,
        blocks=tuple(sorted(blocks, key=_is_validation)),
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


def _is_validation(block: BlockRecord) -> bool:
    return block.split == "validation"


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
    sums = (
        _total([old.items(), new.items()])
        for old, new in ((record.counts, counts), (record.reasons, reasons))
    )
    counts, reasons = ({name: n for name, n in sorted(each.items()) if n} for each in sums)
    return replace(record, counts=counts, reasons=reasons)


def _check_rejects(name: str, record: SourceRecord, receipts: Sequence[Receipt]) -> None:
    """The commit has a share of its own, since a large source would hide a broken shard for good."""
    examples = [reject for receipt in receipts for reject in receipt.malformed]
    if not examples:
        return
    limit = record.source.max_rejected
    new, whole = _total(each.account.counts.items() for each in receipts), Counter(record.counts)
    if whole[Count.MALFORMED] > limit * whole[Count.RECORDS]:
        counts, what = whole, "records"
    elif new[Count.MALFORMED] >= _FEWEST_TO_FAIL and new[Count.MALFORMED] > limit * new[Count.RECORDS]:
        counts, what = new, "new records"
    else:
        return
    records = _total(each.records_by_shard for each in receipts)
    malformed = _total(each.malformed_by_shard for each in receipts)
    # `watch` sets this shard aside. A large one may have the most rejects and still be within its share.
    worst = max(
        (each.shard for each in examples), key=lambda shard: malformed[shard] - limit * records[shard]
    )
    shown = [
        f"{worst} line {each.line}: {each.reason} ({excerpt(each.detail, 200)})"
        for each in examples
        if each.shard == worst
    ]
    raise ShardError(
        worst,
        f"too many rejects. {counts[Count.MALFORMED]:,} of the {counts[Count.RECORDS]:,} {what} of "
        f"source {name!r} are malformed, which is above its max_rejected of {limit:g}. "
        f"For example, {'; '.join(shown[:EXAMPLES])}. Mend the file, check `layout` and `fields` with "
        "`turnmill preview`, or raise max_rejected.",
    )


def _total(listed: Iterable[Iterable[tuple[str, int]]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name, count in chain.from_iterable(listed):
        total[name] += count
    return total


def _check_system(name: str, record: SourceRecord) -> None:
    """The share is of all that the source has read, so it makes no difference how its data arrived."""
    counts, source = Counter(record.counts), record.source
    names_system = any(speaker.strip().casefold() == "system" for speaker in source.roles)
    # Where system and user alternate, a third to a half of the turns are such replies.
    alternates = counts[Count.SYSTEM_REPLIES] * 5 > counts[Count.TURNS]
    if alternates and not counts[Count.ASSISTANT_TURNS] and not names_system:
        raise UsageError(
            f"In source {name!r}, system prompts answer the user and no assistant speaks. If `system` is the "
            "assistant there, set `roles: {system: assistant}` on the source."
        )


def _check_fields(sources: Mapping[str, SourceRecord]) -> None:
    """A field that no record has is a misspelling. Only `keep` asks for one from a particular source."""
    read = {name: record for name, record in sources.items() if record.counts.get(Count.TURNS)}
    anywhere = {field for record in read.values() for field, found in record.fields.items() if found}
    for name, record in read.items():
        for field, found in record.fields.items():
            if not found and (field in record.source.keep or field not in anywhere):
                raise UsageError(
                    f"No record of source {name!r} has a value for {field!r}, which the config names "
                    "under keep, where, split.by or exposure. Check its spelling against the data."
                )
