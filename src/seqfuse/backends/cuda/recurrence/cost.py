"""What a schedule is expected to cost, in microseconds a step.

A tile's turn has three stages: its packets travel, they are multiplied, and a team applies the cell. A step lasts as
long as one tile needs for all three, or as the busiest stage needs for all tiles, whichever is longer.
"""

from typing import NamedTuple

from seqfuse.backends.contracts.recurrence import Problem
from seqfuse.backends.cuda.recurrence.tiling import WARP, Schedule, Tiling
from seqfuse.runtime.device import Gpu
from seqfuse.runtime.words import ceil_div

_USUAL_STEPS = 100  # over which a kernel's start is spread
_MEMORY_BYTES, _PRODUCT_FLOPS = 3.7e6, 5e8  # in a microsecond


class Rates(NamedTuple):
    """Nanoseconds, fitted to timings on an H200. benchmarks/fit_costs.py fits them anew."""

    product: float = 52.5
    mma: float = 0.1
    lone_mma: float = 0.684  # more, where no second warp shares the scheduler
    overflow_fragment: float = 1.3
    chunk: float = 2.88
    partial_row: float = 0.277
    paired_partial_row: float = 0.365
    decoded_chunk: float = 6.55
    cell: float = 66
    cell_node: float = 2.52
    cell_partial: float = 6.47
    cell_scaled: float = 158
    cell_letter: float = 72.9
    cell_carried: float = 118  # where a team puts a tile's state away between its turns
    cell_wavefront: float = 21.1
    cell_crowding: float = 0.811  # a share, for each warp that a team has on a scheduler
    cell_on_path: float = 0.859  # the share that comes between receiving and publishing
    product_issue: float = 1.32  # the shares of each stage's time in which a scheduler can do nothing else
    cell_issue: float = 0.277
    chip_turn: float = 247  # that a team loses behind the polling of L2
    queue: float = 0.53  # the share of each other tile's turn that a tile waits for
    block_hop: float = 15.6
    cluster_hop: float = 60.3
    cluster_kilobyte: float = 59.5
    chip_hop: float = 292
    chip_hop_block: float = 1.99
    mail_hop: float = 551
    paired_hop: float = 304  # two tiles that share an mma wait for each other
    polling_row: float = 41.2  # for each further warp that polls the same packets
    chip_kilobyte: float = 1.52
    polled_chunk: float = 23.7
    round_trip: float = 204
    staged_tile: float = 104
    staged_fragment: float = 8.21
    staged_scaled: float = 76.3
    staged_issue: float = 0.4


RATES = Rates()


def _slowest(*times: float) -> float:
    """A soft maximum, since stages of similar length hold each other up."""
    return sum(time**8 for time in times) ** (1 / 8)


def _product_time(tiling: Tiling, rates: Rates) -> float:
    """For each tile."""
    if tiling.staged:
        return rates.staged_tile + rates.staged_fragment * tiling.fragments + rates.staged_scaled * tiling.work.scaled
    work, warps = tiling.work, tiling.product_threads // WARP
    time = rates.product / tiling.tiles_per_mma + tiling.fragments * (1.5 if work.parts > 1 else 1) * (
        rates.mma * warps / 4 + rates.lone_mma * (warps == 4)
    )
    time += warps * (
        rates.overflow_fragment * (tiling.fragments - tiling.held) / tiling.tiles_per_mma + rates.chunk * tiling.loads
    )
    time += (rates.partial_row if tiling.tiles_per_mma == 1 else rates.paired_partial_row) * 16 * tiling.strips * warps
    return time + rates.decoded_chunk * tiling.loads * warps / 4 * (work.scaled and work.backward)


def _cell_time(tiling: Tiling, rates: Rates) -> float:
    work = tiling.work
    time = rates.cell + rates.cell_node * work.demands.operations + rates.cell_scaled * work.scaled * work.parts
    time += rates.cell_partial * tiling.depth_warps * work.received * (tiling.slices == 1)
    time += rates.cell_letter * tiling.slices * ((tiling.slices > 1) + (work.layers > 1))
    time += rates.cell_carried * (tiling.tiles > tiling.teams) + rates.cell_wavefront * (work.layers > 1)
    return time * (1 + rates.cell_crowding * ((tiling.units - 1) // 32))


def _waves(problem: Problem, schedule: Schedule, gpu: Gpu) -> int:
    if not schedule.tiling.clustered:
        return problem.directions * problem.layers // schedule.at_once
    resident = next((count for size, count in gpu.clusters if size >= schedule.tiling.blocks), gpu.multiprocessors)
    return ceil_div(schedule.groups * schedule.at_once, resident)


def step_time(problem: Problem, schedule: Schedule, gpu: Gpu, rates: Rates = RATES) -> float:
    """Of the time loop alone, once it is under way."""
    tiling, work = schedule.tiling, schedule.tiling.work
    product, cell = _product_time(tiling, rates), _cell_time(tiling, rates)
    kilobytes = tiling.packets // tiling.slices * work.parts * schedule.width / 64
    if tiling.clustered:
        hop, fetch = rates.cluster_hop if tiling.blocks > 1 else rates.block_hop, 0.0
        travel = rates.cluster_kilobyte * kilobytes * (1 - 1 / tiling.blocks)
    else:
        hop = rates.chip_hop + rates.chip_hop_block * tiling.blocks + rates.mail_hop * (tiling.slices > 1)
        pollers = 1 if tiling.staged else tiling.row_warps
        hop += rates.polled_chunk * tiling.loads + rates.polling_row * (pollers - 1)
        hop += rates.paired_hop * (tiling.tiles_per_mma > 1)
        travel = rates.chip_kilobyte * kilobytes * pollers
        in_flight = tiling.early if tiling.together == 1 else tiling.together
        fetch = rates.round_trip / in_flight if in_flight else rates.round_trip + product
    issue = (rates.staged_issue if tiling.staged else rates.product_issue) * product
    issue += rates.cell_issue * cell * min(1, tiling.units / 32)
    team = (cell + rates.chip_turn * (not tiling.clustered)) / min(tiling.teams, schedule.tiles)
    busiest = _slowest(issue, team, travel, fetch, product * tiling.staged)
    alone = hop + tiling.together * (travel + product) + rates.cell_on_path * cell
    loop = _slowest(alone + rates.queue * (schedule.tiles - tiling.together) * busiest, schedule.tiles * busiest) / 1e3
    memory = work.demands.moved_bytes * work.hidden * problem.batch * problem.directions * work.layers / _MEMORY_BYTES
    return _slowest(loop * _waves(problem, schedule, gpu), memory)


def estimate(problem: Problem, schedule: Schedule, gpu: Gpu) -> float:
    """With the kernel's start, and less the products that a wavefront takes over from cuBLAS."""
    launches = 7 if schedule.tiling.clustered else 12  # the wide path's channels are zeroed first
    start = _waves(problem, schedule, gpu) * (launches + schedule.tiling.fragment_bytes / 3e4)
    step, fed = step_time(problem, schedule, gpu), problem.layers - 1
    flops = 2 * problem.batch * problem.cell.gates * problem.hidden_size**2
    spared = fed * (4 / _USUAL_STEPS + flops * problem.dtype.itemsize / 2 / _PRODUCT_FLOPS)
    return step + (start + 2 * fed * step) / _USUAL_STEPS - spared


def of_folding(problem: Problem) -> float:
    """The products that a folded projection has outside the time loop: of the matrices, and for every row."""
    hidden, size, rows = problem.hidden_size, problem.proj_size, problem.cell.gates * problem.hidden_size
    once, each = rows * size * hidden, size * hidden
    if problem.training:
        once, each = 2 * once, 5 * each + rows * size
    flops = 2 * problem.directions * (once / _USUAL_STEPS + problem.batch * each)
    return flops * problem.dtype.itemsize / 2 * (1 if problem.tf32 else 6) / _PRODUCT_FLOPS
