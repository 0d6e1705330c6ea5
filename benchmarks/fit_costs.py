"""Fits the rates of `seqfuse.backends.cuda.recurrence.cost` to the GPU at hand, and prints them.

For each shape it times the bare time loop of several schedules: those that the present rates expect to be fastest, and
some drawn at random. Two lengths of sequence tell the time of a step from that of the kernel's start.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from seqfuse import cells
from seqfuse.backends.contracts.recurrence import Problem
from seqfuse.backends.cuda.recurrence import cluster, cost, wide
from seqfuse.backends.cuda.recurrence.launch import OnChipPlan
from seqfuse.backends.cuda.recurrence.tiling import Schedule, Work
from seqfuse.ops.recurrence import passes
from seqfuse.ops.recurrence.call import Call
from seqfuse.ops.recurrence.programs import StackPrograms
from seqfuse.runtime import driver
from seqfuse.runtime.device import Gpu

DEVICE = torch.device("cuda", 0)
SHORT, LONG = 20, 180
DOUBT, LOSS_WEIGHT = 0.02, 8  # estimates within such a share of each other count as a toss-up
BACKWARDS = (True,)  # a long call in the other direction would be cut in two
# Hidden size, batch and layers.
SHAPES = [(32, 512, 1), (128, 32, 1), (128, 1024, 1), (256, 1, 1), (256, 128, 1), (512, 16, 1), (512, 256, 1)]
SHAPES += [(512, 512, 1), (768, 16, 1), (1024, 96, 1), (1536, 64, 1), (256, 32, 3), (512, 64, 4), (650, 20, 2)]


def ranked(problem: Problem, path, gpu: Gpu, backward: bool) -> list[Schedule]:
    found = set(path.candidates(problem, Work.of(problem, backward), gpu))
    return sorted(found, key=lambda schedule: cost.estimate(problem, schedule, gpu))


def samples(gpu: Gpu) -> Iterator[tuple[Problem, tuple[Schedule, ...]]]:
    """With a schedule for each pass. The last is the one to time."""
    draw, lstm = random.Random(0), cells.trace(cells.LSTM)
    precisions = (torch.float16, True), (torch.float32, True), (torch.float32, False)
    for (hidden, batch, layers), (dtype, tf32), backward in itertools.product(SHAPES, precisions, (False, True)):
        problem = Problem(lstm, 8, hidden, batch, dtype, dtype, BACKWARDS, layers, tf32=tf32, training=backward)
        for path in (cluster, wide) if layers == 1 else (wide,):
            before, own = ranked(problem, path, gpu, False)[:backward], ranked(problem, path, gpu, backward)
            for schedule in own[:6] + draw.sample(own[6:30], min(3, len(own[6:30]))) if len(before) == backward else ():
                yield problem, (*before, schedule)


def compiled(problem: Problem, schedules: tuple[Schedule, ...]) -> Callable[[int], None]:
    """A function that runs these schedules for so many steps."""
    hidden, rows = problem.hidden_size, problem.cell.gates * problem.hidden_size
    normal = functools.partial(torch.randn, dtype=problem.dtype, device=DEVICE)
    widths = [problem.layer(index).input_size for index in range(problem.layers) for _ in problem.reverse]
    shapes = [shape for width in widths for shape in ((rows, width), (rows, hidden), (rows,), (rows,))]
    whole = Call(normal(LONG, problem.batch, problem.input_size), [normal(s) * 0.6 / hidden**0.5 for s in shapes])
    programs = StackPrograms(problem, OnChipPlan(problem, schedules, 0.0), passes.signature_of(whole), lambda: iter(()))

    def run(steps: int) -> None:
        call = whole._replace(input=whole.input[:steps])
        sizes, tensors = passes.sizes_of(call), passes.tensors_of(call)
        made = programs.forward(sizes, tensors)
        if problem.training:
            grads, wanted = [made[0], *[None] * problem.cell.states], [True] + [False] * len(shapes)
            passes.backward(programs, sizes, tensors + made[programs.first_kept :], grads, wanted, last_use=True)

    run(SHORT)
    return run


def step_times(chosen: Sequence[tuple[Problem, tuple[Schedule, ...]]], runs: Sequence[Callable]) -> list[list[float]]:
    """In microseconds, for each pass of each run."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for run, steps in itertools.product(runs, (SHORT, LONG)):
            run(steps)
        torch.cuda.synchronize()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    loops = (event.duration_ns() / 1e3 for event in events if event.name() in ("cluster", "wide"))
    found = []
    for problem, schedules in chosen:
        launches = [problem.directions * problem.layers // schedule.at_once for schedule in schedules]
        short, long = ([sum(itertools.islice(loops, count)) for count in launches] for _ in range(2))
        found.append([(more - less) / (LONG - SHORT) for less, more in zip(short, long)])
    assert next(loops, None) is None
    return found


def fit(gpu: Gpu, measured: list[tuple[Problem, Schedule, float]]) -> tuple[cost.Rates, float]:
    """Gauss-Newton on logarithms, with a slight pull to the present rates. Also gives the typical relative error.

    The rates are there to choose, so the time that a wrong choice among a pass's schedules would lose counts too.
    """
    times, rivals = np.log([time for *_, time in measured]), defaultdict(list)
    for index, (problem, schedule, _) in enumerate(measured):
        rivals[problem, schedule.tiling.work].append(index)

    def errors(logs: np.ndarray) -> np.ndarray:
        rates = cost.Rates(*np.exp(logs))
        expected = np.log([cost.step_time(problem, schedule, gpu, rates) for problem, schedule, _ in measured])
        lost = [
            np.average(times[own] - times[own].min(), weights=np.exp((expected[own].min() - expected[own]) / DOUBT))
            for own in rivals.values()
        ]
        return np.r_[expected - times, np.sqrt(LOSS_WEIGHT * np.array(lost))]

    logs = present = np.log(cost.RATES)
    identity, pull, nudge = np.eye(len(logs)), 0.4, 1e-4
    for _ in range(30):
        now = errors(logs)
        slopes = np.stack([errors(logs + nudge * unit) - now for unit in identity], axis=1) / nudge
        change = np.linalg.lstsq(np.vstack([slopes, pull * identity]), -np.r_[now, pull * (logs - present)])[0]
        logs = logs + change / 2
    return cost.Rates(*np.exp(logs)), float(errors(logs)[: len(times)].std())


def main() -> None:
    gpu = driver.describe(DEVICE.index)
    chosen = list(samples(gpu))
    with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL
        runs = list(pool.map(lambda sample: compiled(*sample), chosen))
    measured = [(problem, ways[-1], times[-1]) for (problem, ways), times in zip(chosen, step_times(chosen, runs))]
    rates, error = fit(gpu, measured)
    print(f"{gpu.name}: {len(measured)} schedules, typical error {error:.0%}")
    for name, value in rates._asdict().items():
        print(f"    {name}: float = {value:.3g}")


if __name__ == "__main__":
    main()
