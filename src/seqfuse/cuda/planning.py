"""What the two planners share: the tilings worth trying, and the choice among them."""

from collections.abc import Callable, Iterable, Iterator

from seqfuse.core.contract import Declined, Problem, ceil_div
from seqfuse.core.device import Gpu
from seqfuse.cuda import cost
from seqfuse.cuda.launch import Launcher, Schedule
from seqfuse.cuda.tiling import Tiling, Work

Candidates = Callable[[Problem, Work, Gpu], Iterable[Schedule]]

_WARPS = ((1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2), (8, 1))  # across the rows, and across the inner axis
_TILE_CAPACITIES = (1, 2, 4, 6, 8, 12, 16)  # batches share these few kernels


def schedules(
    problem: Problem, work: Work, gpu: Gpu, clustered: bool, units: int, slices: int, groups: int, at_once: int
) -> Iterator[Schedule]:
    """The ways to run the batch in up to this many groups, on blocks of this many units."""
    tiles = ceil_div(problem.batch, 8 * groups)
    width = ceil_div(problem.batch, tiles * groups)
    capacity = next((size for size in _TILE_CAPACITIES if size >= tiles), None)
    if capacity is None:
        return
    for row_warps, depth_warps in _WARPS:
        for teams in (count for count in (1, 2, 4) if count <= capacity):
            tiling = Tiling(work, clustered, units, row_warps, depth_warps, teams, capacity, slices)
            if row_warps > 2 and not clustered and tiling.chunks > 2:  # each row of warps reads all packets from L2
                continue
            if fitted := tiling.fitted(gpu):
                yield Schedule(fitted, ceil_div(problem.batch, tiles * width), tiles, width, at_once)


def _cheapest(problem: Problem, gpu: Gpu, candidates: Candidates, backward: bool, objection: str) -> Schedule:
    found = candidates(problem, Work.of(problem, backward), gpu)
    priced = (schedule._replace(cost=cost.estimate(problem, schedule, gpu)) for schedule in found)
    best = min(priced, key=lambda schedule: schedule.cost, default=None)
    if best is None:
        raise Declined(objection)
    return best


def choose(problem: Problem, gpu: Gpu, candidates: Candidates, objection: str) -> Launcher:
    """The cheapest candidate for each pass. `objection` is the reason to give if there is none."""
    if gpu.capability < (8, 0):
        raise Declined("it needs compute capability 8.0")
    if problem.proj_size or problem.cell.late:
        raise Declined("it does one product a step, and this layer has two")
    if not problem.tf32:
        raise Declined("TF32 is off, and it rounds the operands of its products")
    forward = _cheapest(problem, gpu, candidates, False, objection)
    return Launcher(problem, forward, _cheapest(problem, gpu, candidates, True, objection) if problem.training else None)
