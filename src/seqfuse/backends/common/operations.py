"""A graph's operations as calls of torch, for one step or for all steps at once."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.ir.calls import Call, Slot, flat_results, is_call
from seqfuse.ir.composites import RANDOM_LIKE
from seqfuse.ir.primitives import is_pointwise
from seqfuse.ir.values import ELEMENTWISE, Value
from seqfuse.runtime import flags, internals
from seqfuse.runtime.words import ceil_div

Function = Callable[..., Any]
Multiply = Callable[..., Tensor]  # means what `multiply` does
Round = Callable[[Tensor], Tensor]  # means what `to_tf32` does, in any layout

_RENAMED = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}
# For these, an argument's further first axis is just more rows: by name, how many leading tensors may have it.
_ROW_WISE = {"native_layer_norm": 1, "_softmax": 1, "_log_softmax": 1, "_softmax_backward_data": 2, "log_sigmoid": 1}


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`[..., K] @ [K, N]` plus `[N]`, or `[G, M, K] @ [G, K, N]`."""
    return a @ b if bias is None else torch.nn.functional.linear(a, b.t(), bias)


def _take(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).view(*index.shape, *table.shape[1:])


def _caller(call: Call, device: torch.device) -> Function:
    args, keywords = call.bound([Slot(index) for index in range(len(repr(call.arguments)))], device)
    count = next((index for index, arg in enumerate(args) if arg != Slot(index)), len(args))
    if "Slot(" in repr((args[count:], keywords)):
        return lambda *operands: call.operator(*(bound := call.bound(operands, device))[0], **bound[1])
    operator, others = call.operator, args[count:]
    return lambda *operands: operator(*operands, *others, **keywords)


def of_one_step(x: Value, device: torch.device, lead: int = 0) -> Function:
    """A function of the arguments' tensors. For a `torch` value, it gives what the operator returns.

    With a `lead` of 1, every argument of a primitive has a further first axis.
    """
    shape, axes = x.shape, tuple(axis + lead for axis in x.axes)
    match x.op:
        case "torch":
            return _caller(x.call, device)
        case "const":
            return lambda: torch.full((), x.value, dtype=x.dtype, device=device)
        case "iota":
            return lambda: torch.arange(*shape, device=device)
        case "cast":
            return lambda y: y.to(x.dtype)
        case "detach":
            return Tensor.detach
        case "reshape":
            return (lambda y: y.reshape(len(y), *shape)) if lead else lambda y: y.reshape(shape)
        case "expand":
            return lambda y, sizes=(-1,) * lead + shape: y.expand(sizes)
        case "permute":
            return lambda y, order=(0,) * lead + axes: y.permute(order)
        case "slice":
            return lambda y, size=shape[x.axis]: y.narrow(axes[0], x.start, size)
        case "cat":
            return lambda *parts: torch.cat(parts, axes[0])
        case "sum":
            return lambda y: y.sum(axes, keepdim=True, dtype=x.dtype)
        case "amax":
            return lambda y: y.amax(axes, keepdim=True)
        case "argmax":
            return lambda y: y.argmax(axes[0], keepdim=True)
        case "gather":
            return lambda y, index: y.gather(axes[0], index)
        case "product":
            return torch.matmul
        case "take":
            return _take
    assert x.op in ELEMENTWISE, x
    return getattr(torch, _RENAMED.get(x.op, x.op))


def _spread(function: Function, timed: Sequence[bool]) -> Function:
    """Gives every argument the first axis."""

    def spread(steps: int, *operands: Tensor) -> Any:
        return function(*(y if has else y.expand(steps, *y.shape) for y, has in zip(operands, timed)))

    return spread


def _broadcasting(x: Value, function: Function, timed: Sequence[bool]) -> Function:
    """A tensor without axes counts for less in type promotion, but with a first axis it would not."""
    numbers = [torch.empty([1] * len(y.shape), dtype=y.dtype, device="cpu") for y in x.args if y.dtype != torch.bool]
    common = None
    if len({y.dtype for y in numbers}) > 1 and not all(y.dim() for y in numbers):
        common = functools.reduce(torch.add, numbers).dtype
    shapes = [(1,) * (len(x.shape) - len(y.shape)) + y.shape if has else None for y, has in zip(x.args, timed)]
    shapes = [None if shape == y.shape else shape for y, shape in zip(x.args, shapes)]

    def broadcast(steps: int, *operands: Tensor) -> Any:
        aligned = [y if shape is None else y.reshape(steps, *shape) for y, shape in zip(operands, shapes)]
        return function(
            *(aligned if common is None else [y if y.dtype == torch.bool else y.to(common) for y in aligned])
        )

    return broadcast


def _batched_product(a: Tensor, b: Tensor, multiply: Multiply) -> Tensor:
    """`[T, G, M, K] @ [G, K, N]`, without a copy of b for each step."""
    return multiply(a.transpose(0, 1).flatten(1, 2), b).unflatten(1, (len(a), a.shape[2])).transpose(0, 1)


def _step_by_step(function: Function, timed: Sequence[bool], steps: int, *operands: Tensor) -> list[Any]:
    each = (function(*(y[t] if has else y for y, has in zip(operands, timed))) for t in range(steps))
    return [None if own[0] is None else torch.stack(own) for own in zip(*map(flat_results, each))]


def _mapped(function: Function, timed: Sequence[bool], steps: int, *operands: Tensor) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that an operator has no batching rule
            return torch.vmap(function, tuple(0 if has else None for has in timed))(*operands)
    except (RuntimeError, ValueError):
        return _step_by_step(function, timed, steps, *operands)


def of_all_steps(x: Value, timed: Sequence[bool], device: torch.device, multiply: Multiply = multiply) -> Function:
    """A function of the number of steps and the arguments' tensors, of which the `timed` ones have a first axis."""
    if x.op == "torch" and "dim" in x.call.arguments and x.call.name in _ROW_WISE and x.shape:
        function = _caller(x.call.changed(dim=x.call.arguments["dim"] % len(x.shape) + 1), device)
    else:
        function = of_one_step(x, device, lead=1)
    if is_pointwise(x) and not is_call(x, "masked_fill", "_prelu_kernel", "_prelu_kernel_backward"):
        return _broadcasting(x, function, timed)
    if x.op == "product" and not timed[1]:
        return lambda _, a, b: multiply(a, b) if b.dim() == 2 else _batched_product(a, b, multiply)
    if x.op == "product" and len(x.args[1].shape) == 2:
        return _spread(lambda a, b: (a.flatten(1, -2) @ b).view(len(a), *x.shape), timed)
    if x.op not in ("torch", "take") or is_call(x, *RANDOM_LIKE):
        return _spread(function, timed)
    if is_call(x, *_ROW_WISE) and x.shape and not any(timed[(count := _ROW_WISE[x.call.name]) :]):
        return _spread(function, [*timed[:count], *[True] * len(timed)])
    if is_call(x, "embedding") and not timed[0] and not x.call.arguments["scale_grad_by_freq"]:
        return lambda _, *operands: function(*operands)
    if is_call(x, "convolution") and not any(timed[1:]):
        return lambda steps, y, *others: function(y.flatten(0, 1), *others).unflatten(0, (steps, x.shape[0]))
    sequential = x.op == "torch" and (x.call.draw or x.call.name == "embedding")
    return functools.partial(_step_by_step if sequential else _mapped, of_one_step(x, device), timed)


# Elements, over all steps. cuDNN would round nothing of so small a step, but may round all steps at once.
_SMALL_CONVOLUTION = 1 << 22
# A filter's gradient copies its operands, so it takes them in stretches of about so many bytes.
_STRETCH_BYTES, _MOST_STRETCHES = 32 << 20, 8
# Of a stretch in full float32, where the error of cuDNN's long sums grows with the root of their length.
_EXACT_STEPS = 3


def to_tf32(x: Tensor) -> Tensor:
    """The nearest numbers of 11 bits, in float32."""
    rounded = (x.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
    return rounded.add_(x, alpha=0)  # a NaN may have wrapped around


def _cudnn_truncates(x: Tensor) -> bool:
    """For many rows, its weight gradient cuts operands off at TF32's 11 bits, an error that never averages out."""
    is_allowed = internals.fp32_precision("cuda", "conv") == "tf32" and not flags.TF32_OVERRIDDEN
    return x.is_cuda and x.dtype == torch.float32 and is_allowed


def _filter_gradient(x: Value, device: torch.device, round_images: Round) -> Function:
    function = of_one_step(x, device)
    # Only dense filters over images or volumes have cuDNN's kernels for channels that lie last.
    rounded = round_images if len(x.shape) > 3 and x.call.arguments["groups"] == 1 else to_tf32

    def share(grad: Tensor, input: Tensor, *others: Tensor) -> Tensor:
        if _cudnn_truncates(grad):
            grad, input = rounded(grad), rounded(input)
        return flat_results(function(grad, input, *others))[x.index]

    def whole(grad: Tensor, input: Tensor, *others: Tensor) -> Tensor:
        steps, grad, input = len(grad), grad.flatten(0, 1), input.flatten(0, 1)
        if grad.is_cuda and grad.dtype == torch.float32 and grad.numel() + input.numel() <= _SMALL_CONVOLUTION:
            return share(*(y.double() for y in (grad, input, *others))).float()
        stretches = min(ceil_div(grad.nbytes + input.nbytes, _STRETCH_BYTES), _MOST_STRETCHES)
        if grad.is_cuda and grad.dtype == torch.float32 and not _cudnn_truncates(grad):
            stretches = max(stretches, ceil_div(steps, _EXACT_STEPS))
        if stretches <= 1:
            return share(grad, input, *others).contiguous()
        total = grad.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
        for operands in zip(grad.chunk(stretches), input.chunk(stretches)):
            total += share(*operands, *others)
        return total.to(x.dtype)

    return whole


def summed_over_steps(
    x: Value, timed: Sequence[bool], device: torch.device, multiply: Multiply, round_images: Round
) -> Function:
    """The sum over steps of a product or a weight's gradient, as one such operation on more rows."""
    if x.op == "product":
        rank = len(x.shape)

        def contracted(a: Tensor, b: Tensor) -> Tensor:
            if len(x.args[1].shape) == 3:
                return multiply(a.permute(1, 0, 3, 2).flatten(1, 2).mT, b.transpose(0, 1).flatten(1, 2))
            return multiply(a.movedim(rank, 1).flatten(2).flatten(0, 1).t(), b.flatten(0, 1)).view(x.shape)

        return _spread(contracted, timed)
    if is_call(x, "convolution_backward"):
        return _spread(_filter_gradient(x, device, round_images), [*timed[:2], True])
    function = of_one_step(x, device)
    return _spread(lambda *operands: flat_results(function(*operands))[x.index], [*timed[:2], True])
