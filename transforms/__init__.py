"""Turnmill's Beam transforms. They only connect plain functions, which hold the logic."""

from turnmill.storage.buckets import prefer_clients
from turnmill.transforms._beam_internals import pipeline_client
from turnmill.transforms._common import BlockCoder
from turnmill.transforms.dataset import OpenDataset, PlanBatches, WriteEpisodes, append_config, append_to
from turnmill.transforms.dedupe import DedupeEpisodes, JoinFeedback
from turnmill.transforms.episodes import AccumulateEpisodes, EpisodeRows, FilterEpisodes
from turnmill.transforms.exposure import CountPool, MeasureExposure
from turnmill.transforms.messages import AssembleConversations, LandMessages
from turnmill.transforms.read import ReadConversations
from turnmill.transforms.steps import (
    ApplySteps,
    Drop,
    FilterConversations,
    MapConversations,
    Mask,
    MergeSpeakerTurns,
    NoLoss,
    Only,
    Replace,
    SystemPrompt,
)

# Every launcher and worker imports this package, so all that they read and write has the same credentials.
prefer_clients(pipeline_client)

__all__ = [
    "AccumulateEpisodes",
    "ApplySteps",
    "AssembleConversations",
    "BlockCoder",
    "CountPool",
    "DedupeEpisodes",
    "Drop",
    "EpisodeRows",
    "FilterConversations",
    "FilterEpisodes",
    "JoinFeedback",
    "LandMessages",
    "MapConversations",
    "Mask",
    "MeasureExposure",
    "MergeSpeakerTurns",
    "NoLoss",
    "Only",
    "OpenDataset",
    "PlanBatches",
    "ReadConversations",
    "Replace",
    "SystemPrompt",
    "WriteEpisodes",
    "append_config",
    "append_to",
]
