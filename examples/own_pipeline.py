"""Turnmill's transforms in a pipeline of your own, with your own filter between two of them.

python examples/own_pipeline.py INPUT OUTPUT [Beam flags]
"""

import re
import sys

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from turnmill.transforms import (
    AccumulateEpisodes,
    DedupeEpisodes,
    FilterConversations,
    MeasureExposure,
    MergeSpeakerTurns,
    PlanBatches,
    ReadConversations,
    WriteEpisodes,
)


def has_no_order_number(conversation):
    return not any(re.search(r"\b\d{5}\b", turn["text"]) for turn in conversation["turns"])


def main(path, output, *flags):
    # Beam's default runner downloads Prism. This one is built in, and a later --runner replaces it.
    with beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner", *flags])) as pipeline:
        (
            pipeline
            | ReadConversations(path)
            | MergeSpeakerTurns()
            | FilterConversations(has_no_order_number)
            | AccumulateEpisodes(split={"validation": 0.1})
            | DedupeEpisodes()
            | WriteEpisodes(output)
            | PlanBatches(size=8, epochs=2)
            | MeasureExposure()
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
