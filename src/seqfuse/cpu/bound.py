"""A forward pass whose jobs are written once, for weights that never change.

A node in the middle of a model finds the caches cold, and there the Python of an ordinary launch takes as long as a
dozen steps. A bound launch only fills in the number of steps and a few addresses.
"""

from collections.abc import Sequence
from typing import Any

import torch

from seqfuse.core.contract import Layer, Weights
from seqfuse.cpu import forward, packing, pool, product
from seqfuse.cpu.language import compiled
from seqfuse.cpu.layer import CpuPlan
from seqfuse.cpu.pool import address
from seqfuse.cpu.schedule import schedule
from seqfuse.cpu.sweep import padded


class _Argument(int):
    """A word that is this offset plus one of a call's arguments."""

    which: int

    @staticmethod
    def of(which: int, offset: int = 0) -> "_Argument":
        word = _Argument(offset)
        word.which = which
        return word


class Bound:
    """Inference without lengths, tuned for about `steps` steps. It owns its scratch, so threads must not share it."""

    def __init__(self, plan: CpuPlan, weights: tuple[Weights, ...], steps: int, threads: int) -> None:
        problem, cpu, states = plan.problem, plan.cpu, plan.problem.cell.states
        input = torch.empty((steps, problem.batch, problem.input_size), dtype=problem.dtype, device="meta")
        layer = Layer(input, weights, None, None, None, None, None, None, None, ())
        self._way = way = schedule(problem, cpu, steps, threads)
        packed, alive = packing.pack(plan._matrices(layer), cpu, way.threads, way.readers)
        words: list[Any] = []
        for direction, _, sweep in plan._sweeps(forward, layer, way, compiled(product.tiled, cpu), packed, alive):
            own, row = weights[direction], direction * problem.batch * problem.state_dtype.itemsize
            ends = [_Argument.of(3 + k, row * size) for k, size in enumerate(problem.state_sizes * 2)]
            job = forward.Job(
                sweep._replace(steps=_Argument.of(0), input=_Argument.of(1)),
                *(padded(problem.hidden_size), 4, address(own.bias_ih), address(own.bias_hh)),
                _Argument.of(2, direction * sweep.h_size * problem.dtype.itemsize),
                *(tuple(ends[:states]), tuple(ends[states:]), tuple(map(address, own.vectors))),
            )
            words += pool.words(job)
        self._words, self._alive, self._jobs = words, (weights, alive), problem.directions * way.shares
        self._holes = [(place, word.which, int(word)) for place, word in enumerate(words) if type(word) is _Argument]
        self._kernel = compiled(forward.kernel, cpu, form=plan._form)

    def __call__(self, steps: int, addresses: Sequence[int]) -> None:
        """The addresses of the input, the output, each initial state and each final one."""
        arguments = (steps, *addresses)
        for place, which, offset in self._holes:
            self._words[place] = arguments[which] + offset
        pool.run_words(self._kernel, self._words, self._jobs, self._way.threads, self._way.crew)
