"""Settings, checked before any work starts."""

from turnmill.config.job import BatchSettings, Config, EpisodeSettings, ExposureSettings, SplitSettings
from turnmill.config.loading import config_for_paths, is_config_path, load_config
from turnmill.config.source import Fields, Reading, Source

__all__ = [
    "BatchSettings",
    "Config",
    "EpisodeSettings",
    "ExposureSettings",
    "Fields",
    "Reading",
    "Source",
    "SplitSettings",
    "config_for_paths",
    "is_config_path",
    "load_config",
]
