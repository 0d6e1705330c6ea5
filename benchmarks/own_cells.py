"""Training time of the manual's three cells, beside the built-in LSTM and the same function in a Python loop.

python benchmarks/own_cells.py [--device cpu] [--dtype float16] [--seconds 0.1]
"""

import argparse
import copy
import functools
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

import seqfuse
from seqfuse.bench.timing import plain_ms, replayed_ms

STEPS, BATCH, HIDDEN = 256, 32, 256
ROUNDS = 5
CELLS: dict[str, dict[str, Any]] = {
    "peephole": {"gates": 4, "states": 2},
    "minimal": {"gates": 2},
    "slstm": {"gates": 4, "initial": (0, 0, 0, -torch.inf)},
}


class Case(NamedTuple):
    name: str
    path: str
    fused: Callable[[], Any]
    loop: Callable[[], Any] | None = None
    error: float = 0.0  # the largest among the output and the gradients, relative L2 against float64


def from_manual(name: str) -> Callable[..., Any]:
    manual, namespace = (Path(__file__).parents[1] / "docs" / "cells.md").read_text(), {"torch": torch}
    exec(re.findall(rf"^def {name}\(.*?\n\n\n", manual, re.M | re.S)[0], namespace)
    return namespace[name]


def python_loop(layer: seqfuse.nn.Recurrent, input: Tensor) -> tuple[Tensor]:
    """As a careful user would write it, with the input's product outside the loop."""
    vectors = {name: getattr(layer, f"{name}_l0") for name in layer.vectors}
    state, outputs = tuple(input.new_full((BATCH, HIDDEN), value) for value in layer.initial), []
    for wx in linear(input, layer.weight_ih_l0, layer.bias_ih_l0).unbind():
        wh = linear(state[0], layer.weight_hh_l0, layer.bias_hh_l0)
        state = layer.cell(wx.chunk(layer.gates, 1), wh.chunk(layer.gates, 1), state, **vectors)
        outputs.append(state[0])
    return (torch.stack(outputs),)


def training(layer: Any, input: Tensor, *, loop: bool = False) -> Callable[[], list[Tensor]]:
    forward = functools.partial(python_loop, layer) if loop else layer
    leaves, upstream = (input.detach().requires_grad_(), *layer.parameters()), input.flip(0)

    def call() -> list[Tensor]:
        output = forward(leaves[0])[0]
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    return call


def cases(device: torch.device, dtype: torch.dtype) -> list[Case]:
    """The built-in LSTM, then each cell. All have run once, and the cells are checked against float64."""
    torch.manual_seed(0)
    input = torch.randn(STEPS, BATCH, HIDDEN, device=device, dtype=dtype)
    lstm = seqfuse.nn.LSTM(HIDDEN, HIDDEN, device=device, dtype=dtype)
    found = [Case("LSTM", seqfuse.explain(lstm, input)[0].path, training(lstm, input))]
    found[0].fused()
    for name, arguments in CELLS.items():
        layer = seqfuse.nn.Recurrent(from_manual(name), HIDDEN, HIDDEN, **arguments, device=device, dtype=dtype)
        fused, loop = training(layer, input), training(layer, input, loop=True)
        truth = training(copy.deepcopy(layer).double(), input.double(), loop=True)()
        error = max(((ours - true).norm() / true.norm()).nan_to_num(1).item() for ours, true in zip(fused(), truth))
        if error > (2e-2 if dtype == torch.bfloat16 else 3e-3):
            raise SystemExit(f"{name} in {dtype} is wrong by {error:.1e}")
        loop()
        found.append(Case(name, seqfuse.explain(layer, input)[0].path, fused, loop, error))
    return found


def report(found: list[Case], device: torch.device, seconds: float) -> None:
    # In turns, so that a drifting clock meets all alike.
    rounds = [[plain_ms(case.fused, device, seconds / ROUNDS) for case in found] for _ in range(ROUNDS)]
    times = [statistics.median(own) for own in zip(*rounds)]
    for case, ms in zip(found, times):
        line = f"{case.name:9} {case.path:9} {ms:8.3f} ms"
        if device.type == "cuda":
            line += f" ({replayed_ms(case.fused, device, seconds / ROUNDS):.3f} replayed)"
        if case.loop is not None:
            loop_ms = plain_ms(case.loop, device, seconds)
            line += (
                f"  {ms / times[0]:.2f}x LSTM's  loop {loop_ms:.1f} ms = {loop_ms / ms:.1f}x  error {case.error:.1e}"
            )
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=0.1)
    options = parser.parse_args()
    report(cases(options.device, getattr(torch, options.dtype)), options.device, options.seconds)
