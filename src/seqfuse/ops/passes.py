"""The forward and backward pass of a planned stack: allocate, and hand each layer its tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqfuse.core.contract import Dropout, Gradients, Layer, Problem, StackPlan, WeightGradients, Weights

Record = TypeVar("Record", Weights, WeightGradients)


class Call(NamedTuple):
    """The tensors of one call. States and `recurrent_mask` have a row for each layer and direction."""

    input: Tensor
    parameters: Sequence[Tensor]  # as `group` expects them
    initial: tuple[Tensor, ...] | None = None
    lengths: Tensor | None = None
    reset: Tensor | None = None
    recurrent_mask: Tensor | None = None
    keep: Tensor | None = None  # bool [layers - 1, T, B, D * P]
    keep_scale: float = 1.0


def group(
    record: type[Record], flat: Sequence[Any], layers: int, directions: int, bias: bool, projected: bool
) -> list[tuple[Record, ...]]:
    """Sort parameters by layer and direction. Each has ih, hh, its biases and hr if any, then the cell's vectors."""
    size, vectors = len(flat) // (layers * directions), 2 + 2 * bias + projected
    records = []
    for start in range(0, len(flat), size):
        own = flat[start : start + size]
        biases = own[2:4] if bias else (None, None)
        hr = own[vectors - 1] if projected else None
        records.append(record(own[0], own[1], biases[0], biases[1], hr, tuple(own[vectors:])))
    return [tuple(records[start : start + directions]) for start in range(0, len(records), directions)]


def _grouped(record: type[Record], flat: Sequence[Any], problem: Problem) -> list[tuple[Record, ...]]:
    return group(record, flat, problem.layers, problem.directions, problem.bias, problem.proj_size > 0)


def _by_layer(problem: Problem, tensors: Sequence[Any] | None) -> list[Any]:
    """For each layer, its rows of these tensors."""
    if tensors is None or problem.layers == 1:
        return [tensors] * problem.layers
    pieces = [(None,) * problem.layers if tensor is None else tensor.chunk(problem.layers) for tensor in tensors]
    return [tuple(piece[index] for piece in pieces) for index in range(problem.layers)]


def _layers(
    problem: Problem, call: Call, outputs: Sequence[Any], tapes: Sequence[Any], final: tuple[Tensor, ...]
) -> list[Layer]:
    weights, initials = _grouped(Weights, call.parameters, problem), _by_layer(problem, call.initial)
    masks, finals = _by_layer(problem, (call.recurrent_mask,)), _by_layer(problem, final)
    return [
        Layer(
            outputs[index - 1] if index else call.input,
            weights[index],
            initials[index],
            call.lengths,
            call.reset,
            masks[index][0],
            Dropout(call.keep[index], call.keep_scale) if call.keep is not None and index < len(call.keep) else None,
            tapes[index] if tapes else None,
            outputs[index],
            finals[index],
        )
        for index in range(problem.layers)
    ]


def allocate(problem: Problem, input: Tensor) -> tuple[list[Tensor], tuple[Tensor, ...], list[Tensor]]:
    """Each layer's output, the final state, and each layer's tape if training."""
    steps, layers = input.shape[0], problem.layers
    outputs = [input.new_empty((steps, problem.batch, problem.output_size)) for _ in range(layers)]
    rows = (layers * problem.directions, problem.batch)
    final = tuple(input.new_empty((*rows, size), dtype=problem.state_dtype) for size in problem.state_sizes)
    tapes = [input.new_empty(problem.tape_shape(steps)) for _ in range(layers if problem.training else 0)]
    return outputs, final, tapes


def forward(plan: StackPlan, problem: Problem, call: Call) -> tuple[Tensor, tuple[Tensor, ...], list[Tensor]]:
    """The output, the final state, and what the backward pass needs: the inner layers' outputs, then the tapes."""
    outputs, final, tapes = allocate(problem, call.input)
    plan.forward(_layers(problem, call, outputs, tapes, final))
    return outputs[-1], final, outputs[:-1] + tapes if problem.training else []


def backward(
    plan: StackPlan,
    problem: Problem,
    call: Call,
    saved: Sequence[Tensor],
    grad_output: Tensor | None,
    grad_final: Sequence[Tensor | None],
    wanted: Sequence[bool],
    last_use: bool = False,
) -> list[Tensor | None]:
    """The gradients of the input, the initial states if any, and the parameters, where `wanted` in that order.

    On their `last_use`, the `saved` tensors may be overwritten.
    """
    states, top = len(call.initial or ()), problem.layers - 1
    grad_input = torch.empty_like(call.input) if wanted[0] else None
    grad_initial = None
    if call.initial is not None and any(wanted[1 : 1 + states]):
        grad_initial = tuple(torch.empty_like(part) for part in call.initial)
    grad_parameters = [torch.empty_like(p) if want else None for p, want in zip(call.parameters, wanted[1 + states :])]
    by_layer = zip(
        _by_layer(problem, grad_final),
        _by_layer(problem, grad_initial),
        _grouped(WeightGradients, grad_parameters, problem),
    )
    gradients = [
        Gradients(
            grad_output if index == top else None, final, None if index else grad_input, initial, weights, last_use
        )
        for index, (final, initial, weights) in enumerate(by_layer)
    ]
    plan.backward(_layers(problem, call, [*saved[:top], None], saved[top:], ()), gradients)
    return [grad_input, *(grad_initial or [None] * states), *grad_parameters]
