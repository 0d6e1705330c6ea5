"""Launching the linear layer's kernels. Every tensor is dense and starts on 16 bytes."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.triton import linear_kernels
from seqfuse.triton.launch import INTERPRETED, Launch, Tiles

_DEEPEST = 4096  # Past this depth cuBLAS's faster main loop is worth more than a pass over the result.
_BLOCK = 2048  # elements that a program of an element-wise pass holds


class Tiling(NamedTuple):
    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


_LARGE = Tiling(128, 256, 64, 8, 3)
_BY_SIZE = (Tiling(128, 128, 64, 8, 3), Tiling(64, 128, 64, 4, 4), Tiling(64, 64, 64, 4, 4), Tiling(64, 32, 128, 4, 4))


@functools.cache
def _chip(device: int) -> tuple[int, bool]:
    """The number of multiprocessors, and whether they are Hopper's."""
    if INTERPRETED:
        return 2, True
    facts = torch.cuda.get_device_properties(device)
    return facts.multi_processor_count, facts.major == 9


def _tiles(rows: int, columns: int, tiling: Tiling) -> int:
    return -(-rows // tiling.ROWS) * -(-columns // tiling.COLUMNS)


@functools.lru_cache(1024)
def tiling_for(rows: int, columns: int, depth: int, device: int) -> Tiling | None:
    """None where cuBLAS and a pass of `activate` are faster than a fused product."""
    multiprocessors, hopper = _chip(device)
    if depth % 16 or columns % 16 or depth > _DEEPEST or rows >= 2**30:
        return None
    if hopper and _tiles(rows, columns, _LARGE) >= 0.9 * multiprocessors:
        return _LARGE
    return next((t for t in _BY_SIZE if _tiles(rows, columns, t) >= 0.7 * multiprocessors), _BY_SIZE[-1])


@functools.lru_cache(1024)
def _product(rows: int, columns: int, depth: int, activation: str, tiling: Tiling, device: int, *_: object) -> Launch:
    tiles = _tiles(rows, columns, tiling)
    arguments = {"rows": rows, "columns": columns, "depth": depth, "ACTIVATION": activation, **tiling._asdict()}
    if tiling is _LARGE:
        return Launch(
            linear_kernels.large_product, (min(tiles, _chip(device)[0]),), **arguments, HALVES=True, FLATTEN=True
        )
    return Launch(linear_kernels.product, (tiles,), **arguments)


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, before: Tensor | None, activation: str, tiling: Tiling
) -> None:
    """`out = activation(before)`, where `before = x @ weight.T + bias` is stored only if it is given."""
    columns, depth = weight.shape
    rows = x.numel() // depth
    launch = _product(rows, columns, depth, activation, tiling, x.get_device(), x.dtype, bias is None, before is None)
    if tiling is not _LARGE:
        return launch(x, weight, bias, out, before)
    operands = (
        Tiles(x, (rows, depth), (depth, 1), (tiling.ROWS, tiling.DEPTH)),
        Tiles(weight, (columns, depth), (depth, 1), (tiling.COLUMNS, tiling.DEPTH)),
    )
    result = ((rows, columns), (columns, 1), (tiling.ROWS, tiling.COLUMNS // 2))
    launch(*operands, bias, Tiles(out, *result), None if before is None else Tiles(before, *result))


@functools.lru_cache(1024)
def _activate(count: int, activation: str, *_: object) -> Launch:
    return Launch(linear_kernels.activate, (-(-count // _BLOCK),), count=count, ACTIVATION=activation, BLOCK=_BLOCK)


def activate(before: Tensor, out: Tensor, activation: str) -> None:
    _activate(out.numel(), activation, out.dtype, out.get_device())(before, out)


@functools.lru_cache(1024)
def _backward(rows: int, columns: int, activation: str | None, device: int, *_: object) -> tuple[Launch, int]:
    """The launch, and the number of shares into which it cuts the rows."""
    width = 128 if activation or rows > 1024 else 16
    height, strips = 2 * _BLOCK // width, -(-columns // width)
    # Few rows are one share, which saves the launch that adds the shares up.
    shares = 1 if rows <= 4 * height else min(-(-8 * _chip(device)[0] // strips), -(-rows // (2 * height)), 256)
    share = -(-rows // (shares * height)) * height
    shares = -(-rows // share)
    arguments = {"rows": rows, "columns": columns, "share": share, "ACTIVATION": activation}
    return Launch(
        linear_kernels.backward, (shares * strips,), **arguments, ROWS=height, COLUMNS=width, num_warps=8
    ), shares


def backward(
    grad: Tensor, saved: Tensor | None, activation: str | None, bias_too: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the activation's input and of the bias, from one pass over `grad`."""
    columns, device = grad.shape[-1], grad.get_device()
    launch, shares = _backward(grad.numel() // columns, columns, activation, device, grad.dtype, bias_too)
    grad_before = torch.empty_like(grad) if activation else None
    grad_bias = sums = grad.new_empty(columns) if bias_too else None
    if bias_too and shares > 1:
        sums = grad.new_empty((shares, columns), dtype=torch.float32)
    launch(grad, saved, grad_before, sums)
    if sums is not grad_bias:
        _backward(shares, columns, None, device, torch.float32, grad.dtype)[0](sums, None, None, grad_bias)
    return grad if grad_before is None else grad_before, grad_bias
