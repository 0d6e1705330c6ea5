"""Running a graph on torch's operators, with torch's autograd."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.backends.common import operations
from seqfuse.backends.contracts.scan import Run
from seqfuse.ir.calls import flat_results
from seqfuse.ir.values import Value, number_in, schedule

# One invocation gives all values with the same `call` and `args`. A kernel's `call.on(device)` is its function.
_SEVERAL = ("torch", "scan", "kernel")


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    reads: list[int]
    writes: int | list[tuple[int, int]]  # the result's place, or for several: each one's index and place
    frees: list[int]
    takes_steps: bool


def _affine(x: Value, readers: Mapping[Value, int], timed: Collection[Value]) -> tuple[Value, ...] | None:
    """The operands, if `x` adds a bias to a product that nothing else reads."""
    for product, bias in (x.args, x.args[::-1]) if x.op == "add" and x.is_differentiable else ():
        if product.op == "product" and readers[product] == 1 and product.shape == x.shape:
            a, b = product.args
            if len(b.shape) == 2 and bias.shape == x.shape[-1:] and b not in timed and bias not in timed:
                return a, b, bias
    return None


class Evaluator:
    """`evaluator(steps, tensors)` gives the tensors of `results` from those of `arguments`.

    A tensor whose value is `timed` has the steps as a further first axis. `runs` gives a `scan`'s function and what
    that reads, `multiply` computes the products over all steps, and `round_images` rounds the operands of a filter's
    gradient.
    """

    def __init__(
        self,
        arguments: Sequence[Value],
        results: Sequence[Value],
        device: torch.device,
        timed: Collection[Value] = (),
        runs: Callable[[Value], tuple[Sequence[Value], Run]] | None = None,
        multiply: operations.Multiply = operations.multiply,
        round_images: operations.Round = operations.to_tf32,
    ) -> None:
        given = set(arguments)
        order = schedule(results, given.__contains__)
        readers = Counter([arg for x in order if x not in given for arg in x.args] + list(results))
        self._device, self._timed, self._runs = device, timed, runs
        self._multiply, self._round_images = multiply, round_images
        self._started = {arg for x in order if x.op == "scan" for arg in x.args}  # a cycle reads these densely
        steps: dict[Any, Any] = {}  # what `_operation` gives, and the values that it makes
        needed = set(results)
        for x in reversed(order):  # so that an operation which its reader takes over is left out
            if x in needed and x not in given:
                key = (x.call, x.args) if x.op in _SEVERAL else x
                # Moved to the end, so that an invocation with several results runs before the first of them.
                steps[key] = steps.pop(key, None) or (*self._operation(x, readers, given), [])
                steps[key][3].append(x)
                needed.update(steps[key][0])
        places = {x: place for place, x in enumerate(arguments)}
        fresh = [x for x in order if x in needed and x not in given]
        places |= {x: place for place, x in enumerate(fresh, len(arguments))}
        self._blank, self._results = [None] * len(fresh), [places[x] for x in results]
        self._timed_places = [place for x, place in places.items() if x in timed]
        self._instructions, alive = list[_Instruction](), set(results)
        for args, function, takes_steps, made in steps.values():
            frees = [places[arg] for arg in dict.fromkeys(args) if arg not in alive]
            alive.update(args)
            several = made[0].op in _SEVERAL
            writes = [(x.index, places[x]) for x in made] if several else places[made[0]]
            if made[0].op == "scan" and made[0].call.until:
                writes.append((-1, -1))  # type: ignore[union-attr]
            self._instructions.append(_Instruction(function, [places[arg] for arg in args], writes, frees, takes_steps))
        self._instructions.reverse()

    def _operation(
        self, x: Value, readers: Mapping[Value, int], given: set[Value]
    ) -> tuple[Sequence[Value], Any, bool]:
        """What it reads, its function, and whether that takes the number of steps first."""
        timed, device, multiply = self._timed, self._device, self._multiply
        if x.op == "scan":
            reads, run = self._runs(x)  # type: ignore[misc]
            return reads, lambda steps, *tensors: run(steps, tensors), True
        if x.op == "expand" and x in self._started and (number := number_in(x)) is not None:
            return [], lambda: torch.full(x.shape, number, dtype=x.dtype, device=device), False
        if x.op == "kernel":
            return x.args, x.call.on(device), False
        if x.op == "total":
            (term,) = x.args
            if term.op in ("product", "torch") and term in timed and term not in given:
                has_steps = [arg in timed for arg in term.args]
                summed = operations.summed_over_steps(term, has_steps, device, multiply, self._round_images)
                return term.args, summed, True
            return x.args, (lambda _, y: y.sum(0)) if term in timed else (lambda steps, y: y * steps), True
        if x.op == "sum" and x.args[0].op == "total" and readers[x.args[0]] == 1:
            (term,), axes = x.args[0].args, (0, *(axis + 1 for axis in x.axes))
            if term in timed and term.op not in ("product", "torch"):
                return [term], lambda y: y.sum(axes).view(x.shape), False
        if given.isdisjoint(y for y in x.args if y.op == "product") and (operands := _affine(x, readers, timed)):
            return operands, multiply, False
        if x in timed:
            return x.args, operations.of_all_steps(x, [arg in timed for arg in x.args], device, multiply), True
        return x.args, operations.of_one_step(x, device), False

    def __call__(self, steps: int, tensors: Sequence[Any]) -> list[Any]:
        """A cycle with `until` shortens what follows it, and adds one result: the step that ended it, or 0."""
        return self.consume(steps, list(tensors))

    def consume(self, steps: int, held: list[Any]) -> list[Any]:
        """As a call, but it works in the caller's list: a tensor that only this holds is freed after its last use."""
        held += *self._blank, None
        for function, reads, writes, frees, takes_steps in self._instructions:
            operands = [held[place] for place in reads]
            for place in frees:
                held[place] = None
            made = function(steps, *operands) if takes_steps else function(*operands)
            if type(writes) is int:
                held[writes] = made
            elif type(made) is Tensor:
                held[writes[0][1]] = made  # type: ignore[index]
            else:
                made = flat_results(made)
                for index, place in writes:  # type: ignore[union-attr]
                    held[place] = made[index]
                if place == -1:
                    held[-1] = int(held[-1])
                    steps = held[-1] or steps
                    for place in self._timed_places:
                        held[place] = None if held[place] is None else held[place][:steps]
        results = [held[place] for place in self._results]
        return results if held[-1] is None else [*results, held[-1]]
