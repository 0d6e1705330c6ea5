"""The operands of a filter's gradient as cuDNN's tensor cores take them, in one pass and one copy."""

import functools
import math

import torch
import triton
import triton.language as tl

from seqfuse.backends.common.operations import Round
from seqfuse.backends.triton import emit
from seqfuse.runtime.program import Program
from seqfuse.runtime.words import ceil_div

_TILE = 64


@triton.jit
def _round_and_turn(x, turned, CHANNELS: tl.constexpr, PIXELS: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """From `[images, CHANNELS, PIXELS]` to `[images, PIXELS, CHANNELS]`."""
    tiles: tl.constexpr = (PIXELS + TILE - 1) // TILE
    tile = tl.program_id(0).to(tl.int64)
    image = tile // tiles * (CHANNELS * PIXELS)
    pixel = tile % tiles * TILE + tl.arange(0, TILE)[None, :]
    channel = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    inside = (channel < CHANNELS) & (pixel < PIXELS)
    exact = tl.load(x + image + channel * PIXELS + pixel, inside)
    rounded = ((exact.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    rounded = tl.where(exact == exact, rounded, float("nan"))  # a NaN may have wrapped around
    tl.store(turned + image + pixel * CHANNELS + channel, rounded, inside)


@functools.lru_cache(256)
def to_tf32(device: int, image: tuple[int, ...]) -> Round:
    """For any number of such images. The result has its channels last in memory, or cuDNN would copy it again."""
    program, (channels, *sides) = Program(device), image
    images, pixels = program.size(), math.prod(sides)
    x = program.input("a filter's operand", (images, *image), torch.float32)
    turned = program.result((images, *sides, channels), torch.float32)
    grid = images * ceil_div(pixels, _TILE), ceil_div(channels, _TILE)
    emit.launch(program, _round_and_turn, grid, x=x, turned=turned, CHANNELS=channels, PIXELS=pixels, TILE=_TILE)
    replay = program.finish()
    return lambda x: replay((len(x),), [x.contiguous()])[0].movedim(-1, 1)
