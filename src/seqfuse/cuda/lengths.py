"""`lengths=` in one launch. A short call has no room for torch's two operators, or for a copy through pinned memory."""

import functools
from importlib.resources import files

import torch
from torch import Tensor

from seqfuse.core.contract import ceil_div
from seqfuse.jit.driver import Kernel
from seqfuse.jit.nvrtc import Source

TYPES = {torch.int64: "long long", torch.int32: "int"}
# How many host values fit in a launch's 4 KB of arguments, and the smaller sizes that are quicker to fill.
CAPACITIES = (1, 64, 256, 500)
_THREADS = 128


def source(dtype: torch.dtype, capacity: int) -> Source:
    text = (files("seqfuse.cuda") / "kernels" / "lengths.cu").read_text()
    return Source("write_lengths", f"using Length = {TYPES[dtype]};\nconstexpr int CAPACITY = {capacity};\n{text}")


@functools.cache
def _kernel(dtype: torch.dtype, capacity: int, device: int) -> Kernel:
    return Kernel(source(dtype, capacity), device, _THREADS)


def from_device(lengths: Tensor, steps: int) -> Tensor:
    """Converted to int32, and checked by a device-side assertion. `lengths` is not empty, and in one of `TYPES`."""
    (batch,), (stride,) = lengths.shape, lengths.stride()
    out = lengths.new_empty(batch, dtype=torch.int32)
    fields = (out.data_ptr(), batch, steps, lengths.data_ptr(), stride, 0)
    _kernel(lengths.dtype, 1, lengths.get_device())((ceil_div(batch, _THREADS), 1, 1), fields)
    return out


def from_host(lengths: list[int], steps: int, device: torch.device) -> Tensor:
    """The values travel as the launch's arguments, so a CUDA graph keeps them. There are 1 to `CAPACITIES[-1]`."""
    batch = len(lengths)
    capacity = next(size for size in CAPACITIES if size >= batch)
    out = torch.empty(batch, dtype=torch.int32, device=device)
    fields = [out.data_ptr(), batch, steps, 0, 0, *lengths] + [0] * (capacity - batch)
    _kernel(torch.int64, capacity, device.index)((ceil_div(batch, _THREADS), 1, 1), fields)
    return out
