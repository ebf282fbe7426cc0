"""Keeping turns as context, without training on them."""

from dataclasses import replace

from turnmill.cleaning.steps.conditions import ConditionalStep
from turnmill.cleaning.steps.step import StepOutput
from turnmill.core.blocks import Turns, with_columns


class NoLossStep(ConditionalStep):
    """Flags each turn that meets the conditions, as `weight: 0` does in a record."""

    KIND, WRITES_TEXT = "no_loss", False

    def apply(self, block: Turns) -> StepOutput:
        flagged = block.per_turn("masked") | self.chosen_turns(block)
        return StepOutput(replace(block, turns=with_columns(block.turns, masked=flagged)))
