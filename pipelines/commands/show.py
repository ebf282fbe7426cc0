"""`turnmill show`: training episodes in full, as a model reads them."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from rich.text import Text

from turnmill.config import EpisodeSettings
from turnmill.core.arrays import Ints, offsets_of
from turnmill.core.errors import UsageError
from turnmill.core.terminal import console, excerpt, plain, say
from turnmill.dataset.catalog import Catalog
from turnmill.dataset.fetch import fetch_episodes
from turnmill.dataset.folder import Store
from turnmill.dataset.plans import retirements
from turnmill.episodes.chat import Message
from turnmill.episodes.tokenizer import IGNORED, load_encoder
from turnmill.episodes.tokens.template import Refused, shared_start
from turnmill.exposure.view import block_of_episode
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.pipelines.process import without_torch
from turnmill.planning.rows import Gaps
from turnmill.storage.files import absolute

_OPENS, _CLOSES = "⟦⟧"


def show(
    dataset: Dataset,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many random episodes.")] = 3,
    episode: Annotated[int | None, typer.Option(metavar="ID", help="Show this episode.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="Draw from this source.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Another seed draws other episodes.")] = 0,
) -> None:
    """Show training episodes in full, marking the tokens that get loss."""
    if episode is not None and source is not None:
        raise UsageError("--episode names one episode, and --source draws some. Give only one of them.")
    store = Store(absolute(dataset))
    catalog = store.catalog()
    if episode is None:
        ids = _sampled_ids(catalog, count, seed, source)
    else:
        block_of_episode(catalog, episode)  # or says why there is none
        ids = np.array([episode])
    with without_torch():
        for each in fetch_episodes(store, catalog, ids):
            _print_episode(each, catalog.settings)
    if Gaps(each.ids for each in retirements(catalog)).holds(ids).any():
        say("This episode has been retired: no plan that was made since then shows it.")
    has_template = catalog.settings.tokenizer or catalog.settings.format == "text"
    say(
        f"The model is trained to produce what is between {_OPENS} and {_CLOSES}."
        + " With episodes.tokenizer, this shows the chat template's own text." * (not has_template)
    )


def _print_episode(episode: dict[str, Any], settings: EpisodeSettings) -> None:
    out, conversation = console(), episode["conversation_id"]
    place = (
        f"record {episode['record']}" if conversation is None else f"conversation {excerpt(conversation, 60)}"
    )
    heading = (
        f"Episode {episode['episode_id']}: {excerpt(episode['source'], 60)}, {place}, turn {episode['turn']}"
    )
    try:
        read, trained, tokens, loss_tokens = _marked(episode, settings)
    except Refused as refusal:
        say(f"{heading}\nThe chat template refuses it: {refusal}\n")
        return
    counts = "" if tokens is None else f"; {tokens:,} tokens, {loss_tokens:,} with loss"
    out.print(heading + counts, style="bold", soft_wrap=True)
    out.print(
        Text.assemble(_text(read), (f"{_OPENS}{_text(trained)}{_CLOSES}", "green"), "\n"), soft_wrap=True
    )


def _text(text: str) -> str:
    """The marks are spelled out too, so that no text can pass for one."""
    return plain(text).translate(
        {ord(mark): mark.encode("unicode_escape").decode() for mark in (_OPENS, _CLOSES)}
    )


class Marked(NamedTuple):
    """An episode's text: what the model only reads, and then what it is trained to produce."""

    read: str
    trained: str
    tokens: int | None = None
    loss_tokens: int | None = None


def _sampled_ids(catalog: Catalog, count: int, seed: int, source: str | None = None) -> Ints:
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


def _marked(episode: Mapping[str, Any], settings: EpisodeSettings) -> Marked:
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
