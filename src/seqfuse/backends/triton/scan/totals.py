"""A backward pass's sums over all steps, which are its weights' gradients, as one program."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqfuse.backends.triton import emit
from seqfuse.ir import values
from seqfuse.ir.axes import strided
from seqfuse.ir.values import Value
from seqfuse.runtime import cublas
from seqfuse.runtime.buffers import Buffer
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import ceil_div, minimum

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_ROWS, _COLUMNS, _BLOCKS, _MOST_SHARES = 32, 64, 1024, 128


@triton.jit(do_not_specialize=["rows"])
def _column_sums(x, sums, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Row `share` of `sums` gets every `shares`-th group of rows."""
    share, shares = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total, first = tl.zeros((ROWS, COLUMNS), tl.float32), share * ROWS
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(x + row * width + column, (row < rows) & (column < width)[None, :], 0).to(tl.float32)
        first += shares * ROWS
    tl.store(sums + share * width + column, tl.sum(total, 0), column < width)


def _emit_sums(program: Program, x: Buffer, sums: Buffer) -> None:
    (rows, width), shares = x.shape, sums.shape[0]
    sizes = {"rows": emit.Long(rows), "width": width, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    emit.launch(program, _column_sums, (ceil_div(width, _COLUMNS), shares), x=x, sums=sums, **sizes)


def _emit_total(program: Program, result: Buffer, matrices: Sequence[Buffer]) -> None:
    """The sums of their columns."""
    width = matrices[0].shape[1]
    shares = minimum(ceil_div(_BLOCKS, ceil_div(width, _COLUMNS)), _MOST_SHARES)
    with program.scope():
        partial = program.scratch((len(matrices) * shares, width), torch.float32)
        for k, x in enumerate(matrices):
            _emit_sums(program, x, partial[k * shares : (k + 1) * shares])
        _emit_sums(program, partial, result.view(1, width))


@functools.lru_cache(256)
def column_sums(device: int, width: int, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """For a matrix of any number of rows."""
    program = Program(device)
    x = program.input("a gradient", (program.size(), width), dtype)
    _emit_total(program, program.result((width,), dtype), [x])
    replay = program.finish()
    return lambda x: replay((len(x),), [x.contiguous()])[0]


class _Term(NamedTuple):
    """Over all steps: the sums of one matrix's columns, or the product of one's transpose with another."""

    rows: int  # of each step
    matrices: tuple[Value, ...]


def _behind_reshapes(x: Value) -> Value:
    return x.args[0] if x.op == "reshape" else x


def _dense_base(matrix: Value) -> Value | None:
    base, _, strides = strided(matrix)
    is_dense = all(size == 1 or own == dense for size, own, dense in zip(matrix.shape, strides, (matrix.shape[1], 1)))
    return base if is_dense and base.size == matrix.size else None


def _terms(x: Value, timed: Collection[Value], readers: Counter[Value]) -> list[_Term]:
    """What `x` is the sum of, or nothing."""
    x, rows = _behind_reshapes(x), 1
    if x.dtype not in _DTYPES or not x.size:
        return []
    if x.op == "add" and all(arg.size == x.size and readers[arg] == 1 for arg in x.args):
        first, second = (_terms(arg, timed, readers) for arg in x.args)
        return first + second if first and second and len(first[0].matrices) == len(second[0].matrices) else []
    if x.op == "sum" and math.prod(x.shape[: x.axes[-1]]) == 1:
        x, rows = _behind_reshapes(x.args[0]), x.args[0].size // x.size
    if x.op != "total" or (term := x.args[0]) not in timed or term.op == "torch":
        return []
    if term.op != "product":
        return [_Term(rows, (term,))]
    if rows > 1 or any(len(arg.shape) != 2 for arg in term.args):
        return []
    bases = _dense_base(values.transpose(term.args[0])), _dense_base(term.args[1])
    return [_Term(term.args[1].shape[0], bases)] if all(base in timed for base in bases) else []  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class _Totals:
    """The `call` of a `kernel` value."""

    operands: tuple[Value, ...]
    results: dict[Value, list[_Term]]
    tf32: bool

    def _emit(self, program: Program, result: Buffer, terms: Sequence[Sequence[Buffer]]) -> None:
        if len(terms[0]) == 2:
            for k, (a, b) in enumerate(terms):
                sides = a.shape[1], b.shape[1]
                tf32 = self.tf32 and all(map(cublas.suits_tf32, sides))
                cublas.multiply(program, result.view(*sides), a.t(), b, tf32=tf32, accumulate=k > 0)
        else:
            _emit_total(program, result, [x for (x,) in terms])

    def on(self, device: torch.device) -> Callable[..., Sequence[Tensor]]:
        program = Program(device.index if device.type == "cuda" else -1)
        steps = program.size()
        places = {x: program.input("a gradient's term", (steps, *x.shape), x.dtype) for x in self.operands}
        for x, terms in self.results.items():
            matrices = [[places[y].view(steps * rows, y.size // rows) for y in own] for rows, own in terms]
            self._emit(program, program.result(x.shape, x.dtype), matrices)
        replay = program.finish()
        return lambda *tensors: replay((len(tensors[0]),), [tensor.contiguous() for tensor in tensors])


def joined(results: Sequence[Value], timed: Collection[Value], tf32: bool) -> list[Value]:
    """Of a graph as in `ir.stages`. The values that are `timed` stay as they are."""
    readers = Counter([arg for x in values.schedule(results) for arg in x.args] + list(results))
    order = values.schedule(results, lambda x: x in timed or bool(_terms(x, timed, readers)))
    found = {x: terms for x in order if (terms := _terms(x, timed, readers))}
    call = _Totals(
        tuple(dict.fromkeys(y for terms in found.values() for term in terms for y in term.matrices)), found, tf32
    )
    made = {x: values.make("kernel", call.operands, x.shape, x.dtype, call=call, index=k) for k, x in enumerate(found)}
    return values.substitute(results, made)
