"""The ready-made steps that choose or rewrite turns. `mask` and `python` have files of their own."""

import datetime
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from turnmill.cleaning.escapes import matching_decoded
from turnmill.cleaning.steps.step import Step, StepOutput
from turnmill.cleaning.turns import continues_reply, turn_texts
from turnmill.cleaning.words import words_of
from turnmill.core.arrays import (
    Flags,
    changed_where,
    offsets_of,
    run_any,
    run_offsets,
    run_sums,
    values,
    whole,
)
from turnmill.core.blocks import FIELD_PREFIX, TURN_SCHEMA, Kind, Role, Turns, stacked, table_of, with_columns
from turnmill.core.errors import UsageError
from turnmill.core.originals import has_value
from turnmill.core.strings import WHITE_SPACE, checked_pattern, matching, trim

Pattern = Annotated[str, AfterValidator(checked_pattern)]
RoleName = Literal["user", "assistant", "system", "tool"]


def _spellings(given: Any) -> Any:
    """The texts that a value of `where` matches. Files write `true` or `5` in several ways."""
    if isinstance(given, list | tuple):
        return [spelling for each in given for spelling in _spellings(each)]
    if isinstance(given, bool):
        return [str(given).lower(), str(given), str(given).upper()]
    if isinstance(given, int | float) and given % 1 == 0:
        return [str(int(given)), f"{int(given)}.0"]
    if isinstance(given, datetime.date):
        return [given.isoformat()]
    return ["" if given is None else given]


Values = Annotated[tuple[str, ...], BeforeValidator(_spellings), Field(min_length=1)]
# One log has `reward: 0` where another has `false`.
_EQUAL_FLAGS = ({*_spellings([0, False]), "0.00", "-0.0"}, {*_spellings([1, True]), "1.00"})


class ConditionalStep(Step):
    """A turn is chosen if it meets every condition that is given. In `where`, only null matches no value."""

    role: RoleName | None = None
    matches: Pattern | None = None
    shorter_than: int | None = Field(default=None, ge=1)  # words
    where: dict[str, Values] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if not (self.role or self.matches or self.shorter_than or self.where):
            raise ValueError("needs a condition: role, matches, shorter_than or where")
        return self

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.where)

    def chosen_turns(self, block: Turns) -> Flags:
        chosen = has_role(block, self.role)
        for name, wanted in self.where.items():
            if name not in block.fields:
                raise UsageError(
                    f"The step {self.label} needs the field {name!r}, which was not read. "
                    "Add it to the source's keep."
                )
            equals = (each for some in _EQUAL_FLAGS if not some.isdisjoint(wanted) for each in some)
            chosen &= has_value(block.turns, FIELD_PREFIX + name, *wanted, *equals)
        if self.matches:
            chosen &= _matching_turns(block, self.matches)
        if self.shorter_than:
            # A tool call needs no words, and a tool may have nothing to say.
            is_blank = values(pc.equal(trim(whole(block.turns["text"])), ""))
            chosen &= values(block.turns["calls"].is_null()) & ~(is_blank & has_role(block, "tool"))
            chosen[chosen] = words_of(whole(block.turns["text"]).filter(chosen)).sizes < self.shorter_than
        return chosen


def has_role(block: Turns, role: RoleName | None) -> Flags:
    """The turns of this role, or all of them."""
    roles = block.per_turn("role")
    if role is None:
        return np.ones(len(roles), np.bool_)
    chosen: Flags = roles == Role[role.upper()]
    return chosen


def _matching_turns(block: Turns, pattern: str) -> Flags:
    """The turns with a match. The text is also tried without reasoning and calls, for the sake of ^ and $."""
    found = matching_decoded(whole(block.turns["text"]), pattern)
    if any(block.turns[name].null_count < len(found) for name in ("reasoning", "calls")):
        return found | matching_decoded(turn_texts(block.turns), pattern)
    return found


class DropStep(ConditionalStep):
    """Drops each conversation in which a turn meets the conditions."""

    KIND, WRITES_TEXT = "drop", False

    def apply(self, block: Turns) -> StepOutput:
        return StepOutput(block, run_any(self.chosen_turns(block), block.offsets))


class OnlyStep(ConditionalStep):
    """Keeps the conversations that `drop` would drop, so one that lacks the field of a `where` goes."""

    KIND, WRITES_TEXT = "only", False

    def apply(self, block: Turns) -> StepOutput:
        return StepOutput(block, ~run_any(self.chosen_turns(block), block.offsets))


class NoLossStep(ConditionalStep):
    """Flags each turn that meets the conditions, as `weight: 0` does in a record.

    A call takes the earlier messages of its reply with it, which alone would teach a stop before the call.
    """

    KIND, WRITES_TEXT = "no_loss", False

    def apply(self, block: Turns) -> StepOutput:
        chosen, opens = self.chosen_turns(block), ~continues_reply(block)
        calls_before = offsets_of(chosen & values(block.turns["calls"].is_valid()))
        reply_ends = run_offsets(opens)[np.cumsum(opens)]
        flagged = block.per_turn("masked") | chosen | (calls_before[reply_ends] > calls_before[:-1])
        return StepOutput(replace(block, turns=with_columns(block.turns, masked=flagged)))


class ReplaceStep(Step):
    r"""Replaces each match in a turn's text and reasoning. In `with`, \1 is the pattern's first group."""

    KIND = "replace"

    pattern: Pattern
    replacement: str = Field(default="", alias="with")
    role: RoleName | None = None

    @model_validator(mode="after")
    def _groups_exist(self) -> Self:
        try:
            self._replaced(pa.array([""]))
        except pa.ArrowInvalid:
            raise ValueError(
                f"`with` cannot be '{self.replacement:.80}'. Write \\1 to \\9 for groups that the pattern "
                "has, and \\\\ for a backslash. A line break is \\n in double quotes."
            ) from None
        return self

    def apply(self, block: Turns) -> StepOutput:
        own, columns = has_role(block, self.role), {}
        for name in ("text", "reasoning"):
            texts = whole(block.turns[name])
            columns[name] = changed_where(texts, own & matching(texts, self.pattern), self._replaced)
        return StepOutput(replace(block, turns=with_columns(block.turns, **columns)))

    def _replaced(self, texts: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(texts, self.pattern, self.replacement)


class SystemPromptStep(Step):
    """Puts the text in place of the system prompts that open a dialogue or a pair. It may be empty."""

    KIND, VALUE = "system_prompt", "text"

    text: str

    def apply(self, block: Turns) -> StepOutput:
        said = offsets_of(block.per_turn("role") != Role.SYSTEM)
        stays = said[1:] > said[block.offsets[block.owner]]
        sizes = run_sums(stays, block.offsets)
        gets_one = (sizes > 0) & (block.per_conversation("kind") != Kind.EXPERIENCE)
        gets_one &= bool(self.text.strip(WHITE_SPACE))

        # A prompt has the fields of its conversation's first turn, which is where `split.by` reads them.
        firsts = block.turns.take(block.offsets[:-1][gets_one])
        count = len(firsts)
        own = {"text": pa.repeat(self.text, count), "role": np.full(count, Role.SYSTEM, np.int8)}
        prompts = table_of(TURN_SCHEMA, own | {"committed": firsts["committed"]}, count)
        prompts = with_columns(firsts, **{name: prompts[name] for name in TURN_SCHEMA.names})

        order = np.argsort(np.concatenate([np.flatnonzero(gets_one), block.owner[stays]]), kind="stable")
        return StepOutput(
            replace(
                block,
                conversations=with_columns(block.conversations, size=(sizes + gets_one).astype(np.int32)),
                turns=stacked([prompts, block.turns.filter(stays)]).take(order),
            )
        )
