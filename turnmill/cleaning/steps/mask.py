"""Hiding private data, wherever a record has it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, model_validator

from turnmill.cleaning.masking.blocks import mask_rejects, mask_table
from turnmill.cleaning.masking.kinds import DETECTORS, KindName
from turnmill.cleaning.masking.masker import Masker, Style
from turnmill.cleaning.steps.built_in import Pattern
from turnmill.cleaning.steps.step import Read, Step, StepOutput
from turnmill.cleaning.turns import turn_texts
from turnmill.config.base import Names
from turnmill.config.code import Function, describe_failure
from turnmill.core.blocks import IS_AS_MASKED, Conversations, Rows, Turns
from turnmill.core.errors import ShardError, TurnmillError
from turnmill.core.strings import matching

Kinds = Annotated[tuple[KindName, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class MaskStep(Step):
    """Writes `<EMAIL>` and the like in place of the built-in `kinds`, and `<NAME>` for each of `patterns`.

    With `style: fake` it writes made-up values instead. The values in `allow` stay.
    """

    KIND, VALUE, HIDES_TEXT, WRITES_TEXT = "mask", "kinds", True, False

    kinds: Kinds = tuple(DETECTORS)
    patterns: dict[str, Pattern] = Field(default_factory=dict)
    python: Function | None = None
    style: Style = "label"
    allow: Names = ()

    @property
    def allowed(self) -> tuple[str, ...]:
        return self.allow

    @model_validator(mode="after")
    def _hides_something(self) -> Self:
        if not (self.kinds or self.patterns or self.python):
            raise ValueError("has nothing to hide. Give kinds, patterns or python, or leave all three out.")
        for name, pattern in self.patterns.items():
            if not re.fullmatch(r"\w+", name):
                raise ValueError(
                    f"a pattern's name is letters, digits and _, such as ORDER, not {name!r:.40}"
                )
            if matching(pa.array([""]), pattern)[0]:
                raise ValueError(
                    f"the pattern {name} also matches where there is nothing. Use + in place of *."
                )
        return self

    def apply(self, block: Turns) -> StepOutput:
        turns, is_done = block.turns, None
        is_second_look = self.checksum in block.masked_by
        if IS_AS_MASKED in turns.column_names:
            is_done = block.per_turn(IS_AS_MASKED) if is_second_look else None
            turns = turns.drop_columns(IS_AS_MASKED)
        with self._masking(block) as masker:
            # The patterns run again where merging may have joined the parts of a number. A function may not
            # leave its own output alone.
            masker = replace(masker, function=None) if is_second_look else masker
            conversations, turns = mask_table(block.conversations, masker), mask_table(turns, masker, is_done)
        return StepOutput(replace(block, conversations=conversations, turns=turns))

    def on_read(self, block: Read) -> Read:
        with self._masking(block) as masker:
            ledger = replace(block.ledger, rejects=mask_rejects(block.ledger.rejects, masker))
            tables = {"table": mask_table(block.table, masker)} if isinstance(block, Rows) else {}
        return replace(block, ledger=ledger, **tables)

    def masked(self, labels: Sequence[str], are_file_names: bool) -> Sequence[str]:
        # Readers go by files' names, in which a function might well hide a date.
        step = self.model_copy(update={"python": None}) if are_file_names else self
        with step._masking(Conversations.empty()) as masker:
            masker = replace(masker, style="label")  # a fake would read as the name of a real file
            return list(masker(pa.array(labels, pa.string())).to_pylist())

    def masked_tools(self, tools: str) -> str:
        with self._masking(Conversations.empty()) as masker:
            return str(mask_table(pa.table({"tools": [tools]}), masker)["tools"][0])

    @contextmanager
    def _masking(self, block: Conversations | Rows) -> Iterator[Masker]:
        try:
            function = partial(_call, self.python.load()) if self.python else None
            yield Masker(self.kinds, self.patterns, function, self.style, self.allow)
        except _FunctionError as error:
            text, problem = error.args
            head = _first_record_with(block, text)
            where = f"record {head['record']}" if head else "an id, a name, a field, a setting or a reject"
            failure = f"the step {self.label} failed on {where}: {problem}. Mend the function, and run again."
            if head:
                raise ShardError(head["shard"], failure) from error
            raise TurnmillError(
                f"Source {block.source!r}: {failure}" if block.source else f"T{failure[1:]}"
            ) from error


class _FunctionError(Exception):
    """The text that a user's function failed on, and how."""


def _call(function: Callable[[str], str], text: str) -> str:
    try:
        masked = function(text)
    except (Exception, SystemExit) as error:
        raise _FunctionError(text, describe_failure(error)) from error
    if not isinstance(masked, str):
        raise _FunctionError(text, f"it returned {type(masked).__name__}, and should return a string")
    return masked


def _first_record_with(block: Conversations | Rows, text: str) -> dict[str, Any] | None:
    turns = block.table if isinstance(block, Rows) else block.turns
    first = np.flatnonzero(pc.match_substring(turn_texts(turns), text))[:1]
    heads = turns.take(first) if isinstance(block, Rows) else block.conversations.take(block.owner[first])
    return next(iter(heads.select(["shard", "record"]).to_pylist()), None)
