"""`explain`: which path each layer of a model takes, and why."""

import functools
import sys
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from seqfuse.convert import is_ours, obstacle
from seqfuse.core import trail


class Row(NamedTuple):
    name: str  # as in `named_modules`
    layer: str
    path: str  # "torch" if the layer did not go through seqfuse, "none" if it was not called
    reason: str  # why no faster path ran


class Report(tuple[Row, ...]):
    """A row for each layer, and one more for each further path that it took. Prints as a table."""

    def __repr__(self) -> str:
        lines = [Row("name", "layer", "path", "why no faster path")]
        lines += [row._replace(name=row.name or "(model)") for row in self]
        widths = [max(len(line[column]) for line in lines) for column in range(len(Row._fields))]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _watch(model: torch.nn.Module, args: Any, kwargs: Any) -> dict[torch.nn.Module, list[trail.Note]]:
    """Run the model. For each of our layers that it called, the notes taken while that was the innermost one."""
    taken: dict[torch.nn.Module, list[trail.Note]] = {}
    running: list[torch.nn.Module] = []
    with trail.listening() as notes, ExitStack() as undo:

        def cross(entering: bool, module: torch.nn.Module, *_: Any) -> None:
            if running:
                taken.setdefault(running[-1], []).extend(notes)
            notes.clear()
            running.append(module) if entering else running.pop()

        for module in filter(is_ours, model.modules()):
            undo.enter_context(module.register_forward_pre_hook(functools.partial(cross, True), prepend=True))
            undo.enter_context(module.register_forward_hook(functools.partial(cross, False), always_call=True))
        if "torch._dynamo" in sys.modules:  # compiled code would skip the hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        model(*args, **kwargs)
    return taken


def explain(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Run `model(*args, **kwargs)` once, and report the path that each seqfuse layer took.

    The report also lists the layers that `accelerate` leaves alone, with the reason.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    taken = _watch(model, args, kwargs)
    rows = []
    for name, module in model.named_modules():
        if module in taken:
            notes = taken[module] or [trail.Note("torch", "its forward did not reach seqfuse's")]
        elif is_ours(module):
            notes = [trail.Note("none", "it was not called")]
        else:
            notes = [trail.Note("torch", f"not converted: {reason}")] if (reason := obstacle(module)) else []
        rows += [Row(name, type(module).__name__, *note) for note in dict.fromkeys(notes)]
    return Report(rows)
