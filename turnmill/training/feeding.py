"""Several sequences in one line of a tensor, and the check that a model keeps them apart.

A model finds where sequences start from `position_ids`. Given an attention mask or a cache as well, it
lets each sequence attend to those before it, with no error.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch.nn.functional import pad

from turnmill.core.errors import UsageError
from turnmill.episodes.tokenizer import IGNORED

Row = Mapping[str, Any]

_COLUMNS = ("input_ids", "labels", "position_ids")
# Attention through a mask costs the square of a line's length, however short its sequences are.
_MASKED_WIDTH = 2048
_LINE_COUNTS_TRIED = 8
_PROBE_TOKENS = 8
# Changing a neighbour may move a sequence's logits by this share of what changing its own start does.
# Kernels that batch tokens, as mixtures of experts do, round differently from call to call.
_NOISE = 0.02


class BatchShape(Enum):
    LINES = "several lines of equal length"
    FLAT = "one line"


class ModelInputs(dict[str, Any]):
    """The keywords of a model's forward pass."""

    def to(self, device: Any) -> "ModelInputs":
        return ModelInputs(
            {name: each.to(device) if torch.is_tensor(each) else each for name, each in self.items()}
        )


def collate_rows(rows: Sequence[Row], multiple: int = 1) -> ModelInputs:
    """Rows of `token_batch` as one batch, in which a short row is filled with a sequence without loss."""
    lines = [{name: torch.as_tensor(row[name], dtype=torch.long) for name in _COLUMNS} for row in rows]
    width = -(-max(len(line["labels"]) for line in lines) // multiple) * multiple
    for line in lines:
        missing = width - len(line["labels"])
        line["input_ids"] = pad(line["input_ids"], (0, missing))
        line["labels"] = pad(line["labels"], (0, missing), value=IGNORED)
        line["position_ids"] = torch.cat([line["position_ids"], torch.arange(missing).to(line["labels"])])
    inputs = ModelInputs({name: torch.stack([line[name] for line in lines]) for name in _COLUMNS})
    opens = inputs["position_ids"] == 0
    # Otherwise the end of each sequence would be trained to predict the start of the next.
    inputs["labels"][opens] = IGNORED
    # FlashAttention and recurrent layers take the bounds of the sequences in these forms.
    bounds = pad(opens.flatten(), (0, 1), value=True).nonzero().flatten().int()
    longest = int(bounds.diff().max())
    inputs.update(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_q=longest, max_length_k=longest)
    inputs.update(seq_idx=(opens.flatten().cumsum(0) - 1).view_as(opens).int(), use_cache=False)
    return inputs


def reshaped(batch: Row, shape: BatchShape, multiple: int = 1) -> ModelInputs:
    """The sequences of a padded batch, or of `collate_rows`, with as little padding as the shape allows."""
    sequences = list(_sequences(batch))
    sizes = [len(each["labels"]) for each in sequences]
    lines = [list(range(len(sizes)))] if shape is BatchShape.FLAT else _even_lines(sizes)
    rows = [{name: torch.cat([sequences[n][name] for n in line]) for name in _COLUMNS} for line in lines]
    return collate_rows(rows, multiple)


def safe_shape(model: Any, shapes: Sequence[BatchShape] = tuple(BatchShape)) -> BatchShape | None:
    """The first of the shapes in which this model's sequences do not affect each other, found by trying."""
    with _evaluating(model):
        return next((shape for shape in shapes if _keeps_apart(model, shape)), None)


def check_attention(model: Any) -> None:
    """Refuse a model that cannot be given the batches of `collate_rows`."""
    if safe_shape(model, [BatchShape.LINES]) is None:
        raise attention_crosses()


def attention_crosses() -> UsageError:
    return UsageError(
        "In this model, a sequence is affected by those before it in its row, so it would learn from other "
        "conversations' text. Load it with another attn_implementation, such as 'sdpa' or "
        "'flash_attention_2', or build the dataset without episodes.pack and leave out padding_free."
    )


def _sequences(batch: Row) -> Iterator[dict[str, torch.Tensor]]:
    ids, labels = batch["input_ids"], batch["labels"]
    if "attention_mask" in batch:
        is_real = batch["attention_mask"].bool()
        ids, labels, sizes = ids[is_real], labels[is_real], is_real.sum(dim=1).tolist()
    else:
        sizes = batch["cu_seq_lens_q"].diff().tolist()
    for own_ids, own_labels in zip(ids.flatten().split(sizes), labels.flatten().split(sizes), strict=True):
        if "attention_mask" in batch or (own_labels != IGNORED).any():
            yield {
                "input_ids": own_ids,
                "labels": own_labels,
                "position_ids": torch.arange(len(own_ids)).to(ids),
            }


def _even_lines(sizes: Sequence[int]) -> list[list[int]]:
    """The sequences in each line. Of the fewest lines that are narrow enough, or a few more, the fullest."""
    fewest = min(-(-sum(sizes) // _MASKED_WIDTH), len(sizes))
    counts = {*range(fewest, min(fewest + _LINE_COUNTS_TRIED, len(sizes))), len(sizes)}
    return min((_dealt(sizes, count) for count in counts), key=lambda each: each[0])[1]


def _dealt(sizes: Sequence[int], count: int) -> tuple[int, list[list[int]]]:
    """The area of `count` lines, and their sequences. The longest go first, each into the shortest line."""
    lines: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        length, line = lines[0]
        heapq.heapreplace(lines, (length + sizes[number], [*line, number]))
    return count * max(lines)[0], sorted(sorted(line) for _, line in lines)


def _keeps_apart(model: Any, shape: BatchShape) -> bool:
    """Whether the last sequence of a batch has the same logits whatever the others are."""
    size, device = _PROBE_TOKENS, next(model.parameters()).device

    def logits(others: int, start: int) -> torch.Tensor:
        other, own = (
            [*range(others, others + size)],
            [*range(start, start + size // 2), *range(60, 60 + size // 2)],
        )
        lines = [other + other, other + own] if shape is BatchShape.LINES else [other + own]
        rows = [{"input_ids": ids, "labels": ids, "position_ids": [*range(size)] * 2} for ids in lines]
        inputs = collate_rows(rows).to(device)
        del inputs["labels"]
        return model(**inputs)["logits"][-1, -size:].float()

    try:
        first, beside_others, changed = logits(10, 40), logits(20, 40), logits(10, 50)
    except (TypeError, ValueError):  # it does not take these keywords, or not for several lines
        return False
    from_own_start = (first - changed)[size // 2 :].abs().max()
    return bool((first - beside_others).abs().max() <= _NOISE * from_own_start)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Run the model without dropout or gradients, and so without drawing a random number."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training
