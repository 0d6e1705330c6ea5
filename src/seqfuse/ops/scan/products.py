"""The products before and behind a loop, under autograd, where torch's own would be slower, less exact or larger."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.backends.common import operations
from seqfuse.backends.common.operations import Multiply
from seqfuse.backends.cpu.scan import around
from seqfuse.ops import eager, passes
from seqfuse.ops.scan import paths
from seqfuse.runtime import cublas
from seqfuse.runtime.program import Program
from seqfuse.runtime.replay import Replay

_LARGE_RESULT = 1 << 20  # elements. For fewer, the room that `column_sums` saves is not worth the host's time.


class _Kernels(NamedTuple):
    forward: Multiply = operations.multiply
    input_gradient: Multiply = operations.multiply
    weight_gradient: Multiply = operations.multiply
    bias_gradient: Callable[[Tensor], Tensor] = functools.partial(torch.sum, dim=0)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: _Kernels, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        _, wants_a, wants_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.kernels, ctx.is_turned = kernels, b.stride(-1) != 1
        return kernels.forward(a, b, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), wants_bias = ctx.saved_tensors, ctx.needs_input_grad[3]
        _, for_input, for_weight, for_bias = _Kernels() if passes.needs_reference([grad]) else ctx.kernels
        grad_a, grad_b = None if b is None else for_input(grad, b.mT), None
        if a is not None:  # in the layout of the weight
            grad_b = for_weight(grad.mT, a).mT if ctx.is_turned else for_weight(a.mT, grad)
        return None, grad_a, grad_b, for_bias(grad) if wants_bias else None


_apply = eager.direct_apply(_Product)


def _product(kernels: _Kernels, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if eager.mode(a, b, bias) != eager.DIRECT:
        return operations.multiply(a, b, bias)
    return _apply(kernels, a.flatten(0, -2) if b.dim() == 2 else a, b, bias).view(*a.shape[:-1], -1)


def _on_our_kernel(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(_ON_CPU, a, b, bias) if around.serves(a, b) else operations.multiply(a, b, bias)


_ON_CPU = _Kernels(around.multiply, _on_our_kernel, _on_our_kernel)


def on_cpu() -> Multiply:
    return _on_our_kernel if around.beats_torch() else operations.multiply


@functools.lru_cache(256)
def _sum_over_rows(device: int, *widths: int) -> Replay:
    program = Program(device)
    rows = program.size()
    a, b = (program.input("a factor", (rows, width), torch.float32) for width in widths)
    cublas.multiply(program, program.result(widths, torch.float32), a.t(), b, tf32=False)
    return program.finish()


def _unrounded(a: Tensor, b: Tensor) -> Tensor:
    return _sum_over_rows(a.get_device(), len(a), b.shape[1])((len(b),), [a.t(), b])[0]


def on_gpu(tf32: bool, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (torch.is_grad_enabled() and b.dim() == 2 and b.dtype in eager.KERNEL_DTYPES and a.numel() and b.numel()):
        return operations.multiply(a, b, bias)
    kernels = _Kernels()
    # A weight's gradient that cuBLAS would not round for one step is not rounded for all steps either.
    if tf32 and b.requires_grad and b.dtype == torch.float32 and not all(map(cublas.suits_tf32, b.shape)):
        kernels = kernels._replace(weight_gradient=_unrounded)
    if bias is not None and bias.requires_grad and a.shape[:-1].numel() * len(bias) >= _LARGE_RESULT:
        kernels = kernels._replace(bias_gradient=paths.column_sums)
    return operations.multiply(a, b, bias) if kernels == _Kernels() else _product(kernels, a, b, bias)
