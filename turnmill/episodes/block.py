"""A block whose turns know what became of them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from turnmill.config import EpisodeSettings, SplitSettings
from turnmill.config.overlap import Screening
from turnmill.core.arrays import Flags, Ints, run_any, run_sums, values, whole
from turnmill.core.blocks import LABEL, TURN_SCHEMA, Conversations, with_columns
from turnmill.episodes.outcomes import Outcome
from turnmill.episodes.windows import Windows, whole_windows

# The columns that accumulating adds to the turns.
EPISODE_SCHEMA = pa.schema(
    [
        ("outcome", pa.uint8()),
        ("duplicate_of", LABEL),  # the source in which a duplicate was seen before
        ("length", pa.int32()),  # of the turn in text format, in bytes
        ("digest", pa.uint64()),  # of the turn in text format
        ("digest_check", pa.uint64()),  # the other half of that hash, where the store has a use for it
        ("skipped", pa.int32()),  # old turns that the episode's context leaves out
        ("pinned", pa.int32()),  # turns between the system prompts and those, up to the first user turn
        ("needed", pa.int32()),  # the `max_tokens` with which an episode that is too long would fit
        ("tokens", pa.int32()),  # of the whole episode
        ("loss_tokens", pa.int32()),  # how many of those, at its end, get loss
        ("reused", pa.int32()),  # how many it takes from the episode before it, where the two fold
        ("token_ids", pa.list_(pa.int32())),  # with `pack`, those after the start that it shares with it
        ("key", pa.uint64()),  # the two halves of the episode's fingerprint
        ("check", pa.uint64()),
    ]
)

# A column of the turns, where a format has changed some: as JSON, the merged turns that each stands for.
LOGGED = "logged"
# A column of the conversations that have no `tools`: their source's. As a label, the text is held once.
SOURCE_TOOLS = "source_tools"
TOOL_COLUMNS = ("tools", SOURCE_TOOLS)


def tools_of(block: Conversations) -> pa.DictionaryArray:
    """The JSON of the tools on offer in each conversation, or null."""
    own = whole(block.conversations["tools"]).dictionary_encode()
    if SOURCE_TOOLS not in block.conversations.column_names:
        return own
    both = pa.concat_arrays([own, whole(block.conversations[SOURCE_TOOLS])])
    return both.take(np.arange(len(block)) + len(block) * values(own.is_null()))


@dataclass(frozen=True)
class Episodes(Conversations):
    """Conversations, in which each turn stands for the episode that ends in it."""

    settings: EpisodeSettings = field(default_factory=EpisodeSettings)
    split: SplitSettings = field(default_factory=SplitSettings)
    is_deduped: bool = False  # and held to the budgets and caps
    screening: Screening | None = None  # what else that held it to

    @classmethod
    def empty(cls, **about: Any) -> Self:
        turns = pa.unify_schemas([TURN_SCHEMA, EPISODE_SCHEMA]).empty_table()
        return replace(super().empty(**about), turns=turns)

    def has_outcome(self, *outcomes: Outcome) -> Flags:
        own = self.per_turn("outcome")
        flags: Flags = np.logical_or.reduce([own == outcome.value for outcome in outcomes])
        return flags

    def turns_with(self, *outcomes: Outcome) -> Ints:
        """The turns with one of these outcomes, in reading order."""
        return np.flatnonzero(self.has_outcome(*outcomes))

    def owns(self, *outcomes: Outcome) -> Flags:
        """The conversations in which some turn has one of these outcomes."""
        return run_any(self.has_outcome(*outcomes), self.offsets)

    def has_items(self) -> Flags:
        """The conversations in which some turn ends an episode, whatever its outcome."""
        return run_any(~self.has_outcome(Outcome.CONTEXT), self.offsets)

    def is_set(self, *columns: str) -> Flags:
        """The conversations that have a value in one of these columns, which the block may lack."""
        flags = np.zeros(len(self), np.bool_)
        for name in set(columns) & set(self.conversations.column_names):
            flags |= values(self.conversations[name].is_valid())
        return flags

    def is_valid(self) -> Flags:
        """The turns that still stand: no later row has changed them, and they are not erased."""
        if "valid_turns" not in self.conversations.column_names:
            return np.ones(len(self.owner), np.bool_)
        limits = values(self.conversations["valid_turns"].fill_null(np.iinfo(np.int32).max))
        flags: Flags = self.position < limits[self.owner]
        return flags

    def valid_only(self, turns: Flags) -> Self:
        """The block in which no other turns stand. They must be the first of their conversations."""
        counts = run_sums(turns & self.is_valid(), self.offsets).astype(np.int32)
        column = pa.array(counts, mask=counts == np.diff(self.offsets))
        return replace(self, conversations=with_columns(self.conversations, valid_turns=column))

    def windows(self, targets: Ints) -> Windows:
        """The contexts of the episodes that end in these turns."""
        windows, skipped = whole_windows(self, targets), self.per_turn("skipped")
        if not skipped.any():
            return windows
        lead = windows.lead + (self.per_turn("pinned")[targets] if "pinned" in self.turns.column_names else 0)
        return windows._replace(lead=lead, first=lead + skipped[targets])

    def sizes(self, windows: Windows) -> Ints:
        """The `bytes` of each episode: its context, with a newline between turns, and its continuation."""
        lengths = self.per_turn("length")
        sizes: Ints = np.maximum(windows.total(lengths + 1) - 1, 0) + lengths[windows.target]
        return sizes

    def with_outcomes(self, outcomes: NDArray[Any], duplicate_of: pa.Array | None = None) -> Self:
        """The block with these outcomes. Without `duplicate_of`, that column stays as it is."""
        named = {} if duplicate_of is None else {"duplicate_of": duplicate_of}
        return replace(self, turns=with_columns(self.turns, outcome=outcomes, **named))


def verdicts(block: Episodes) -> NDArray[np.uint8]:
    """The outcome that each turn would have if ids did not matter. For a retired one, that is why it left."""
    outcomes, is_retired = block.per_turn("outcome"), block.has_outcome(Outcome.RETIRED)
    # Formats 1 and 2 recorded no reason.
    reasons = block.per_turn("retired_as") if "retired_as" in block.turns.column_names else np.uint8(0)
    return np.where(is_retired, np.where(reasons, reasons, Outcome.REPLACED), outcomes).astype(np.uint8)
