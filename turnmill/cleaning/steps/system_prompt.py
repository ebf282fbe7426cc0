"""Giving every conversation the same system prompt."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from turnmill.cleaning.steps.step import Step, StepOutput
from turnmill.core.arrays import offsets_of, run_sums
from turnmill.core.blocks import TURN_SCHEMA, Kind, Role, Turns, stacked, table_of, with_columns
from turnmill.core.strings import WHITE_SPACE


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
