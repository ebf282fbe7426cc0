"""What a step is, and all that happens around each: merging, counting, and naming what it drops."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa

from turnmill.cleaning.rejected import on_both_sides
from turnmill.cleaning.turns import merge_again, merge_speaker_turns, turn_texts
from turnmill.config.steps import StepRecord, StepSettings
from turnmill.core.arrays import Flags, Ints, run_sums, whole
from turnmill.core.blocks import IS_AS_MASKED, Conversations, Earlier, Rows, Turns, with_columns
from turnmill.core.errors import UsageError
from turnmill.core.fingerprints import text_digests
from turnmill.core.ledger import DROPPED_BY, NO_LOSS_BY, TURNS_DROPPED_BY, Count, Reject, count_of_reason
from turnmill.core.marks import marked_rejects, with_marks
from turnmill.core.originals import original_ids, value_digests, with_masked

Read = TypeVar("Read", bound=Conversations | Rows)


class StepOutput(NamedTuple):
    block: Turns  # every conversation that came in, changed or not
    dropped: Flags | None = None  # those among them to drop


class Step(StepSettings):
    """The base of all steps. Each has its settings as fields, and a line in `turnmill.config.steps.STEPS`."""

    WRITES_TEXT: ClassVar[bool] = True  # so a later mask must look at all of it again

    @abstractmethod
    def apply(self, block: Turns) -> StepOutput:
        """Change any text, or add or remove turns. The turns are trimmed and merged again afterwards."""

    def on_read(self, block: Read) -> Read:
        """For a step that hides text. Ordered rows and rejects are stored before `apply` could see them."""
        return block

    def reason(self, name: str) -> str:
        return DROPPED_BY + name


def apply_on_read(block: Read, steps: Iterable[StepSettings]) -> Read:
    for step in steps:
        block = cast(Step, step).on_read(block)
    return block


def as_gathered(block: Conversations, steps: Iterable[StepSettings]) -> Conversations:
    """The block, which was made of rows that went through `apply_on_read` with these steps."""
    if not (masks := tuple(step.checksum for step in steps if step.HIDES_TEXT)):
        return block
    # The rows of earlier commits may have been masked by a version that found less.
    is_new = (block.per_conversation("earlier") == Earlier.UNSEEN)[block.owner]
    return replace(block, turns=with_columns(block.turns, **{IS_AS_MASKED: is_new}), masked_by=masks)


def require_applied_on_read(steps: Iterable[StepSettings], known_to_reader: Sequence[StepSettings]) -> None:
    for step in steps:
        if step.HIDES_TEXT and step not in known_to_reader:
            raise UsageError(
                f"The step {step.label} comes too late here: the reader stores rows and rejects before it. "
                "Give it to append_to as one of `steps`, and apply ApplySteps(dataset.config.steps)."
            )


def apply_steps(block: Conversations, steps: Sequence[StepSettings], is_own: bool = False) -> Turns:
    """The block's merged turns after each step in order. `is_own` says that they are its source's own."""
    turns = merge_speaker_turns(block)
    if steps and not turns.steps_done and not any(record.checksum for record in turns.steps):
        turns = _with_families_hashed(with_marks(turns))
    for step in steps:
        (record,) = step_records([step], is_own, turns.steps)
        if len(turns.steps) >= turns.steps_done:
            turns = on_both_sides(partial(_apply, cast(Step, step), record.name), turns)
        turns = replace(turns, steps=(*turns.steps, record))
    # The tools of a source join its conversations after the steps, also in a rebuild.
    return replace(turns, origin=turns.origin and turns.origin.with_masked_tools(steps))


def step_records(
    steps: Iterable[StepSettings], is_own: bool = False, earlier: Sequence[StepRecord] = ()
) -> tuple[StepRecord, ...]:
    """What a dataset records of these steps. One that has the name of an earlier step gets a number."""
    names, records = {record.name for record in earlier}, []
    for step in steps:
        numbered = (f"{step.label} {number}" if number > 1 else step.label for number in count(1))
        names.add(name := next(each for each in numbered if each not in names))
        records.append(StepRecord(name, step.checksum, is_own, step.allowed))
    return tuple(records)


def _apply(step: Step, name: str, block: Turns) -> Turns:
    block = step.on_read(block)  # for the rejects of earlier steps, and of a reader that did not know of it
    changed, dropped = step.apply(block) if len(block) or step.HIDES_TEXT else StepOutput(block)
    kept = np.ones(len(block), np.bool_) if dropped is None else ~dropped
    gained = (_new_turns(changed) - _new_turns(block))[kept]
    counts: dict[str, int] = {
        Count.UTTERANCES: gained[gained > 0].sum(),
        TURNS_DROPPED_BY + name: -gained[gained < 0].sum(),
        Count.TURNS: gained.sum(),
        NO_LOSS_BY + name: np.maximum(_turns_without_loss(changed) - _turns_without_loss(block), 0)[
            kept
        ].sum(),
        Count.CONVERSATIONS: len(block) - kept.sum(),
        count_of_reason(step.reason(name)): len(block) - kept.sum(),
    }
    rejects = _rejects(block.select(~kept), changed.conversations.filter(~kept), step.reason(name))
    remaining = replace(changed.select(kept), ledger=changed.ledger.plus(counts, rejects))
    remaining = replace(remaining, masked_by=()) if step.WRITES_TEXT else remaining
    return remaining if changed.turns is block.turns else merge_again(remaining)


def _new_turns(block: Turns) -> Ints:
    return run_sums(~block.per_turn("committed"), block.offsets)


def _turns_without_loss(block: Turns) -> Ints:
    return run_sums(block.per_turn("masked") & ~block.per_turn("committed"), block.offsets)


def _rejects(dropped: Turns, heads: pa.Table, reason: str) -> list[Reject]:
    """The rejects of dropped conversations. They hold no text, but hashes by which a lookup finds them."""
    if not len(dropped):
        return []
    hashes, offsets = text_digests(turn_texts(dropped.turns)).astype(">u8"), dropped.offsets.tolist()
    originals = original_ids(heads)
    rejects = [
        Reject(
            head["shard"],
            head["record"],
            reason,
            "the conversation was dropped",
            "",
            head["id"],
            hashes[offsets[number] : offsets[number + 1]].tobytes().hex(" ", 8),
            originals[number],
        )
        for number, head in enumerate(heads.select(["shard", "record", "id"]).to_pylist())
    ]
    return marked_rejects(rejects, dropped)


def _with_families_hashed(block: Turns) -> Turns:
    """The block with a hash for each family, which is often a first turn that a step may rewrite."""
    family = whole(block.conversations["family"])
    if family.null_count == len(family):
        return block
    hashes = pa.array(value_digests(block.conversations, "family"), mask=np.asarray(family.is_null()))
    return replace(block, conversations=with_masked(block.conversations, "family", hashes.cast(pa.string())))
