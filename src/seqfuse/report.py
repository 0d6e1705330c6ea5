"""`explain`: which path each layer of a model takes, and why."""

import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from seqfuse.core import trail


class Row(NamedTuple):
    name: str  # as in `named_modules`
    layer: str
    path: str
    reason: str  # why no faster path ran


class Report(tuple[Row, ...]):
    """A row for each layer, and one more for each further path that it took. Prints as a table."""

    def __repr__(self) -> str:
        lines = [Row("name", "layer", "path", "why no faster path")]
        lines += [row._replace(name=row.name or "(model)") for row in self]
        widths = [max(len(line[column]) for line in lines) for column in range(len(Row._fields))]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _is_ours(module: torch.nn.Module) -> bool:
    return any(cls.__module__.startswith("seqfuse.nn.") for cls in type(module).__mro__)


def explain(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` once, and report the path that each seqfuse layer took."""
    layers = {name: module for name, module in model.named_modules() if _is_ours(module)}
    taken: dict[str, list[trail.Note]] = {name: [] for name in layers}
    with trail.listening() as notes, ExitStack() as hooks:

        def collect(name: str, *_: Any) -> None:
            taken[name] += notes
            notes.clear()

        for name, module in layers.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: notes.clear()))
            hooks.enter_context(module.register_forward_hook(functools.partial(collect, name)))
        model(*args, **kwargs)
    return Report(
        Row(name, type(module).__name__, *note)
        for name, module in layers.items()
        for note in dict.fromkeys(taken[name] or [trail.Note("none", "it was not called")])
    )
