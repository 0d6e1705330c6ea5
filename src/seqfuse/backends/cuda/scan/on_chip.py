"""A scan of one product, or one for each head, on the cluster and wide kernels (kernels/scan.cuh).

Their planners see the layer that has the same product, with a direction for each head.
"""

import functools
import math
from typing import NamedTuple

import torch

from seqfuse.backends.common import copies
from seqfuse.backends.common.sources import source
from seqfuse.backends.contracts import recurrence
from seqfuse.backends.contracts.copies import Copy
from seqfuse.backends.contracts.scan import Buffers, Declined, Problem
from seqfuse.backends.cuda.recurrence import cost, launch, planning
from seqfuse.backends.cuda.recurrence.source import tiling_config
from seqfuse.backends.cuda.recurrence.tiling import Demands, Schedule, Work
from seqfuse.backends.cuda.scan import printer
from seqfuse.backends.cuda.scan.stages import Stages
from seqfuse.ir.axes import strided
from seqfuse.ir.cycle import Cycle
from seqfuse.ir.graph import Equations, Formulas
from seqfuse.ir.lanes import HEAD, SEQUENCE, UNIT, Lanes
from seqfuse.ir.places import Place
from seqfuse.ir.values import Value
from seqfuse.runtime import kernels
from seqfuse.runtime.buffers import Buffer
from seqfuse.runtime.device import Gpu
from seqfuse.runtime.kernels import Kernel
from seqfuse.runtime.nvrtc import Source
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import Int

_MOST_GATES, _MOST_HEADS = 8, 64
# cuBLAS often multiplies so few rows in full float32 though TF32 is allowed. So do we if the step has a kink, where one
# rounding can change a gradient by its whole size.
_FEW_ROWS = 16


class Arguments(NamedTuple):
    """As in kernels/scan_arguments.cuh."""

    sequences: Int
    width: int
    tiles: int
    channels: Buffer
    weights: Buffer | list[Buffer | None]
    sweeps: printer.Tensors


class Columns(NamedTuple):
    """Unit u has column `first + u * stride` of the product, or of its left operand."""

    first: int
    stride: int


def _columns(lanes: Lanes, place: Place, width: int) -> Columns:
    """Of a place in `[heads, sequences, width]`, which has to lie in the lane's own row."""
    stride = place.strides[-1] if lanes.roles[-1:] == (UNIT,) else 0
    spacing = {HEAD: lanes.count(SEQUENCE) * width, SEQUENCE: width, UNIT: stride}
    for k, role in enumerate(lanes.roles):
        inner = math.prod(size for size, own in zip(lanes.sizes[k + 1 :], lanes.roles[k + 1 :]) if own == role)
        if place.strides[k] != inner * spacing[role]:
            raise Declined("a unit reads the product of another sequence, or the units are not evenly spaced in it")
    if place.offset + stride * (lanes.count(UNIT) - 1) >= width:
        raise Declined("a unit reads the product of another sequence")
    return Columns(place.offset, stride)


class Plan(NamedTuple):
    cycle: Cycle
    stages: Stages
    weight: Value
    sent: list[Columns]
    received: list[Columns]
    schedule: Schedule
    cost: float

    def source(self, buffers: Buffers) -> Source:
        tiling, lanes = self.schedule.tiling, self.stages.lanes
        numbers = {"BATCH": lanes.count(SEQUENCE), "FETCHED_PAIRS": self.stages.fetched_pairs}
        config = [tiling_config(tiling, "scan"), *printer.constants(numbers)]
        config += printer.config(self.cycle, lanes, buffers)
        generated = {
            "config.cuh": "\n".join(config),
            "arguments.cuh": '#include "scan_arguments.cuh"',
            "step.cuh": self.stages.header(self.cycle, buffers),
        }
        return source("cluster" if tiling.clustered else "wide", generated)

    def _matrices(self, program: Program, buffers: Buffers) -> list[Buffer]:
        """Each head's weights, laid out as a layer's `weight_hh`."""
        lanes, (base, offset, strides) = self.stages.lanes, strided(self.weight)
        head, along_depth, across = (0, *strides)[-3:]
        heads, hidden, gates = lanes.count(HEAD), lanes.count(UNIT), len(self.sent) * len(self.received)
        matrices = program.scratch((heads, gates, hidden, hidden), self.weight.dtype)
        given, pending = buffers.constants[base.index], list[Copy]()
        for k in self.sent:
            for n in self.received:
                start = given.address + (offset + k.first * along_depth + n.first * across) * base.dtype.itemsize
                gate = Buffer(
                    start, (heads, hidden, hidden), (head, n.stride * across, k.stride * along_depth), base.dtype
                )
                pending.append(Copy(matrices[:, len(pending)], gate.permute(0, 2, 1) if len(self.sent) > 1 else gate))
        copies.copy(program, pending)
        return [matrices[index] for index in range(heads)]

    def emit(self, program: Program, buffers: Buffers) -> None:
        tiling, _, groups, tiles, width, heads = self.schedule
        loop = Kernel(self.source(buffers), tiling.threads, tiling.shared_bytes, cooperative=not tiling.clustered)
        with program.scope():
            weights, channels = launch.prepared(program, tiling, self._matrices(program, buffers), groups * tiles)
            arguments = Arguments(buffers.steps, width, tiles, channels, weights, printer.tensors_of(buffers))
            kernels.launch(program, loop, (tiling.blocks, groups, heads), arguments)


@functools.cache
def _cell(gates: int) -> Equations:
    """All that the kernels' shared parts ask of a cell is its number of gates."""
    return Equations(gates, split=(), initial=(0.0,), vectors=0, forward=Formulas({}), backward=None)


def _product(cycle: Cycle) -> Value:
    products = [x for x in cycle.values if x.op == "product"]
    if len(products) != 1:
        raise Declined(f"it does one product a step, and this step has {len(products)}")
    (product,) = products
    if strided(product.args[1]).base.group != "constant":
        raise Declined("the right operand of its product changes from step to step")
    if product.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Declined(f"it does not multiply in {product.dtype}")
    if math.prod(product.args[1].shape[:-2]) > _MOST_HEADS:
        raise Declined(f"it serves at most {_MOST_HEADS} heads")
    return product


def plan(problem: Problem, gpu: Gpu, candidates: planning.Candidates) -> Plan:
    product = _product(cycle := printer.printable(problem.cycle))
    stages = Stages(lanes := printer.checked_lanes(cycle, product))
    depth, width = product.args[1].shape[-2:]
    sent = [_columns(lanes, write.place, depth) for write in lanes.operand]
    received = [_columns(lanes, x.call.place, width) for x in stages.sums]
    heads, batch, hidden = map(lanes.count, (HEAD, SEQUENCE, UNIT))
    if min(len(sent), len(received)) != 1 or (gates := len(sent) * len(received)) > _MOST_GATES:
        raise Declined(f"each unit gives its product {len(sent)} numbers and takes {len(received)}")
    dtype = product.dtype
    may_round = problem.tf32 and not (batch <= _FEW_ROWS and stages.has_kink)
    layer = recurrence.Problem(
        _cell(gates), 0, hidden, batch, dtype, dtype, (False,) * heads, tf32=may_round or dtype != torch.float32
    )
    planning.check(layer, gpu)
    moved = sum(x.dtype.itemsize for x in (*stages.inputs, *(write.scalar for write in lanes.outputs)))
    demands = Demands(
        stages.operations, stages.registers, stages.carried_bytes, 8 * max(stages.fetched_pairs, 1), moved
    )
    work = Work.of(layer, backward=len(sent) > 1)._replace(given=demands)
    ways = [way for way in candidates(layer, work, gpu) if way.at_once == heads]
    if not ways:
        raise Declined(f"the weights of {heads} x {hidden} units and {batch} sequences do not fit")
    schedule = min(ways, key=lambda way: cost.estimate(layer, way, gpu))
    return Plan(cycle, stages, product.args[1], sent, received, schedule, cost.estimate(layer, schedule, gpu))
