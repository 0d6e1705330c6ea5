"""Sharing a step's large products between blocks. chain_products.cuh explains the sizes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from seqfuse.ir.values import Value
from seqfuse.runtime.device import Gpu
from seqfuse.runtime.words import ceil_div, round_up

THREADS, WARPS, FRAGMENT_BYTES = 256, 8, 512
_KEPT_BYTES, _SCALE_BYTES = WARPS * FRAGMENT_BYTES, 4 * THREADS  # of shared memory: for a fragment, and for a round
_REGISTERS, _LEAST_EARLY = 200, 6  # of a thread, for weights, operands and sums; and fragments that must fit besides
_MOST_RECEIVED_BYTES = 1 << 16

# Microseconds, as on an H100: of an exchange that moves nothing, of a turn that does nothing, and of a warp's mma.
_THROUGH_L2, _IN_CLUSTER, _TURN, _MMA = 1.15, 0.6, 0.15, 0.008
# Of each byte that a block polls for, posts, sends in its cluster, or reads in shared memory and of its weights in L2.
_POLLED, _POSTED, _LINKED, _FROM_SHARED, _FROM_L2 = 1.5e-5, 3e-5, 2e-5, 3e-6, 2.5e-5


class Product(NamedTuple):
    """[heads, batch x rows, depth] by [heads, depth, width], with each number in so many float16 `parts`."""

    heads: int
    batch: int
    rows: int
    depth: int
    width: int
    parts: int
    neighbours: int  # 0 through L2. In a cluster, the teams of a block, which share its link to the others.

    @staticmethod
    def of(x: Value, batch: int, parts: int, neighbours: int) -> "Product":
        *heads, depth, width = x.args[1].shape
        return Product(math.prod(heads), batch, x.size // width // math.prod(heads), depth, width, parts, neighbours)

    @property
    def packets(self) -> int:
        """Of a column and a part. A chunk's first 16 numbers already reach all four of its packets."""
        chunks, rest = divmod(self.depth, 32)
        return 4 * chunks + min(ceil_div(rest, 4), 4)

    @property
    def letters(self) -> int:
        """Of a column and a slice."""
        return ceil_div(self.width, 2)

    @property
    def sent_bytes(self) -> int:
        """By a team."""
        return self.heads * self.rows * self.parts * self.packets * 16


class Tiling(NamedTuple):
    product: Product
    splits: int
    chunks: int
    strips: int
    turns: int = 1
    first_block: int = 0
    in_shared: int = 0  # fragments of a warp
    kept_at: int = 0  # where they start

    @property
    def slices(self) -> int:
        return ceil_div(self.product.depth, 32 * self.chunks * self.splits)

    @property
    def block_width(self) -> int:
        return WARPS // self.splits * self.strips * 16

    @property
    def across(self) -> int:
        return ceil_div(self.product.width, self.block_width)

    @property
    def panels(self) -> int:
        return self.product.heads * self.slices * self.across

    @property
    def blocks(self) -> int:
        return self.panels * ceil_div(self.product.batch * self.product.rows, 8 * self.turns)

    @property
    def fragments(self) -> int:
        """Of a warp."""
        return self.chunks * 2 * self.strips * self.product.parts

    @property
    def early(self) -> int:
        others = 4 * self.product.parts * (self.chunks * (1 + (self.turns > 1)) + max(self.strips, 2))
        return min(self.fragments, (_REGISTERS - others) // 4)

    @property
    def partial_bytes(self) -> int:
        return self.splits * 8 * (self.block_width + 4) * 4

    @property
    def shared_bytes(self) -> int:
        return self.kept_at + _SCALE_BYTES + self.in_shared * _KEPT_BYTES

    @property
    def fragment_bytes(self) -> int:
        return round_up(self.panels * WARPS * (self.fragments * FRAGMENT_BYTES + 16), 128)

    @property
    def received_bytes(self) -> int:
        """By a team."""
        return self.product.heads * self.product.rows * self.slices * self.product.letters * 8

    @property
    def inbox_bytes(self) -> int:
        """Of a panel in a cluster. They lie just before `kept_at`."""
        product = self.product
        pitch = product.parts * 4 * self.chunks * self.splits | 4
        return 16 * (1 + product.batch * product.rows * pitch) * bool(product.neighbours)

    @property
    def _turn(self) -> float:
        product, late = self.product, self.fragments - self.early
        reading = _KEPT_BYTES * (_FROM_SHARED * late + _FROM_L2 * max(late - self.in_shared, 0))
        operand = WARPS * self.chunks * product.parts * 512 * (_FROM_SHARED if product.neighbours else _POLLED)
        sums = min(8, product.batch * product.rows) * self.block_width * 4 * _POSTED
        return _TURN + _MMA * self.chunks * 2 * self.strips * (2 * product.parts - 1) + reading + operand + sums

    @property
    def busy(self) -> float:
        """Microseconds of its blocks in a step."""
        return self.turns * self._turn

    @property
    def cost(self) -> float:
        """Microseconds from an operand to its sums. Sequences of different tiles fall out of step, and wait less."""
        product = self.product
        if product.neighbours:
            there = max(product.neighbours * product.sent_bytes * self.across, self.inbox_bytes)
            travelling = _IN_CLUSTER + _LINKED * (there + product.neighbours * self.received_bytes)
        else:
            travelling = _THROUGH_L2 + _POLLED * self.received_bytes
        return travelling + (self.busy if product.neighbours or product.rows > 1 else (self.busy + self._turn) / 2)


@functools.lru_cache(1024)
def _frontier(product: Product, most_blocks: int, shared_memory: int) -> list[Tiling]:
    """By rising number of blocks, those that are faster than any with fewer, given all shared memory."""
    all_turns, found = ceil_div(product.batch * product.rows, 8), []
    for splits, chunks, strips in itertools.product((8, 4, 2, 1), range(1, 9), range(1, 9)):
        tiling = Tiling(product, splits, chunks, strips)
        if tiling.panels > most_blocks or tiling.received_bytes > _MOST_RECEIVED_BYTES:
            continue
        if tiling.partial_bytes > shared_memory // 4:
            continue
        most_copies = 1 if product.neighbours else min(all_turns, most_blocks // tiling.panels)
        for turns in {ceil_div(all_turns, copies + 1) for copies in range(most_copies)}:
            own = tiling._replace(turns=turns, in_shared=(shared_memory - tiling.partial_bytes) // _KEPT_BYTES)
            if own.early >= min(own.fragments, _LEAST_EARLY):
                found.append((own.blocks, own.cost, own))
    frontier, least = [], math.inf
    for _, cost, tiling in sorted(found):
        if cost < least - 0.02:
            frontier.append(tiling)
            least = cost
    return frontier


def _side_by_side(products: Sequence[Product], blocks: int, gpu: Gpu) -> list[Tiling]:
    """Each starts with as few blocks as it can, and the slowest gets more while there are any."""
    options = [_frontier(product, gpu.multiprocessors, gpu.shared_memory)[::-1] for product in products]
    if not all(options) or (blocks := blocks - sum(own[-1].blocks for own in options)) < 0:
        return []
    while growing := [own for own in options if len(own) > 1 and own[-2].blocks - own[-1].blocks <= blocks]:
        slowest = max(growing, key=lambda own: own[-1].cost)
        blocks += slowest.pop().blocks - slowest[-1].blocks
    firsts = itertools.accumulate((own[-1].blocks for own in options), initial=0)
    return [own[-1]._replace(first_block=first) for own, first in zip(options, firsts)]


def _shares(wanted: Sequence[int], room: int) -> list[int]:
    return [own * min(room, sum(wanted)) // max(sum(wanted), 1) for own in wanted]


@functools.lru_cache(1024)
def share(rounds: Sequence[Sequence[Product]], blocks: int, gpu: Gpu) -> list[Tiling] | None:
    """Round by round, if they fit. Shared memory goes first to the fragments that are not read early."""
    chosen = [_side_by_side(products, blocks, gpu) for products in rounds]
    if not all(chosen):
        return None
    start = max((own.partial_bytes for tilings in chosen for own in tilings), default=0)
    inboxes = [max(own.inbox_bytes for own in tilings) for tilings in chosen]
    if (room := (gpu.shared_memory - start - sum(inboxes) - _SCALE_BYTES * len(rounds)) // _KEPT_BYTES) < 0:
        return None
    late = _shares([max(own.fragments - own.early for own in tilings) for tilings in chosen], room)
    others = [max(own.fragments for own in tilings) - kept for tilings, kept in zip(chosen, late)]
    placed = list[Tiling]()
    for tilings, inbox, *counts in zip(chosen, inboxes, late, _shares(others, room - sum(late))):
        start += inbox
        placed += [own._replace(in_shared=min(own.fragments, sum(counts)), kept_at=start) for own in tilings]
        start += _SCALE_BYTES + sum(counts) * _KEPT_BYTES
    return placed
