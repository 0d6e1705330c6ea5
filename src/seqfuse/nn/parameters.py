"""Reading a module's parameters quickly."""

from typing import Any

from torch.nn import Module


def parameter(module: Module, name: str) -> Any:
    """`getattr`, without the microsecond that `Module` takes to find a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)
