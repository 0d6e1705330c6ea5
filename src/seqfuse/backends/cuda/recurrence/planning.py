"""What the two planners share: the tilings worth trying, and the choice among them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from seqfuse.backends.contracts.recurrence import Declined, Plan, Problem
from seqfuse.backends.cuda.recurrence import cost, large_states, projection
from seqfuse.backends.cuda.recurrence.launch import OnChipPlan
from seqfuse.backends.cuda.recurrence.tiling import STAGED_TILES, Schedule, Tiling, Work, deal
from seqfuse.runtime.device import Gpu

Candidates = Callable[[Problem, Work, Gpu], Iterable[Schedule]]

_WARPS = ((1, 4), (2, 2), (4, 1), (1, 8), (2, 4), (4, 2), (8, 1))  # across the rows, and across the inner axis
_TILE_CAPACITIES = (1, 2, 4, 6, 8, 12, 16)  # batches share these few kernels
_LEAST_STAGED_HIDDEN = 256


def _polls_well(tiling: Tiling) -> bool:
    """Not if many warps poll the same packets, nor if four warps poll many of a lone tile's: eight are faster."""
    few_warps = tiling.row_warps * tiling.depth_warps == 4
    return tiling.row_warps <= 2 and not (few_warps and tiling.tiles == 1 and tiling.loads > 4)


def _tilings(plain: Tiling, together: int, gpu: Gpu) -> Iterator[Tiling]:
    """Those that multiply so many tiles `together`."""
    if together == STAGED_TILES:
        # Warpgroups gain nothing on less work, nor backward, where they leave registers for only one team.
        much_work = plain.tiles >= 8 and plain.work.hidden >= _LEAST_STAGED_HIDDEN
        if much_work and gpu.capability == (9, 0) and not (plain.clustered or plain.work.backward):
            yield replace(plain, row_warps=8, depth_warps=1, teams=2, staged=True)
        return
    # With few tiles, packets that were asked for early would not have been written yet.
    early_turns = (
        (0,) if plain.clustered or plain.tiles == 1 or together > 1 else (0, 1) if plain.tiles < 6 else (0, 1, 2)
    )
    for (rows, parts), teams, early in itertools.product(_WARPS, (1, 2, 4), early_turns):
        if together <= teams <= plain.tiles:
            way = replace(plain, row_warps=rows, depth_warps=parts, teams=teams, early=early, tiles_per_mma=together)
            if plain.clustered or _polls_well(way):
                yield way


@functools.lru_cache(8192)
def _fitting(plain: Tiling, together: int, gpu: Gpu) -> list[Tiling]:
    return [fitted for tiling in _tilings(plain, together, gpu) if (fitted := tiling.fitted(gpu))]


def schedules(
    problem: Problem, work: Work, gpu: Gpu, clustered: bool, units: int, slices: int, groups: int, at_once: int
) -> Iterator[Schedule]:
    """The ways to run the batch in up to this many groups, on blocks of this many units."""
    for together in (1, 2, STAGED_TILES) if work.parts == 1 else (1,):
        used, tiles, width = deal(problem.batch, groups, together)
        capacity = next((size for size in _TILE_CAPACITIES if size >= tiles), None)
        if capacity is None or (together > 1 and problem.batch <= 8 * groups):
            return
        for tiling in _fitting(Tiling(work, clustered, units, tiles=capacity, slices=slices), together, gpu):
            yield Schedule(tiling, groups, used, tiles, width, at_once)


@functools.lru_cache(1024)
def _cheapest(problem: Problem, gpu: Gpu, candidates: Candidates, work: Work) -> tuple[float, Schedule] | None:
    priced = ((cost.estimate(problem, way, gpu), way) for way in candidates(problem, work, gpu))
    return min(priced, key=lambda pair: pair[0], default=None)


def check(problem: Problem, gpu: Gpu) -> None:
    """Declines what no tiling serves."""
    if gpu.capability < (least := (8, 0) if problem.dtype == torch.bfloat16 else (7, 5)):
        raise Declined("it needs compute capability {}.{} in {}".format(*least, problem.dtype))
    if problem.cell.late:
        raise Declined("it does one product a step, and this layer has two")


def _plain(problem: Problem, gpu: Gpu, candidates: Candidates, objection: str) -> OnChipPlan:
    def cheapest(work: Work) -> tuple[float, Schedule] | None:
        return _cheapest(problem._replace(input_size=0, initial=False), gpu, candidates, work)  # once for all layers

    passes, total = [], 0.0
    for backward in (False, True)[: 1 + problem.training]:
        if (found := cheapest(Work.of(problem, backward))) is None:
            raise Declined(objection)
        total += found[0]
        passes.append(found[1])
    # Where operands of two parts do not fit, no other path would leave a large state unrounded either.
    unrounded = cheapest(Work.of(problem, False)._replace(parts=2)) if large_states.matter(problem) else None
    return OnChipPlan(problem, tuple(passes), total, unrounded and unrounded[1])


def choose(problem: Problem, gpu: Gpu, candidates: Candidates, objection: str) -> Plan:
    """The cheapest candidate for each pass. `objection` is the reason to give if there is none."""
    check(problem, gpu)
    if not problem.proj_size:
        return _plain(problem, gpu, candidates, objection)
    plain = _plain(projection.folded(problem), gpu, candidates, objection)
    return projection.FoldedPlan(problem, plain, plain.cost + cost.of_folding(problem))
