"""How one kernel divides its work, and what that needs of a multiprocessor. kernels/layout.cuh explains the words."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import torch

from seqfuse.backends.contracts.recurrence import Problem
from seqfuse.ir.graph import Equations
from seqfuse.runtime.device import Gpu
from seqfuse.runtime.words import Size, ceil_div, round_up

WARP, WARPGROUP = 32, 128
STAGED_TILES = 4
_RELAY_REGISTERS = 40
_FEW_FRAGMENTS = 32  # more of them, read a pair at a time, would spill registers


class Demands(NamedTuple):
    """What a thread that applies the cell does and needs in a turn, for its two units."""

    operations: int  # for each unit
    registers: int
    carried_bytes: int  # from one of a tile's turns to the next
    fetched_bytes: int
    moved_bytes: int  # to and from memory, for each unit


@cache
def _demands(work: "Work") -> Demands:
    cell, size = work.cell, work.dtype.itemsize
    fetched = cell.slots + cell.states + 1 if work.backward else cell.gates
    return Demands(
        operations=len((cell.backward if work.backward and cell.backward else cell.forward).nodes),
        registers=32 + (8 if work.backward else 5) * (cell.slots + cell.states + cell.vectors),
        carried_bytes=8 * (cell.states + work.masked) + 4,
        fetched_bytes=2 * size * fetched + 12 * work.resets + 8 * work.dropout,
        moved_bytes=size * (2 * cell.slots + cell.states + 1 if work.tape else cell.gates + 1),
    )


class Work(NamedTuple):
    """What one kernel computes. Batch, steps, lengths, directions and biases are left to run time."""

    cell: Equations
    hidden: int
    dtype: torch.dtype
    backward: bool
    tape: bool
    resets: bool
    masked: bool
    dropout: bool
    packed: bool
    layers: int
    parts: int  # 16-bit numbers that stand for one operand
    exact: bool  # are activations as accurate as float32?
    given: Demands | None = None  # by a scan, whose step is no cell

    @classmethod
    def of(cls, problem: Problem, backward: bool) -> "Work":
        return cls(
            cell=problem.cell,
            hidden=problem.hidden_size,
            dtype=problem.dtype,
            backward=backward,
            tape=problem.training,
            resets=problem.reset,
            masked=problem.recurrent_dropout,
            dropout=problem.dropout,
            packed=problem.packed,
            layers=problem.layers,
            parts=1 if problem.tf32 else 2,
            exact=not problem.tf32,
        )

    @property
    def scaled(self) -> bool:
        return self.dtype == torch.float32

    @property
    def demands(self) -> Demands:
        return self.given or _demands(self)

    @property
    def sent(self) -> int:
        return self.cell.gates if self.backward else 1

    @property
    def received(self) -> int:
        return 1 if self.backward else self.cell.gates


class Registers(NamedTuple):
    """Of a thread: at launch, and in each role once the warpgroups have traded them."""

    launch: int
    product: int
    cell: int
    relay: int


@dataclass(frozen=True)
class Tiling:
    work: Work
    clustered: bool
    units: int
    row_warps: int = 0
    depth_warps: int = 0
    teams: int = 0
    tiles: int = 0  # at most
    slices: int = 1
    early: int = 0  # turns by which packets are asked for early; each takes a set of registers
    tiles_per_mma: int = 1  # tiles that a warp multiplies at once
    staged: bool = False  # do warpgroups multiply? See kernels/staged.cuh
    # Set by `fitted`.
    held: int = 0
    ahead: int = 4
    pause: int = 0  # cycles for which a lone tile's packets are known not to come
    registers: Registers = Registers(0, 0, 0, 0)  # noqa: RUF009

    @cached_property
    def blocks(self) -> int:
        return round_up(ceil_div(self.work.hidden, self.units), self.slices)

    @cached_property
    def packets(self) -> int:
        return self.blocks * self.units // 8 * self.work.sent

    @cached_property
    def rows(self) -> int:
        return self.work.received * self.slices * self.units

    @cached_property
    def strips(self) -> int:
        return ceil_div(self.rows, 16 * self.row_warps)

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.packets // self.slices, 4 * self.depth_warps)

    @cached_property
    def fragments(self) -> int:
        return self.strips * self.chunks * self.work.parts * 2

    @cached_property
    def in_place(self) -> bool:
        """Whether the kernel reads the weights where they lie. Turned, scaled or ill-aligned ones are packed first."""
        work, aligned = self.work, 2 if self.fragments <= _FEW_FRAGMENTS else 8
        return not (work.backward or work.scaled or work.given or work.hidden % aligned)

    @cached_property
    def together(self) -> int:
        """The tiles that are multiplied at once."""
        return STAGED_TILES if self.staged else self.tiles_per_mma

    @cached_property
    def bins(self) -> int:
        """For sums on their way to the teams."""
        return max(self.teams, self.together)

    @cached_property
    def loads(self) -> int:
        """The packets that a lane fetches of each tile."""
        return ceil_div(self.chunks, 8) if self.staged else self.chunks * self.work.parts

    @cached_property
    def lead(self) -> int:
        """Steps that a layer of a wavefront may run ahead. The shorter a step, the more pass before word comes back."""
        return 8 if self.tiles <= 4 else 4

    @cached_property
    def product_threads(self) -> int:
        return self.row_warps * self.depth_warps * WARP

    @cached_property
    def team_threads(self) -> int:
        return self.units * 4

    @cached_property
    def _cell_threads(self) -> int:
        return round_up(self.teams * self.team_threads, WARPGROUP)

    @cached_property
    def _relay_threads(self) -> int:
        return WARPGROUP if self.slices > 1 else 0

    @cached_property
    def threads(self) -> int:
        return self.product_threads + self._cell_threads + self._relay_threads

    @cached_property
    def pack_threads(self) -> int:
        return WARP * min(ceil_div(self.strips * self.chunks, 2), 16)

    @cached_property
    def fragment_bytes(self) -> int:
        """The size of `Fragments` in kernels/weights.cuh."""
        return self.product_threads * (16 * self.fragments + 4)

    @cached_property
    def _tile_bytes(self) -> int:
        return round_up(self.packets, 4) * 8 * 16 * self.work.parts

    @cached_property
    def channel_bytes(self) -> int:
        """The size of one tile's slots in kernels/channels.cuh."""
        mailed = self.slices > 1 or self.work.layers > 1
        mail = self.blocks * self.slices * self.work.received * self.team_threads * 8 if mailed else 128
        return (self.lead if self.work.layers > 1 else 2) * (self._tile_bytes + mail + 128)

    @cached_property
    def shared_bytes(self) -> int:
        """A bound on the size of `Shared`, which the kernels check when they are compiled."""
        work, demands, cell_threads = self.work, self.work.demands, self.teams * self.team_threads
        pair = 2 * work.dtype.itemsize
        inboxes = 2 * self.tiles * (self._tile_bytes + 16) if self.clustered else 0
        overflow = (self.fragments - self.held) * self.product_threads * 16
        partials = self.bins * (self.depth_warps * 32 * (2 * round_up(self.row_warps * self.strips * 8, 16) + 20) + 8)
        packer = work.sent * (cell_threads + 4) * pair if work.sent > 1 else 0
        carried = (self.tiles if self.tiles > self.teams else 1) * self.team_threads * demands.carried_bytes
        ring = self.ahead * cell_threads * demands.fetched_bytes
        stages = 2048 * (16 * self.loads + 2) if self.staged else 0
        return inboxes + stages + overflow + partials + packer + carried + ring + 512

    def _product_registers(self) -> int:
        """What a thread that multiplies needs besides its weights."""
        if self.staged:
            return 16 * self.loads + 24
        sums = 16 if self.strips % (4 // self.tiles_per_mma) == 0 else 4 * max(self.strips, 4)
        sums *= self.work.parts
        scales = self.loads + 8 if self.work.scaled else 0
        return (
            4 * self.loads * (1 + self.early if self.tiles_per_mma == 1 else 4)
            + sums
            + scales
            + (
                24
                if self.clustered or self.packets // self.slices % (4 * self.depth_warps) == 0
                else 24 + 2 * self.chunks
            )
        )

    def _cell_registers(self) -> int:
        work = self.work
        mail = 2 * self.slices * work.received * ((self.slices > 1) + (work.layers > 1))
        return max(72, round_up(work.demands.registers + mail, 8))

    def fitted(self, gpu: Gpu) -> "Tiling | None":
        """This tiling with as many weights in registers as there is room for, or None if it does not fit the GPU."""
        if self.threads > 1024:
            return None
        launch = min(gpu.registers // self.threads, 255) // 8 * 8
        besides, cell = self._product_registers(), self._cell_registers()
        registers = Registers(launch, launch, launch, launch)
        if gpu.capability == (9, 0) and max(besides + 4 * self.fragments, cell) > launch:
            cell = min(cell, 104)
            spare = launch * self.threads - cell * self._cell_threads - _RELAY_REGISTERS * self._relay_threads
            registers = Registers(launch, min(spare // self.product_threads, 248) // 8 * 8, cell, _RELAY_REGISTERS)
        if registers.product < besides or registers.cell < min(cell, 80):
            return None
        # `besides` is generous. With several tiles, each fragment held saves enough reads to risk a spilled word.
        is_tight = registers.product > launch and self.tiles > 1 and not self.staged
        held = min(self.fragments, (registers.product - besides) // 4 + is_tight * (2 if self.work.backward else 4))
        if self.staged and (held < self.fragments or self.strips > 1):
            return None
        is_lone = gpu.capability == (9, 0) and not self.clustered and self.tiles == self.slices == 1
        pause = is_lone * min(500 + self.work.hidden * 2 // 5, 700 if self.work.backward else 950)
        for ahead in (4, 2):
            tiling = replace(self, held=held, ahead=ahead, pause=pause, registers=registers)
            if tiling.shared_bytes <= gpu.shared_memory:
                return tiling
        return None


def deal(batch: Size, groups: int, together: int) -> tuple[Size, Size, Size]:
    """A batch in up to so many groups: how many it takes, the tiles in each, and the sequences in a tile."""
    tiles = round_up(ceil_div(batch, 8 * groups), together)
    width = ceil_div(batch, tiles * groups)
    return ceil_div(batch, tiles * width), tiles, width


class Schedule(NamedTuple):
    """One pass: its kernel, and how the problem's largest batch is dealt out."""

    tiling: Tiling
    most_groups: int
    groups: int
    tiles: int  # in a group
    width: int  # sequences in a tile
    at_once: int  # sweeps in one launch
