"""Self-attention with both of its projections as one operator.

At common sizes the GPU waits for the host, so what counts is the number of calls: three launches forward and one node
for autograd, with Q, K and V, and their gradients, staying in one buffer.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqfuse.core import attention as meaning
from seqfuse.core.attention import Masks, Rule
from seqfuse.ops import attention, eager, linear
from seqfuse.ops.linear import dense


class Layer(NamedTuple):
    heads: int
    batch_first: bool
    rule: Rule


def split_heads(projected: Tensor, parts: int, heads: int, batch_first: bool) -> tuple[Tensor, ...]:
    """Views [batch, heads, tokens, head size] of the `parts` that lie side by side in a projection."""
    split = projected.unflatten(2, (parts, heads, projected.shape[2] // (parts * heads)))
    return tuple(part.transpose(1, 2) if batch_first else part.permute(1, 2, 0, 3) for part in split.unbind(2))


def _tokens_outside(heads: Tensor, batch_first: bool) -> Tensor:
    return heads.transpose(1, 2) if batch_first else heads.permute(2, 0, 1, 3)


def merge_heads(heads: Tensor, batch_first: bool) -> Tensor:
    return _tokens_outside(heads, batch_first).flatten(2)


def _serves(x: Tensor, parameters: tuple[Any, ...], layer: Layer) -> bool:
    (outer, inner, embed), dtype, device = x.shape, x.dtype, x.get_device()
    for parameter, shape in zip(parameters, ((3 * embed, embed), (3 * embed,), (embed, embed), (embed,))):
        if parameter is not None and (
            parameter.shape != shape or parameter.dtype is not dtype or parameter.get_device() != device
        ):
            return False
    if not (outer and inner) or attention.why_no_kernel(x, embed // layer.heads):
        return False
    return 3 * embed * (1 if layer.batch_first else inner) < attention.own_path("cuda").LONGEST_ROW


def _forward(x: Tensor, parameters: Any, masks: Masks, layer: Layer, training: bool) -> tuple[Tensor, Any, Any]:
    """The result, the vendor's path if one ran, and what `_backward` needs."""
    in_weight, in_bias, out_weight, out_bias = parameters
    heads, batch_first, rule = layer
    qkv = linear.project(dense(x), dense(in_weight), in_bias if in_bias is None else dense(in_bias))
    tokens, vendor = x.shape[batch_first], None
    reason = attention.why_not_vendors(masks, rule, x, tokens)
    if not reason:
        q, k, v = split_heads(qkv, 3, heads, batch_first)
        vendor = attention.vendor_for(q, k, v, rule)
    if vendor:
        by_head, saved = vendor.forward(q, k, v, masks, rule, training)
        mixed, saved = merge_heads(by_head, batch_first).contiguous(), (by_head, *saved)
    else:
        eager.note("triton", reason or attention.NO_VENDOR)
        mixed, saved = attention.own_path("cuda").forward_packed(qkv, heads, batch_first, masks, rule, training)
    out = linear.project(mixed, dense(out_weight), out_bias if out_bias is None else dense(out_bias))
    return out, vendor, (qkv, mixed, *saved)


def _plain(x: Tensor, parameters: Any, masks: Masks, layer: Layer) -> Tensor:
    q, k, v = split_heads(F.linear(x, *parameters[:2]), 3, layer.heads, layer.batch_first)
    return F.linear(merge_heads(meaning.reference(q, k, v, masks, layer.rule), layer.batch_first), *parameters[2:])


class _SelfAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, masks: Masks, layer: Layer, x: Tensor, *parameters: Tensor | None) -> Tensor:
        out, ctx.vendor, saved = _forward(x, parameters, masks, layer, True)
        ctx.layer = layer
        ctx.save_for_backward(x, *parameters, *masks, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted, layer = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.layer
        (x, in_weight, _, out_weight, _), masks, (qkv, mixed, *saved) = tensors[:5], Masks(*tensors[5:8]), tensors[8:]
        if eager.plain_backward(grad):
            grads = eager.gradients_of(lambda x, *rest: _plain(x, rest, masks, layer), tensors[:5], grad, wanted)
            return None, None, *grads
        (heads, batch_first, rule), further = layer, any(wanted[:3])
        grad_mixed, *of_out = linear.backward(grad, mixed, out_weight, None, None, (further, *wanted[3:]))
        if not further:
            return None, None, None, None, None, *of_out
        if ctx.vendor:
            views = (*split_heads(grad_mixed, 1, heads, batch_first), *split_heads(qkv, 3, heads, batch_first))
            parts = ctx.vendor.backward(*views, saved[0], saved[1:], masks, rule, False)[:3]
            grad_qkv = torch.cat([merge_heads(part, batch_first) for part in parts], 2)
        else:
            own = attention.own_path("cuda")
            grad_qkv = own.backward_packed(grad_mixed, qkv, mixed, saved, heads, batch_first, masks, rule)
        return None, None, *linear.backward(grad_qkv, x, in_weight, None, None, wanted[:3]), *of_out


def self_attention(x: Tensor, parameters: tuple[Any, ...], masks: Masks, layer: Layer) -> Tensor | None:
    """For `x` on a GPU and the weight and bias of each projection. None where the operators must run one by one."""
    if eager.mode(x, masks.mask, *parameters) != eager.DIRECT or eager.needs_grad(masks.mask):
        return None
    x, *parameters = eager.autocast(x, *parameters)  # type: ignore
    if not _serves(x, parameters, layer):
        return None
    if eager.needs_grad(x, *parameters):
        return _SelfAttention.apply(masks, layer, x, *parameters)
    return _forward(x, parameters, masks, layer, False)[0]
