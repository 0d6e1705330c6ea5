"""Getting lengths and other small tables to the kernels, without ever waiting for the device."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from seqfuse.ops import eager


def is_readable(table: Tensor) -> bool:
    """Whether Python may look at the values: they exist, and no recorded program would keep what it saw."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return type(table) is Tensor and not table.is_meta


def upload(table: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of a host tensor on `device`. The caller may overwrite `table` at once."""
    if device.type != "cuda" or not is_readable(table):
        return table.to(device, dtype, copy=True)
    # A CUDA graph reads this buffer again at each replay. torch's allocator keeps it for as long as the graph lives.
    pinned = torch.empty(table.shape, dtype=dtype, device="cpu", pin_memory=True)
    return pinned.copy_(table).to(device, non_blocking=True)


@functools.cache
def _cuda() -> Any:
    """Imported on first use, since it needs CUDA's bindings."""
    return importlib.import_module("seqfuse.cuda.lengths")


@functools.lru_cache(1024)
def _writer(batch: int, device: int) -> Any:
    return _cuda().Writer(batch, device, eager.allocator((batch,), torch.int32, device))


def host_lengths(values: list[int], steps: int, input: Tensor) -> Tensor:
    """Checked values, as int32 on the input's device."""
    if input.is_cuda and eager.mode(input) == eager.DIRECT and 0 < len(values) <= _cuda().CAPACITIES[-1]:
        return _writer(len(values), input.get_device()).from_host(values, steps)
    return upload(torch.tensor(values, dtype=torch.int32, device="cpu"), torch.int32, input.device)


def unread_lengths(lengths: Tensor, steps: int, input: Tensor) -> Tensor:
    """Values that the host has not seen, as int32 on the input's device, which asserts that they are in range."""
    if lengths.device != input.device or lengths.dtype not in (torch.int64, torch.int32):
        lengths = lengths.to(input.device, torch.int64, non_blocking=input.is_cuda)
    if lengths.is_cuda and eager.mode(lengths) == eager.DIRECT and (batch := lengths.numel()):
        return _writer(batch, lengths.get_device()).from_device(lengths, steps)
    # All of torch's indexing asserts, and every compiler and exporter keeps it.
    return torch.arange(steps + 1, dtype=torch.int32, device=input.device).gather(0, lengths)
