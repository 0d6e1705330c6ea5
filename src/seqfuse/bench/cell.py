"""The benchmark of a single step: `LSTMCell` or `GRUCell`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from seqfuse.bench import modules
from seqfuse.bench.compare import Setting, compare, require_memory, verify
from seqfuse.bench.record import Measurement
from seqfuse.bench.workloads import Workload


def _arguments(inputs: list[Tensor]) -> tuple[Tensor, Tensor | tuple[Tensor, ...]]:
    input, *state = inputs
    return input, tuple(state) if len(state) > 1 else state[0]


def _bind(cell: nn.Module, inputs: list[Tensor], incoming: list[Tensor], backward: bool) -> Callable[[], tuple]:
    """The call that is timed. It gives the next state and the gradients."""
    input, state = _arguments(inputs)
    if not backward:
        return lambda: (cell(input, state), ())
    leaves = [*inputs, *cell.parameters()]

    def train() -> tuple:
        following = cell(input, state)
        return following, torch.autograd.grad(following, leaves, incoming)

    return train


def _results(cell: nn.Module, inputs: list[Tensor], incoming: list[Tensor], backward: bool) -> dict[str, Tensor]:
    dtype = next(cell.parameters()).dtype
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    state, gradients = _bind(cell, inputs, [tensor.to(dtype) for tensor in incoming], backward)()
    results = dict(zip("hc", state if isinstance(state, tuple) else (state,)))
    names = ["input", *results, *dict(cell.named_parameters())]
    results.update((f"the gradient of {name}", gradient) for name, gradient in zip(names, gradients))
    return {name: tensor.detach() for name, tensor in results.items()}


def run(cell: str, hidden: int, batch: int, setting: Setting) -> Iterator[Measurement]:
    step = Workload(f"{cell}Cell {hidden}x{batch}", cell, 1, 1, hidden, hidden, batch)
    require_memory((step.weights + 8 * batch * hidden) * (2 * setting.dtype.itemsize + 8), setting.device)
    torch.manual_seed(0)
    cells = modules.build(f"{cell}Cell", setting, hidden, hidden)
    states = 2 if cell == "LSTM" else 1
    inputs = [modules.random(setting, batch, hidden).requires_grad_() for _ in range(1 + states)]
    incoming = [modules.random(setting, batch, hidden) for _ in range(states)]
    with torch.set_grad_enabled(setting.backward):
        row = compare(
            step.name,
            setting,
            _bind(cells.ours, inputs, incoming, setting.backward),
            _bind(cells.peer, inputs, incoming, setting.backward),
            verify(*(_results(each, inputs, incoming, setting.backward) for each in cells)),
            path=modules.path_of(cells.ours, *_arguments(inputs)),
            flops=step.flops(setting.backward),
            shape={"hidden": hidden, "batch": batch},
        )
    yield row
