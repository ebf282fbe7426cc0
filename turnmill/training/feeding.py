"""Finding by trial the fastest way in which a model can be fed exactly, and a collator that feeds it so."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from turnmill.config import EpisodeSettings
from turnmill.core.errors import UsageError
from turnmill.core.terminal import excerpt, say
from turnmill.episodes.prefix_tree import TokenSequence
from turnmill.episodes.tokenizer import IGNORED, Encoder, load_encoder
from turnmill.training.dataset import Dataset, encoded_rows, require_tokenizer
from turnmill.training.model_inputs import IDLE_ROW, BatchShape, Feeding, ModelInputs, Row, collate_rows
from turnmill.training.pytorch import of_all_ranks
from turnmill.training.tree_attention import (
    BLOCK,
    DENSE,
    FLEX,
    accept_trees,
    checking_flex,
    layer_windows,
    set_attention,
    using_attention,
)

__all__ = ["TreeCollator", "check_attention", "collate_rows"]

_FLEX_DEVICES = ("cuda",)  # torch has no backward pass for it on a CPU
# A line of one block would be compiled apart from all other widths.
_FLEX_MULTIPLE = 2 * BLOCK
_START, _TAIL = 4, 12  # tokens of a probe's sequence
# A probe's trunk outreaches the window of 256 that GPT-Neo keeps outside its mask.
_TRUNK = 300
_LONGEST_WINDOW_TRIED = 4096  # where the dataset has no limit to say whether a window matters
# The next two are shares of how far a sequence's logits move when its own start changes. This is how far
# other neighbours may move them, which leave the kernels and their rounding as they are.
_FROM_NEIGHBOURS = 0.02
# And this is how far they may be from its logits alone, which other kernels compute, in 32 and in 16 bits.
_FROM_ALONE = {False: 0.02, True: 0.5}


class FeedingChoice(NamedTuple):
    feeding: Feeding
    refusals: dict[str, str]  # why each faster way is not used

    def __str__(self) -> str:
        reasons = (f" Not {way}: {reason}." for way, reason in self.refusals.items())
        return f"Turnmill feeds {self.feeding}." + "".join(reasons)


class TreeCollator:
    """A `collate_fn` for `episode_loader`, which gives the list of a batch's forward passes.

    That is one prefix tree if the model allows, and otherwise whole sequences in passes that need no more
    memory. The model is tried now, so make this on every rank, once the model is on its device. On a GPU it
    switches the model to FlexAttention. `tokenizer` is needed if the dataset was built without one.
    """

    def __init__(self, model: Any, data: Dataset, tokenizer: Any = None) -> None:
        self._settings, self._encoder = data.settings, None
        step = data.total_steps - 1  # every loader has this one, wherever it starts
        if data.settings.pack:
            batch = data.token_batch(step)
        else:
            if tokenizer is None:
                require_tokenizer(data.settings)
            template = data.settings.chat_template
            self._encoder = load_encoder(data.settings) if tokenizer is None else Encoder(tokenizer, template)
            batch = data.batch(step)
        choice = choose_feeding(model, data.settings, self._rows(batch.slice(0, 1).to_pylist()))
        self.feeding = choice.feeding
        set_attention(language_model(model).config, self.feeding.attention)
        if not distributed.is_initialized() or distributed.get_rank() == 0:
            say(str(choice))

    def __call__(self, examples: Sequence[Row]) -> list[ModelInputs]:
        return self.feeding.passes(self._rows(examples), row_tokens(self._settings))

    def _rows(self, examples: Sequence[Any]) -> Sequence[Row]:
        return encoded_rows(self._encoder, examples) if self._encoder else examples


def row_tokens(settings: EpisodeSettings) -> int | None:
    """How many tokens of a packed row a device is expected to have memory for."""
    return settings.max_tokens if settings.pack else None


def language_model(model: Any) -> Any:
    """The model of `transformers` inside any wrappers, such as PEFT's or DistributedDataParallel."""
    found = (each for each in model.modules() if hasattr(type(each), "base_model_prefix"))
    return next(found, model)


def choose_feeding(
    model: Any, settings: EpisodeSettings, first: Sequence[Row], multiple: int = 1
) -> FeedingChoice:
    """The fastest way that is exact on every rank. `first` are the rows of this rank's first batch."""
    inner = language_model(model)
    text = inner.config.get_text_config()
    own, widest = text._attn_implementation, getattr(text, "max_position_embeddings", None)
    way = partial(Feeding, attention=own, multiple=multiple, widest=widest)
    accept_trees(inner)
    ways = [way(BatchShape.LINES, as_trees=True), way(BatchShape.LINES), way(BatchShape.FLAT)]
    if own not in DENSE:  # one long line costs the other kernels nothing
        ways = [way(BatchShape.FLAT, as_trees=True), way(BatchShape.FLAT)]
    if _device(model).type in _FLEX_DEVICES or own == FLEX:
        flex = way(BatchShape.FLAT, attention=FLEX, as_trees=True, multiple=_FLEX_MULTIPLE)
        ways = [flex, *(each for each in ways if not (each.as_trees and own == FLEX))]
    refusals: dict[str, str] = {}
    for feeding in ways:
        trials = [partial(_probe, model, feeding)]
        if feeding.as_trees:
            trials = [partial(_probe_trees, model, feeding, settings.max_tokens)]
        if feeding.as_trees and feeding.attention == FLEX:
            trials.insert(0, partial(_try_flex, model, feeding, first))
        # The ranks agree after each trial, so that none runs the model while another has given up.
        reasons = (reason for trial in trials for reason in of_all_ranks(_refusal(trial)) if reason)
        if not (reason := next(reasons, None)):
            refusals.pop(str(feeding), None)
            return FeedingChoice(feeding, refusals)
        refusals[str(feeding)] = reason
    return FeedingChoice(way(BatchShape.PADDED), refusals)


def check_attention(model: Any, shape: BatchShape = BatchShape.LINES) -> None:
    """Refuse a model that cannot be given the batches of `collate_rows`."""
    own = language_model(model).config.get_text_config()._attn_implementation
    if reason := _refusal(partial(_probe, model, Feeding(shape, own))):
        raise UsageError(
            f"This model cannot be given several sequences in a row: {reason}. It could learn from other "
            "conversations' text. Leave the collating to TreeCollator or a planned trainer, or load it with "
            "another attn_implementation, such as 'sdpa' or 'flash_attention_2'."
        )


def _refusal(trial: Callable[[], None]) -> str | None:
    try:
        trial()
    except Exception as error:  # a model may raise anything at inputs that it was not written for
        return excerpt(" ".join(str(error).split()), 300).rstrip(".") or type(error).__name__
    return None


def _try_flex(model: Any, feeding: Feeding, first: Sequence[Row]) -> None:
    inner = language_model(model)
    layer_windows(inner.config)
    if not inner._supports_flex_attn:
        raise ValueError(f"{type(inner).__name__} does not support it")
    if any(getattr(inner.config.get_text_config(), name, 0) for name in ("attention_dropout", "attn_pdrop")):
        raise ValueError("it cannot apply the model's attention dropout")
    # torch compiles one kernel for the first width, and another for all the later ones. The shortest line
    # is narrower than the probe's, so both kernels are tried, however wide the first batch is.
    for rows in ([IDLE_ROW], first):
        _last_logits(model, feeding, feeding.by_row(rows), 1)


def _probe_trees(model: Any, feeding: Feeding, max_tokens: int | None) -> None:
    windows = layer_windows(language_model(model).config).values()
    reached = [each for each in windows if each and each <= (max_tokens or _LONGEST_WINDOW_TRIED)]
    trunk = max([_TRUNK, *(window + window // 4 for window in reached)])
    _probe(model, feeding, min(trunk, feeding.widest - _START - 3 * _TAIL) if feeding.widest else trunk)


def _probe(model: Any, feeding: Feeding, trunk: int = _TAIL) -> None:
    """Raise unless sequences have the logits that they have alone, whatever their neighbours are.

    All three have one start. Two go on along a trunk before they part, and the third, which is laid out
    last, parts at once. So in a tree one is deeper than any window, and one is further from its start.
    """

    def family(start: int, others: int) -> list[TokenSequence]:
        random = np.random.default_rng(others)
        shared = np.arange(start, start + _START)
        deep = np.concatenate([shared, [10], random.integers(20, 100, max(trunk - 1, 0))])
        tails = [[fork, *random.integers(20, 100, _TAIL - 1)] for fork in (10, 11)] + [range(60, 60 + _TAIL)]
        sequences = [np.append(*parts) for parts in zip((deep, deep, shared), tails, strict=True)]
        # The labels mark the logits that are compared. Neighbours matter most to a sequence's first tokens.
        counts = 0, _TAIL - 1, _TAIL - 1 + _START * (not feeding.as_trees)
        return [
            TokenSequence(ids, np.where(np.arange(len(ids)) >= len(ids) - count, ids, IGNORED))
            for ids, count in zip(sequences, counts, strict=True)
        ]

    def logits(way: Feeding, sequences: list[TokenSequence], lines: list[list[int]]) -> torch.Tensor:
        inputs = way.inputs(sequences, lines)
        marked = (inputs["labels"][-1] != IGNORED).nonzero().flatten() - 1 - inputs["labels"].shape[1]
        return _last_logits(model, way, inputs, -int(marked[0]))[marked]

    text = language_model(model).config.get_text_config()
    alone = Feeding(BatchShape.PADDED, text._attn_implementation)
    lines = [[0, 1, 2]] if feeding.as_trees else [[0], [1, 2]]
    found, beside_others = (logits(feeding, family(40, others), lines) for others in (0, 1))
    second, third = (logits(alone, family(40, 0), [[number]]) for number in (1, 2))
    from_own_start = (logits(alone, family(50, 0), [[2]]) - third)[1 - _TAIL :].norm()
    is_rounded = torch.is_autocast_enabled(_device(model).type) or any(
        each.element_size() < 4 for each in model.parameters()
    )
    rounding = _FROM_ALONE[is_rounded] * from_own_start
    # Experts get their tokens in batches, so other neighbours do change how they round.
    limit = rounding if getattr(text, "num_experts_per_tok", None) else _FROM_NEIGHBOURS * from_own_start
    if not (found - beside_others)[len(second) :].norm() <= limit:
        raise ValueError("a sequence is affected by those before it")
    errors = (found - torch.cat([second, third])).tensor_split([len(second)])
    if not all(each.norm() <= rounding for each in errors):
        raise ValueError("a sequence gets other logits than it does alone")


def _last_logits(model: Any, feeding: Feeding, inputs: ModelInputs, count: int) -> torch.Tensor:
    """Those of the last tokens of the last line, with no dropout, and so without drawing a random number."""
    inputs = inputs.to(_device(model))
    del inputs["labels"]
    is_flex_tree = feeding.as_trees and feeding.attention == FLEX
    with (
        _evaluating(model),
        using_attention(language_model(model).config, feeding.attention),
        checking_flex() if is_flex_tree else nullcontext(),
    ):
        return model(**inputs, logits_to_keep=count)["logits"][-1, -count:].float().cpu()


def _device(model: Any) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training
