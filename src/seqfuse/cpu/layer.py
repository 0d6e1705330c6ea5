"""The cpu path of a layer: its planner, and the launcher that turns tensors into jobs."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.core.contract import Declined, Gradients, Layer, Plan, Problem, WeightGradients
from seqfuse.core.device import Gpu
from seqfuse.cpu import backward, forward, packing, pages, pool, product, target
from seqfuse.cpu.language import compiled
from seqfuse.cpu.pool import address
from seqfuse.cpu.schedule import Schedule, schedule
from seqfuse.cpu.sweep import Form, Sweep, padded, scratch_size
from seqfuse.cpu.target import Target

_CYCLES_PER_MICROSECOND = 3000


def plan(problem: Problem, gpu: Gpu | None = None) -> Plan:
    cpu = target.host()
    if objection := target.objection(cpu, problem.dtype):
        raise Declined(objection)
    if problem.proj_size:
        if problem.cell.late or any(node.group == "state" and node.index == 0 for node in problem.cell.forward.nodes):
            raise Declined("a cell cannot read an h that is projected")
        if problem.training and problem.proj_size > problem.hidden_size:
            raise Declined("the tape has no room for a projection that is wider than the cell")
    if not problem.input_size or not problem.hidden_size:
        raise Declined("a weight is empty")
    return CpuPlan(problem, cpu)


def _entry(tensor: Tensor | None, index: int) -> int:
    """The address of `tensor[index]`."""
    return 0 if tensor is None else address(tensor, index * (tensor.numel() // tensor.shape[0]))


def _states(tensors: Sequence[Tensor | None] | None, count: int, direction: int) -> tuple[int, ...]:
    return tuple(_entry(tensor, direction) for tensor in tensors) if tensors else (0,) * count


def _prepare(tensor: Tensor | None, layer: Layer) -> None:
    """Kernels write nothing past a sequence's end."""
    pages.advise(tensor)
    if tensor is not None and layer.lengths is not None:
        tensor.zero_()


class CpuPlan(NamedTuple):
    problem: Problem
    cpu: Target

    @property
    def cost(self) -> float:
        passes = (False, True) if self.problem.training else (False,)
        return sum(schedule(self.problem, self.cpu, 1, 1, back).cycles for back in passes) / _CYCLES_PER_MICROSECOND

    @property
    def _form(self) -> Form:
        return Form(self.problem.cell, self.problem.dtype, self.problem.state_dtype, self.problem.proj_size > 0)

    def _matrices(self, layer: Layer, input: bool = True) -> list[tuple[Tensor | None, int]]:
        """Each direction's ih, then each one's hh, then hr, with their numbers of gates."""
        gates, weights = self.problem.cell.gates, layer.weights
        ih = [(own.ih if input else None, gates) for own in weights]
        return ih + [(own.hh, gates) for own in weights] + [(own.hr, 1) for own in weights]

    def _sweeps(
        self, module: ModuleType, layer: Layer, way: Schedule, multiply: int, weights: list[int], alive: list[Any]
    ) -> Iterator[tuple[int, int, Sweep]]:
        """Each job's direction, share and sweep. They point into tensors that are added to `alive`."""
        problem, order = self.problem, None
        bounds = [0, *accumulate(len(range(share, problem.batch, way.shares)) for share in range(way.shares))]
        if layer.lengths is not None:  # dealt out like cards, so that every job has long and short ones
            ranked = layer.lengths.argsort(descending=True, stable=True)
            order = torch.cat([ranked[share :: way.shares] for share in range(way.shares)])
        sizes = problem.input_size, problem.hidden_size, problem.state_sizes[0], problem.output_size, problem.pitch
        room, scratch = 0, None
        for direction, reverse in enumerate(problem.reverse):
            for share in range(way.shares):
                sweep = Sweep(
                    *(layer.input.shape[0], problem.batch, *sizes, reverse),
                    *(bounds[share], bounds[share + 1], way.group, way.chunk),
                    *(address(order), address(layer.lengths), address(layer.reset)),
                    _entry(layer.recurrent_mask, direction),
                    *(address(layer.input), _entry(layer.tape, direction), 0),
                    *(multiply, *weights[direction :: problem.directions]),
                )
                if scratch is None:
                    room = scratch_size(module.layout(self._form, sweep), way.crew)
                    scratch = pages.floats(problem.directions * way.shares * room)
                    alive += order, scratch
                own = address(scratch, (direction * way.shares + share) * room)
                yield direction, share, sweep._replace(scratch=own)

    def forward(self, layer: Layer) -> None:
        problem, cpu, matrices = self.problem, self.cpu, self._matrices(layer)
        way, states = schedule(problem, cpu, layer.input.shape[0], pool.available()), problem.cell.states
        if way.packs or packing.is_constant(layer.weights[0].hh):
            weights, alive = packing.pack(matrices, cpu, way.threads, way.readers)
            multiply, weight_layout = compiled(product.tiled, cpu), (padded(problem.hidden_size), 4)
        else:
            weights, alive = [address(matrix) for matrix, _ in matrices], []
            multiply = compiled(product.direct, cpu, dtypes=(torch.float32, problem.dtype))
            weight_layout = problem.hidden_size, problem.dtype.itemsize
        _prepare(layer.output, layer)
        pages.advise(layer.tape)
        jobs = []
        for direction, _, sweep in self._sweeps(forward, layer, way, multiply, weights, alive):
            own, output = layer.weights[direction], address(layer.output, direction * sweep.h_size)
            ends = _states(layer.initial, states, direction), _states(layer.final, states, direction)
            constants = *weight_layout, address(own.bias_ih), address(own.bias_hh)
            jobs.append(forward.Job(sweep, *constants, output, *ends, tuple(map(address, own.vectors))))
        pool.run(compiled(forward.kernel, cpu, form=self._form), jobs, way.threads, way.crew)

    def backward(self, layer: Layer, gradients: Gradients) -> None:
        problem, cpu, cell = self.problem, self.cpu, self.problem.cell
        way = schedule(problem, cpu, layer.input.shape[0], pool.available(), backward=True)
        matrices = self._matrices(layer, input=gradients.input is not None)
        weights, alive = packing.pack(matrices, cpu, way.threads, way.readers, backward=True)
        totals = [_Totals(problem, wanted, way.shares) for wanted in gradients.weights]
        # Directions run at once, so each needs its own gradient of the input.
        inputs = [gradients.input]
        inputs += [None if inputs[0] is None else torch.empty_like(inputs[0]) for _ in problem.reverse[1:]]
        for input in inputs:
            _prepare(input, layer)
        jobs = []
        for direction, share, sweep in self._sweeps(backward, layer, way, compiled(product.tiled, cpu), weights, alive):
            flows = address(gradients.output, direction * sweep.h_size), address(inputs[direction])
            ends = _states(gradients.final, cell.states, direction), _states(gradients.initial, cell.states, direction)
            own, vectors = totals[direction].of_share(share), layer.weights[direction].vectors
            jobs.append(backward.Job(sweep, *flows, *own, *ends, tuple(map(address, vectors))))
        pool.run(compiled(backward.kernel, cpu, form=self._form), jobs, way.threads, way.crew)
        for total in totals:
            total.deliver()
        for other in inputs[1:]:
            if gradients.input is not None and other is not None:
                gradients.input.add_(other)


class _Totals:
    """The float32 sums that become one direction's gradients. Each job has its own, so the result is reproducible."""

    def __init__(self, problem: Problem, wanted: WeightGradients, shares: int) -> None:
        self._problem, self._wanted = problem, wanted
        self._matrices = [self._room(matrix, shares) for matrix in (wanted.ih, wanted.hh, wanted.hr)]
        shape = (shares, problem.cell.slots + problem.cell.vectors, padded(problem.hidden_size))
        self._sums = torch.zeros(shape, dtype=torch.float32, device="cpu")

    @staticmethod
    def _room(wanted: Tensor | None, shares: int) -> Tensor | None:
        if wanted is None:
            return None
        in_place = shares == 1 and wanted.dtype == torch.float32
        room = wanted[None] if in_place else wanted.new_empty((shares, *wanted.shape), dtype=torch.float32)
        pages.advise(room)
        return room.zero_()

    def of_share(self, share: int) -> tuple[int, int, int, int]:
        ih, hh, hr = (_entry(room, share) for room in self._matrices)
        return ih, hh, hr, _entry(self._sums, share)

    def deliver(self) -> None:
        cell, wanted = self._problem.cell, self._wanted
        for matrix, room in zip((wanted.ih, wanted.hh, wanted.hr), self._matrices):
            if matrix is not None and room is not None and room.data_ptr() != matrix.data_ptr():
                matrix.copy_(room.sum(0))
        sums = self._sums.sum(0)[:, : self._problem.hidden_size]
        hidden = sums[[cell.hidden_slot(gate) for gate in range(cell.gates)]] if cell.split else sums[: cell.gates]
        vectors = (wanted.bias_ih, wanted.bias_hh, *wanted.vectors)
        for vector, total in zip(vectors, (sums[: cell.gates], hidden, *sums[cell.slots :])):
            if vector is not None:
                vector.view(total.shape).copy_(total)
