"""Token rows for a dataset that stores none."""

import pyarrow as pa

from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.episodes.tokenizer import load_encoder

TOKEN_SCHEMA = pa.schema(
    [
        *((name, pa.list_(pa.int32())) for name in ("input_ids", "labels", "position_ids")),
        ("episode_ids", pa.list_(pa.int64())),
    ]
)


def require_tokenizer(settings: EpisodeSettings) -> None:
    if not settings.tokenizer:
        raise UsageError(
            "The dataset was built without a tokenizer, so it has no tokens to give. Set episodes.tokenizer, "
            "and run Turnmill again with --rebuild."
        )


def encoded_rows(episodes: pa.Table, settings: EpisodeSettings) -> pa.Table:
    """A row for each episode, from the dataset's tokenizer."""
    require_tokenizer(settings)
    encoder, rows = load_encoder(settings), []
    for episode in episodes.to_pylist():
        example = encoder.example(episode)
        positions = list(range(len(example["input_ids"])))
        rows.append(example | {"position_ids": positions, "episode_ids": [episode["episode_id"]]})
    return pa.Table.from_pylist(rows, TOKEN_SCHEMA)
