"""One cycle under autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.backends.common.evaluator import Evaluator
from seqfuse.backends.contracts.scan import Declined, Run
from seqfuse.backends.cpu import pages
from seqfuse.ir import derivative, stages, values
from seqfuse.ir.adjoint import Adjoint, Backward
from seqfuse.ir.cycle import Cycle
from seqfuse.ir.values import Value, argument
from seqfuse.ops import eager, fallback, passes
from seqfuse.ops.passes import Gradients
from seqfuse.ops.scan import paths, reference
from seqfuse.ops.scan.paths import Choice, Switches
from seqfuse.runtime import internals
from seqfuse.runtime.words import ceil_div

# A backward cycle's outputs wait for the sums over steps in chunks: of a quarter of the tape, or if that is more, of so
# many bytes on a CPU and on a GPU. A CPU gains nothing from chunks that are larger than a few times the sums.
_CHUNK_BYTES = 1 << 23, 48 << 20
_SUMS_WITHIN = 1.15  # how much slower they may make a backward step


def _fitting(cycle: Cycle, switches: Switches, strict: bool) -> Switches:
    """A path that is forced must serve a call's main cycle, and serves the others if it can."""
    try:
        paths.choose(cycle, switches)
    except Declined as objection:
        if strict:
            raise RuntimeError(f"the {switches.forced} path cannot serve this call: {objection}") from None
        return switches._replace(forced=None)
    return switches


def _cycles_of(graph: Backward) -> list[Cycle]:
    order = values.schedule(x for group in graph for x in group if x)
    return list(dict.fromkeys(x.call for x in order if x.op == "scan"))


class _Backward:
    """For one choice of the results that have a gradient. It takes the arguments of an `adjoint.Backward`."""

    def __init__(self, loop: "Loop", adjoint: Adjoint, given: Sequence[bool]) -> None:
        cycle, self._switches, self._strict = adjoint.forward, loop.switches, loop.is_main
        self._graph, self._reverse = self._better(adjoint, given), not cycle.reverse
        self._results = [x for group in self._graph for x in group if x]
        order = values.schedule(self._results)
        self._timed = stages.timed(order)
        self.cycles = _cycles_of(self._graph)
        tape = cycle.outputs[len(loop.cycle.outputs) :]
        groups = {
            "initial": cycle.carries,
            "step": (*cycle.inputs, *tape, *loop.cycle.outputs),
            "constant": cycle.constants,
        }
        self._arguments = [argument(name, k, x.shape, x.dtype) for name, xs in groups.items() for k, x in enumerate(xs)]
        self._carries, self.reads = cycle.carries, [x in order for x in self._arguments]
        returned = {values.root(x) for x in self._graph.inputs if x}
        summed = [x for x in order if x.op == "scan" and x in self._timed and x not in returned]
        self._passing_bytes, self._tape_bytes, self._sum_bytes = (
            sum(x.size * x.dtype.itemsize for x in xs if x) for xs in (summed, tape, self._graph.constants)
        )

    def _better(self, adjoint: Adjoint, given: Sequence[bool]) -> Backward:
        """Sums within the loop save memory and traffic, but their carries may cost a cycle its fastest path."""
        graphs = [adjoint.backward(given, accumulates) for accumulates in (True, False)]
        try:
            within, behind = ([paths.choose(own, self._switches) for own in _cycles_of(graph)] for graph in graphs)
        except Declined:
            return graphs[1]
        keeps_paths = [choice.path for choice in within] == [choice.path for choice in behind]
        costs = [sum(choice.plan.cost for choice in choices) for choices in (within, behind)]
        return graphs[0] if keeps_paths and costs[0] <= _SUMS_WITHIN * costs[1] else graphs[1]

    def switches(self, cycle: Cycle) -> Switches:
        return _fitting(cycle, self._switches, self._strict)

    def job(self, cycle: Cycle) -> tuple[Cycle, Switches, tuple[int, ...]]:
        """The arguments of `paths.runner`."""
        given = {y.index - len(cycle.carries) for y in map(values.root, self._results) if y.call is cycle}
        return cycle, self.switches(cycle), tuple(k for k in range(len(cycle.outputs)) if k not in given)

    @functools.cached_property
    def _evaluate(self) -> Evaluator:
        def runs(x: Value) -> tuple[Sequence[Value], Run]:
            return x.args, paths.runner(*self.job(x.call))

        def planned() -> Evaluator:
            results, multiply = paths.totals_for(switches, self._results, self._timed), paths.multiply_for(switches)
            return Evaluator(self._arguments, results, switches.device, self._timed, runs, multiply, paths.round_images)

        switches = self._switches
        return fallback.planned(planned, switches.device)

    def _run(self, steps: int, final: Gradients, per_step: list[Any], constants: Gradients) -> list[Any]:
        device = self._switches.device
        final = [
            torch.zeros(x.shape, dtype=x.dtype, device=device) if grad is None and read else grad
            for grad, x, read in zip(final, self._carries, self.reads)
        ]
        held = [*final, *per_step, *constants]
        per_step.clear()
        found = iter(self._evaluate.consume(steps, held))
        return [[x and next(found) for x in group] for group in self._graph]

    def __call__(self, steps: int, final: Gradients, per_step: list[Any], constants: Gradients) -> list[Any]:
        """The gradients of the carries, inputs and constants.

        It may empty `per_step`, so that the sums over steps get the room of the tape that only the cycle reads.
        """
        share, on_gpu = steps * self._tape_bytes // 4, not self._switches.on_cpu
        budget = max(_CHUNK_BYTES[on_gpu], share if on_gpu else min(share, 4 * self._sum_bytes))
        size = ceil_div(steps, max(ceil_div(steps * self._passing_bytes, budget), 1))
        if size == steps:
            return [grad for group in self._run(steps, final, per_step, constants) for grad in group]
        inputs: list[Any] = [
            x and pages.empty((steps, *x.shape), x.dtype, self._switches.device) for x in self._graph.inputs
        ]
        starts, totals = range(0, steps, size), list[Any]()
        for start in reversed(starts) if self._reverse else starts:
            stop = min(start + size, steps)
            final, parts, shares = self._run(
                stop - start, final, [x if x is None else x[start:stop] for x in per_step], constants
            )
            for whole, part in zip(inputs, parts):
                if whole is not None:
                    whole[start:stop] = part
            if not totals:
                totals = [
                    x if x is None else x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in shares
                ]
            elif any(self._graph.constants):
                internals.add_each(*([x for x in own if x is not None] for own in (totals, shares)))
            del parts, shares
        return [*final, *inputs, *totals]  # autograd rounds each to its tensor's dtype


class Loop:
    """Runs the cycle of a `scan` value, whose `wanted` arguments need gradients. `loop(steps, tensors)` takes what
    it `reads`, and gives what a `contracts.scan.Run` gives.

    An input that was computed before the loop is not saved unless the backward pass reads it. For a second derivative
    it is computed again from its origins, which are further `reads`.
    """

    def __init__(
        self, scan: Value, wanted: Sequence[bool], switches: Switches, is_main: bool, is_origin: Callable[[Value], bool]
    ) -> None:
        self.cycle, self.switches, self.is_main, self._args = scan.call, switches, is_main, scan.args
        self.adjoint = Adjoint(self.cycle, wanted, switches.device, switches.on_cpu) if any(wanted) else None
        if self.adjoint and not any(self.adjoint.differentiable):
            self.adjoint = None
        self._forward = self.adjoint.forward if self.adjoint else self.cycle.rewritten(derivative.plain)
        self._fitted = _fitting(self._forward, switches, is_main)
        self._backwards: dict[tuple[bool, ...], _Backward] = {}
        self.choices: list[Choice] = [paths.choose(self._forward, self._fitted)]
        self.jobs = [(self._forward, self._fitted, tuple(range(len(self.cycle.outputs), len(self._forward.outputs))))]
        self.dropped, self._origins = list[int](), list[Value]()
        if self.adjoint:
            whole, first = self.backward(self.adjoint.differentiable), len(self.cycle.carries)
            self.choices += [paths.choose(own, whole.switches(own)) for own in whole.cycles]
            self.jobs += map(whole.job, whole.cycles)
            self.dropped = [k for k in range(first, first + len(self.cycle.inputs)) if not whole.reads[k]]
            self._origins = list(filter(is_origin, values.schedule([scan.args[k] for k in self.dropped], is_origin)))
        self.reads = (*scan.args, *self._origins)

    @functools.cached_property
    def forward(self) -> Run:
        return paths.runner(*self.jobs[0])

    def backward(self, given: tuple[bool, ...]) -> _Backward:
        if given not in self._backwards:
            self._backwards[given] = _Backward(self, self.adjoint, given)  # type: ignore[arg-type]
        return self._backwards[given]

    @torch.enable_grad()
    def restored(self, steps: int, tensors: Sequence[Any], origins: Sequence[Tensor]) -> list[Tensor]:
        """With the `dropped` ones."""
        results = [self._args[k] for k in self.dropped]
        evaluate = Evaluator(self._origins, results, self.switches.device, stages.timed(values.schedule(results)))
        again = dict(zip(self.dropped, evaluate(steps, origins)))
        return [again.get(k, tensor) for k, tensor in enumerate(tensors)]

    def __call__(self, steps: int, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.adjoint:
            return _apply(self, steps, tensors[len(self._args) :], *tensors[: len(self._args)])
        with torch.no_grad():
            return self.forward(steps, tensors)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, steps: int, origins: Sequence[Tensor], *tensors: Any) -> tuple[Tensor, ...]:
        cycle, made, kept = loop.cycle, list(loop.forward(steps, tensors)), list(tensors)
        ended = [made.pop().cpu()] if cycle.until else []
        count = len(cycle.carries) + len(cycle.outputs)
        # Only a second derivative reads the first carry, so the user may write the last one over it.
        ctx.initial = [(x, internals.version(x)) for x in tensors[: len(cycle.carries)]]
        for index in (*range(len(cycle.carries)), *loop.dropped):
            kept[index] = None
        ctx.planned = loop, steps, (ended and int(ended[0])) or steps, len(origins)
        ctx.save_for_backward(*kept, *origins, *made[count:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, has in zip(made, loop.adjoint.differentiable) if not has))  # type: ignore[union-attr]
        return (*made[:count], *ended)

    @staticmethod
    @internals.skip_dynamo
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        (loop, steps, ran, origins), saved, wanted = ctx.planned, ctx.saved_tensors, ctx.needs_input_grad[3:]
        cycle, tensors, tape = loop.cycle, saved[: len(wanted)], saved[len(wanted) + origins :]
        carries, changing = len(cycle.carries), len(cycle.carries) + len(cycle.inputs)
        grads = [None if grad is None or internals.is_symbolic_zero(grad) else grad for grad in upstream]
        grads = grads[:carries] + _first(ran, steps, grads[carries : carries + len(cycle.outputs)])
        if all(grad is None for grad in grads):
            return (None,) * (3 + len(wanted))
        with internals.no_autocast():
            if passes.needs_reference(grads):
                unrolled = functools.partial(reference.unrolled, cycle, ran, loop.switches.device)
                if any(internals.version(x) != version for x, version in ctx.initial):
                    raise RuntimeError("a scan's first carry has been modified by an inplace operation")
                tensors = [*(x for x, _ in ctx.initial), *tensors[carries:]]
                whole = loop.restored(steps, tensors, saved[len(wanted) :][:origins])
                return None, None, None, *passes.reference_gradients(unrolled, whole, grads, wanted)
            per_step = _first(ran, steps, [*tensors[carries:changing], *tape]) + grads[carries:]
            backward, constants = loop.backward(tuple([grad is not None for grad in grads])), tensors[changing:]
            del saved, tensors, tape
            internals.release_saved(ctx)
            found = backward(ran, grads[:carries], per_step, constants)
        for index in range(carries, changing) if ran < steps else ():
            if (grad := found[index]) is not None:
                found[index] = torch.cat([grad, grad.new_zeros(steps - ran, *grad.shape[1:])])
        return None, None, None, *(grad if want else None for grad, want in zip(found, wanted))


def _first(ran: int, steps: int, tensors: list[Any]) -> list[Any]:
    return tensors if ran == steps else [x if x is None else x[:ran] for x in tensors]


_apply = eager.direct_apply(_Scan)
