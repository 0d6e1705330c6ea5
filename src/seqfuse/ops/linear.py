"""The linear operator: a product, a bias and an activation, forward and backward."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.ops import eager
from seqfuse.ops.linear_blas import multiply

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
_NEED_THEIR_INPUT = ("gelu", "silu")  # for their gradient; the others' follows from their output
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("seqfuse.triton.linear")


def check_activation(activation: Any) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, got {activation!r}")


def plain(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    out = F.linear(x, weight, bias)
    return out if activation is None else ACTIVATIONS[activation](out)


def dense(tensor: Tensor) -> Tensor:
    """The tensor as the kernels read it: contiguous, and starting on 16 bytes."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 16:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether these are the operands of a product that is not empty. torch has the errors, and the rare valid rest."""
    shape, dtype, device = weight.shape, x.dtype, x.get_device()
    return (
        not x.is_nested
        and x.layout is weight.layout is torch.strided
        and len(shape) == 2
        and x.dim() > 0
        and x.shape[-1] == shape[1]
        and weight.dtype is dtype
        and weight.get_device() == device
        and (bias is None or (bias.shape == shape[:1] and bias.dtype is dtype and bias.get_device() == device))
        and x.numel() > 0
        and shape[0] > 0
    )


def why_no_kernel(x: Tensor) -> str:
    if x.is_cpu:
        return "the CPU has no faster product than torch's"
    return eager.why_no_triton(x) if x.dtype in _DTYPES else f"no kernel computes in {x.dtype}"


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` for `dense` operands."""
    columns, depth = weight.shape
    return multiply(x.new_empty((*x.shape[:-1], columns)), x, weight, bias, x.numel() // depth, columns, depth, "NT")


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and the activation's input if `backward` will need it."""
    x, weight, bias = dense(x), dense(weight), bias if bias is None else dense(bias)
    if activation is None:
        return project(x, weight, bias), None
    keep, (columns, depth) = training and activation in _NEED_THEIR_INPUT, weight.shape
    if x.dtype == torch.float32:
        eager.note("cublas", "the fused product is for 16-bit operands")
        before = project(x, weight, bias)
        return ACTIVATIONS[activation](before), before if keep else None
    if tiling := _kernels().tiling_for(x.numel() // depth, columns, depth, x.get_device()):
        eager.note("triton")
        out = x.new_empty((*x.shape[:-1], columns))
        kept = torch.empty_like(out) if keep else None
        _kernels().product(x, weight, bias, out, kept, activation, tiling)
        return out, kept
    eager.note("cublas", "at these sizes its product and a pass for the activation beat the fused product")
    before = project(x, weight, bias)
    out = torch.empty_like(before) if keep else before
    _kernels().activate(before, out, activation)
    return out, before if keep else None


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, saved: Tensor | None, activation: str | None, wanted: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """The wanted gradients of input, weight and bias. `saved` is the activation's input or output."""
    grad, grad_x, grad_weight, grad_bias = dense(grad), None, None, None
    columns, depth = weight.shape
    rows = x.numel() // depth
    if activation is not None:
        grad, grad_bias = _kernels().backward(grad, dense(saved), activation, wanted[2])  # type: ignore
    if wanted[0]:
        grad_x = multiply(x.new_empty(x.shape), grad, dense(weight), None, rows, depth, columns, "NN")
    if wanted[1]:
        grad_weight = multiply(x.new_empty((columns, depth)), grad, dense(x), None, columns, depth, rows, "TN")
    if wanted[2] and activation is None:  # last, so that the GPU has the products to work on meanwhile
        grad_bias = _kernels().backward(grad, None, None, True)[1]
    return grad_x, grad_weight, grad_bias


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    *operands, ctx.activation = inputs[:4]
    ctx.save_for_backward(*operands, ctx.activation and output[ctx.activation in _NEED_THEIR_INPUT])


def _gradients(ctx: Any, grad: Tensor, kernels: Callable[..., Any]) -> Sequence[Tensor | None]:
    x, weight, bias, saved = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:3]
    if eager.plain_backward(grad):
        return eager.gradients_of(functools.partial(plain, activation=ctx.activation), (x, weight, bias), grad, wanted)
    return kernels(grad, x, weight, saved, ctx.activation, wanted)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = forward(*inputs, True)  # type: ignore
        _remember(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad, backward), None


@torch.library.custom_op("seqfuse::linear", mutates_args=())
def _operator(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, training: bool) -> tuple[Tensor, Tensor]:
    out, before = forward(x, weight, bias, activation, training)
    return out, out.new_empty(0) if before is None else before


@_operator.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, training: bool) -> tuple[Tensor, Tensor]:
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    return out, out.new_empty(out.shape if training and activation in _NEED_THEIR_INPUT else 0)


@torch.library.custom_op("seqfuse::linear_backward", mutates_args=())
def _backward_operator(
    grad: Tensor, x: Tensor, weight: Tensor, saved: Tensor, activation: str, wanted: Sequence[bool]
) -> list[Tensor]:
    return [found for found in backward(grad, x, weight, saved, activation, wanted) if found is not None]


@_backward_operator.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, saved: Tensor, activation: str, wanted: Sequence[bool]) -> list[Tensor]:
    return [x.new_empty(shape) for shape, want in zip((x.shape, weight.shape, weight.shape[:1]), wanted) if want]


def _traced_backward(*arguments: Any) -> list[Tensor | None]:
    found = iter(_backward_operator(*arguments))
    return [next(found) if want else None for want in arguments[-1]]


_operator.register_autograd(
    lambda ctx, grad, _: (*_gradients(ctx, grad, _traced_backward), None, None), setup_context=_remember
)


def _why_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, mode: str) -> str:
    if not fits(x, weight, bias):
        return "the operands are empty, or not a dense input, a matrix and a vector"
    if activation is None and not (weight.is_contiguous() and x.is_contiguous()):
        return "torch reads these strides without a copy"
    if mode == eager.OPERATOR and (activation is None or torch.compiler.is_exporting()):
        return "the call is being traced"
    return ""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tell: bool = True) -> Tensor:
    """Wrong operands raise what they raise in torch. Without `tell`, `explain` does not hear of the call."""
    mode, path = eager.mode(x, weight, bias), "torch"
    if mode == eager.PLAIN:
        path, reason = "reference", eager.why_plain()
    elif not (reason := why_no_kernel(x)):
        x, weight, bias = eager.autocast(x, weight, bias)
        reason = _why_torch(x, weight, bias, activation, mode)
    if tell and (reason or activation is None):
        eager.note(path if reason else "cublas", reason)
    if reason:
        return plain(x, weight, bias, activation)
    training = eager.needs_grad(x, weight, bias)
    if mode == eager.OPERATOR:
        return _operator(x, weight, bias, activation, training)[0]
    return _Linear.apply(x, weight, bias, activation) if training else forward(x, weight, bias, activation, False)[0]
