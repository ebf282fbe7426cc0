"""How much of a pass each source makes up, and the `repeat` that gives a source its `share`."""

from collections import Counter
from typing import NamedTuple

from turnmill.core.errors import UsageError
from turnmill.dataset.blocks import COUNT_COLUMNS, count_outcomes, load_block
from turnmill.dataset.catalog import BlockRecord, Catalog, SourceCounts
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import live_rows
from turnmill.dataset.scan import in_parallel
from turnmill.planning import Share


class Taught(NamedTuple):
    """What the training episodes of each source teach, with each counted once."""

    amounts: Counter[str]
    is_in_tokens: bool  # with loss; or else in the bytes of continuations


def taught(store: Store, catalog: Catalog) -> Taught:
    def counts(record: BlockRecord) -> tuple[SourceCounts, ...]:
        if record.counts_what_it_teaches:
            return record.tallies
        return count_outcomes(load_block(store, record, COUNT_COLUMNS))

    by_block = in_parallel(counts, catalog.blocks_of("train"), lambda record: record.weight)
    tallies = [tally for own in by_block for tally in own if tally.kept]
    is_in_tokens, amounts = all(tally.loss_tokens for tally in tallies), Counter[str]()
    for tally in tallies:
        amounts[tally.source] += tally.loss_tokens if is_in_tokens else tally.continuation_bytes
    return Taught(amounts, is_in_tokens)


def source_repeats(store: Store, catalog: Catalog) -> dict[str, float]:
    """The `repeat` of each source: its own, or the one that gives it its `share`."""
    sources = {name: record.source for name, record in catalog.sources.items()}
    repeats = {name: source.repeat for name, source in sources.items()}
    if not any(source.share for source in sources.values()):
        return repeats
    amounts = taught(store, catalog).amounts
    shares = {name: share for name in amounts if (share := sources[name].share)}
    others = sum(repeats[name] * amount for name, amount in amounts.items() if name not in shares)
    left = 1 - sum(shares.values())
    if others and round(left, 9) <= 0:
        names = ", ".join(name for name in amounts if name not in shares)
        raise UsageError(f"The shares add up to {1 - left:g}, and leave none for {names}. Lower them.")
    # Where every source has a share, a pass teaches as much as it would with no repeats.
    whole = others / left if others else amounts.total() / (sum(shares.values()) or 1)
    return repeats | {name: float(f"{share * whole / amounts[name]:.6g}") for name, share in shares.items()}


def showings_in_a_pass(store: Store, catalog: Catalog) -> dict[str, float]:
    """How often a whole pass shows a row of each training source, on average and without padding."""
    rows, repeats = Counter[str](), source_repeats(store, catalog)
    for name, count in live_rows(catalog):
        rows[name] += count
    return {name: Share(repeats[name], ((0, count),)).slots / count for name, count in rows.items() if count}
