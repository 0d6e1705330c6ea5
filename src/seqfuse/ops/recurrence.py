"""The recurrence operator: any cell, over a stack of layers, on the best path."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse import reference
from seqfuse.cells import trace
from seqfuse.core import trail
from seqfuse.core.cell import Cell
from seqfuse.core.contract import Problem, StackPlan, Weights
from seqfuse.ops import passes, paths
from seqfuse.ops.passes import Call

Result = tuple[Tensor, tuple[Tensor, ...]]


class Stack(NamedTuple):
    """What the tensors of a call do not say."""

    cell: Cell
    layers: int = 1
    reverse: tuple[bool, ...] = (False,)
    bias: bool = True
    projected: bool = False


def tf32_allowed() -> bool:
    """torch's switch for cuDNN's recurrent layers."""
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"


def problem_of(stack: Stack, call: Call, training: bool) -> Problem:
    input, (gate_rows, h_size) = call.input, call.parameters[1].shape
    return Problem(
        trace(stack.cell),
        input.shape[2],
        gate_rows // stack.cell.gates,
        input.shape[1],
        input.dtype,
        input.dtype if call.initial is None else call.initial[0].dtype,
        stack.reverse,
        stack.layers,
        h_size if stack.projected else 0,
        stack.bias,
        input.dtype != torch.float32 or tf32_allowed(),
        training,
        call.lengths is not None,
        call.reset is not None,
        call.recurrent_mask is not None,
        call.keep is not None,
    )


def on_reference(stack: Stack, call: Call) -> Result:
    weights = passes.group(Weights, call.parameters, stack.layers, len(stack.reverse), stack.bias, stack.projected)
    return reference.stack(stack.cell, stack.reverse, call.input, weights, *call[2:])


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: StackPlan, problem: Problem, call: Call, *leaves: Tensor) -> tuple[Tensor, ...]:
        output, final, saved = passes.forward(plan, problem, call)
        ctx.plan, ctx.problem, ctx.keep_scale = plan, problem, call.keep_scale
        ctx.states, ctx.leaves = len(call.initial or ()), len(leaves)
        ctx.save_for_backward(call.lengths, call.reset, call.recurrent_mask, call.keep, *leaves, *saved)
        ctx.set_materialize_grads(False)
        return output, *final

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        lengths, reset, mask, keep, *rest = ctx.saved_tensors
        (input, *leaves), saved = rest[: ctx.leaves], rest[ctx.leaves :]
        initial = tuple(leaves[: ctx.states]) or None
        call = Call(input, leaves[ctx.states :], initial, lengths, reset, mask, keep, ctx.keep_scale)
        grad_output, *grad_final = map(_dense, grads)
        wanted = ctx.needs_input_grad[3:]
        return None, None, None, *passes.backward(ctx.plan, ctx.problem, call, saved, grad_output, grad_final, wanted)


def recurrence(stack: Stack, call: Call) -> Result:
    """The output [T, B, D * P] and the final state. The caller has checked every shape, dtype and device."""
    call = call._replace(
        input=call.input.contiguous(),
        parameters=[parameter.contiguous() for parameter in call.parameters],
        initial=call.initial and tuple(part.contiguous() for part in call.initial),
        reset=_dense(call.reset),
    )
    leaves = (call.input, *(call.initial or ()), *call.parameters)
    training = torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)
    problem = problem_of(stack, call, training)
    path, plan, reason = paths.choose(problem, call.input.device, trail.local.forced)
    trail.note(path, reason)
    if plan is None:
        return on_reference(stack, call)
    if not training:
        return passes.forward(plan, problem, call)[:2]
    output, *final = _Recurrence.apply(plan, problem, call, *leaves)
    return output, tuple(final)
