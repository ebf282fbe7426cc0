"""The loss of each episode that a trainer shows, taken from the forward pass that it makes anyway."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.functional import cross_entropy, pad
from transformers.loss.loss_utils import ForCausalLMLoss

from turnmill.episodes.tokenizer import IGNORED
from turnmill.exposure.checkpoints import LOSS_SCHEMA, mean_losses
from turnmill.training.feeding import language_model
from turnmill.training.model_inputs import ModelInputs, Row
from turnmill.training.pytorch import of_all_ranks


class BatchLosses:
    """The loss of each label of a device's rows, which have `episode_ids`, `loss_tokens` and a `source`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._tokens = np.array([count for row in rows for count in row["loss_tokens"]], np.int64)
        self._losses, self._is_known = np.zeros(self._tokens.sum()), np.zeros(self._tokens.sum(), np.bool_)
        self._found: torch.Tensor | None = None  # for each place of the pass that runs, but each line's first

    @contextmanager
    def watching(self, model: Any, inputs: Any) -> Iterator[None]:
        """Note the losses of the one pass over `inputs` that is made meanwhile."""
        inner, labels, self._found = language_model(model), inputs["labels"][:, 1:], None
        # DataParallel would call the function once for each part of the batch.
        replaces = getattr(inner, "loss_function", None) is ForCausalLMLoss and not isinstance(
            model, torch.nn.DataParallel
        )
        if replaces:
            inner.loss_function = self._mean_loss
        try:
            with model.register_forward_hook(lambda module, _, outputs: self._take(outputs, labels)):
                yield
        finally:
            if replaces:
                inner.loss_function = ForCausalLMLoss
        if self._found is None:
            return
        losses = self._found[:, -labels.shape[1] :].float().cpu()[labels.cpu() != IGNORED].numpy()
        if isinstance(inputs, ModelInputs):
            if inputs.share:
                self._losses[inputs.label_numbers], self._is_known[inputs.label_numbers] = losses, True
        elif len(losses) == len(self._losses):  # or else the user's collator has changed the labels
            self._losses[:], self._is_known[:] = losses, True

    def lines(self, step: int) -> list[tuple[Any, ...]]:
        """As in `LOSS_SCHEMA`. There are none if the model gave no loss for each label."""
        if not self._is_known.all():
            return []
        sums = np.bincount(
            np.repeat(np.arange(len(self._tokens)), self._tokens), self._losses, len(self._tokens)
        )
        episodes = [(number, row["source"]) for row in self._rows for number in row["episode_ids"]]
        return [
            (step, *episode, total / count, count)
            for episode, total, count in zip(episodes, sums.tolist(), self._tokens.tolist(), strict=True)
            if count
        ]

    def _mean_loss(self, logits: Any, labels: Any, vocab_size: int, **options: Any) -> torch.Tensor:
        """The same as the loss function of `transformers`, which gives only the mean."""
        if any(options.get(name) is not None for name in ("num_items_in_batch", "shift_labels")):
            return ForCausalLMLoss(logits, labels, vocab_size, **options)
        targets = pad(labels[:, 1:], (0, 1), value=IGNORED).to(logits.device)
        each = cross_entropy(logits.float().view(-1, vocab_size), targets.flatten(), reduction="none")
        self._found = each.detach().view_as(targets)[:, :-1]
        return each.sum() / (targets != IGNORED).sum()

    def _take(self, outputs: Any, labels: torch.Tensor) -> None:
        if self._found is not None:
            return
        if (log_probs := getattr(outputs, "log_probs", None)) is not None:  # TRL's, which makes no logits
            self._found = -log_probs.detach()
        elif (logits := getattr(outputs, "logits", None)) is not None:
            labels = labels.to(logits.device)
            has_label = labels != IGNORED
            chosen = logits.detach()[:, -labels.shape[1] - 1 : -1][has_label].float()
            self._found = chosen.new_zeros(labels.shape)
            self._found[has_label] = cross_entropy(chosen, labels[has_label], reduction="none")


class LossLog:
    """The losses of showings, until they are logged and saved. Every rank must ask for them together."""

    def __init__(self) -> None:
        self.lines: list[tuple[Any, ...]] = []  # this rank's, which the others do not have yet
        self._unlogged: list[pa.Table] = []
        self._unsaved: list[pa.Table] = []

    def to_log(self, name: str, *, once_each: bool = False) -> dict[str, float]:
        """Each source's mean since the last call. With `once_each`, an episode's repeats do not count."""
        self._gather()
        losses, self._unlogged = pa.concat_tables(self._unlogged), []
        if once_each:
            losses = losses.take(np.unique(losses["episode_id"].to_numpy(), return_index=True)[1])
        return {f"{name}/{source}": mean["loss"] for source, mean in mean_losses(losses, "source").items()}

    def to_save(self) -> pa.Table:
        """All since the last call, in the order of their steps."""
        self._gather()
        losses, self._unsaved = pa.concat_tables(self._unsaved), []
        return losses

    def _gather(self) -> None:
        every, self.lines = [line for own in of_all_ranks(self.lines) for line in own], []
        columns = [[line[number] for line in every] for number in range(len(LOSS_SCHEMA))]
        losses = pa.table(columns, schema=LOSS_SCHEMA).sort_by("step")
        self._unlogged.append(losses)
        self._unsaved.append(losses)
