"""Finding that a source gives no episode at all, and why."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from turnmill.commit.staging import Receipt
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.errors import TurnmillError
from turnmill.ledger import REFUSED, TOO_LONG, Count
from turnmill.store.causes import commonest_cause, stored_details
from turnmill.store.folder import Store
from turnmill.terminal import excerpt

# A source that has only begun may well have nothing to train on yet.
_FEWEST_CONVERSATIONS = 10

_REJECTED = {Outcome.TOO_LONG: TOO_LONG, Outcome.REFUSED: REFUSED}
_UNUSABLE = {
    Count.SHORT: "have fewer than episodes.min_turns merged turns. Check the speakers",
    Count.NO_TARGET: "have no turn to train on. Check the roles and the training flags",
    Count.EMPTY_SIDE: "have an empty side. Check the fields",
}


def why_nothing(counts: Counter[str], details: Callable[[str], Iterable[str]]) -> str | None:
    """Why a source gives no episode, unless it gives some, or steps and dedupe took them as they should.

    `counts` are its ledger's and those of its outcomes. `details` gives those of its rejects with a reason.
    """
    items = sum(counts[outcome.label] for outcome in DROP_REASONS) + counts[Outcome.KEPT.label]
    if items and items == sum(counts[outcome.label] for outcome in _REJECTED):
        outcome = max(_REJECTED, key=lambda each: counts[each.label])
        cause = excerpt(commonest_cause(details(_REJECTED[outcome])), 400).removesuffix(".")
        if outcome == Outcome.TOO_LONG:
            cause = f"{cause}. Raise the limit, or shorten that part with a step"
        return f"{counts[outcome.label]:,} of {items:,} episodes are {_REJECTED[outcome]}: {cause}."
    conversations = counts[Count.CONVERSATIONS]
    if conversations >= _FEWEST_CONVERSATIONS and conversations == sum(counts[each] for each in _UNUSABLE):
        worst = max(_UNUSABLE, key=counts.__getitem__)
        return f"{counts[worst]:,} of {conversations:,} conversations {_UNUSABLE[worst]}."
    return None


def describe_yield(block: Episodes) -> list[str]:
    """What a block's conversations give before dedupe, where the limits or the template lose any."""
    outcomes = Counter({each.label: len(block.rows(each)) for each in Outcome if each != Outcome.CONTEXT})

    def details(reason: str) -> Iterable[str]:
        return (each.detail for each in block.ledger.rejects if each.reason == reason)

    if why := why_nothing(block.ledger.counts + outcomes, details):
        return [f"A run would stop, unless later records give some. {why}"]
    lost = [
        f"{outcomes[outcome.label]:,} {reason}: {excerpt(commonest_cause(details(reason)), 400)}"
        for outcome, reason in _REJECTED.items()
        if outcomes[outcome.label]
    ]
    return [f"{outcomes[Outcome.KEPT.label]:,} kept", *lost] if lost else []


def require_some_episode(store: Store, source: str, receipts: Sequence[Receipt]) -> None:
    """Stop a source's first commit if it gives nothing. The dataset would quietly lack all of it."""
    counts: Counter[str] = Counter()
    for receipt in receipts:
        counts.update(receipt.account.counts)
        for tally in (tally for block in receipt.blocks for tally in block.tallies):
            counts.update(tally.outcomes)
    if any(receipt.rows for receipt in receipts):
        del counts[Count.CONVERSATIONS]  # later rows may complete them
    rejects = [receipt.rejects for receipt in receipts if receipt.rejects]
    if why := why_nothing(counts, lambda reason: stored_details(store, rejects, reason)):
        raise TurnmillError(
            f"Source {source!r} gives no episode, so nothing was committed. {why} "
            "`turnmill preview` shows how it is read."
        )
