"""Small tables that the host makes and the kernels read."""

import torch
from torch import Tensor


def is_readable(table: Tensor) -> bool:
    """Whether Python may look at the values: they exist, and no recorded program would keep what it saw."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return type(table) is Tensor and not table.is_meta


def upload(table: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy of `table` on `device`, without waiting for the device. The caller may overwrite `table` at once."""
    if device.type != "cuda" or not is_readable(table):
        return table.to(device, dtype, copy=True)
    # A CUDA graph reads this buffer again at each replay. torch's allocator keeps it for as long as the graph lives.
    pinned = torch.empty(table.shape, dtype=dtype, device="cpu", pin_memory=True)
    return pinned.copy_(table).to(device, non_blocking=True)
