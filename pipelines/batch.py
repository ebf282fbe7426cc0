"""The pipeline of `turnmill run`, and of each commit of `turnmill watch`."""

import apache_beam as beam

from turnmill.commit.plans import Resume
from turnmill.commit.transaction import Transaction
from turnmill.transforms import (
    AccumulateEpisodes,
    ApplySteps,
    DedupeEpisodes,
    MeasureExposure,
    MergeSpeakerTurns,
    PlanBatches,
    ReadConversations,
    WriteEpisodes,
)


def add_to_dataset(pipeline: beam.Pipeline, dataset: Transaction, resume: Resume, plan: bool = True) -> None:
    """Add what is new in one commit. With `plan=False`, the manifests and the report wait for another."""
    config = dataset.config
    written = (
        pipeline
        | ReadConversations(dataset)
        | ApplySteps(config.steps)
        | MergeSpeakerTurns()
        | AccumulateEpisodes(split=config.split, **dict(config.episodes))
        | DedupeEpisodes(dataset)
        | WriteEpisodes(dataset, commit=not plan)
    )
    if plan:
        (
            written
            | PlanBatches(commit=False, **resume._asdict(), **dict(config.batches))
            | MeasureExposure(**dict(config.exposure))
        )
