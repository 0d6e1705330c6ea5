"""Running a layer, or a wavefront of layers, on the kernels that a planner chose."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.core import products
from seqfuse.core.contract import Gradients, Layer, Problem, ceil_div
from seqfuse.cuda import source
from seqfuse.cuda.tiling import Tiling
from seqfuse.jit.nvrtc import Source

Kernel = Callable[[tuple[int, int, int], Sequence[int]], None]


@functools.cache
def load(text: Source, device: torch.device, threads: int, shared: int, cooperative: bool) -> Kernel:
    from seqfuse.jit import driver

    return driver.Kernel(text, device.index, threads, shared, cooperative)


class Schedule(NamedTuple):
    """One pass: its kernel, and how the batch is dealt out."""

    tiling: Tiling
    groups: int
    tiles: int  # in a group
    width: int  # sequences in a tile
    at_once: int  # sweeps in one launch
    cost: float = 0.0


class _Sweep(NamedTuple):
    """`Sweep` in kernels/layout.cuh: addresses, where 0 stands for a tensor that is not there."""

    weight_hh: int
    feed_weight: int
    bias_ih: int
    bias_hh: int
    gates: int
    output: int
    gate_gradients: int
    totals: int
    mask: int
    keep: int
    reverse: bool
    first: Sequence[int]
    last: Sequence[int]
    vectors: Sequence[int]

    def fields(self) -> tuple[int, ...]:
        return (*self[:-3], *self.first, *self.last, *self.vectors)  # type: ignore[return-value]


def _at(tensor: Tensor | None, index: int = 0) -> int:
    """The address of `tensor[index]`."""
    if tensor is None:
        return 0
    return tensor.data_ptr() + index * tensor.stride(0) * tensor.itemsize if index else tensor.data_ptr()


def _aligned(layer: Layer) -> Layer:
    """The kernels read the weights 16 bytes at a time. Those of a model whose parameters share one buffer may need a copy."""
    if not any(own.hh.data_ptr() % 16 or own.ih.data_ptr() % 16 for own in layer.weights):
        return layer
    weights = (own._replace(ih=products.padded(own.ih), hh=products.padded(own.hh)) for own in layer.weights)
    return layer._replace(weights=tuple(weights))


@dataclass(frozen=True)
class Launcher:
    """A `StackPlan` whose layers, if it has several, run at once."""

    problem: Problem
    forward_pass: Schedule
    backward_pass: Schedule | None
    _kernels: dict[tuple[str, torch.device], Kernel] = field(default_factory=dict, compare=False, repr=False)

    @property
    def cost(self) -> float:
        return self.forward_pass.cost + (self.backward_pass.cost if self.backward_pass else 0.0)

    def _kernel(self, tiling: Tiling, device: torch.device) -> Kernel:
        key = ("backward" if tiling.work.backward else "forward", device)
        if key not in self._kernels:
            resources = (tiling.threads, tiling.shared_bytes, not tiling.clustered)
            self._kernels[key] = load(source.recurrence(tiling), device, *resources)
        return self._kernels[key]

    def _totals_kernel(self, tiling: Tiling, device: torch.device) -> Kernel:
        key, threads = ("totals", device), source.TOTALS_THREADS
        if key not in self._kernels:
            self._kernels[key] = load(source.totals(tiling.work), device, threads, 4 * threads, False)
        return self._kernels[key]

    def _sweep(
        self,
        layer: Layer,
        direction: int,
        feed_weight: Tensor | None,
        gates: Tensor | None,
        output: int,
        first: Sequence[Tensor | None] | None,
        last: Sequence[Tensor] | None,
        gate_gradients: int = 0,
        totals: int = 0,
    ) -> _Sweep:
        weights, absent = layer.weights[direction], [None] * self.problem.cell.states
        return _Sweep(
            *(_at(weights.hh), _at(feed_weight), _at(weights.bias_ih), _at(weights.bias_hh)),
            *(_at(gates, direction), output, gate_gradients, totals),
            _at(layer.recurrent_mask, direction),
            _at(layer.dropout and layer.dropout.keep),
            self.problem.reverse[direction],
            [_at(part, direction) for part in first or absent],
            [_at(part, direction) for part in last or absent],
            [_at(vector) for vector in weights.vectors] or [0],
        )

    def _run(self, schedule: Schedule, layer: Layer, output_stride: int, sweeps: Sequence[_Sweep]) -> None:
        tiling, problem, device = schedule.tiling, self.problem, layer.input.device
        kernel, depth = self._kernel(tiling, device), schedule.at_once + problem.layers - 1
        (keep_scale,) = struct.unpack("I", struct.pack("f", layer.dropout.scale if layer.dropout else 1.0))
        for start in range(0, len(sweeps), schedule.at_once):
            channels = None
            if not tiling.clustered:
                size = depth * schedule.groups * schedule.tiles * tiling.channel_bytes
                channels = torch.zeros(size, dtype=torch.uint8, device=device)
            fields = [layer.input.shape[0], problem.batch, schedule.width, schedule.tiles, output_stride]
            fields += (problem.state_dtype == torch.float32, keep_scale, _at(layer.lengths), _at(layer.reset), _at(channels))
            for index in range(source.sweeps(tiling.work)):
                fields += sweeps[start + index % schedule.at_once].fields()
            kernel((tiling.blocks, schedule.groups, depth), fields)

    def forward(self, layers: Sequence[Layer]) -> None:
        problem, layers = self.problem, [_aligned(layer) for layer in layers]
        input_gates, sweeps = products.input_gates(problem, layers[0]), []
        for index, layer in enumerate(layers):
            output = _at(layer.output) if problem.training or layer is layers[-1] else 0
            for direction, weights in enumerate(layer.weights):
                own_output = output + direction * problem.hidden_size * problem.dtype.itemsize
                feed_weight, gates = (weights.ih, layer.tape) if index else (None, input_gates)
                sweeps.append(self._sweep(layer, direction, feed_weight, gates, own_output, layer.initial, layer.final))
        self._run(self.forward_pass, layers[0], problem.output_size, sweeps)

    def backward(self, layers: Sequence[Layer], gradients: Sequence[Gradients]) -> None:
        problem, schedule, layers = self.problem, self.backward_pass, [_aligned(layer) for layer in layers]
        assert schedule is not None
        cell, directions, steps, device = problem.cell, problem.directions, len(layers[0].input), layers[0].input.device
        upstream = gradients[-1].output
        if upstream is not None:
            upstream = products.padded(upstream.view(-1, problem.hidden_size), problem.pitch)
        gate_gradients = [products.gate_gradients(problem, steps, device) for _ in layers]
        wanted = [
            _at(tensor)
            for own in reversed(gradients)
            for weights in own.weights
            for tensor in (weights.bias_ih, weights.bias_hh, *(weights.vectors or (None,)))
        ]
        rows = schedule.groups * min(schedule.tiling.teams, schedule.tiles) * schedule.width
        shape = (problem.layers * directions, rows, cell.slots + cell.vectors, problem.pitch)
        totals = torch.empty(shape, dtype=torch.float32, device=device) if any(wanted) else None

        sweeps: list[_Sweep] = []
        for index in reversed(range(len(layers))):
            layer, own, is_top = layers[index], gradients[index], index == len(layers) - 1
            for direction in range(directions):
                sources = (None, layer.tape, _at(upstream, direction)) if is_top else (layers[index + 1].weights[0].ih, layer.tape, 0)
                results = (own.initial, _at(gate_gradients[index], direction), _at(totals, len(sweeps)))
                sweeps.append(self._sweep(layer, direction, *sources, own.final, *results))
        self._run(schedule, layers[0], directions * problem.pitch, sweeps)

        if totals is not None:
            wanted += [0] * (len(wanted) // len(sweeps)) * (source.sweeps(schedule.tiling.work) - len(sweeps))
            grid = (ceil_div(problem.hidden_size, 32), cell.slots + cell.vectors, len(sweeps))
            self._totals_kernel(schedule.tiling, device)(grid, [rows, _at(totals), *wanted])
        for index, (layer, own) in enumerate(zip(layers, gradients)):
            products.finish_backward(problem.layer(index), layer, own, gate_gradients[index])


class OneLayer(NamedTuple):
    """A launcher of a single layer, as a `Plan`."""

    launcher: Launcher

    @property
    def cost(self) -> float:
        return self.launcher.cost

    def forward(self, layer: Layer) -> None:
        self.launcher.forward([layer])

    def backward(self, layer: Layer, gradients: Gradients) -> None:
        self.launcher.backward([layer], [gradients])
