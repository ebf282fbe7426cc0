"""The checks that only a whole source can fail: too many rejects, wrong roles or fields, and no episode."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from turnmill.commit.staging import EXAMPLES, Receipt
from turnmill.core.errors import ShardError, TurnmillError, UsageError
from turnmill.core.ledger import REFUSED, TOO_LONG, Count
from turnmill.core.terminal import excerpt
from turnmill.dataset.blocks import load_block
from turnmill.dataset.catalog import SourceRecord
from turnmill.dataset.folder import Draft, Store
from turnmill.dataset.rejects import commonest_cause, stored_details
from turnmill.episodes.block import Episodes
from turnmill.episodes.outcomes import DROP_REASONS, Outcome
from turnmill.episodes.token_use import needed_limits
from turnmill.reading.reply_keys import id_column
from turnmill.reading.settings import refuse_misspelt_roles

# Fewer malformed records say little about an append, which may be a single line.
_FEWEST_TO_FAIL = 10
# A source that has only begun may well have nothing to train on yet.
_FEWEST_CONVERSATIONS = 10

_REJECTED = {Outcome.TOO_LONG: TOO_LONG, Outcome.REFUSED: REFUSED}
_UNUSABLE = {
    Count.SHORT: "have fewer than episodes.min_turns merged turns. Check the speakers",
    Count.NO_TARGET: "have no turn to train on. Check the roles and the training flags",
    Count.EMPTY_SIDE: "have an empty side. Check the fields",
}


def check_sources(draft: Draft, sources: Mapping[str, SourceRecord], receipts: Sequence[Receipt]) -> None:
    """Refuse a source that is misread. `sources` count these receipts, and the draft does not yet."""
    growing: dict[str, list[Receipt]] = {}
    for receipt in receipts:
        growing.setdefault(receipt.source, []).append(receipt)
    first = [name for name in growing if not draft.catalog.funnel(name)[Count.TURNS]]
    for name, own in growing.items():
        _check_rejects(name, sources[name], own)
        if name in first:  # the catalog does not say who spoke in earlier commits
            refuse_misspelt_roles(sources[name].source, [receipt.speakers for receipt in own])
        _check_system(name, sources[name])
    _check_fields(sources)
    for name in first if draft.catalog.blocks else growing:  # a rebuild has counts and no blocks
        _check_some_episode(draft.store, name, growing[name])


def _why_nothing(
    counts: Counter[str], details: Callable[[str], Iterable[str]], blocks: Iterable[Episodes]
) -> str | None:
    """Why a source gives no episode, unless it gives some, or steps and dedupe took them as they should.

    `counts` are its ledger's and those of its outcomes. `details` gives those of its rejects with a reason.
    `blocks` are read only if the episodes are too long, for the limit that they need.
    """
    items = sum(counts[outcome.label] for outcome in DROP_REASONS) + counts[Outcome.KEPT.label]
    if items and items == sum(counts[outcome.label] for outcome in _REJECTED):
        outcome = max(_REJECTED, key=lambda each: counts[each.label])
        cause = excerpt(commonest_cause(details(_REJECTED[outcome])), 400).removesuffix(".")
        if outcome == Outcome.TOO_LONG:
            cause = f"{cause}. Raise the limit, or shorten that part with a step"
            if limit := max(chain.from_iterable(map(needed_limits, blocks)), default=0):
                cause = f"{cause}. max_tokens: {limit} would keep them all"
        return f"{counts[outcome.label]:,} of {items:,} episodes are {_REJECTED[outcome]}: {cause}."
    conversations = counts[Count.CONVERSATIONS]
    if conversations >= _FEWEST_CONVERSATIONS and conversations == sum(counts[each] for each in _UNUSABLE):
        worst = max(_UNUSABLE, key=counts.__getitem__)
        return f"{counts[worst]:,} of {conversations:,} conversations {_UNUSABLE[worst]}."
    return None


def describe_yield(block: Episodes) -> list[str]:
    """What a block's conversations give before dedupe, where the limits or the template lose any."""
    outcomes = Counter(
        {each.label: len(block.turns_with(each)) for each in Outcome if each != Outcome.CONTEXT}
    )

    def details(reason: str) -> Iterable[str]:
        return (each.detail for each in block.ledger.rejects if each.reason == reason)

    if why := _why_nothing(block.ledger.counts + outcomes, details, [block]):
        return [f"A run would stop, unless later records give some. {why}"]
    lost = [
        f"{outcomes[outcome.label]:,} {reason}: {excerpt(commonest_cause(details(reason)), 400)}"
        for outcome, reason in _REJECTED.items()
        if outcomes[outcome.label]
    ]
    return [f"{outcomes[Outcome.KEPT.label]:,} kept", *lost] if lost else []


def _check_some_episode(store: Store, source: str, receipts: Sequence[Receipt]) -> None:
    """Stop a source's first commit if it gives nothing. The dataset would quietly lack all of it."""
    counts = _total(receipt.account.counts.items() for receipt in receipts)
    for tally in (tally for each in receipts for block in each.blocks for tally in block.tallies):
        counts.update(tally.outcomes)
    if any(receipt.rows for receipt in receipts):
        del counts[Count.CONVERSATIONS]  # later rows may complete them
    rejects = [receipt.rejects for receipt in receipts if receipt.rejects]
    blocks = (load_block(store, block, ["needed"]) for receipt in receipts for block in receipt.blocks)
    if why := _why_nothing(counts, lambda reason: stored_details(store, rejects, reason), blocks):
        raise TurnmillError(
            f"Source {source!r} gives no episode, so nothing was committed. {why} "
            "`turnmill preview` shows how it is read."
        )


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
        source = record.as_read(record.source)
        keys = source.feedback.key.values() if source.feedback else ()
        for field, found in record.fields.items():
            if source.feedback and field in source.feedback.log_fields and field not in source.keep:
                if not found and field in keys and not id_column(field, source):
                    raise UsageError(
                        f"No record of source {name!r} has a value for {field!r}, which `feedback.key` "
                        "names. If the logs call it otherwise, set `key: {FIELD_OF_FEEDBACK: FIELD_OF_LOG}`."
                    )
            elif not found and (field in record.source.keep or field not in anywhere):
                raise UsageError(
                    f"No record of source {name!r} has a value for {field!r}, which the config names "
                    "under keep, where, split.by or exposure. Check its spelling against the data."
                )
