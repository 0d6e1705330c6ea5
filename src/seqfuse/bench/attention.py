"""The benchmarks of attention: the whole layer, or the function alone with a window, with lengths, or dense."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqfuse.bench import modules
from seqfuse.bench.compare import Setting, compare, require_memory, verify
from seqfuse.bench.record import Measurement, Refused
from seqfuse.functional import attention

_SCORES = 1 << 24  # how many the float64 check holds at a time on a CPU; on a GPU, eight times as many


class _Side(NamedTuple):
    """A call, and by name the tensors whose gradients are wanted. Tokens are the last axis but one of the result."""

    function: Callable[..., Tensor]
    leaves: Mapping[str, Tensor]

    def bind(self, grad: Tensor, backward: bool) -> Callable[[], Sequence[Tensor]]:
        """The call that is timed. It gives the result and the gradients."""
        function, leaves = self.function, list(self.leaves.values())

        def train() -> Sequence[Tensor]:
            out = function()
            return out.detach(), *torch.autograd.grad(out, leaves, grad)

        return train if backward else lambda: (function(),)

    def in_blocks(self, grad: Tensor, backward: bool, height: int) -> Sequence[Tensor]:
        """The same results from a function of a slice of the queries, which keeps its memory linear."""
        outs, sums = [], None
        for top in range(0, grad.shape[-2], height):
            rows = slice(top, top + height)
            block = _Side(functools.partial(self.function, rows), self.leaves)
            out, *grads = block.bind(grad[..., rows, :].double(), backward)()
            outs.append(out)
            sums = grads if sums is None else list(map(torch.add, sums, grads))
        return torch.cat(outs, -2), *(sums or ())


class _Contest(NamedTuple):
    ours: _Side
    peer: _Side
    exact: _Side
    others: Mapping[str, _Side]


def _layers(batch: int, tokens: int, embed: int, heads: int, setting: Setting, causal: bool) -> _Contest:
    layers = modules.build("MultiheadAttention", setting, embed, heads, batch_first=True)
    x = modules.random(setting, batch, tokens, embed).requires_grad_()
    wide = x.detach().double().requires_grad_()
    future = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).triu(1) if causal else None
    # torch's layer needs the mask too. It is fastest with an additive one, which it then drops for the hint.
    hint = None if future is None else x.new_zeros(future.shape).masked_fill(future, -torch.inf)

    def exact(rows: slice) -> Tensor:
        mask = None if future is None else future[rows]
        return layers.exact(wide[:, rows], wide, wide, need_weights=False, attn_mask=mask)[0]

    functions = (
        lambda: layers.ours(x, x, x, need_weights=False, is_causal=causal)[0],
        lambda: layers.peer(x, x, x, need_weights=False, is_causal=causal, attn_mask=hint)[0],
        exact,
    )
    ours, peer, in_float64 = (
        _Side(function, {"the input": input, **dict(layer.train(setting.backward).named_parameters())})  # type: ignore
        for function, layer, input in zip(functions, layers, (x, x, wide))
    )
    return _Contest(ours, peer, in_float64, {})


def _on_backend(backend: SDPBackend, function: Callable[[], Tensor]) -> Tensor:
    with sdpa_kernel(backend):
        return function()


def _flex(operands: tuple[Tensor, Tensor, Tensor], sees: Callable[..., Tensor]) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch, _, tokens, _ = operands[0].shape
    blocks = create_block_mask(lambda b, h, i, j: sees(b, i, j), batch, None, tokens, tokens, operands[0].device)
    return functools.partial(torch.compile(flex_attention, dynamic=False), *operands, block_mask=blocks)


def _functions(
    shape: Sequence[int], setting: Setting, causal: bool, window: int | None, ragged: bool
) -> tuple[_Contest, int]:
    """The contest, and how many pairs of a query and a key one head of the batch has to look at."""
    (batch, _, tokens, size), device = shape, setting.device
    leaves = {name: modules.random(setting, *shape).requires_grad_() for name in ("query", "key", "value")}
    wide = {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}
    lengths = (torch.linspace(0.1, 1, batch) * tokens).ceil().int().to(device) if ragged else None

    def sees(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j >= 0 if lengths is None else j < lengths[b]
        seen = seen if window is None else seen & (j >= i - window) & (j <= i + window)
        return seen & (j <= i) if causal else seen

    index = torch.arange(tokens, device=device)
    mask = sees(torch.arange(batch, device=device).view(-1, 1, 1, 1), index[:, None], index)
    mask = mask[(None,) * (4 - mask.dim())]

    def exact(rows: slice) -> Tensor:
        q, k, v = wide.values()
        return F.scaled_dot_product_attention(q[:, :, rows], k, v, mask.expand(-1, -1, tokens, -1)[:, :, rows])

    operands = (leaves["query"], leaves["key"], leaves["value"])
    band = None if window is None else (window, window)
    ours: Any = functools.partial(attention, *operands, is_causal=causal, lengths=lengths, window=band)
    others = {}
    if ragged or band:
        peer = functools.partial(F.scaled_dot_product_attention, *operands, mask)
        if device.type == "cuda" and size >= 16:
            others["FlexAttention"] = _flex(operands, sees)
    else:
        peer = functools.partial(F.scaled_dot_product_attention, *operands, is_causal=causal)
        if device.type == "cuda":
            ours = functools.partial(_on_backend, SDPBackend.MATH, ours)  # With torch's kernels off, ours runs.
            facts = torch.backends.cuda.SDPAParams(*operands, None, 0.0, causal, False)
            if torch.backends.cuda.can_use_cudnn_attention(facts):
                others["cuDNN"] = functools.partial(_on_backend, SDPBackend.CUDNN_ATTENTION, peer)
            if torch.backends.cuda.can_use_flash_attention(facts):
                others["FlashAttention"] = functools.partial(_on_backend, SDPBackend.FLASH_ATTENTION, peer)
    sides = {name: _Side(function, leaves) for name, function in others.items()}
    pairs = int(mask.sum()) * (batch // mask.shape[0]) * (tokens // mask.shape[2])
    return _Contest(_Side(ours, leaves), _Side(peer, leaves), _Side(exact, wide), sides), pairs


def run(
    batch: int,
    tokens: int,
    embed: int,
    heads: int,
    setting: Setting,
    *,
    causal: bool = False,
    window: int | None = None,
    ragged: bool = False,
    kernel: bool = False,
) -> Iterator[Measurement]:
    """`MultiheadAttention` beside torch's, or with any of the last three options `functional.attention` alone.

    `window` is the number of keys on each side of a query, `ragged` spreads lengths from a tenth of the tokens to all,
    and `kernel` keeps a dense call on seqfuse's own kernel.
    """
    if embed % heads:
        raise Refused(f"EMBED must be a multiple of HEADS, got {embed} and {heads}")
    device, backward, alone = setting.device, setting.backward, kernel or ragged or window is not None
    # What torch holds for each pair of tokens: masks, or on a CPU its layer's scores.
    squares = (batch if ragged else 1) * (causal or window is not None)
    squares += batch * heads * (device.type == "cpu" and not (alone or backward))
    elements = 12 * batch * tokens * embed + (0 if alone else 8 * embed**2) + squares * tokens**2
    require_memory(elements * (setting.dtype.itemsize + 8) * (1 + backward), device)
    torch.manual_seed(0)
    if alone:
        shape: tuple[int, ...] = (batch, heads, tokens, embed // heads)
        contest, pairs = _functions(shape, setting, causal, None if window is None else min(window, tokens), ragged)
        flops = 4 * pairs * embed * (7 if backward else 2) // 2  # FlashAttention's count: five products backward
    else:
        shape, contest = (batch, tokens, embed), _layers(batch, tokens, embed, heads, setting, causal)
        pairs = batch * tokens * (tokens + 1) // 2 if causal else batch * tokens**2
        flops = (4 * pairs * embed + 8 * batch * tokens * embed**2) * (3 if backward else 1)
    labels = {"causal": causal, f"window {window}": window is not None, "ragged": ragged, "kernel": kernel}
    name = " ".join([f"attention {batch}x{tokens}x{embed}x{heads}", *(label for label, on in labels.items() if on)])
    grad = modules.random(setting, *shape)
    names = ["the output", *(f"the gradient of {leaf}" for leaf in contest.ours.leaves)]
    with torch.set_grad_enabled(backward):
        ours, peer = contest.ours.bind(grad, backward), contest.peer.bind(grad, backward)
        others = {other: side.bind(grad, backward) for other, side in contest.others.items()}
        height = max(1, _SCORES * (8 if device.type == "cuda" else 1) // (batch * heads * tokens))
        path = modules.path_of(ours)
        found = (ours(), peer(), contest.exact.in_blocks(grad, backward, height))
        tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        accuracy = verify(*(dict(zip(names, tensors)) for tensors in found), tf32=tf32)
        del found
        for call in others.values():
            call()
        sizes = {"batch": batch, "tokens": tokens, "embed": embed, "heads": heads}
        row = compare(name, setting, ours, peer, accuracy, path=path, flops=flops, shape=sizes, others=others)
    yield row
