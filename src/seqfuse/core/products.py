"""The large products before and after a layer's time loop, as the GPU paths share them.

cuBLAS is several times slower on rows that do not start on 16 bytes, so such operands are padded with zeros first.
"""

import functools
import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from seqfuse.core.blas import matmul
from seqfuse.core.contract import Gradients, Layer, Problem, round_up
from seqfuse.core.graph import Equations


def padded(tensor: Tensor, *sizes: int) -> Tensor:
    """`tensor`, starting on 16 bytes, with zeros added until its last axes have these sizes."""
    margins = [n for axis, size in enumerate(reversed(sizes), 1) for n in (0, size - tensor.shape[-axis])]
    if any(margins):
        return pad(tensor, margins)
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def _input_rows(problem: Problem, input: Tensor) -> Tensor:
    return padded(input.view(-1, problem.input_size), round_up(problem.input_size, 8))


def _input_weights(problem: Problem, weight: Tensor) -> Tensor:
    """[gates * pitch, padded I]"""
    if problem.hidden_size % 8 == 0 and problem.input_size % 8 == 0:
        return padded(weight)
    by_gate = weight.view(problem.cell.gates, problem.hidden_size, problem.input_size)
    return padded(by_gate, problem.pitch, round_up(problem.input_size, 8)).flatten(0, 1)


def _columns(buffer: Tensor, direction: int, first: int, count: int) -> Tensor:
    """`count` columns of one direction of [D, T, B, slots, pitch], from slot `first` on, as a matrix of T * B rows."""
    (_, steps, batch, _, pitch), strides = buffer.shape, buffer.stride()
    start = buffer.storage_offset() + direction * strides[0] + first * pitch
    return buffer.as_strided((steps * batch, count), (strides[2], 1), start)


def input_gates(problem: Problem, layer: Layer) -> Tensor:
    """[D, T, B, slots, pitch], whose first slots hold `weight_ih @ x` without a bias. In training it is the tape."""
    gates, pitch, buffer = problem.cell.gates, problem.pitch, layer.tape
    if buffer is None:
        buffer = layer.input.new_empty((problem.directions, *layer.input.shape[:2], gates, pitch))
    rows = _input_rows(problem, layer.input)
    for direction, weights in enumerate(layer.weights):
        out = _columns(buffer, direction, 0, gates * pitch)
        matmul(out, rows, _input_weights(problem, weights.ih).t(), tf32=problem.tf32)
    return buffer


def gate_gradients(problem: Problem, steps: int, device: torch.device) -> Tensor:
    """Room for [D, T, B, rows, pitch]: the gradients of `wx`, and after them those of `wh` if any gate is split.

    The time loop must fill all of it, with zeros past H and past a sequence's end.
    """
    rows = problem.cell.gates * (2 if problem.cell.split else 1)
    shape = (problem.directions, steps, problem.batch, rows, problem.pitch)
    return torch.empty(shape, dtype=problem.dtype, device=device)


def slot_gradients(problem: Problem, layer: Layer, last_use: bool) -> Tensor:
    """Room for [D, T, B, slots, pitch], to be filled likewise: the tape's own slots if they can be spared."""
    assert layer.tape is not None
    shape = (*layer.tape.shape[:3], problem.cell.slots, problem.pitch)
    return layer.tape.as_strided(shape, layer.tape.stride()) if last_use else layer.tape.new_empty(shape)


@functools.lru_cache(256)
def _hidden_runs(cell: Equations, rows: int) -> list[tuple[int, int, int]]:
    """(first gate, its row, gates) for each run of gates whose gradients of `wh` are neighbours among so many rows."""
    if rows > cell.slots:
        return [(0, cell.gates, cell.gates)]
    runs = (list(run) for _, run in itertools.groupby(range(cell.gates), lambda gate: cell.hidden_slot(gate) - gate))
    return [(run[0], cell.hidden_slot(run[0]), len(run)) for run in runs]


def _weight_gradient(problem: Problem, out: Tensor, gates: Tensor, operand: Tensor) -> None:
    if out.shape == (gates.shape[1], operand.shape[1]):
        matmul(out, gates.t(), operand, tf32=problem.tf32)
        return
    roomy = out.new_empty((gates.shape[1], operand.shape[1]))
    matmul(roomy, gates.t(), operand, tf32=problem.tf32)
    wanted = out.view(-1, problem.hidden_size, out.shape[1])
    wanted.copy_(roomy.view(len(wanted), problem.pitch, -1)[:, : wanted.shape[1], : wanted.shape[2]])


def _input_gradient(problem: Problem, layer: Layer, out: Tensor, gate_grads: Tensor) -> None:
    wanted, width = out.view(-1, problem.input_size), round_up(problem.input_size, 8)
    roomy = wanted if width == problem.input_size else out.new_empty((wanted.shape[0], width))
    for direction, weights in enumerate(layer.weights):
        wx = _columns(gate_grads, direction, 0, problem.cell.gates * problem.pitch)
        matmul(roomy, wx, _input_weights(problem, weights.ih), tf32=problem.tf32, accumulate=direction > 0)
    if roomy is not wanted:
        wanted.copy_(roomy[:, : problem.input_size])


def finish_backward(problem: Problem, layer: Layer, gradients: Gradients, gate_grads: Tensor) -> None:
    """From `gate_gradients` or `slot_gradients`, write the gradients of the input, `weight_ih` and `weight_hh`.

    The h on the tape must be finite past a sequence's end. Past its size it may be anything.
    """
    assert layer.tape is not None
    gates, hidden, (steps, batch, _) = problem.cell.gates, problem.hidden_size, layer.input.shape
    if gradients.input is not None:
        _input_gradient(problem, layer, gradients.input, gate_grads)
    if any(wanted.ih is not None for wanted in gradients.weights):
        input = layer.input
        if layer.lengths is not None:  # a zero gradient would not cancel a NaN in the padding
            ended = torch.arange(steps, device=input.device).view(steps, 1, 1) >= layer.lengths.view(batch, 1)
            input = torch.where(ended, 0, input)
        rows = _input_rows(problem, input)
    for direction, wanted in enumerate(gradients.weights):
        if wanted.ih is not None:
            _weight_gradient(problem, wanted.ih, _columns(gate_grads, direction, 0, gates * problem.pitch), rows)
        if wanted.hh is not None:
            width = round_up(problem.state_sizes[0], 8)
            h = _columns(layer.tape, direction, problem.cell.slots, width)
            if layer.recurrent_mask is not None:
                mask = padded(layer.recurrent_mask[direction], width)
                h = (h.view(steps, batch, width) * mask).to(h.dtype).view(-1, width)
            for gate, row, count in _hidden_runs(problem.cell, gate_grads.shape[3]):
                own = wanted.hh if count == gates else wanted.hh.narrow(0, gate * hidden, count * hidden)
                _weight_gradient(problem, own, _columns(gate_grads, direction, row, count * problem.pitch), h)
