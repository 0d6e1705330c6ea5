"""Attention on the GPU: describing a call to the kernels, and launching them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.core.attention import Masks, Rule, empty_heads
from seqfuse.triton import attention_kernels
from seqfuse.triton.attention_tiling import tilings
from seqfuse.triton.launch import INTERPRETED, Launch

Layout = tuple[int, int, int, int]  # offset, and the strides of batch, head and token

LONGEST_ROW = 1 << 23  # A tile of 256 rows must span less than 2^31 elements.
# The layouts that each kernel takes, in order.
_LAYOUTS = {
    "forward": ("q", "k", "v", "out"),
    "backward_queries": ("q", "k", "v", "out", "grad_out", "grad_q"),
    "backward_keys": ("q", "k", "v", "grad_out", "grad_k", "grad_v"),
}


class Sizes(NamedTuple):
    batch: int
    heads: int
    shared_heads: int
    queries: int
    keys: int
    size: int
    value_size: int


@functools.cache
def _limits(device: int) -> tuple[tuple[int, int], int]:
    """Compute capability and shared memory."""
    facts = torch.cuda.get_device_properties(device)
    return (facts.major, facts.minor), facts.shared_memory_per_block_optin


def fitted(
    kernel: str, sizes: Sizes, layouts: tuple[Layout, ...], mask_layout: Any, rule: Rule, tensors: Any, limits: Any
) -> Launch:
    """The launch with the best tiling that fits into shared memory. `tensors` end with those of `Masks`."""
    batch, heads, shared_heads, queries, keys, size, value_size = sizes
    (capability, shared_memory), dtype, (mask, _, noise) = limits, tensors[0].dtype, tensors[-3:]
    left = queries if rule.left is None else min(rule.left, queries)
    right = keys if rule.right is None else min(rule.right, keys)
    arguments = {f"{name}_layout": layout for name, layout in zip(_LAYOUTS[kernel], layouts)}
    arguments |= {"mask_layout": mask_layout, "heads": heads, "queries": queries, "keys": keys}  # type: ignore
    numbers = {"left": left, "right": right, "scale": rule.scale, "threshold": rule.threshold, "rescale": rule.rescale}
    huge = dtype == torch.float32 or (mask is not None and mask.dtype != torch.bool)
    constants = {"SIZE": size, "VALUE_SIZE": value_size, "GROUP": heads // shared_heads, "HUGE": huge}

    by_keys = kernel == "backward_keys"
    span = min(queries if by_keys else keys, left + right + 1)
    tma = capability[0] == 9 and size % 8 == 0 and value_size % 8 == 0
    crowded = noise is not None or (mask is not None and len(mask_layout) == 5)
    for tiling in tilings(kernel, max(size, value_size), dtype.itemsize, span, tma, crowded):
        blocks = shared_heads * -(-keys // tiling.KEYS) if by_keys else heads * -(-queries // tiling.QUERIES)
        function = getattr(attention_kernels, kernel)
        launch = Launch(function, (batch * blocks,), **arguments, **numbers, **constants, **tiling._asdict())
        if INTERPRETED or launch.compile(capability, *tensors).shared <= shared_memory:
            return launch
    raise RuntimeError(f"attention with heads of {size} in {dtype} does not fit into this GPU's shared memory")


@functools.lru_cache(1024)
def _slot(*key: Any) -> list[Launch]:
    return []


def _run(kernel: str, sizes: Sizes, layouts: tuple[Layout, ...], rule: Rule, masks: Masks, *tensors: Any) -> None:
    """`tensors[4]` is None or not by whether the call trains, and `tensors[6]` by whether the mask has a gradient."""
    mask, lengths, _ = masks
    mask_layout = kinds = None
    if mask is not None:
        batch, head, query, key = (stride * (size > 1) for size, stride in zip(mask.shape, mask.stride()))
        mask_layout = (sizes.keys, key, batch, head, query) if query else (sizes.keys, key, batch, head)
    if mask is not None or lengths is not None:
        kinds = tuple(t is not None and t.dtype for t in (*tensors, *masks))
    device = tensors[0].get_device()
    slot = _slot(kernel, sizes, layouts, rule, mask_layout, kinds, tensors[4] is None, tensors[0].dtype, device)
    if not slot:
        limits = ((9, 0), 0) if INTERPRETED else _limits(device)
        slot.append(fitted(kernel, sizes, layouts, mask_layout, rule, (*tensors, *masks), limits))
    slot[0](*tensors, *masks)


def _new_stats(like: Tensor, sizes: Sizes) -> Tensor:
    return like.new_empty((sizes.batch, sizes.heads, 2, sizes.queries), dtype=torch.float32)


def _backward(
    sizes: Sizes, layouts: Any, rule: Rule, masks: Masks, stats: Tensor, grad_scores: Tensor | None, *tensors: Tensor
) -> None:
    """`tensors` and `layouts` are those of q, k, v, the result, its gradient, and the gradients of q, k and v."""
    means = stats.new_empty(sizes.batch * sizes.heads * sizes.queries)
    _run("backward_queries", sizes, layouts[:6], rule, masks, *tensors[:6], grad_scores, stats, means)
    by_keys = (*layouts[:3], layouts[4], *layouts[6:])
    _run("backward_keys", sizes, by_keys, rule, masks, *tensors[:3], tensors[4], *tensors[6:], stats, means)


def _addressable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy where its strides are not what the kernels take them to be."""
    (batch, head, row, column), size = tensor.stride(), tensor.shape[3]
    aligned = size % 8 or not ((batch | head | row) % 8 or tensor.data_ptr() % 16)
    if column == 1 and size <= row < LONGEST_ROW and aligned:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _describe(*tensors: Tensor) -> tuple[Sizes, tuple[Any, ...]]:
    (batch, heads, queries, size), (_, shared_heads, keys, value_size) = tensors[0].shape, tensors[2].shape
    sizes = Sizes(batch, heads, shared_heads, queries, keys, size, value_size)
    return sizes, tuple([(0, *tensor.stride()[:3]) for tensor in tensors])


def forward(q: Tensor, k: Tensor, v: Tensor, masks: Masks, rule: Rule, training: bool) -> tuple[Tensor, Any]:
    out = empty_heads(q, v.shape[3])
    tensors = (_addressable(q), _addressable(k), _addressable(v), out)
    sizes, layouts = _describe(*tensors)
    stats = _new_stats(q, sizes) if training else None
    _run("forward", sizes, layouts, rule, masks, *tensors, stats)
    return out, (stats,)


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, saved: Any, masks: Masks, rule: Rule, mask_too: bool
) -> tuple[Tensor | None, ...]:
    grads = [empty_heads(t, t.shape[3]) for t in (q, k, v)]
    tensors = (*map(_addressable, (q, k, v, out, grad)), *grads)
    grad_scores = q.new_zeros((*q.shape[:3], k.shape[2]), dtype=torch.float32) if mask_too else None
    _backward(*_describe(*tensors), rule, masks, saved[0], grad_scores, *tensors)
    return *grads, None if grad_scores is None else grad_scores.sum_to_size(masks.mask.shape)  # type: ignore


@functools.lru_cache(1024)
def _describe_packed(shape: torch.Size, heads: int, batch_first: bool) -> tuple[Sizes, tuple[Layout, ...]]:
    """Sizes, and the layouts of q, k, v and the result."""
    (batch, tokens), embed = shape[:2] if batch_first else shape[1::-1], shape[2] // 3
    size, (batch_rows, token_rows) = embed // heads, (tokens, 1) if batch_first else (1, batch)
    parts = [(0, 3 * embed), (embed, 3 * embed), (2 * embed, 3 * embed), (0, embed)]
    layouts = tuple((offset, batch_rows * row, size, token_rows * row) for offset, row in parts)
    return Sizes(batch, heads, heads, tokens, tokens, size, size), layouts


def forward_packed(
    qkv: Tensor, heads: int, batch_first: bool, masks: Masks, rule: Rule, training: bool
) -> tuple[Tensor, Any]:
    """Self-attention on a dense [batch, tokens, 3 * embed], or tokens first, with no view and no copy on the way."""
    shape = qkv.shape
    sizes, layouts = _describe_packed(shape, heads, batch_first)
    out, stats = qkv.new_empty((shape[0], shape[1], shape[2] // 3)), _new_stats(qkv, sizes) if training else None
    _run("forward", sizes, layouts, rule, masks, qkv, qkv, qkv, out, stats)
    return out, (stats,)


def backward_packed(
    grad: Tensor, qkv: Tensor, out: Tensor, saved: Any, heads: int, batch_first: bool, masks: Masks, rule: Rule
) -> Tensor:
    sizes, layouts = _describe_packed(qkv.shape, heads, batch_first)
    grad_qkv = torch.empty_like(qkv)
    tensors = (qkv, qkv, qkv, out, grad, grad_qkv, grad_qkv, grad_qkv)
    _backward(sizes, (*layouts, layouts[3], *layouts[:3]), rule, masks, saved[0], None, *tensors)
    return grad_qkv
