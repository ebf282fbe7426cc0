"""Turnmill's Beam transforms. They only connect plain functions, which hold the logic."""

from turnmill.storage.buckets import prefer_clients
from turnmill.transforms._coders import BlockCoder
from turnmill.transforms._credentials import pipeline_client
from turnmill.transforms.accumulate import AccumulateEpisodes
from turnmill.transforms.assemble import AssembleConversations
from turnmill.transforms.cleaning import Drop, Mask, NoLoss, Only, Replace, SystemPrompt
from turnmill.transforms.dedupe import DedupeEpisodes
from turnmill.transforms.exposure import MeasureExposure
from turnmill.transforms.filters import EpisodeRows, FilterConversations, FilterEpisodes
from turnmill.transforms.land import LandMessages
from turnmill.transforms.merge import MergeSpeakerTurns
from turnmill.transforms.output import OpenDataset, append_config, append_to
from turnmill.transforms.plan import PlanBatches
from turnmill.transforms.pool import CountPool
from turnmill.transforms.read import ReadConversations
from turnmill.transforms.steps import ApplySteps, MapConversations
from turnmill.transforms.write import WriteEpisodes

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
