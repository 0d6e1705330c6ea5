"""The single-step operator: one step of a built-in cell, from its weights or from their products.

The kernels take a few microseconds, so the host's time decides. Calls that look alike are checked and planned once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse.core import trail
from seqfuse.ops import eager, paths, single_library, single_passes, switches
from seqfuse.ops.opaque import opaque
from seqfuse.ops.single_passes import Choice

_MOST_KNOWN = 4096
known: dict[tuple[Any, ...], Choice] = {}


class _SingleStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: str, choice: Any, *operands: Any) -> tuple[Tensor, ...]:
        following, tape = single_passes.allocate(choice.problem, operands)
        choice.plan.forward(operands, following, tape)
        ctx.constants = cell, choice
        ctx.save_for_backward(*operands, tape)
        ctx.set_materialize_grads(False)
        return following

    @staticmethod
    @opaque
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (cell, choice), wanted = ctx.constants, ctx.needs_input_grad[2:]
        # A saved-tensor hook may give back other strides than it took.
        *operands, tape = single_passes.dense(ctx.saved_tensors)
        if single_library.needs_reference(grads):
            return None, None, *single_library.reference_gradients(cell, operands, grads, wanted)
        return None, None, *single_passes.backward(choice.plan, choice.problem, operands, tape, grads, wanted)


def _on_reference(cell: str, operands: Sequence[Any], reason: str) -> tuple[Tensor, ...]:
    eager.note("reference", reason)
    return single_passes.on_reference(cell, *operands)


def _indirect(cell: str, operands: Sequence[Any], mode: str) -> tuple[Tensor, ...]:
    single_passes.check(cell, operands)
    if mode == eager.PLAIN or switches.forced == "reference":
        if not torch.compiler.is_compiling():
            paths.fall_back(eager.why_plain(), trail.local.forced)
        return _on_reference(cell, operands, eager.why_plain())
    if operands[0].shape[1] == 0:
        return _on_reference(cell, operands, "the input is empty")
    if not single_library.has_kernels(cell, operands[0].dtype, operands[0].device):
        return _on_reference(cell, operands, "no kernel serves this dtype on this device")
    return single_library.call_operator(cell, operands)


def single_step(cell: str, operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """The next states. `cell` is a key of `single_passes.CELLS`, and `core.single` lists the operands."""
    mode = eager.mode(*operands)
    if mode is not eager.DIRECT:
        return _indirect(cell, operands, mode)
    training, forced = eager.needs_grad(*operands), trail.local.forced
    key = (cell, training, forced, *[t if t is None else (t.shape, t.dtype, t.device) for t in operands])
    choice = known.get(key)
    if choice is None:
        single_passes.check(cell, operands)
        if operands[0].numel() == 0 or operands[-1].numel() == 0:
            return _on_reference(cell, operands, "the input is empty")
        if len(known) >= _MOST_KNOWN:
            known.clear()
        problem = single_passes.problem_of(cell, operands, training)
        choice = known[key] = single_passes.choose(problem, operands[0].device, forced)
    path, plan, reason, problem = choice
    if plan is None:
        return _on_reference(cell, operands, reason)
    trail.note(path, reason)
    operands = single_passes.dense(operands)
    if training:
        return _SingleStep.apply(cell, choice, *operands)
    following, _ = single_passes.allocate(problem, operands)
    plan.forward(operands, following, None)
    return following
