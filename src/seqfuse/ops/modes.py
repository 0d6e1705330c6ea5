"""What torch is doing around a call. Kernels read raw memory, so they run only when torch is doing nothing special."""

import torch
from torch.autograd import forward_ad


def transform() -> str | None:
    """Why only torch's own operations can serve the current call, if a function transform is the reason."""
    if torch._C._are_functorch_transforms_active():
        return "it runs under a torch.func transform"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    return None


def recording() -> bool:
    """Whether something wants to see each operator: a compiler, a tracer or a dispatch mode, such as fake tensors."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast asks for on this device, if it is on."""
    if torch._C._is_any_autocast_enabled() and device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None
