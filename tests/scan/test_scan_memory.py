"""What training through a scan holds at one time, and that the ways to hold less keep its gradients."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from support import steps
from support.scan_checks import Tensors, check, on_path, outcomes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import seqfuse
from seqfuse.backends.common import operations
from seqfuse.backends.triton.scan import rounding, totals
from seqfuse.bench import modules, timing
from seqfuse.bench.loops import cells
from seqfuse.bench.python_loop import python_loop
from seqfuse.ops.scan import passes, paths, products

pytestmark = pytest.mark.filterwarnings("error:seqfuse:UserWarning", "ignore::RuntimeWarning")


@pytest.fixture
def kernels(device, monkeypatch):
    """Triton's kernels serve around the loop, in the interpreter if need be."""
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU")
        monkeypatch.setattr(paths, "triton_kernels", lambda name, _: {"totals": totals, "rounding": rounding}[name])
        monkeypatch.setattr(totals, "_MOST_SHARES", 2)
    with steps.planned_afresh():
        yield device


def convolved(new, count=3, sides=(3, 2), groups=1):
    """A gated cell whose convolution reads the input beside the state."""
    weight, bias = new(8, 6 // groups, *[3] * len(sides), scale=0.15), new(8)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(sides) - 1]

    def step(h, x):
        candidate, gate = convolve(torch.cat([x, h], 1), weight, bias, padding=1, groups=groups).chunk(2, 1)
        h = torch.lerp(candidate.tanh(), h, gate.sigmoid())
        return h, h

    return step, new(2, 4, *sides), new(count, 2, 2, *sides)


def projected(new, count=9, batch=5, hidden=36):
    """The input's product has a bias, and leaves the loop."""
    weight, bias = new.weight(hidden, 8), new(hidden)

    def step(h, x):
        h = (h / 2 + F.linear(x, weight, bias)).tanh()
        return h, h

    return step, new(batch, hidden), new(count, batch, 8)


def training(device, dtype=torch.float32):
    return Tensors(dtype, torch.float32, device, training=True)


@pytest.mark.parametrize("is_retained", [False, True])
def test_the_sums_over_steps_get_the_room_of_the_tape(kernels, is_retained):
    """The tape has the gates and the state, but no copy of the input."""
    new, held = training(kernels), []

    def note(_):
        held.append(sum(size for storage, size in saved.items() if not storage.expired()))

    with on_path("step", kernels), mock.patch.multiple(operations, _cudnn_truncates=note):
        step, h, xs = convolved(new)
        ys = seqfuse.scan(step, h, xs)[1]
        saved = {StorageWeakRef(x.untyped_storage()): x.nbytes for x in ys.grad_fn.saved_tensors if x is not None}
        for leaf in new.leaves:
            saved.pop(StorageWeakRef(leaf.untyped_storage()), None)
        torch.autograd.grad(ys.sum(), new.leaves, retain_graph=is_retained)
    assert sum(saved.values()) == 3 * ys.nbytes and held == [3 * ys.nbytes * is_retained]


@pytest.mark.parametrize("way", ["retained", "checkpoint", "reentrant", "compiled"])
def test_a_tape_is_freed_only_at_its_last_use(way):
    def gradients(scan):
        step, h, xs = convolved(new := training("cpu", torch.float64))
        run = partial(scan, step)
        if way in ("checkpoint", "reentrant"):
            run = partial(checkpoint, run, use_reentrant=way == "reentrant")
        loss = run(h, xs)[1].square().sum()
        backward = torch.compile(lambda x, keep: x.backward(retain_graph=keep), backend="eager")
        with torch._dynamo.config.patch(compiled_autograd=True):
            for keep in (True, False):
                backward(loss, keep) if way == "compiled" else loss.backward(retain_graph=keep)
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return [leaf.grad for leaf in new.leaves]

    torch.testing.assert_close(gradients(seqfuse.scan), gradients(python_loop))


@pytest.mark.parametrize(
    ("sides", "groups", "options"),
    [((3, 2), 1, {}), ((3, 2), 2, {"reverse": True}), ((5,), 1, {}), ((2, 2, 2), 1, {})],
    ids=["images", "groups", "signals", "volumes"],
)
def test_a_filters_gradient_in_stretches(kernels, monkeypatch, sides, groups, options):
    """The stretches are of unequal length, and cut through steps."""
    for name, value in {"_SMALL_CONVOLUTION": 0, "_STRETCH_BYTES": 1, "_MOST_STRETCHES": 4}.items():
        monkeypatch.setattr(operations, name, value)
    case = partial(convolved, sides=sides, groups=groups, count=5)
    with modules.precision(torch.backends.cudnn.conv, tf32=False):
        exact = check(case, "step", kernels, **options)
        monkeypatch.setattr(operations, "_cudnn_truncates", lambda _: True)
        with on_path("step", kernels):
            rounded = outcomes(case, seqfuse.scan, training(kernels), **options)
    assert 0 < (rounded["gradient 0"] - exact["gradient 0"]).norm() < 2**-11 * exact["gradient 0"].norm()


@pytest.mark.gpu
def test_a_filters_gradient_over_many_steps_keeps_float32s_accuracy():
    with modules.precision(torch.backends.cudnn.conv, tf32=False):
        check(partial(convolved, sides=(96, 96), count=24), "step", "cuda")


@pytest.mark.parametrize("path", ["cpu", "step"])
def test_joined_images_in_chunks_of_steps(monkeypatch, path):
    monkeypatch.setattr(passes, "_CHUNK_BYTES", (1, 1))
    with steps.planned_afresh():
        check(partial(convolved, count=5), path, "cpu")


@pytest.mark.parametrize("shape", [(3, 70, 9, 8), (2, 3, 2, 5, 3), (1, 128, 16, 16)], ids=str)
def test_rounding_puts_the_channels_last(kernels, shape):
    x = torch.randn(shape, device=kernels)
    x.view(torch.int32).view(-1)[:2] = torch.tensor([2**31 - 1, -1])  # the NaNs that wrap around
    expected = operations.to_tf32(x)
    x.view(-1)[2] = expected.view(-1)[2] = -math.inf
    with on_path("step", kernels):
        found = paths.round_images(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert found.movedim(1, -1).is_contiguous() and found.isnan().sum() == 2


@pytest.mark.parametrize("precision", [torch.float32, "tf32", torch.bfloat16], ids=str)
def test_a_large_bias_gradient_is_summed_on_our_kernel(kernels, monkeypatch, precision):
    monkeypatch.setattr(products, "_LARGE_RESULT", 1)
    with mock.patch.object(paths, "column_sums", wraps=paths.column_sums) as spy:
        check(projected, "elementwise", kernels, precision)
    assert spy.call_count == 1


def test_second_derivatives_pass_a_large_bias(kernels, monkeypatch):
    def second(scan, new):
        first = torch.autograd.grad(scan(*projected(new))[1].sin().sum(), new.leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), new.leaves)

    monkeypatch.setattr(products, "_LARGE_RESULT", 1)
    with on_path("elementwise", kernels):
        ours = second(seqfuse.scan, training(kernels))
    for found, truth in zip(ours, second(python_loop, training(kernels, torch.float64))):
        assert (found - truth).norm() < 1e-5 * truth.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "factor"),
    [(cells.policy, 1), (cells.norm_lstm, 1), (cells.spiking, 1.05), (cells.conv_lstm, 1.5)],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_peak_beside_the_python_loops(build, factor):
    with torch.device("cuda"):
        loop = build(1)
    leaves = [loop.xs[0].requires_grad_(), *loop.model.parameters()]

    def train(scan):
        (ys,) = scan(partial(loop.step, loop.model), loop.init, loop.xs)[1]
        return torch.autograd.grad(ys, leaves, upstream)

    def peak(scan):
        train(scan)
        return timing.peak_bytes(partial(train, scan), torch.device("cuda"))

    upstream = torch.randn(len(loop.xs[0]), *loop.init[0].squeeze(0).shape, device="cuda")
    with modules.precision(torch.backends.cuda.matmul, tf32=True):
        assert peak(seqfuse.scan) <= factor * peak(python_loop)
