"""The large products before and after a layer's time loop, as the GPU paths share them.

cuBLAS is several times slower on rows that do not start on 16 bytes, so such operands are padded with zeros first.
"""

import functools
import itertools

import torch
from torch import Tensor

from seqfuse.core.blas import Matrix, Product, Shape, product
from seqfuse.core.contract import Gradients, Layer, Problem, round_up


def padded(tensor: Tensor, *sizes: int) -> Tensor:
    """`tensor`, starting on 16 bytes, with zeros added until its last axes have these sizes."""
    present = tensor.shape[tensor.dim() - len(sizes) :]
    if present == sizes:
        return tensor.clone() if tensor.data_ptr() % 16 else tensor
    margins = [n for size, now in zip(sizes[::-1], present[::-1]) for n in (0, size - now)]
    return torch.constant_pad_nd(tensor, margins)


class _Products:
    """Those of one problem and number of steps. Short calls wait for the host, so each is worked out only once."""

    def __init__(self, problem: Problem, steps: int, device: int) -> None:
        self.problem, self.rows, self.device = problem, steps * problem.batch, device
        self.input_width, self.h_width = round_up(problem.input_size, 8), round_up(problem.state_sizes[0], 8)
        self.gate_width = problem.cell.gates * problem.pitch
        self.is_ragged = problem.hidden_size % 8 > 0 or problem.input_size % 8 > 0
        self._input = Matrix(self.rows, self.input_width, self.input_width)
        self._weights = Matrix(self.gate_width, self.input_width, self.input_width)
        self.of_gates = functools.cache(self._of_gates)
        self.of_input = functools.cache(self._of_input)
        self.of_weights = functools.cache(self._of_weights)

    def _product(self, a: Matrix, b: Matrix, out_leading: int, accumulate: bool = False) -> Product:
        return product(Shape(a, b, out_leading, self.problem.dtype, self.problem.tf32, accumulate), self.device)

    def _of_gates(self, leading: int) -> Product:
        return self._product(self._input, self._weights.t(), leading)

    def _of_input(self, leading: int, accumulate: bool) -> Product:
        return self._product(Matrix(self.rows, self.gate_width, leading), self._weights, self.input_width, accumulate)

    def _of_weights(self, gates: int, leading: int, width: int, operand_leading: int) -> Product:
        grads = Matrix(self.rows, gates * self.problem.pitch, leading)
        return self._product(grads.t(), Matrix(self.rows, width, operand_leading), width)

    def input_weights(self, weight: Tensor) -> Tensor:
        if not self.is_ragged:
            return padded(weight)
        return padded(weight.view(self.problem.cell.gates, -1, weight.shape[1]), self.problem.pitch, self.input_width)


_products = functools.lru_cache(1024)(_Products)


def input_gates(problem: Problem, layer: Layer) -> Tensor:
    """[D, T, B, slots, pitch], whose first slots hold `weight_ih @ x` without a bias. In training it is the tape."""
    input, buffer = layer.input, layer.tape
    products = _products(problem, steps := input.shape[0], input.get_device())
    if buffer is None:
        buffer = input.new_empty((problem.directions, steps, problem.batch, problem.cell.gates, problem.pitch))
    input, leading = padded(input, products.input_width), buffer.shape[3] * problem.pitch
    for direction, weights in enumerate(layer.weights):
        offsets = (direction * products.rows * leading, 0, 0)
        products.of_gates(leading)(buffer, input, products.input_weights(weights.ih), None, offsets)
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
def _hidden_runs(problem: Problem, rows: int) -> list[tuple[int, int, int]]:
    """(first gate, its row, gates) for each run of gates whose gradients of `wh` are neighbours among so many rows."""
    cell = problem.cell
    if rows > cell.slots:
        return [(0, cell.gates, cell.gates)]
    runs = (list(run) for _, run in itertools.groupby(range(cell.gates), lambda gate: cell.hidden_slot(gate) - gate))
    return [(run[0], cell.hidden_slot(run[0]), len(run)) for run in runs]


def _weight_gradient(
    products: _Products,
    out: Tensor,
    runs: list[tuple[int, int, int]],
    grads: tuple[Tensor, int, int],
    operand: tuple[Tensor, int, int],
) -> None:
    """`grads` and `operand` are each a tensor, where its matrix starts, and its leading dimension."""
    problem, columns = products.problem, out.shape[1]
    gates, pitch, width = problem.cell.gates, problem.pitch, round_up(columns, 8)
    fits = width == columns and pitch == problem.hidden_size
    roomy = out if fits else out.new_empty((gates, pitch, width))
    for gate, row, count in runs:
        offsets = (gate * pitch * width, grads[1] + row * pitch, operand[1])
        products.of_weights(count, grads[2], width, operand[2])(roomy, grads[0], operand[0], None, offsets)
    if not fits:
        out.view(gates, -1, columns).copy_(roomy.as_strided((gates, problem.hidden_size, columns), roomy.stride()))


def _input_gradient(products: _Products, layer: Layer, out: Tensor, gate_grads: Tensor, leading: int) -> None:
    fits = products.input_width == out.shape[2]
    roomy = out if fits else out.new_empty((*out.shape[:2], products.input_width))
    for direction, weights in enumerate(layer.weights):
        offsets = (0, direction * products.rows * leading, 0)
        products.of_input(leading, direction > 0)(roomy, gate_grads, products.input_weights(weights.ih), None, offsets)
    if not fits:
        out.copy_(roomy.as_strided(out.shape, roomy.stride()))


def finish_backward(problem: Problem, layer: Layer, gradients: Gradients, gate_grads: Tensor) -> None:
    """From `gate_gradients` or `slot_gradients`, write the gradients of the input, `weight_ih` and `weight_hh`.

    The h on the tape must be finite past a sequence's end. Past its size it may be anything.
    """
    input, tape, cell, pitch = layer.input, layer.tape, problem.cell, problem.pitch
    assert tape is not None
    products, leading = _products(problem, input.shape[0], input.get_device()), gate_grads.stride(2)
    if gradients.input is not None:
        _input_gradient(products, layer, gradients.input, gate_grads, leading)
    if any(wanted.ih is not None for wanted in gradients.weights):
        if layer.lengths is not None:
            # A zero gradient would not cancel a NaN in the padding. One before the end has reached the gradient itself.
            input = input.nan_to_num(0.0, 0.0, 0.0)
        input = padded(input, products.input_width)
    for direction, wanted in enumerate(gradients.weights):
        grads = (gate_grads, direction * products.rows * leading, leading)
        if wanted.ih is not None:
            _weight_gradient(products, wanted.ih, [(0, 0, cell.gates)], grads, (input, 0, products.input_width))
        if wanted.hh is not None:
            tape_leading = (cell.slots + cell.states) * pitch
            h = (tape, direction * products.rows * tape_leading + cell.slots * pitch, tape_leading)
            if layer.recurrent_mask is not None:
                mask = padded(layer.recurrent_mask[direction], products.h_width)
                masked = tape[direction, :, :, cell.slots, : products.h_width] * mask
                h = (masked.to(tape.dtype).contiguous(), 0, products.h_width)
            _weight_gradient(products, wanted.hh, _hidden_runs(problem, gate_grads.shape[3]), grads, h)
