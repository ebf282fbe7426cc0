"""Telling what a user's own transforms did to blocks, by comparing those before and after them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from turnmill.cleaning.turns import merge_again
from turnmill.commit.staging import Receipt
from turnmill.config.steps import StepRecord
from turnmill.core.blocks import Conversations, Turns
from turnmill.core.ledger import CHANGED_BY, DROPPED_BY, Count, Ledger
from turnmill.dataset.folder import checksum, signature
from turnmill.dataset.tables import encode_tables
from turnmill.episodes.block import Episodes


class Trace(NamedTuple):
    """What is kept of a block for the comparison."""

    checksum: str  # of its tables
    conversations: int
    emptied: Conversations  # the block with its ledger and no conversation


def traced(block: Conversations) -> tuple[str, Trace]:
    """The block's trace, under a key that a change to its tables leaves as it is."""
    tables = {"conversations": block.conversations, "turns": block.turns}
    emptied = block.select(np.zeros(len(block), np.bool_))
    return _key(block), Trace(checksum(encode_tables(tables, compressed=False)), len(block), emptied)


def account_for(before: Iterable[Trace], after: Iterable[Trace], step: str) -> Iterator[Conversations]:
    """Empty blocks whose ledgers make up for what became of the blocks with one key.

    The ledger of a block that is gone goes on, so its counts and rejects are not lost. Conversations that are
    gone count as dropped by the step, and any other difference as a block that it changed.
    """
    gone, new = list(before), []
    for trace in after:
        same = next((at for at, each in enumerate(gone) if each.checksum == trace.checksum), None)
        if same is None:
            new.append(trace)
        else:
            del gone[same]
    for number, trace in enumerate(gone):
        dropped = max(trace.conversations - sum(each.conversations for each in new[number : number + 1]), 0)
        is_counted = isinstance(trace.emptied, Episodes)  # as used, when its episodes were made
        total: dict[str, int] = (
            {Count.CONVERSATIONS_USED: -dropped} if is_counted else {Count.CONVERSATIONS: dropped}
        )
        block, counts = trace.emptied, {DROPPED_BY + step: dropped, **total}
        if number < len(new):
            yield replace(block, ledger=Ledger().plus(counts), stands_for=())
        else:
            yield replace(
                block, ledger=block.ledger.plus(counts), stands_for=(*block.stands_for, _key(block))
            )
    for trace in new:
        yield replace(trace.emptied, ledger=Ledger().plus({CHANGED_BY + step: 1}), stands_for=())


def after_other_transforms(block: Conversations, step: StepRecord) -> Conversations:
    """The block with the rules on turns restored. `effective_steps` strikes the step out if it did nothing.

    It is masked again by a later mask, and no rerun takes it up, since the transforms' code may have changed.
    """
    merged = merge_again(block) if isinstance(block, Turns) else block
    key, place = _key(block), block.place._replace(part_name="")
    passed_as = block.passed_as if key in block.stands_for else (*block.passed_as, key)
    return replace(merged, steps=(*block.steps, step), masked_by=(), place=place, passed_as=passed_as)


def counted_once(receipts: Sequence[Receipt]) -> list[Receipt]:
    """The receipts less the accounts of blocks that only took another branch, or that two branches missed."""
    arrived = {key for each in receipts for key in each.passed_as}
    accounts = (each for each in receipts if each.stands_for and arrived.isdisjoint(each.stands_for))
    ordered = sorted(accounts, key=lambda each: sorted(each.account.counts.items()))
    once = {each.stands_for[0]: each for each in ordered}
    return [*(each for each in receipts if not each.stands_for), *once.values()]


def _key(block: Conversations) -> str:
    return signature(block.source, block.place[:2], len(block.steps), sorted(block.ledger.counts.items()))
