"""The backward pass of a cycle: another cycle, in the other direction, and sums over all steps behind it."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from seqfuse.ir import derivative, values
from seqfuse.ir.calls import is_call
from seqfuse.ir.cycle import Cycle, cycle_of
from seqfuse.ir.primitives import is_pointwise
from seqfuse.ir.stages import enclose, is_cheap, timed
from seqfuse.ir.values import VIEWS, Value, argument, elementwise, make, schedule

_UPSTREAM = ("grad carry", "grad output")
_MANY_ROWS = 64
_LARGEST_PEELED = 4  # times the largest carry: a sum of more terms stays in the loop


class Backward(NamedTuple):
    """A graph as in `stages`. Its arguments, in the order of their `index`:

    - "initial": the gradients of the final carries;
    - "step": the cycle's inputs, the tape, and the gradients of its outputs;
    - "constant": the cycle's constants.
    """

    initial: tuple[Value | None, ...]  # the gradients, None where nothing arrives
    inputs: tuple[Value | None, ...]
    constants: tuple[Value | None, ...]


def _is_contraction(x: Value) -> bool:
    """Whether the sum over steps is the same operation on more rows."""
    return (
        x.op == "product"
        or (is_call(x, "convolution_backward") and x.index == 1)
        or is_call(x, "embedding_dense_backward")
    )


def _grows(x: Value) -> bool:
    """A table's gradient is mostly zeros, and too large to keep for each step."""
    is_small = (y.size < x.size or values.number_in(y) is not None for y in x.args)
    return x.op == "torch" and not is_pointwise(x) and all(is_small)


def _passes_sums(x: Value) -> bool:
    return x.op in (*VIEWS, "add", "sum", "cat") or (x.op == "cast" and x.args[0].is_differentiable)


def _gains_by_parts(x: Value) -> bool:
    """Whether summing its terms over the steps one by one takes work out of the loop, and does not just store more."""
    terms = schedule([x], lambda y: not _passes_sums(y))
    return any(y.op in ("sum", "expand") or _is_contraction(y) or _grows(y) for y in terms)


def _shrinks(x: Value) -> bool:
    """Whether it sums many rows of one step to little. A CPU does that best while they are in its cache."""
    if x.op == "product":
        return x.args[0].shape[-1] >= _MANY_ROWS and 4 * x.size <= sum(arg.size for arg in x.args)
    if is_call(x, "convolution_backward"):
        return x.index == 1 and x.args[0].size >= _MANY_ROWS * x.shape[0]
    return x.op == "sum" and 16 * x.size <= x.args[0].size


def _total(
    x: Value, per_step: Callable[[Value], Value], summed: Callable[[Value], Value], on_cpu: bool = False
) -> Value:
    """The sum of `x` over the steps, with as little as can be left inside the loop. `summed` gives that of a term."""

    def operand(y: Value) -> Value:
        # A step's input is at hand for all steps, so images that are joined with one are joined again, and not kept.
        joins_input = y.op == "cat" and x.op == "torch" and any(part.group == "step" for part in y.args)
        if y.op in VIEWS or joins_input:
            return values.with_args(y, list(map(operand, y.args)))
        return y if y.op == "const" else per_step(y)

    if values.number_in(x) == 0:
        return x
    if x.op == "permute" and x.args[0].op == "product" and x.axes == (1, 0):  # so that a weight's gradient is dense
        x = values.product(*map(values.transpose, x.args[0].args[::-1]))
    if on_cpu and _shrinks(x):
        return summed(x)
    if _passes_sums(x) and (x.op not in ("add", "cat") or _gains_by_parts(x)):
        return values.with_args(x, [_total(arg, per_step, summed, on_cpu) for arg in x.args])
    if _is_contraction(x):
        return make("total", [values.with_args(x, list(map(operand, x.args)))], x.shape, x.dtype)
    return summed(x)


def _is_norm(x: Value) -> bool:
    return is_call(x, "native_layer_norm") and x.index == 0


def _renormed(x: Value, args: Sequence[Value], mean: Value, scale: Value) -> Value:
    """A layer norm's result from its mean and scale, so that the tape need not hold it."""
    named = x.call.named(args)
    normed = elementwise("mul", elementwise("sub", named["input"], mean), scale)
    normed = elementwise("mul", normed, named["weight"]) if named["weight"] else normed
    return values.add(normed, named["bias"]) if named["bias"] else normed


class Adjoint:
    """`wanted` says for each carry, input and constant whether it requires a gradient.

    `forward` is the cycle with further outputs, the tape. `differentiable` says which of the original's final carries
    and outputs have gradients.
    """

    def __init__(self, cycle: Cycle, wanted: Sequence[bool], device: torch.device, on_cpu: bool) -> None:
        self._cycle, self._device, self._on_cpu = cycle, device, on_cpu
        arguments = (*cycle.carries, *cycle.inputs, *cycle.constants)
        sources = dict.fromkeys(x for x, want in zip(arguments, wanted) if want)
        while True:
            live = derivative.active(cycle.values, sources)
            fed = [carry for carry, x in zip(cycle.carries, cycle.next) if x in live and carry not in sources]
            if not fed:
                break
            sources.update(dict.fromkeys(fed))
        self._sources = sources
        self.differentiable = tuple(x in live for x in (*cycle.next, *cycle.outputs))
        self._tape = self._choose_tape(self._gradients(self.differentiable))
        plain = cycle.rewritten(derivative.plain)
        outputs = (*plain.outputs, *self._tape)
        self.forward = cycle_of(
            cycle.carries, cycle.inputs, cycle.constants, plain.next, outputs, plain.until, cycle.reverse
        )

    def _gradients(self, given: Sequence[bool]) -> dict[Value, Value]:
        """Of one step. A carry has an upstream gradient if its final value has, or if a later step sends one."""
        cycle, count = self._cycle, len(self._cycle.carries)
        outputs = [
            (x, argument("grad output", k, x.shape, x.dtype)) for k, x in enumerate(cycle.outputs) if given[count + k]
        ]
        flowing = {x for x in cycle.carries if given[x.index]}
        while True:
            seeds = [
                (x, argument("grad carry", c.index, x.shape, x.dtype))
                for c, x in zip(cycle.carries, cycle.next)
                if c in flowing
            ]
            reached = set(derivative.reached([x for x, _ in seeds + outputs])).intersection(
                cycle.carries, self._sources
            )
            if reached <= flowing:
                return dict(derivative.gradients(seeds + outputs, self._sources, self._device))
            flowing |= reached

    def _choose_tape(self, found: dict[Value, Value]) -> list[Value]:
        """What sums over steps read, and the carries and costly results that a backward step starts from."""
        read: list[Value] = []

        def note(x: Value) -> Value:
            read.append(x)
            return x

        for source, grad in found.items():
            _total(grad, note, note) if source.group == "constant" else note(grad)
        order = schedule(read)
        late, changing = values.dependents(order, lambda x: x.group in _UPSTREAM), timed(order)
        tape = dict.fromkeys(x for x in read if x in changing and x not in late and x.group != "step")

        def is_kept(x: Value) -> bool:
            costly = not is_cheap(x) and not _is_norm(x)
            return x in tape or (x in changing and x not in late and (costly or x.group == "carry"))

        needed = schedule(read, is_kept)
        norms = [x for x in needed if _is_norm(x) and x in changing and x not in late and x not in tape]
        tape.update(dict.fromkeys(moment for x in norms for moment in derivative.moments(x)))
        tape.update(dict.fromkeys(filter(is_kept, needed)))
        # A product that is only ever added to something is kept with that added.
        readers = Counter([arg for x in needed if x not in tape for arg in x.args] + read)
        stands_for = {x: x for x in tape if x.op == "product" and readers[x] == 1}
        for x in needed:
            origins = [stands_for[arg] for arg in x.args if stands_for.get(arg) in tape and arg.size == x.size]
            if origins and x not in tape and x not in late and x.op in ("add", "reshape", "permute"):
                if x.op == "add":
                    tape = {y: None for y in (*tape, x) if y not in origins}
                if readers[x] == 1:
                    stands_for[x] = x if x.op == "add" else origins[0]
        # A sum over steps may read as one value what the gradient reads in parts.
        return [
            *tape,
            *(x for x in schedule(found.values(), tape.__contains__) if x.group == "carry" and x not in tape),
        ]

    def backward(self, given: Sequence[bool], accumulates: bool) -> Backward:
        """`given` says which of the final carries and outputs have a gradient.

        If it `accumulates`, terms of a vector's gradient add up in further carries, unless they leave the loop anyway.
        """
        cycle, found = self._cycle, self._gradients(given)
        per_step = [
            *cycle.inputs,
            *self._tape,
            *(argument("grad output", k, x.shape, x.dtype) for k, x in enumerate(cycle.outputs)),
        ]
        known = {x: argument("step", index, x.shape, x.dtype) for index, x in enumerate(per_step)}
        grads = dict(zip(found, self._from_tape(list(found.values()), known)))

        upstream = [argument("grad carry", x.index, x.shape, x.dtype) for x in cycle.carries]
        used = set(schedule(grads.values()))
        flowing = [x for x in cycle.carries if x in grads or upstream[x.index] in used]
        carries = [upstream[x.index] for x in flowing]
        initial = [argument("initial", x.index, x.shape, x.dtype) for x in flowing]
        following = [grads.get(x) or values.zeros_like(x) for x in flowing]
        emitted: dict[Value, Value] = {}

        def emit(x: Value) -> Value:
            if x.op == "reshape":
                return values.reshape(emit(x.args[0]), x.shape)
            if (x.op == "input" and x.group != "grad carry") or not timed(schedule([x])):
                return x
            return emitted.setdefault(x, argument("emitted", len(emitted), x.shape, x.dtype))

        @functools.cache
        def summed(x: Value) -> Value:
            is_at_hand = x in emitted or (x.op == "input" and x.group != "grad carry")
            if not (_grows(x) or (self._on_cpu and _shrinks(x)) or (accumulates and not is_at_hand)):
                return make("total", [emit(x)], x.shape, x.dtype)
            dtype = torch.promote_types(x.dtype, torch.float32)
            carries.append(argument("accumulator", len(carries), x.shape, dtype))
            initial.append(values.full(x.shape, 0, dtype))
            following.append(values.add(carries[-1], values.cast(x, dtype)))
            return values.cast(carries[-1], x.dtype)

        needed, largest = set(schedule(following)), _LARGEST_PEELED * max((x.size for x in cycle.carries), default=0)

        def peeled(grad: Value) -> Value:
            """Sums that undo broadcasting run behind the loop: within it they would tie units or sequences together."""
            order, behind = schedule([grad], needed.__contains__), set[Value]()
            for x in (x for x in order if x not in needed):
                passes = (x.op in VIEWS or is_pointwise(x)) and not behind.isdisjoint(x.args)
                if passes or (x.op == "sum" and x.args[0].size <= largest):
                    behind.add(x)
            edge = [x for x in schedule([grad], lambda x: x not in behind) if x not in behind]
            return values.substitute([grad], {x: emit(x) for x in edge})[0]

        outer = {x: peeled(grads[x]) for x in cycle.inputs if x in grads}
        for x in filter(grads.__contains__, cycle.constants):  # the operands of products come first
            _total(grads[x], emit, lambda term: term, self._on_cpu)
        outer |= {x: _total(grads[x], emit, summed, self._on_cpu) for x in cycle.constants if x in grads}
        outer |= {x: upstream[x.index] for x in flowing if x in grads}
        inside = {x for x in timed(schedule([*following, *emitted])) if x.op != "input"}
        scan = enclose(carries, initial, following, list(emitted), inside, reverse=not cycle.reverse)
        replacements = dict(zip([*carries, *emitted.values()], scan.final + scan.outputs))
        results = dict(zip(outer, values.substitute(list(outer.values()), replacements)))
        return Backward(*(tuple(map(results.get, group)) for group in (cycle.carries, cycle.inputs, cycle.constants)))

    @staticmethod
    def _from_tape(grads: Sequence[Value], known: dict[Value, Value]) -> list[Value]:
        new = dict(known)
        for x in schedule(grads, known.__contains__):
            if x in new:
                continue
            args, moments = [new[arg] for arg in x.args], derivative.moments(x) if _is_norm(x) else []
            if moments and all(moment in known for moment in moments):
                new[x] = _renormed(x, args, *(known[moment] for moment in moments))
            else:
                new[x] = values.with_args(x, args)
        return [new[x] for x in grads]
