"""Small tables that the host makes and the kernels read."""

import torch
from torch import Tensor

from seqfuse.ops import modes


def upload(table: Tensor, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    """`table` on `device`, without waiting for the device. The caller may overwrite `table` at once."""
    if device.type != "cuda" or modes.recording() or modes.transform():
        return table.to(device, dtype)
    # A CUDA graph reads this buffer again at each replay. torch's allocator keeps it for as long as the graph lives.
    pinned = torch.empty(table.shape, dtype=dtype or table.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(table).to(device, non_blocking=True)
