"""How a chain lies on the chip, and what a step costs there."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from seqfuse.backends.cuda.scan.chain.rows import RowProgram
from seqfuse.backends.cuda.scan.chain.statements import BARRIER, LOOK_AHEAD, Schedule, Statement
from seqfuse.backends.cuda.scan.chain.tiling import THREADS, Tiling
from seqfuse.backends.cuda.scan.chain.views import View
from seqfuse.runtime.device import Gpu
from seqfuse.runtime.words import ceil_div, round_up

_REGISTERS = 200  # slots that a thread holds before it spills
_CYCLES, _BARRIER_CYCLES = 1900, 60  # in a microsecond, and of a team of several warps
_VOTE, _LEAST = 0.4, 0.35  # microseconds: of a vote, and of a step, whose inputs are asked for only one step ahead
_MEMORY = 2e4  # bytes of inputs and outputs in a microsecond, for each multiprocessor


def reads_in_place(weight: View, parts: int) -> bool:
    """Whether warps load this [heads, depth, width] weight itself, four numbers at a time, and need no packed copy.

    With one part, the copy halves what a step reads. A tensor starts on 16 bytes if its rows do.
    """
    head_stride, depth_stride, width_stride = weight.strides
    spacings = *weight.base.shape[-1:], weight.offset, head_stride, width_stride, weight.shape[1]
    return weight.base.dtype == torch.float32 and parts == 2 and depth_stride == 1 and not any(n % 4 for n in spacings)


class Chain(NamedTuple):
    rows: RowProgram
    schedule: Schedule
    teams: int  # in a block
    row_blocks: int  # in a row of the grid
    tilings: Sequence[Tiling] = ()

    @property
    def is_clustered(self) -> bool:
        return any(own.product.neighbours for own in self.tilings)

    @property
    def is_cooperative(self) -> bool:
        """Whether blocks wait for others that only such a launch is sure to run."""
        return bool(self.tilings or self.rows.going_on) and not self.is_clustered

    @property
    def threads(self) -> int:
        return THREADS if self.tilings else self.teams * self.rows.team

    @property
    def grid(self) -> tuple[int, int]:
        multiplying = max((own.first_block + own.blocks for own in self.tilings), default=0)
        return self.row_blocks + multiplying, ceil_div(self.rows.sequence.batch, self.row_blocks * self.teams)

    @property
    def _inbox_offsets(self) -> list[int]:
        """In a team's shared memory. A barrier comes before the letters."""
        sizes = [round_up(8 + own.received_bytes, 16) for own in self.tilings if self.is_clustered]
        return list(itertools.accumulate(sizes, initial=self.rows.team_bytes))

    @property
    def team_bytes(self) -> int:
        return self._inbox_offsets[-1]

    @property
    def shared_bytes(self) -> int:
        of_rows = self.rows.reducer.staged_bytes + self.teams * self.team_bytes
        return max([of_rows, *(own.shared_bytes for own in self.tilings)])

    @property
    def _channel_offsets(self) -> list[int]:
        """In global memory, after the votes: each product's packets, and its letters."""
        sizes = [size for own in self.tilings for size in (own.product.sent_bytes, own.received_bytes)]
        batch = self.rows.sequence.batch
        return list(itertools.accumulate(round_up(batch * size, 128) for size in [8, *sizes]))

    @property
    def channel_bytes(self) -> int:
        return self._channel_offsets[-1] if self.is_cooperative else 0

    def channel_of(self, number: int) -> Sequence[int]:
        """Where a product's packets and its letters start."""
        if self.is_clustered:
            return self.tilings[number].kept_at - self.tilings[number].inbox_bytes, self._inbox_offsets[number]
        return self._channel_offsets[2 * number : 2 * number + 2]

    @property
    def weights(self) -> list[View]:
        """Each product's, as [heads, depth, width]."""
        views = (View.of(x.args[1]) for x in self.rows.exchanged)
        return [own._replace(shape=(1, *own.shape)[-3:], strides=(0, *own.strides)[-3:]) for own in views]

    @property
    def in_place(self) -> list[bool]:
        return [reads_in_place(weight, own.product.parts) for weight, own in zip(self.weights, self.tilings)]

    @property
    def fragment_offsets(self) -> list[int]:
        """Of the packed copies."""
        sizes = (0 if in_place else own.fragment_bytes for own, in_place in zip(self.tilings, self.in_place))
        return list(itertools.accumulate(sizes, initial=0))

    def cost(self, gpu: Gpu) -> float:
        """Microseconds a step."""
        rows, schedule, (blocks, groups) = self.rows, self.schedule, self.grid
        if self.is_clustered:
            waves = ceil_div(groups, max(count for size, count in gpu.clusters if size >= blocks))
        else:
            waves = ceil_div(blocks, gpu.multiprocessors)
        # A multiprocessor issues for four warps at once, and one warp alone cannot issue in every cycle.
        letters = max((own.received_bytes * (own.slices - 1) // own.slices for own in self.tilings), default=0)
        spilling = max((schedule.registers + letters / 4 / rows.team) / _REGISTERS, 1) ** 2
        crowding = max(self.teams * rows.team / 128, 1.5) * spilling
        barrier = _BARRIER_CYCLES * (rows.team > 32)

        tilings = {rows.sends[x]: own for x, own in zip(rows.exchanged, self.tilings)}
        now, arrivals, busy = 0.0, dict[Statement, float](), dict[int, float]()  # the last until when, for each round
        for statement in (own for x in schedule.step for own in (schedule.ahead if x is LOOK_AHEAD else [x])):
            now = max([now, *(arrivals.get(other, 0) for other in statement.needs)])
            now += (statement.issues * crowding + statement.stalls + barrier * (statement is BARRIER)) / _CYCLES
            if slot := statement.slot:
                start = max([now, *(until for earlier, until in busy.items() if earlier < slot.round)])
                arrivals[statement] = start + tilings[statement].cost
                busy[slot.round] = max(busy.get(slot.round, 0), start + tilings[statement].busy)
        moved = sum(port.whole.size * port.whole.dtype.itemsize for port in rows.sequence.ports if port.is_timed)
        return waves * (max(now, _LEAST) + _VOTE * bool(rows.going_on)) + moved / _MEMORY / gpu.multiprocessors
