"""The settings by which `drop`, `only` and `no_loss` choose turns."""

import datetime
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow.compute as pc
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from turnmill.cleaning.steps.step import Step
from turnmill.cleaning.text import turn_texts
from turnmill.cleaning.words import words_of
from turnmill.core.arrays import Flags, values, whole
from turnmill.core.blocks import FIELD_PREFIX, Role, Turns
from turnmill.core.errors import UsageError
from turnmill.core.originals import has_value
from turnmill.core.patterns import checked_pattern, matching
from turnmill.core.strings import trim

Pattern = Annotated[str, AfterValidator(checked_pattern)]
RoleName = Literal["user", "assistant", "system", "tool"]


def _spellings(given: Any) -> Any:
    """Fields are text, and YAML has read `true` or `5` as something that files write in several ways."""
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
            chosen &= has_value(block.turns, FIELD_PREFIX + name, *wanted)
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
    """The text is also tried alone, so that ^ and $ mean its ends beside reasoning and tool calls too."""
    found = matching(block.turns["text"], pattern)
    if any(block.turns[name].null_count < len(found) for name in ("reasoning", "calls")):
        return found | matching(turn_texts(block.turns), pattern)
    return found
