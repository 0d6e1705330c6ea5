"""What a schedule is expected to cost, in microseconds a step."""

from seqfuse.core.contract import Problem, ceil_div
from seqfuse.core.device import Gpu
from seqfuse.cuda.launch import Schedule


def estimate(problem: Problem, schedule: Schedule, gpu: Gpu) -> float:
    t, work = schedule.tiling, schedule.tiling.work
    warps = t.product_threads / 128
    product = max(t.fragments * warps * 6.5, (t.fragments - t.held) * t.product_threads / 8) + 100
    product += t.depth_warps * t.rows / 4 + (t.chunks * warps * 25 if work.scaled and work.backward else 0)
    cell = (250 + 100 * work.backward + 8 * t.depth_warps * work.received) * max(1, t.units / 48)
    volume = t.packets // t.slices * schedule.width * 16
    travel = volume / 11 * (t.blocks - 1) / t.blocks if t.clustered else volume * t.row_warps / 24
    hop = (300 if t.blocks > 1 else 80) if t.clustered else 1200 * min(t.slices, 2)
    cycles = max(hop + travel + product + cell, schedule.tiles * max(product, travel, 1.3 * cell / t.teams, t.units * 8))
    waves = problem.directions // schedule.at_once if work.layers == 1 else 1
    if t.clustered:
        resident = next((n for size, n in gpu.clusters if size >= t.blocks), gpu.multiprocessors)
        waves = ceil_div(schedule.groups * schedule.at_once, resident)
    return waves * cycles / 1800
