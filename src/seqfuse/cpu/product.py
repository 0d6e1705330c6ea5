"""Matrix products: `out = start + a @ b`, summed in float32. They know no cell and no size, so each compiles once.

The columns of `b` come in *strips*, each one vector wide. Element (k, n) of `b` is at
`n // lanes * strip + k * step + n % lanes`, which describes packed weights and padded rows alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from seqfuse.cpu.language import (
    Integer,
    Value,
    Variable,
    at_least,
    at_most,
    call,
    current,
    either,
    fma,
    integer,
    loop,
    pieces,
    subroutine,
    vector,
    when,
    where,
    while_,
)
from seqfuse.cpu.memory import Matrix, Pointer
from seqfuse.cpu.target import LINE, TILE_ROWS

_WORDS = 13
_DEPTH = 256  # summed in one go: a longer run would lose digits, and its part of `b` would leave the cache
_CHAINS = 8  # independent sums that hide the latency of an FMA


class Strips(NamedTuple):
    start: Pointer
    strip: Integer
    step: Integer

    @staticmethod
    def of_rows(matrix: Matrix) -> "Strips":
        return Strips(matrix.start, current.target.lanes, matrix.stride)

    @staticmethod
    def of_weights(start: Pointer, depth: Value) -> "Strips":
        """A strip that starts at column n is at `n * depth`, in packed weights as in torch's."""
        return Strips(start, depth * current.target.lanes, current.target.lanes)


class _Product(NamedTuple):
    """The arguments of a product kernel, which gets them as `_WORDS` integers."""

    out: Matrix
    start: Matrix  # null for zeros
    a: Matrix
    a_step: Integer  # from one k to the next
    b: Strips
    rows: Value
    columns: Value
    depth: Value

    def words(self) -> list[Integer]:
        fields = [*self.out, *self.start, *self.a, self.a_step, *self.b, self.rows, self.columns, self.depth]
        return [field.address if isinstance(field, Pointer) else field for field in fields]

    @staticmethod
    def of(words: Sequence[Value], a: torch.dtype = torch.float32, b: torch.dtype = torch.float32) -> "_Product":
        out, start = Matrix(Pointer(words[0]), words[1]), Matrix(Pointer(words[2]), words[3])
        strips = Strips(Pointer(words[7], b), words[8], words[9])
        return _Product(out, start, Matrix(Pointer(words[4], a), words[5]), words[6], strips, *words[10:])

    @staticmethod
    def at(address: Value, *dtypes: torch.dtype) -> "_Product":
        return _Product.of([Pointer(address, torch.int64).item(index) for index in range(_WORDS)], *dtypes)


def multiply(
    kernel: Value,
    out: Matrix,
    start: Matrix | None,
    a: Matrix,
    b: Strips,
    shape: tuple[Value, Value, Value],
    transposed: bool = False,
) -> None:
    """Call `tiled` or `direct`, by its address. `shape` is rows, columns and depth; `a` may be stored `transposed`."""
    a, a_step = (Matrix(a.start, 1), a.stride) if transposed else (a, 1)
    product = _Product(out, start or Matrix(Pointer(integer(0)), 0), a, a_step, b, *shape)
    call(kernel, Pointer.to_integers(product.words()).address)


def _finish(out: Matrix, start: Matrix, sums: Sequence[Sequence[Value]], columns: Value | None) -> None:
    """Write a tile. If it is one vector wide, it may have fewer `columns` than that."""
    lanes = current.target.lanes

    def write(count: Value | None) -> None:
        for adding in either(start.start.address.differs(0)):
            for row, totals in enumerate(sums):
                for index, total in enumerate(totals):
                    result = total + (start.row(row) + index * lanes).load(count) if adding else total
                    (out.row(row) + index * lanes).store(result, count)

    for partial in [False] if columns is None else either(columns < lanes):
        write(columns if partial else None)


def _moved(start: Matrix, row: Integer, column: Integer) -> Matrix:
    """`start.at(row, column)`, but null stays null."""
    address = start.start.address
    return Matrix(Pointer(where(address.equals(0), 0, start.at(row, column).start.address)), start.stride)


@subroutine
def _tile(upcoming: Value, gap: Value, *words: Value, rows: int, vectors: int) -> None:
    """While it works it fetches the strips at `upcoming` and `gap` further on, so that no later tile stalls."""
    out, start, a, a_step, b, _, columns, depth = _Product.of(words)
    chains = max(_CHAINS // (rows * vectors), 1)
    sums = [[[Variable(vector(0.0)) for _ in range(chains)] for _ in range(vectors)] for _ in range(rows)]

    def add(k: Value, chain: int) -> None:
        weights = [b.start[integer(index) * b.strip + k * b.step] for index in range(vectors)]
        for row in range(rows):
            factor = a.row(row).item(k * a_step)
            for weight, totals in zip(weights, sums[row]):
                totals[chain].value = fma(factor, weight, totals[chain].value)

    for row in range(rows):  # a gradient or a long chunk is far away, and `_finish` would wait for it
        for column in range(0, vectors * current.target.lanes + 1, LINE):
            (out.row(row) + column).prefetch()
    whole = depth - depth % chains
    for k in loop(0, whole, chains):
        for chain in range(chains):
            add(k + chain, chain)
        if rows > TILE_ROWS // 2:  # a lower tile has no loads to spare
            for index in range(vectors // 2):
                (Pointer(upcoming) + gap * index + k * b.step).prefetch()
    if chains > 1:
        for k in loop(whole, depth):
            add(k, 0)
    totals = [[sum((part.value for part in parts[1:]), parts[0].value) for parts in row] for row in sums]
    _finish(out, start, totals, columns if vectors == 1 else None)


def tiled(arguments: Value) -> None:
    """All float32. A panel of `b` is used by every row of `a` before the next is touched."""
    lanes, wide = current.target.lanes, current.target.tile_vectors
    out, start, a, a_step, b, rows, columns, depth = _Product.at(arguments)
    # Tiles of nearly equal height, since a low one would wait for its loads.
    tiles = pieces(rows, TILE_ROWS)
    low, tall = rows // at_least(tiles, 1), rows % at_least(tiles, 1)
    run, column = pieces(depth, pieces(depth, _DEPTH)), Variable(0)
    gap = where(tiles < wide, 2 * b.strip, 0)  # with a tile for each strip, memory need not hurry
    for _ in while_(lambda: column.value < columns):
        n = column.value
        is_wide = columns - n >= wide * lanes
        for k in loop(0, depth, run):
            panel = b._replace(start=b.start + n // lanes * b.strip + k * b.step)
            next_run, next_panel = panel.start + run * b.step, b.start + (n // lanes + wide) * b.strip
            upcoming = Pointer(where(k + run < depth, next_run.address, next_panel.address))
            # Later runs add to what the first one wrote.
            base = Pointer(where(k > 0, out.start.address, start.start.address))
            added = Matrix(base, where(k > 0, out.stride, start.stride))
            for tile in loop(tiles):
                row, height = tile * low + at_most(tile, tall), where(tile < tall, low + 1, low)
                ahead = upcoming + tile % wide * b.strip
                matrices = out.at(row, n), _moved(added, row, n), a.at(row, k * a_step)
                words = _Product(*matrices, a_step, panel, height, columns - n, at_most(depth - k, run)).words()
                for count in range(TILE_ROWS, 0, -1):
                    with when(height.equals(count)):
                        for full in either(is_wide):
                            _tile(ahead.address, gap, *words, rows=count, vectors=wide if full else 1)
        column.value += where(is_wide, wide * lanes, lanes)


def _sums_across(vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of the lanes of `vectors[i]`."""
    lanes = len(vectors)
    while len(vectors) > 1:
        evens, odds = list(range(0, 2 * lanes, 2)), list(range(1, 2 * lanes, 2))
        vectors = [x.shuffle(y, evens) + x.shuffle(y, odds) for x, y in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def direct(arguments: Value, *, dtypes: tuple[torch.dtype, torch.dtype]) -> None:
    """For too few rows to repay packing: `b` is a weight in torch's layout, and `a` and `b` have these dtypes."""
    lanes = current.target.lanes
    out, start, a, _, b, rows, columns, depth = _Product.at(arguments, *dtypes)
    rest = depth % lanes
    for n in loop(0, columns, lanes):
        weights = [b.start + at_most(n + lane, columns - 1) * depth for lane in range(lanes)]
        for row in loop(rows):
            sums = [Variable(vector(0.0)) for _ in weights]
            for k in loop(0, depth - rest, lanes):
                _add_products(sums, a.row(row), weights, k, None)
            with when(rest):
                _add_products(sums, a.row(row), weights, depth - rest, rest)
            total = _sums_across([part.value for part in sums])
            _finish(out.at(row, n), _moved(start, row, n), [[total]], columns - n)


def _add_products(sums: list[Variable], a: Pointer, weights: list[Pointer], k: Value, count: Value | None) -> None:
    factors = (a + k).load(count)
    for total, weight in zip(sums, weights):
        total.value = fma(factors, (weight + k).load(count), total.value)
