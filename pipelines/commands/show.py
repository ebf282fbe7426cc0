"""`turnmill show`."""

from typing import Annotated, Any

import numpy as np
import typer
from rich.text import Text

from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.core.terminal import console, excerpt, plain, say
from turnmill.dataset.fetch import fetch_episodes
from turnmill.dataset.folder import Store
from turnmill.episodes.tokens.template import Refused
from turnmill.exposure.report.examples import marked, sampled_ids
from turnmill.exposure.view import block_of_episode
from turnmill.pipelines.commands.arguments import Dataset
from turnmill.pipelines.process import without_torch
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
        ids = sampled_ids(catalog, count, seed, source)
    else:
        block_of_episode(catalog, episode)  # or says why there is none
        ids = np.array([episode])
    with without_torch():
        for each in fetch_episodes(store, catalog, ids).to_pylist():
            _print_episode(each, catalog.settings)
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
        read, trained, tokens, loss_tokens = marked(episode, settings)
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
