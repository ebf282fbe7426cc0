"""The attention masks of a prefix tree, and the check that FlexAttention computes what plain attention does.

The masks are made just inside the model, from the keyword `tree_ends`. Trainers and the balancing loss of a
mixture of experts read `attention_mask` too, and would take a tree's for a mask of padding.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from turnmill.training.model_inputs import TREE_ENDS

FLEX = "flex_attention"
DENSE = ("sdpa", "eager")  # these take a mask with an entry for each pair of tokens
BLOCK = 128  # FlexAttention skips or computes squares of this side

# Past its limit, which is 8 by default, torch stops compiling and runs FlexAttention densely. Training and
# evaluation, each kind of layer, and the first width and the later ones all count towards it.
_COMPILATIONS = 64
_QUERIES_CHECKED = 128
_KERNEL_ERROR = 0.05  # of a result's norm; rounding to bfloat16 causes about a tenth of this


def accept_trees(model: Any) -> None:
    """Make a model of `transformers` take `tree_ends`. Any call without that keyword stays as it was."""
    if _with_masks not in model.base_model._forward_pre_hooks.values():
        model.base_model.register_forward_pre_hook(_with_masks, with_kwargs=True)


def set_attention(config: Any, name: str) -> str:
    """Switch the attention of a model's text layers, and return what it was."""
    text = config.get_text_config()
    before, text._attn_implementation = text._attn_implementation, name
    if name == FLEX:
        torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, _COMPILATIONS)
    return str(before)


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    """This must cover the backward pass too, in which activation checkpointing runs the layers again."""
    before = set_attention(config, name)
    try:
        yield
    finally:
        set_attention(config, before)


def layer_windows(config: Any) -> dict[str, int | None]:
    """How far back each kind of the model's layers attends. Raises `ValueError` if one cannot take a tree."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    known = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(text, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    if others := sorted(set(kinds) - set(known)):
        raise ValueError(f"the model has {' and '.join(others)} layers")
    return {kind: known[kind] for kind in kinds}


def dense_mask(ends: torch.Tensor, depths: torch.Tensor, window: int | None) -> torch.Tensor:
    """For one line, whether each query attends to each key."""
    places = torch.arange(len(ends), device=ends.device)
    return _attends(ends, depths, window)(0, 0, places[:, None], places)


def block_mask(ends: torch.Tensor, depths: torch.Tensor, window: int | None) -> BlockMask:
    """The same for FlexAttention. `create_block_mask` would look at every pair, or need compiling."""
    first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(len(first_end), device=ends.device)
    queries = keys[:, None]
    some = (keys <= queries) & (queries * BLOCK < last_end)
    every = (keys < queries) & ((queries + 1) * BLOCK <= first_end)
    if window:
        shallowest, deepest = depths.view(-1, BLOCK).aminmax(dim=1)
        some &= shallowest[:, None] - deepest < window
        every &= deepest[:, None] - shallowest < window
    rule = _attends(ends.int(), depths.int(), window)
    return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), BLOCK, rule)


@contextmanager
def checking_flex() -> Iterator[None]:
    """Hold FlexAttention to the model's plain attention, forward and backward, in the passes made meanwhile.

    A failure is raised at the end. The passes go on, since other ranks may wait for this one in each layer.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    flex, checked = ALL_ATTENTION_FUNCTIONS[FLEX], []
    errors: list[Exception] = []

    def attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        if not errors:
            try:
                if (kind := (mask, query.shape, key.shape)) not in checked:
                    checked.append(kind)
                    _compare_with_plain(flex, module, (query, key, value), mask, options)
                return flex(module, query, key, value, mask, **options)
            except Exception as error:  # the compiler, Triton and the driver share no type of error
                errors.append(error)
        return value.new_zeros(*query.shape[:-1], value.shape[-1]).transpose(1, 2).contiguous(), None

    ALL_ATTENTION_FUNCTIONS[FLEX] = attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS[FLEX] = flex
    if errors:
        raise errors[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_masks(model: Any, positional: Any, keywords: dict[str, Any]) -> Any:
    if TREE_ENDS not in keywords:
        return None
    keywords = dict(keywords)
    ends, depths = keywords.pop(TREE_ENDS), keywords["position_ids"]
    attention = model.config.get_text_config()._attn_implementation

    def mask(window: int | None) -> Any:
        if attention == FLEX:
            [line] = zip(ends, depths, strict=True)
            return block_mask(*line, window)
        if attention not in DENSE:
            raise ValueError(f"{attention} takes no mask for a prefix tree")
        allowed = torch.stack([dense_mask(*line, window) for line in zip(ends, depths, strict=True)])[:, None]
        return allowed if attention == "sdpa" else _additive(allowed, model.dtype)

    masks = {kind: mask(window) for kind, window in layer_windows(model.config).items()}
    # Only a model with several kinds of layer is sure to take a mask for each.
    return positional, keywords | {"attention_mask": masks if len(masks) > 1 else masks.popitem()[1]}


def _attends(ends: torch.Tensor, depths: torch.Tensor, window: int | None) -> Callable[..., torch.Tensor]:
    def on_path(line: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < ends[key])

    def in_window(line: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return on_path(line, head, query, key) & (depths[query] - window < depths[key])

    return in_window if window else on_path


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each block of queries, how many blocks of keys are flagged, and a list with those first."""
    flags = blocks[None, None].int()
    return flags.sum(dim=-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int().contiguous()


def _additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def _compare_with_plain(flex: Any, module: Any, like: Any, mask: BlockMask, options: dict[str, Any]) -> None:
    """Plain attention is computed for a sample of the queries, so that it needs little memory.

    The inputs are random, since a real layer's can have gradients that are no larger than their rounding.
    """
    device, width = like[0].device, like[0].shape[2]
    random, places = torch.Generator(device).manual_seed(0), torch.arange(width, device=device)
    sample = places[torch.randperm(width, generator=random, device=device)[:_QUERIES_CHECKED]]
    allowed = _additive(mask.mask_mod(0, 0, sample[:, None], places)[None, None], torch.float32)
    plain = sys.modules[type(module).__module__].eager_attention_forward
    # This gives the scores a spread of 1. Larger ones would magnify the rounding of the inputs.
    query_spread = like[0].shape[-1] ** -0.5 / options["scaling"] if options.get("scaling") else 1
    with torch.enable_grad():
        inputs = [
            torch.empty_like(each).normal_(std=spread, generator=random).requires_grad_()
            for each, spread in zip(like, (query_spread, 1, 1), strict=True)
        ]
        # Where compiling is turned off, activation checkpointing spoils the gradient of capped scores.
        own = checkpoint(partial(flex, module, **options), *inputs, mask, use_reentrant=False)
        found = own[0][:, sample].float()
        with torch.autocast(device.type, enabled=False):
            query, key, value = (each.float() for each in inputs)
            expected = plain(module, query[:, :, sample], key, value, allowed, **options)[0]
            direction = torch.empty_like(expected).normal_(generator=random)
            results = [(each, *torch.autograd.grad(each, inputs, direction)) for each in (found, expected)]
    for result, right in zip(*results, strict=True):
        if not (result.float() - right.float()).norm() <= _KERNEL_ERROR * right.float().norm():
            raise ValueError("its results are not those of plain attention")
