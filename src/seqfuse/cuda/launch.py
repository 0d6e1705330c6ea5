"""Running a layer, or a wavefront of layers, on the kernels that a planner chose."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqfuse.core import products
from seqfuse.core.contract import Gradients, Layer, Problem, ceil_div
from seqfuse.cuda import kernel, source
from seqfuse.cuda.kernel import at, float_bits
from seqfuse.cuda.tiling import Schedule, Tiling
from seqfuse.cuda.unrounded import Unrounded


class _Kernels:
    """Those of one tiling on one device."""

    def __init__(self, tiling: Tiling, device: torch.device) -> None:
        self.prepare = kernel.load(source.prepare(tiling), device, tiling.prepare_threads, 128, False)
        self.loop = kernel.load(
            source.recurrence(tiling), device, tiling.threads, tiling.shared_bytes, not tiling.clustered
        )
        if tiling.work.backward:
            self.totals = kernel.load(
                source.totals(tiling.work), device, source.TOTALS_THREADS, 4 * source.TOTALS_THREADS, False
            )


class Pass:
    """The time loop of the forward or of the backward pass, with all that does not change from call to call."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        tiling = schedule.tiling
        self.problem, self.schedule = problem, schedule
        self.kernels = functools.cache(functools.partial(_Kernels, tiling))
        self._room = source.sweeps(tiling.work)
        self._products = schedule.at_once + problem.layers - 1
        self._loop_grid = (tiling.blocks, schedule.groups, self._products)
        self._prepare_grid = (tiling.blocks, tiling.row_warps * tiling.depth_warps, self._products)
        self._fragment_bytes = self._products * tiling.blocks * tiling.fragment_bytes
        channels = 0 if tiling.clustered else self._products * schedule.groups * schedule.tiles
        self._channel_bytes = channels * tiling.channel_bytes
        output_stride = problem.directions * problem.pitch if tiling.work.backward else problem.output_size
        self._sizes = (
            problem.batch,
            schedule.width,
            schedule.tiles,
            output_stride,
            problem.state_dtype == torch.float32,
        )

    def sweep(
        self,
        layer: Layer,
        direction: int,
        buffers: tuple[int, int, int, int],
        first: Sequence[Tensor | None] | None,
        last: Sequence[Tensor] | None,
    ) -> list[int]:
        """`Sweep` in kernels/arguments.cuh. `buffers` are its gates, output, gate_gradients and totals."""
        weights, absent = layer.weights[direction], [None] * self.problem.cell.states
        fields = [at(weights.bias_ih), at(weights.bias_hh), *buffers, at(layer.recurrent_mask, direction)]
        fields += (at(layer.dropout and layer.dropout.keep), self.problem.reverse[direction])
        fields += [at(part, direction) for part in (*(first or absent), *(last or absent))]
        return fields + ([at(vector) for vector in weights.vectors] or [0])

    def run(
        self,
        bottom: Layer,
        sweeps: Sequence[list[int]],
        own: Sequence[Tensor],
        between: Sequence[Tensor],
        gradient_rows: int = 0,
    ) -> None:
        """`own` is each sweep's `weight_hh`, and `between` the `weight_ih` between each two of a wavefront."""
        steps, device, at_once = bottom.input.shape[0], bottom.input.device, self.schedule.at_once
        kernels = self.kernels(device)
        workspace = torch.empty(self._fragment_bytes + self._channel_bytes, dtype=torch.uint8, device=device)
        fragments, channels = at(workspace), at(workspace) + self._fragment_bytes
        keep_scale = float_bits(bottom.dropout.scale) if bottom.dropout else 0
        for start in range(0, len(sweeps), at_once):
            matrices = [products.padded(matrix) for matrix in (*own[start : start + at_once], *between)]
            addresses = [*map(at, matrices)] + [0] * (2 * self._room - len(matrices))
            kernels.prepare(self._prepare_grid, [fragments, channels, self._channel_bytes // 16, *addresses])
            fields = [
                steps,
                *self._sizes,
                gradient_rows,
                keep_scale,
                at(bottom.lengths),
                at(bottom.reset),
                channels,
                fragments,
            ]
            for index in range(self._room):
                fields += sweeps[start + index % at_once]
            kernels.loop(self._loop_grid, fields)


class Launcher(NamedTuple):
    """A `StackPlan` whose layers, if it has several, run at once."""

    problem: Problem
    forward_pass: Pass
    backward_pass: Pass | None
    cost: float
    unrounded: Unrounded | None = None

    def forward(self, layers: Sequence[Layer]) -> None:
        problem, bottom = self.problem, layers[0]
        if bottom.input.shape[0] * problem.batch >= 2**31:
            raise ValueError(f"steps x batch must be below 2**31, got {bottom.input.shape[0]} x {problem.batch}")
        input_gates, sweeps = products.input_gates(problem, bottom), []
        for layer in layers:
            gates = input_gates if layer is bottom else layer.tape
            output = at(layer.output) if problem.training or layer is layers[-1] else 0
            for direction in range(problem.directions):
                buffers = (
                    at(gates, direction),
                    output + direction * problem.hidden_size * problem.dtype.itemsize,
                    0,
                    0,
                )
                sweeps.append(self.forward_pass.sweep(layer, direction, buffers, layer.initial, layer.final))
        own = [weights.hh for layer in layers for weights in layer.weights]
        self.forward_pass.run(bottom, sweeps, own, [layer.weights[0].ih for layer in layers[1:]])
        if self.unrounded and bottom.initial:
            self.unrounded(layers)

    def backward(self, layers: Sequence[Layer], gradients: Sequence[Gradients]) -> None:
        problem, backward_pass, bottom = self.problem, self.backward_pass, layers[0]
        assert backward_pass is not None
        layers, gradients = layers[::-1], gradients[::-1]  # in the order that gradients flow
        schedule, cell, device = backward_pass.schedule, problem.cell, bottom.input.device
        upstream = gradients[0].output
        if upstream is not None:
            upstream = products.padded(upstream.view(-1, problem.hidden_size), problem.pitch)
        gate_gradients = [products.slot_gradients(problem, layer, gradients[0].last_use) for layer in layers]
        wanted = [
            [at(tensor) for tensor in (weights.bias_ih, weights.bias_hh, *(weights.vectors or [None]))]
            for own in gradients
            for weights in own.weights
        ]
        rows = schedule.groups * min(schedule.tiling.teams, schedule.tiles) * schedule.width
        shape = (len(wanted), rows, cell.slots + cell.vectors, problem.pitch)
        totals = torch.empty(shape, dtype=torch.float32, device=device) if any(map(any, wanted)) else None

        sweeps: list[list[int]] = []
        for layer, own, of_gates in zip(layers, gradients, gate_gradients):
            for direction in range(problem.directions):
                output = at(upstream, direction) if layer is layers[0] else 0
                buffers = (at(layer.tape, direction), output, at(of_gates, direction), at(totals, len(sweeps)))
                sweeps.append(backward_pass.sweep(layer, direction, buffers, own.final, own.initial))
        matrices = [weights.hh for layer in layers for weights in layer.weights]
        between = [layer.weights[0].ih for layer in layers[:-1]]
        backward_pass.run(bottom, sweeps, matrices, between, gate_gradients[0].stride(2) // problem.pitch)

        if totals is not None:
            room = source.sweeps(schedule.tiling.work)
            addresses = [address for index in range(room) for address in wanted[index % len(wanted)]]
            grid = (ceil_div(problem.hidden_size, 32), shape[2], len(wanted))
            backward_pass.kernels(device).totals(grid, [rows, at(totals), *addresses])
        for index, (layer, own) in enumerate(zip(layers[::-1], gradients[::-1])):
            products.finish_backward(problem.layer(index), layer, own, gate_gradients.pop())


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
