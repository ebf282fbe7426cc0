"""Dropping whole conversations."""

from turnmill.cleaning.steps.conditions import ConditionalStep
from turnmill.cleaning.steps.step import StepOutput
from turnmill.core.arrays import run_any
from turnmill.core.blocks import Turns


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
