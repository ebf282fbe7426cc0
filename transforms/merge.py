"""Merging the utterances that one speaker says in a row."""

from turnmill.transforms.steps import ApplySteps


class MergeSpeakerTurns(ApplySteps):
    """Trims each utterance, drops the empty ones, and joins each run by one speaker into a turn.

    In: `Conversations` blocks, or records that need no settings to be read; bounded or not. Out: blocks.
    Metrics: utterances, empty_utterances, merged, turns.
    """

    def __init__(self) -> None:
        super().__init__([])  # ApplySteps merges turns even when it has no step
