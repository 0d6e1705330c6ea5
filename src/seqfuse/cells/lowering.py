"""torch's element-wise operators, and those of their gradients, in terms of the graph's few operations."""

from collections.abc import Callable
from typing import Any

from seqfuse.core.graph import Node

Operand = Node | float


class Unfusable(Exception):
    """A cell does something that a kernel cannot. The message names it."""


class Builder:
    """Makes nodes, and gives equal expressions the same one."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Node] = {}

    def _intern(self, node: Node) -> Node:
        return self._known.setdefault((node.op, node.args, repr(node.value), node.group, node.index), node)

    def input(self, group: str, index: int) -> Node:
        return self._intern(Node("input", group=group, index=index))

    def number(self, x: Operand) -> Node:
        if not isinstance(x, Node):
            return self._intern(Node("const", value=float(x)))
        return self("where", x, 1.0, 0.0) if x.is_boolean else x

    def truth(self, x: Operand) -> Node:
        return x if isinstance(x, Node) and x.is_boolean else self("ne", x, 0.0)

    def __call__(self, op: str, *operands: Operand) -> Node:
        truths = len(operands) if op in ("and", "or", "not") else op == "where"
        args = (*map(self.truth, operands[:truths]), *map(self.number, operands[truths:]))
        if op == "mul" and self.number(1.0) in args:
            return args[args[0] is self.number(1.0)]
        return self._intern(Node(op, args))


def _same(op: str) -> Callable[..., Node]:
    return lambda b, *operands: b(op, *operands)


# Each rule takes the builder and then the operator's own arguments, with nodes in place of tensors.
RULES: dict[str, Callable[..., Any]] = {
    **{op: _same(op) for op in ("mul", "neg", "tanh", "sigmoid", "where")},
    **dict.fromkeys(("alias", "clone", "detach"), lambda b, x, **_: x),
    "add": lambda b, x, y, alpha=1: b("add", x, b("mul", y, alpha)),
    "sub": lambda b, x, y, alpha=1: b("sub", x, b("mul", y, alpha)),
    "relu": lambda b, x: b("maximum", x, 0.0),
    "sigmoid_backward": lambda b, grad, y: b("mul", grad, b("mul", y, b("sub", 1.0, y))),
    "tanh_backward": lambda b, grad, y: b("mul", grad, b("sub", 1.0, b("mul", y, y))),
    "threshold_backward": lambda b, grad, x, threshold: b("where", b("le", x, threshold), 0.0, grad),
}
