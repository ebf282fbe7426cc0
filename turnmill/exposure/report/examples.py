"""Training episodes in full, as a model reads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, offsets_of
from turnmill.core.errors import UsageError
from turnmill.dataset.catalog import Catalog
from turnmill.episodes.chat import Message
from turnmill.episodes.tokenizer import IGNORED, load_encoder
from turnmill.episodes.tokens.template import shared_start


class Marked(NamedTuple):
    """An episode's text: what the model only reads, and then what it is trained to produce."""

    read: str
    trained: str
    tokens: int | None = None
    loss_tokens: int | None = None


def sampled_ids(catalog: Catalog, count: int, seed: int, source: str | None = None) -> Ints:
    """A seeded sample of the training episodes, of one source or of all."""
    if source is not None and source not in catalog.sources:
        raise UsageError(
            f"The dataset has no source {source!r}. Its sources are: {', '.join(catalog.sources)}."
        )
    # A run of one source's episodes: its block, its first place among the block's, and its size.
    runs = [
        (record, first, tally.kept)
        for record in catalog.blocks_of("train")
        for tally, first in zip(
            record.tallies, offsets_of(np.array([t.kept for t in record.tallies])), strict=False
        )
        if source in (None, tally.source)
    ]
    offsets = offsets_of(np.array([size for *_, size in runs], np.int64))
    if not offsets[-1]:
        raise UsageError(
            f"{'The dataset' if source is None else repr(source)} has no training episode to show."
        )
    chosen = np.random.default_rng(seed).choice(offsets[-1], min(count, offsets[-1]), replace=False)
    ids = [
        runs[run][0].ids()[runs[run][1] + number - offsets[run]]
        for number, run in zip(chosen, np.searchsorted(offsets, chosen, "right") - 1, strict=True)
    ]
    return np.array(ids, np.int64)


def marked(episode: Mapping[str, Any], settings: EpisodeSettings) -> Marked:
    """Decoded from its tokens, where the dataset has a tokenizer. Raises `Refused` as `Encoder` does."""
    if not settings.tokenizer:
        if settings.format == "text":
            return Marked(
                "" if episode["context"] is None else episode["context"] + "\n", episode["continuation"]
            )
        prompt = "".join(f"{each['role']}: {_said(each)}\n" for each in episode["prompt"])
        return Marked(f"{prompt}assistant: ", _said(episode["completion"][0]))
    encoder = load_encoder(settings)
    example = encoder.example(episode)
    ids, start = example["input_ids"], example["labels"].count(IGNORED)
    # Decoded alone, the continuation could lose a leading space, or half of a character.
    read, text = (
        encoder.tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in (ids[:start], ids)
    )
    cut = shared_start(read, text)
    return Marked(text[:cut], text[cut:], len(ids), len(ids) - start)


def _said(message: Message) -> str:
    calls = ("{name}({arguments})".format(**call["function"]) for call in message["tool_calls"] or ())
    return "\n".join(filter(None, (message["reasoning_content"], message["content"], *calls)))
