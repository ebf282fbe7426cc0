"""Rewriting text by a pattern."""

from dataclasses import replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from turnmill.cleaning.steps.conditions import Pattern, RoleName, has_role
from turnmill.cleaning.steps.step import Step, StepOutput
from turnmill.core.arrays import changed_where, whole
from turnmill.core.blocks import Turns, with_columns
from turnmill.core.patterns import matching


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
