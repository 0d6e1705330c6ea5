"""The fused GPU kernels that torch ships, as paths: they win on large calls that hide nothing, or only the future."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from seqfuse.core.attention import Masks, Rule

_aten = torch.ops.aten


class _Cudnn:
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, masks: Masks, rule: Rule, training: bool) -> tuple[Tensor, Any]:
        found = torch._scaled_dot_product_cudnn_attention(
            q, k, v, None, training, 0.0, rule.right == 0, scale=rule.scale
        )
        return found[0], (found[1], found[6], found[7])

    @staticmethod
    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, saved: Any, masks: Masks, rule: Rule, _: bool
    ) -> tuple[Tensor | None, ...]:
        if grad.stride() != out.stride():  # torch keeps one cuDNN plan for a call, whatever the gradient's layout
            grad = torch.empty_like(out).copy_(grad)
        rest = (None, None, None, q.shape[2], k.shape[2], 0.0, rule.right == 0)
        backward = _aten._scaled_dot_product_cudnn_attention_backward.default
        return *backward(grad, q, k, v, out, *saved, *rest, scale=rule.scale), None


class _Flash:
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, masks: Masks, rule: Rule, training: bool) -> tuple[Tensor, Any]:
        found = torch._scaled_dot_product_flash_attention(q, k, v, 0.0, rule.right == 0, scale=rule.scale)
        return found[0], (found[1], found[6], found[7])

    @staticmethod
    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, saved: Any, masks: Masks, rule: Rule, _: bool
    ) -> tuple[Tensor | None, ...]:
        rest = (None, None, q.shape[2], k.shape[2], 0.0, rule.right == 0, *saved[1:])
        backward = _aten._scaled_dot_product_flash_attention_backward.default
        return *backward(grad, q, k, v, out, saved[0], *rest, scale=rule.scale), None


class _Efficient:
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, masks: Masks, rule: Rule, training: bool) -> tuple[Tensor, Any]:
        forward = torch._scaled_dot_product_efficient_attention
        out, *saved = forward(q, k, v, None, training, 0.0, rule.right == 0, scale=rule.scale)
        return out, saved

    @staticmethod
    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, saved: Any, masks: Masks, rule: Rule, _: bool
    ) -> tuple[Tensor | None, ...]:
        rest = (0.0, [True, True, True, False], rule.right == 0)
        backward = _aten._scaled_dot_product_efficient_attention_backward.default
        return *backward(grad, q, k, v, None, out, *saved, *rest, scale=rule.scale)[:3], None


_PATHS = {
    int(SDPBackend.CUDNN_ATTENTION): ("cudnn", _Cudnn),
    int(SDPBackend.FLASH_ATTENTION): ("flash", _Flash),
    int(SDPBackend.EFFICIENT_ATTENTION): ("efficient", _Efficient),
}


def path_for(q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> tuple[str, Any] | None:
    """The kernel that `scaled_dot_product_attention` would run, under the user's `sdpa_kernel`, if it is a fused one."""
    if q.shape[3] % 8 or any(
        t.data_ptr() % 16 or t.stride(2) % 8 or t.stride(1) % 8 or t.stride(0) % 8 for t in (q, k, v)
    ):
        return None
    grouped = q.shape[1] != k.shape[1]
    name_and_path = _PATHS.get(torch._fused_sdp_choice(q, k, v, None, 0.0, rule.right == 0, enable_gqa=grouped))
    # torch runs its oldest kernel on grouped heads only by copying them, and ours beats it in 16 bits.
    if name_and_path and name_and_path[1] is _Efficient and (grouped or q.dtype != torch.float32):
        return None
    return name_and_path
