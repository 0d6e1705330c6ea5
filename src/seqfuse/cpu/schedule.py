"""How one call's work is divided: among threads by direction, sequence or unit, and in time into chunks."""

import functools
from typing import NamedTuple

from seqfuse.core.contract import Problem, ceil_div
from seqfuse.cpu.target import LINE, Target

# Rough costs in cycles. They only have to rank the ways of dividing.
_WAKING = 15_000  # starting and joining the threads
_BARRIER = 1_000
_CELL = 80  # the element-wise work on one vector of units
_LINE_FROM = {"own cache": 2.2, "shared cache": 3.6}  # one cache line of weights
_SHARED_LINE = 12  # one cache line that another thread has just written

_GROUP = 48  # more sequences would use the weights no better, and only push them out of the cache
_DIRECT_ROWS = 8  # up to here, packing would cost more than it saves


class Schedule(NamedTuple):
    threads: int
    crew: int  # threads that share a job, by units
    shares: int  # jobs for each direction, by sequences
    group: int
    chunk: int
    packs: bool
    cycles: float


def _step_cycles(problem: Problem, cpu: Target, crew: int, rows: int, backward: bool) -> float:
    """One step of one job."""
    h_size, units = problem.state_sizes[0], ceil_div(ceil_div(problem.hidden_size, LINE), crew) * LINE
    recurrent, input = (
        units * (problem.cell.gates * h_size + problem.proj_size),
        units * problem.cell.gates * problem.input_size,
    )
    loads = recurrent / LINE * _LINE_FROM["own cache" if 4 * recurrent <= 0.8 * cpu.cache else "shared cache"]
    # Loads and arithmetic overlap, but not perfectly.
    arithmetic = rows * recurrent / cpu.lanes
    cycles = max(loads, arithmetic) + 0.2 * min(loads, arithmetic) + rows * (input + _CELL * units) / cpu.lanes
    if crew > 1:
        shared = problem.cell.gates * problem.hidden_size if backward else h_size
        cycles += _BARRIER + _SHARED_LINE * rows * (shared + problem.input_size) / LINE * (crew - 1) / crew
    return cycles + (rows * (recurrent + input) / cpu.lanes if backward else 0)


def _divide(problem: Problem, cpu: Target, steps: int, threads: int, crew: int, backward: bool) -> Schedule:
    crews, directions = threads // crew, problem.directions
    shares = min(problem.batch, crews // directions if crews % directions == 0 else crews)
    jobs, sequences = directions * shares, ceil_div(problem.batch, shares)
    groups = ceil_div(sequences, _GROUP)
    group = ceil_div(sequences, groups)
    cycles = ceil_div(jobs, crews) * groups * steps * _step_cycles(problem, cpu, crew, group, backward)
    weights = problem.cell.gates * problem.hidden_size * (problem.input_size + problem.state_sizes[0])
    if backward and shares > 1:  # each job has gradients of its own, to clear and to add up
        cycles += jobs * weights / threads
    threads = min(crews, jobs) * crew
    wanted = 192 if backward or 4 * weights > crew * cpu.cache // 2 else 48
    chunk = min(max(wanted // group, 1), steps) * group
    packs = backward or steps * problem.batch > _DIRECT_ROWS
    return Schedule(threads, crew, shares, group, chunk, packs, cycles + _WAKING * (threads > 1))


@functools.lru_cache(4096)
def schedule(problem: Problem, cpu: Target, steps: int, threads: int, backward: bool = False) -> Schedule:
    """The fastest way on up to this many threads."""
    teams = {threads} | {1 << power for power in range(threads.bit_length())}
    ways = [(team, crew) for team in sorted(teams) for crew in range(1, team + 1) if team % crew == 0]
    return min((_divide(problem, cpu, steps, *way, backward) for way in ways), key=lambda way: way.cycles)
