"""A user's own function as a step."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from turnmill.cleaning.steps.dicts import conversation_dicts, require_conversation, with_dicts
from turnmill.cleaning.steps.step import Step, StepOutput
from turnmill.cleaning.text import turn_texts
from turnmill.config.code import Function, describe_failure
from turnmill.core.blocks import Turns
from turnmill.core.errors import ShardError
from turnmill.core.ledger import FILTERED_OUT
from turnmill.core.terminal import excerpt


class PythonStep(Step):
    """The function takes a conversation, and returns it, changed or not, or None to drop it."""

    KIND, VALUE = "python", "function"

    function: Function

    @property
    def label(self) -> str:
        return self.name or self.function.short_name

    def apply(self, block: Turns) -> StepOutput:
        results, ids = [], block.conversations["id"].to_pylist()
        for number, result in enumerate(self._results(block)):
            try:
                if result is not None:
                    require_conversation(result)
            except ValueError as error:
                raise self._failure(block, number, f"it returned {error}") from error
            results.append(result)
        dropped = np.array([each is None for each in results])
        filled = [each or {"id": name, "turns": []} for each, name in zip(results, ids, strict=True)]
        return StepOutput(with_dicts(block, filled), dropped)

    def _results(self, block: Turns, texts: pa.Array | None = None) -> Iterator[Any]:
        function = self.function.load()
        for number, conversation in enumerate(conversation_dicts(block, texts)):
            try:
                yield function(conversation)
            except (Exception, SystemExit) as error:
                raise self._failure(block, number, describe_failure(error)) from error

    def _failure(self, block: Turns, number: int, problem: str) -> ShardError:
        (head,) = block.conversations.select(["shard", "record", "id"]).slice(number, 1).to_pylist()
        named = "" if head["id"] is None else f" (conversation {excerpt(head['id'], 60)})"
        return ShardError(
            head["shard"],
            f"the step {self.label} failed on record {head['record']}{named}: {problem}. "
            "Mend the function, and run again.",
        )


class FilterStep(PythonStep):
    """`FilterConversations`: the function says whether to keep a conversation, and sees all of each turn."""

    KIND, WRITES_TEXT = "filter", False

    def apply(self, block: Turns) -> StepOutput:
        return StepOutput(
            block, np.array([not each for each in self._results(block, turn_texts(block.turns))])
        )

    def reason(self, name: str) -> str:
        return FILTERED_OUT
