"""`torch.fx.symbolic_trace` keeps torch's own modules whole, and steps into all others. Ours ask to be kept whole."""

from collections.abc import Callable
from typing import Any

from torch.fx import Proxy
from torch.nn import Module


def as_leaf(module: Module, forward: Callable[..., Any], input: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Record a call of `module`, from within `forward`."""
    if type(module).forward is not forward:  # the recorded call would run the subclass's part a second time
        raise TypeError(f"torch.fx cannot trace into {type(module).__name__}: make it a leaf module of the tracer")
    tracer: Any = input.tracer
    given = {name: value for name, value in kwargs.items() if value is not None}
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, *args), given)
