"""Attention and linear layers under torch.compile, export, CUDA graphs and the function transforms."""

import pytest
import torch
from support.accuracy import error
from support.attention import operands, results
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.functional import attention


class Block(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.attend = seqfuse.nn.MultiheadAttention(32, 2, dropout, batch_first=True)
        self.feed = seqfuse.nn.Linear(32, 32, activation="gelu")

    def forward(self, x, lengths):
        padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        x = x + self.attend(x, x, x, need_weights=False, is_causal=True)[0]
        x = x + self.attend(x, x, x, padding, need_weights=False)[0]
        heads = self.feed(x).unflatten(2, (2, 16)).transpose(1, 2)
        return attention(heads, heads, heads, lengths=lengths, window=(3, 2))


def setup(device, dtype=None, dropout=0.0):
    dtype = dtype or (torch.float16 if device == "cuda" else torch.float32)
    return (
        Block(dropout).to(device, dtype),
        torch.randn(2, 9, 32).to(device, dtype),
        torch.tensor([9, 4], device=device),
    )


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert error(a, b) < 20 * torch.finfo(a.dtype).eps


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_compile_makes_one_graph_for_every_length(device, backend):
    torch.compiler.reset()
    block, x, lengths = setup(device)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in [(9, "default"), (21, "fail_on_recompile")]:
        x = torch.randn(2, tokens, 32).to(x)
        with torch.compiler.set_stance(stance):
            assert_same(results(lambda x: compiled(x, lengths), [x]), results(lambda x: block(x, lengths), [x]))


def test_export_with_any_number_of_tokens(device):
    block, x, lengths = setup(device)
    program = torch.export.export(block, (x, lengths), dynamic_shapes=({1: torch.export.Dim("tokens", min=2)}, None))
    x = torch.randn(2, 21, 32).to(x)
    assert_same([program.module()(x, lengths)], [block(x, lengths)])


def test_operator_describes_itself(device):
    q, k, v = (t.requires_grad_() for t in operands(device, torch.float16, queries=9))
    mask = torch.randn(1, 2, 9, 9).to(q).requires_grad_()
    call = (q, k, v, mask, None, None, 0.25, 3, None, 0.0)
    report = torch.library.opcheck(torch.ops.seqfuse.attention, call, test_utils=("test_schema", "test_faketensor"))
    assert set(report.values()) == {"SUCCESS"}


def test_function_transforms(device):
    block, x, lengths = setup(device, torch.float32)

    def run(x):
        return block(x, lengths)

    assert_same(torch.vmap(run)(torch.stack([x, -x])), [run(x), run(-x)])
    tangent, leaf = torch.randn_like(x), x.clone().requires_grad_()
    out, pushed = torch.func.jvp(run, (x,), (tangent,))
    grads = torch.randn(2, *out.shape, device=device)
    (pulled,) = torch.autograd.grad(run(leaf), leaf, grads, is_grads_batched=True)
    torch.testing.assert_close(
        (pushed * grads).flatten(1).sum(1), (pulled * tangent).flatten(1).sum(1), rtol=1e-3, atol=1e-3
    )


def test_double_backward(device):
    block, x, lengths = setup(device, torch.float32, dropout=0.2)

    def penalty(x):
        torch.manual_seed(0)
        return torch.autograd.grad(block(x, lengths).square().sum(), x, create_graph=True)[0]

    found = results(penalty, [x])
    with seqfuse.use_path("reference"):
        assert_same(found, results(penalty, [x]))


def test_checkpointing_repeats_dropout(device):
    block, x, lengths = setup(device, dropout=0.3)
    torch.manual_seed(0)
    expected = results(lambda x: block(x, lengths), [x])
    torch.manual_seed(0)
    assert all(map(torch.equal, results(lambda x: checkpoint(block, x, lengths, use_reentrant=False), [x]), expected))


@pytest.mark.gpu
def test_cuda_graph():
    block, x, lengths = setup("cuda")
    x.requires_grad_()

    def step():
        out = block(x, lengths)
        return out.detach(), *torch.autograd.grad(out, [x, *block.parameters()], out)

    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        captured = step()
    x.data.normal_()
    lengths.copy_(torch.tensor([2, 7]))
    graph.replay()
    assert all(map(torch.equal, captured, step()))
