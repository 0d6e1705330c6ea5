"""A projected layer as a plain one, whose two products a step are folded into one.

The cell gives m, and h is `weight_hr @ m`. So the gates get `weight_hh @ weight_hr @ m`: the time loop passes m on and
multiplies by the product of the two matrices, and h is made afterwards, for all steps at once. That is more arithmetic
but half the exchanges between blocks, which are what a step waits for.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from seqfuse.backends.common import copies, products
from seqfuse.backends.contracts.copies import Copy, staged
from seqfuse.backends.contracts.recurrence import Declined, Gradients, Layer, Problem, Sequences
from seqfuse.backends.cuda.recurrence import source
from seqfuse.backends.cuda.recurrence.launch import OnChipPlan
from seqfuse.ir.reads import reads_state
from seqfuse.runtime import cublas, kernels
from seqfuse.runtime.buffers import Buffer
from seqfuse.runtime.kernels import Kernel
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import minimum

_MOST_BLOCKS = 4096


class _RecallArguments(NamedTuple):
    sequences: Sequences
    tape: Buffer | None
    outputs: Buffer
    reverse: tuple[bool, ...]


def folded(problem: Problem) -> Problem:
    """The plain layer's problem."""
    cell = problem.cell
    if cell.split or cell.vectors or reads_state(cell, 0) or problem.layers > 1:
        raise Declined("it projects only one layer of an LSTM at a time")
    if problem.hidden_size % 8 or problem.proj_size % 8:
        raise Declined("it needs a projection and a hidden size that are multiples of 8")
    if problem.recurrent_dropout:
        raise Declined("recurrent dropout stands between the two products that it would fold")
    if problem.initial and (problem.lengths or problem.reset or problem.packed):
        raise Declined("with a projection, it takes an initial state only if all sequences start at the same step")
    return problem._replace(proj_size=0, initial=False)


class FoldedPlan(NamedTuple):
    problem: Problem
    plain: OnChipPlan
    cost: float

    def describe(self) -> str:
        return f"the projection folded into weight_hh; {self.plain.describe()}"

    def copy(self, program: Program, pending: Sequence[Copy]) -> None:
        copies.copy(program, pending)

    def _multiply(self, program: Program, out: Buffer, *pairs: tuple[Any, Any], accumulate: bool = False) -> None:
        for index, (a, b) in enumerate(pairs):
            cublas.multiply(program, out, a, b, tf32=self.problem.tf32, accumulate=accumulate or index > 0)

    def _plain_layer(self, program: Program, layer: Layer) -> Layer:
        """It starts from an m of zeros. What the initial h adds to the first step's gates is left to the caller."""
        weights = []
        for own in layer.weights:
            product = program.scratch((own.hh.shape[0], self.problem.hidden_size), self.problem.dtype)
            self._multiply(program, product, (own.hh, own.hr))
            weights.append(own._replace(hh=product, hr=None))
        initial: Any = layer.initial and (None, *layer.initial[1:])
        return layer._replace(weights=tuple(weights), initial=initial, frozen=None)

    def _first_step(self, sequences: Sequences, slots: Buffer, direction: int) -> Buffer:
        """[B, gates * H], of [D, R, slots, H]."""
        rows = slice(*sequences.rows_at((sequences.steps - 1) * self.problem.reverse[direction]))
        return slots[direction, rows, : self.problem.cell.gates].merge(1)

    def _state(self, program: Program, sequences: Sequences) -> Buffer:
        problem = self.problem
        return program.scratch((problem.directions, sequences.batch, problem.hidden_size), problem.state_dtype)

    def forward(self, program: Program, layers: Sequence[Layer]) -> None:
        problem, (layer,) = self.problem, layers
        sequences, directions, hidden = layer.sequences, problem.directions, problem.hidden_size
        assert layer.output
        m, last_m = (
            program.scratch((sequences.rows, directions, hidden), problem.dtype),
            self._state(program, sequences),
        )
        plain = self._plain_layer(program, layer)._replace(output=m.merge(1), final=(last_m, *layer.final[1:]))
        gates = products.input_gates(program, problem, layer)
        if layer.initial:
            (h,) = staged(program, self.copy, layer.initial[:1], problem.dtype)
            for d, own in enumerate(layer.weights):
                self._multiply(program, self._first_step(sequences, gates, d), (h[d], own.hh.t()), accumulate=True)
        self.plain.sweep(program, [plain], gates)
        (last_m,) = staged(program, self.copy, [last_m], problem.dtype)
        for d, own in enumerate(layer.weights):
            assert own.hr
            self._multiply(program, layer.output.split(1, directions, problem.proj_size)[:, d], (m[:, d], own.hr.t()))
            self._multiply(program, layer.final[0][d], (last_m[d], own.hr.t()))

    def _incoming(self, program: Program, sequences: Sequences, gradients: Gradients) -> Buffer:
        """[R + B, D, P]: the gradient of the output, with zeros in its padding, and then that of the final h."""
        problem, rows, of_final = self.problem, sequences.rows, gradients.final[0]
        of_h = program.scratch((rows + sequences.batch, problem.directions, problem.proj_size), problem.dtype)
        by_step = (own and sequences.by_step(own) for own in (of_h[:rows].merge(1), gradients.output))
        final = Copy(of_h[rows:], of_final and of_final.t())
        self.copy(program, [Copy(*by_step, lengths=sequences.padding), final])  # type: ignore[arg-type, misc]
        return of_h

    def _recalled(self, program: Program, layer: Layer) -> Buffer:
        """m, laid out like `_incoming`."""
        problem, sequences = self.plain.problem, layer.sequences
        m = program.scratch((sequences.rows + sequences.batch, problem.directions, problem.hidden_size), problem.dtype)
        kernel = Kernel(source.recall(self.plain.schedules[1].tiling.work), source.RECALL_THREADS)
        grid = minimum(sequences.steps * sequences.batch, _MOST_BLOCKS), problem.directions
        kernels.launch(program, kernel, grid, _RecallArguments(sequences, layer.tape, m, (problem.reverse * 2)[:2]))
        return m

    def backward(self, program: Program, layers: Sequence[Layer], gradients: Sequence[Gradients]) -> None:
        problem, (layer,), (given,), pending = self.problem, layers, gradients, list[Copy]()
        sequences, rows, plain = layer.sequences, layer.sequences.rows, self._plain_layer(program, layer)

        def result(wanted: Buffer) -> Buffer:
            return products.result_for(program, problem, wanted, wanted.shape, pending)

        of_h, of_last_m = self._incoming(program, sequences, given), self._state(program, sequences)
        of_m = program.scratch((*of_h.shape[:2], problem.hidden_size), problem.dtype)
        of_hr = [wanted.hr and result(wanted.hr) for wanted in given.weights]
        with program.scope():
            m = self._recalled(program, layer) if any(of_hr) else None  # before the time loop overwrites the tape
            for d, (own, out) in enumerate(zip(layer.weights, of_hr)):
                self._multiply(program, of_m[:, d], (of_h[:, d], own.hr))
                if out and m:
                    self._multiply(program, out, (of_h[:, d].t(), m[:, d]))
        self.copy(program, [Copy(of_last_m, of_m[rows:].t())])

        of_plain = given._replace(
            output=of_m[:rows].merge(1),
            final=(of_last_m, *given.final[1:]),
            initial=given.initial and (None, *given.initial[1:]),  # type: ignore[arg-type]
            weights=tuple(wanted._replace(hh=None, hr=None) for wanted in given.weights),
        )
        (of_slots,) = self.plain.differentiate(program, [plain], [of_plain])

        # The two matrices get their gradients through h, which is far narrower than m.
        (initial_h,) = staged(program, self.copy, layer.initial[:1] if layer.initial else [None], problem.dtype)
        narrow = program.scratch((rows, problem.proj_size), problem.dtype)  # h, and then its gradient
        for d, (own, wanted, out) in enumerate(zip(layer.weights, given.weights, of_hr)):
            assert own.hr and layer.tape
            m, of_gates = layer.tape[d, :, problem.cell.slots], of_slots[d].merge(1)  # m as it entered each step
            of_first = initial_h and self._first_step(sequences, of_slots, d)
            if wanted.hh:
                self._multiply(program, narrow, (m, own.hr.t()))
                from_initial = [(of_first.t(), initial_h[d])] if initial_h else []
                self._multiply(program, result(wanted.hh), (of_gates.t(), narrow), *from_initial)
            if out:
                self._multiply(program, narrow, (of_gates, own.hh))
                self._multiply(program, out, (narrow.t(), m), accumulate=True)
            if given.initial:
                self._multiply(program, given.initial[0][d], (of_first, own.hh))
        self.copy(program, pending)
