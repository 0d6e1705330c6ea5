"""From a cell's function to its equations: record it, and record torch differentiating it."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse.cells.lowering import RULES, Builder, Unfusable
from seqfuse.core.cell import Cell
from seqfuse.core.graph import Equations, Node, Program

_SHAPE = (2, 3)


class _Recorder(TorchDispatchMode):
    """Runs operators on tiny tensors, and keeps for each tensor the node that says what it holds.

    `make_fx` would do the same, but it imports dynamo and Triton, and fails inside activation checkpointing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.build = Builder()
        self._nodes: dict[int, Node] = {}  # by address, which aliases and in-place results share
        self._alive: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def _bind(self, tensor: Tensor, node: Node) -> Tensor:
        self._nodes[tensor.data_ptr()] = node
        self._alive.append(tensor)
        return tensor

    def inputs(self, group: str, count: int) -> tuple[Tensor, ...]:
        make = functools.partial(torch.full, _SHAPE, 0.5, dtype=torch.float32, device="cpu", requires_grad=True)
        return tuple(self._bind(make(), self.build.input(group, index)) for index in range(count))

    def node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.data_ptr() not in self._nodes:
            raise Unfusable("a tensor that is not one of its arguments")
        return self._nodes[value.data_ptr()]

    def numbers(self, tensors: Sequence[Tensor | None]) -> tuple[Node, ...]:
        return tuple(self.build.number(0.0 if tensor is None else self.node(tensor)) for tensor in tensors)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        rule = RULES.get(name.removesuffix("_"))
        if rule is None:
            raise Unfusable(f"the operation {name}")
        node = rule(self.build, *map(self.node, args), **{key: self.node(value) for key, value in kwargs.items()})
        return self._bind(operator(*args, **kwargs), node)


def _rewrite(build: Builder, program: Program, replace: Callable[[Node], Node | None]) -> Program:
    def visit(node: Node, *args: Node) -> Node:
        return replace(node) or (build(node.op, *args) if args else node)

    return Program(program.fold(visit))


def _split_gates(build: Builder, gates: int, programs: Sequence[Program]) -> tuple[int, ...]:
    """The gates whose `wx` or `wh` is read by anything but their sum."""
    nodes = [node for program in programs for node in program.nodes]
    outputs = {node for program in programs for group in program.outputs.values() for node in group}

    def is_split(gate: int) -> bool:
        pair = {build.input("wx", gate), build.input("wh", gate)}
        readers = (node for node in nodes if pair & set(node.args))
        return bool(pair & outputs) or any(node.op != "add" or set(node.args) != pair for node in readers)

    return tuple(filter(is_split, range(gates)))


def _in_slots(build: Builder, gates: int, split: tuple[int, ...], program: Program) -> Program:
    def slot(node: Node) -> Node | None:
        if node.group in ("wx", "wh") and node.index in split:
            return build.input("slot", node.index if node.group == "wx" else gates + split.index(node.index))
        first = node.args[0] if node.args else node
        if first.group in ("wx", "wh") and first.index not in split:
            return build.input("slot", first.index)
        return None

    return _rewrite(build, program, slot)


def _record(cell: Cell) -> Equations:
    recorder = _Recorder()
    build, gates = recorder.build, cell.gates
    wx, wh, state = recorder.inputs("wx", gates), recorder.inputs("wh", gates), recorder.inputs("state", cell.states)
    vectors = dict(zip(cell.vectors, recorder.inputs("vector", len(cell.vectors))))
    grad = recorder.inputs("grad", cell.states)
    with recorder:
        following = tuple(cell.function(wx, wh, state, **vectors))
        forward = Program({"state": recorder.numbers(following)})
        if cell.operand is not None:
            second = Program({"operand": recorder.numbers([cell.operand(wx, wh[: -cell.late], state, **vectors)])})
        else:
            leaves = (*wx, *wh, *state, *vectors.values())
            grads = recorder.numbers(torch.autograd.grad(following, leaves, grad, allow_unused=True))
            second = Program({"all": grads})

    split = _split_gates(build, gates, (forward, second))
    forward, second = (_in_slots(build, gates, split, program) for program in (forward, second))
    if cell.operand is not None:
        return Equations(gates, split, cell.initial, len(vectors), forward, None, cell.late, second)
    grads, states_end = second.outputs["all"], 2 * gates + cell.states
    slots = grads[:gates] + tuple(grads[gates + gate] for gate in split)
    backward = Program({"slot": slots, "state": grads[2 * gates : states_end], "vector": grads[states_end:]})
    return Equations(gates, split, cell.initial, len(vectors), forward, backward)


@functools.cache
def trace(cell: Cell) -> Equations:
    """The cell's equations. Raises `Unfusable` if it is more than element-wise arithmetic."""
    # A fresh thread has none of the caller's modes: no inference mode, autocast, transform or checkpointing hook.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_record, cell).result()
