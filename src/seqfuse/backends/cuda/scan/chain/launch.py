"""A chain's two launches: one that clears its channels and packs weights, and the loop."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from seqfuse.backends.common import sources
from seqfuse.backends.contracts.scan import Buffers
from seqfuse.backends.cuda.scan.chain.layout import Chain
from seqfuse.backends.cuda.scan.chain.source import fields, source
from seqfuse.backends.cuda.scan.chain.tiling import THREADS, WARPS
from seqfuse.runtime import kernels
from seqfuse.runtime.buffers import Buffer
from seqfuse.runtime.kernels import Kernel
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import Int, ceil_div

MOST_PRODUCTS, MOST_TENSORS = 24, 480  # as a kernel's parameters hold
_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class _Weight(NamedTuple):
    address: Int = 0
    type: int = 0
    strides: tuple[int, ...] = (0, 0, 0)
    heads: int = 0
    depth: int = 0
    width: int = 0
    slices: int = 0
    across: int = 0
    splits: int = 0
    chunks: int = 0
    strips: int = 0
    parts: int = 0
    fragments: Int = 0


class _Pack(NamedTuple):
    channels: Int
    channel_words: int
    weights: list[_Weight]


class _Arguments(NamedTuple):
    steps: Int
    channels: Int
    fragments: Int
    ran: Buffer | None
    tensors: list[Buffer]


def _pack(program: Program, chain: Chain, constants: Sequence[Buffer], channels: Int, fragments: Int) -> None:
    weights, panels = [], 0
    for view, own, in_place, offset in zip(chain.weights, chain.tilings, chain.in_place, chain.fragment_offsets):
        if in_place:
            continue
        weight, panels = constants[view.base.index], max(panels, own.panels)
        weights.append(
            _Weight(
                address=weight.address + view.offset * weight.dtype.itemsize,
                type=_TYPES[weight.dtype],
                strides=view.strides,
                fragments=fragments + offset,
                **fields(own.product, "heads depth width parts"),
                **fields(own, "slices across splits chunks strips"),
            )
        )
    clearing = ceil_div(chain.channel_bytes, 16 * THREADS * (len(weights) or 1))
    grid = (max(panels * WARPS, clearing), len(weights) or 1)
    weights += [_Weight()] * (MOST_PRODUCTS - len(weights))
    kernel = Kernel(sources.source("chain_pack"), THREADS, 4 * WARPS)
    kernels.launch(program, kernel, grid, _Pack(channels, chain.channel_bytes // 16, weights))


class Plan(NamedTuple):
    chain: Chain
    cost: float

    @property
    def kernel(self) -> Kernel:
        return Kernel(source(self.chain), self.chain.threads, self.chain.shared_bytes, self.chain.is_cooperative)

    def emit(self, program: Program, buffers: Buffers) -> None:
        chain, channels = self.chain, 0
        tensors = [*buffers.initial, *buffers.inputs, *buffers.constants, *buffers.final, *buffers.outputs]
        for weight in itertools.compress(chain.weights, chain.in_place):
            assert buffers.constants[weight.base.index].starts_on(16), weight
        with program.scope():
            if scratch_bytes := chain.channel_bytes + chain.fragment_offsets[-1]:
                channels = program.scratch((scratch_bytes,), torch.uint8).address  # type: ignore[assignment]
                _pack(program, chain, buffers.constants, channels, channels + chain.channel_bytes)
            arguments = _Arguments(buffers.steps, channels, channels + chain.channel_bytes, buffers.ran, tensors)
            kernels.launch(program, self.kernel, chain.grid, arguments)
