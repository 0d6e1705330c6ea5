"""The small jobs around `lengths=`, one launch each: a short call has no room for several of torch's operators."""

import functools
from collections.abc import Callable
from importlib.resources import files

import torch
from torch import Tensor

from seqfuse.core.contract import ceil_div
from seqfuse.jit.driver import Kernel
from seqfuse.jit.nvrtc import Source

TYPES = {torch.int64: "long long", torch.int32: "int"}
# How many host values fit in a launch's 4 KB of arguments, and the smaller sizes that are quicker to fill.
CAPACITIES = (1, 64, 256, 500)
WORDS = {16: "uint4", 2: "unsigned short"}  # by their bytes
_THREADS = 256


def _source(name: str, file: str, definitions: str) -> Source:
    return Source(name, definitions + "\n" + (files("seqfuse.cuda") / "kernels" / file).read_text())


def lengths_source(dtype: torch.dtype, capacity: int) -> Source:
    return _source(
        "write_lengths", "lengths.cu", f"using Length = {TYPES[dtype]}; constexpr int CAPACITY = {capacity};"
    )


def padding_source(word: int) -> Source:
    return _source("zero_padding", "padding.cu", f"using Word = {WORDS[word]};")


@functools.cache
def _kernel(source: Callable[..., Source], device: int, *arguments: object) -> Kernel:
    return Kernel(source(*arguments), device, _THREADS)


def from_device(lengths: Tensor, steps: int) -> Tensor:
    """Converted to int32, and checked by a device-side assertion. `lengths` is not empty, and in one of `TYPES`."""
    (batch,), (stride,) = lengths.shape, lengths.stride()
    out = lengths.new_empty(batch, dtype=torch.int32)
    fields = (out.data_ptr(), batch, steps, lengths.data_ptr(), stride, 0)
    _kernel(lengths_source, lengths.get_device(), lengths.dtype, 1)((ceil_div(batch, _THREADS), 1, 1), fields)
    return out


def from_host(lengths: list[int], steps: int, device: torch.device) -> Tensor:
    """The values travel as the launch's arguments, so a CUDA graph keeps them. There are 1 to `CAPACITIES[-1]`."""
    batch = len(lengths)
    capacity = next(size for size in CAPACITIES if size >= batch)
    out = torch.empty(batch, dtype=torch.int32, device=device)
    fields = [out.data_ptr(), batch, steps, 0, 0, *lengths] + [0] * (capacity - batch)
    _kernel(lengths_source, device.index, torch.int64, capacity)((ceil_div(batch, _THREADS), 1, 1), fields)
    return out


def without_padding(input: Tensor, lengths: Tensor) -> Tensor:
    """A copy of a layer's input with zeros past each sequence's end, where it may have held NaN."""
    out, (_, batch, size), address = torch.empty_like(input), input.shape, input.data_ptr()
    row_bytes = size * input.itemsize
    word = 2 if address % 16 or row_bytes % 16 else 16
    total = input.nbytes // word
    fields = (out.data_ptr(), address, lengths.data_ptr(), batch, row_bytes // word, total)
    _kernel(padding_source, input.get_device(), word)((ceil_div(total, _THREADS), 1, 1), fields)
    return out
