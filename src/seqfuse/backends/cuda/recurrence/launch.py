"""The launches of a layer, or of a wavefront of layers, on the kernels that a planner chose."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from seqfuse.backends.common import copies, products
from seqfuse.backends.contracts.copies import Copy, padded
from seqfuse.backends.contracts.frozen import Frozen
from seqfuse.backends.contracts.recurrence import Gradients, Layer, Problem, Sequences, bias_sums, vector_sums
from seqfuse.backends.cuda.recurrence import large_states, source
from seqfuse.backends.cuda.recurrence.tiling import Schedule, Tiling, deal
from seqfuse.runtime import kernels
from seqfuse.runtime.buffers import Buffer
from seqfuse.runtime.kernels import Kernel
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import Int, less, minimum

_PACK_SHARED_BYTES = 128
_LARGE_GATES = 64 << 20  # bytes


class Sweep(NamedTuple):
    """This and the next are explained in kernels/arguments.cuh."""

    bias_ih: Buffer | None
    bias_hh: Buffer | None
    gates: Buffer | None
    output: Buffer | None
    gate_gradients: Buffer | None
    totals: Buffer | None
    mask: Buffer | None
    keep: Buffer | None
    reverse: bool
    first: list[Buffer | None]
    last: list[Buffer | None]
    vectors: Sequence[Buffer | None]


class Arguments(NamedTuple):
    sequences: Sequences
    width: Int
    tiles: Int
    output_stride: int
    float_states: bool
    gradient_rows: Int
    keep_scale: Int
    large: Buffer | None
    channels: Buffer
    weights: Buffer | list[Buffer | None]
    sweeps: list[Sweep]


class PackArguments(NamedTuple):
    fragments: Buffer
    channels: Buffer
    channel_words: Int
    matrices: list[Buffer | None]


def _sweep(problem: Problem, layer: Layer, direction: int, first: Any, last: Any, **buffers: Buffer | None) -> Sweep:
    def own(state: Sequence[Buffer | None] | None) -> list[Buffer | None]:
        return [part and part[direction] for part in state or [None] * problem.cell.states]

    weights = layer.weights[direction]
    return Sweep(
        bias_ih=weights.bias_ih,
        bias_hh=weights.bias_hh,
        mask=layer.recurrent_mask and layer.recurrent_mask[direction],
        keep=layer.dropout and layer.dropout.keep,
        reverse=problem.reverse[direction],
        first=own(first),
        last=own(last),
        vectors=weights.vectors or [None],
        **buffers,
    )


def _between(layer: Layer, start: Int, stop: Int) -> Layer:
    """Those steps of a forward pass without a tape."""
    batch = layer.sequences.batch
    return layer._replace(
        sequences=Sequences(stop - start, batch, (stop - start) * batch),
        input=layer.input[start:stop],
        output=layer.output and layer.output[start * batch : stop * batch],
    )


def _fragments_shape(tiling: Tiling, matrices: Sequence[Buffer]) -> tuple[int, ...]:
    return len(matrices), tiling.blocks, tiling.fragment_bytes


def _room(tiling: Tiling) -> int:
    """For matrices in a kernel's arguments."""
    return 2 * source.sweeps(tiling.work)


def _filled(tiling: Tiling, matrices: Sequence[Buffer]) -> list[Buffer | None]:
    return [*matrices, *[None] * (_room(tiling) - len(matrices))]


def _pack(program: Program, tiling: Tiling, matrices: Sequence[Buffer], fragments: Buffer, channels: Buffer) -> None:
    pack = Kernel(source.pack_weights(tiling), tiling.pack_threads, _PACK_SHARED_BYTES)
    for first in range(0, len(matrices), _room(tiling)):
        own = matrices[first : first + _room(tiling)]
        zeroed = channels[first : first + len(own)]
        arguments = PackArguments(fragments[first], zeroed, zeroed.nbytes // 16, _filled(tiling, own))
        kernels.launch(program, pack, (tiling.blocks, tiling.row_warps * tiling.depth_warps, len(own)), arguments)


def _packed_once(device: int, tiling: Tiling, matrices: Sequence[Buffer]) -> torch.Tensor:
    program = Program(device)
    fragments = program.result(_fragments_shape(tiling, matrices), torch.uint8)
    _pack(program, tiling, matrices, fragments, fragments[:, :0])
    return program.finish()((), ())[0]


def prepared(
    program: Program, tiling: Tiling, matrices: Sequence[Buffer], tiles: Int, frozen: Frozen | None = None
) -> tuple[Buffer | list[Buffer | None], Buffer]:
    """These weights as the kernel takes them, and in scratch for each of them the zeroed channels of so many tiles."""
    channels = program.scratch((len(matrices), tiles, 0 if tiling.clustered else tiling.channel_bytes), torch.uint8)
    weights: Buffer | list[Buffer | None]
    if tiling.in_place:
        weights = _filled(tiling, matrices)
    elif frozen:
        key = source.pack_weights(tiling), *matrices
        weights = frozen.kept(key, lambda: _packed_once(program.device, tiling, matrices))
    else:
        weights = program.scratch(_fragments_shape(tiling, matrices), torch.uint8)
        _pack(program, tiling, matrices, weights, channels)  # which zeroes them too
        return weights, channels
    if not tiling.clustered:
        copies.clear(program, channels)
    return weights, channels


class OnChipPlan(NamedTuple):
    """Its layers, if it has several, run at once."""

    problem: Problem
    schedules: tuple[Schedule, ...]  # forward, then backward if training
    cost: float
    unrounded: Schedule | None = None  # a second forward one, for `large_states`

    def describe(self) -> str:
        return "; ".join(
            f"{name}: {way.groups * (way.at_once + self.problem.layers - 1)} x {way.tiling.blocks} blocks of "
            f"{way.tiling.threads} threads, each with {way.tiling.units} units of {way.tiles} x {way.width} sequences"
            for name, way in zip(("forward", "backward"), self.schedules)
        )

    def copy(self, program: Program, pending: Sequence[Copy]) -> None:
        copies.copy(program, pending)

    def _time_loop(
        self,
        program: Program,
        schedule: Schedule,
        layers: Sequence[Layer],
        sweeps: Sequence[Sweep],
        between: Sequence[Buffer],
        gradient_rows: Int = 0,
        large: Buffer | None = None,
    ) -> None:
        """`layers` come in the order that data flows, and `between` is the `weight_ih` between each two."""
        problem, tiling, at_once, sequences = self.problem, schedule.tiling, schedule.at_once, layers[0].sequences
        groups, tiles, width = deal(sequences.batch, schedule.most_groups, tiling.together)
        multiplied, most_sweeps = at_once + len(between), source.sweeps(tiling.work)
        recurrent = [own.hh for layer in layers for own in layer.weights]
        loop = Kernel(source.recurrence(tiling), tiling.threads, tiling.shared_bytes, cooperative=not tiling.clustered)
        for start in range(0, len(sweeps), at_once):
            with program.scope():
                matrices = [*recurrent[start : start + at_once], *between]
                weights, channels = prepared(program, tiling, matrices, groups * tiles, layers[0].frozen)
                arguments = Arguments(
                    sequences=sequences,
                    width=width,
                    tiles=tiles,
                    output_stride=problem.directions * problem.pitch if tiling.work.backward else problem.output_size,
                    float_states=problem.state_dtype == torch.float32,
                    gradient_rows=gradient_rows,
                    keep_scale=next((layer.dropout.scale for layer in layers if layer.dropout), 0),
                    large=large,
                    channels=channels,
                    weights=weights,
                    sweeps=[sweeps[start + index % at_once] for index in range(most_sweeps)],
                )
                kernels.launch(program, loop, (tiling.blocks, groups, multiplied), arguments)

    def sweep(self, program: Program, layers: Sequence[Layer], input_gates: Buffer) -> None:
        """The forward pass, from the bottom layer's input gates on."""
        problem, sweeps = self.problem, []
        for layer in layers:
            gates = input_gates if layer is layers[0] else layer.tape
            output = layer.output if problem.training or layer is layers[-1] else None
            for direction in range(problem.directions):
                buffers = {"gates": gates and gates[direction], "gate_gradients": None, "totals": None}
                buffers["output"] = output and output[:, direction * problem.hidden_size :]
                sweeps.append(_sweep(problem, layer, direction, layer.initial, layer.final, **buffers))
        run = functools.partial(
            self._time_loop, program, layers=layers, sweeps=sweeps, between=[own.weights[0].ih for own in layers[1:]]
        )
        if self.unrounded is None:
            return run(self.schedules[0])
        is_long = less(large_states.FEW_STEPS, layers[0].sequences.steps)
        with program.when(1 - is_long):
            run(self.unrounded)
        with program.when(is_long):
            large = large_states.find(program, layers)
            run(self.schedules[0], large=large)
            run(self.unrounded, large=large)

    def forward(self, program: Program, layers: Sequence[Layer]) -> None:
        """The input gates are several times the output. Where nothing keeps them, a long call runs in two halves."""

        def run(layers: Sequence[Layer]) -> None:
            with program.scope():
                self.sweep(program, layers, products.input_gates(program, self.problem, layers[0]))

        problem, (steps, _, rows, *_) = self.problem, layers[0].sequences
        has_borders = problem.lengths or problem.reset or problem.packed or problem.dropout
        if problem.training or has_borders or problem.reverse != (False,) or self.schedules[0].tiling.clustered:
            return run(layers)
        gate_bytes = rows * problem.cell.gates * problem.pitch * problem.dtype.itemsize
        later = less(_LARGE_GATES, gate_bytes) * (steps // 2)
        run([_between(layer, 0, steps - later) for layer in layers])
        with program.when(later):
            run([_between(layer, steps - later, steps)._replace(initial=layer.final) for layer in layers])

    def backward(self, program: Program, layers: Sequence[Layer], gradients: Sequence[Gradients]) -> None:
        self.differentiate(program, layers, gradients)

    def differentiate(self, program: Program, layers: Sequence[Layer], gradients: Sequence[Gradients]) -> list[Buffer]:
        """The backward pass. Gives each layer's `products.slot_gradients`."""
        problem, cell, schedule, sequences = self.problem, self.problem.cell, self.schedules[1], layers[0].sequences
        groups, tiles, width = deal(sequences.batch, schedule.most_groups, schedule.tiling.together)
        totals_shape = (
            groups * minimum(tiles, schedule.tiling.teams) * width,
            cell.slots + cell.vectors,
            problem.pitch,
        )
        slot_grads = [products.slot_gradients(program, problem, layer, gradients[0].last_use) for layer in layers]
        totals = program.scratch((len(layers), problem.directions, *totals_shape), torch.float32)
        sweeps, sums, pending = [], [], list[Copy]()
        with program.scope():
            if upstream := gradients[-1].output:
                by_direction = upstream.split(1, problem.directions, problem.hidden_size)
                upstream = padded(
                    program, by_direction, (*by_direction.shape[:2], problem.pitch), problem.dtype, pending
                )
                copies.copy(program, pending)
            for index, (layer, own) in reversed(list(enumerate(zip(layers, gradients)))):
                for direction, wanted in enumerate(own.weights):
                    terms = totals[index, direction]
                    own_sums = bias_sums(problem, wanted, terms, cell.hidden_slot)
                    own_sums += vector_sums(problem, wanted, terms[:, cell.slots :])
                    buffers = {
                        "gates": layer.tape and layer.tape[direction],
                        "output": upstream[:, direction] if upstream and layer is layers[-1] else None,
                        "gate_gradients": slot_grads[index][direction],
                        "totals": terms if own_sums else None,
                    }
                    sweeps.append(_sweep(problem, layer, direction, own.final, own.initial, **buffers))
                    sums += own_sums
            between = [layer.weights[0].ih for layer in layers[:0:-1]]
            self._time_loop(program, schedule, layers[::-1], sweeps, between, slot_grads[0].strides[1] // problem.pitch)
        for index, (layer, own) in enumerate(zip(layers, gradients)):
            products.finish_backward(program, problem.layer(index), layer, own, slot_grads[index], cell.hidden_slot)
        copies.add_up(program, sums)
        return slot_grads
