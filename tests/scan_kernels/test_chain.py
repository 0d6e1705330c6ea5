"""Scans on the chain kernel, on a GPU and in the emulator."""

from functools import partial
from unittest import mock

import pytest
import torch
from support import accuracy, chains, scan_checks, steps
from support.chains import FORMS, in_form
from support.gpus import H100, planning_for
from support.scan_checks import Tensors, check, on_path

import seqfuse
from seqfuse.backends.cuda.scan.chain import layout, tiling
from seqfuse.bench.python_loop import python_loop


@pytest.fixture(autouse=True)
def small_gpu():
    """In the emulator, so that small steps already take turns and leave weights in L2."""
    gpu = H100._replace(multiprocessors=8, shared_memory=49152, clusters=((2, 3), (4, 1)))
    with mock.patch.object(scan_checks, "SMALL", gpu):
        yield


@pytest.fixture
def run(device):
    def run(case, form, precision=torch.float32, wanted=lambda chain: True, **options):
        with in_form(form, wanted) as taken:
            found = check(case, "chain", device, precision, **options)
        assert taken
        return found

    return run


@pytest.mark.parametrize("form", FORMS)
def test_products_and_norms(run, device, form):
    run(chains.world, form, training=device == "cuda" or form == "cluster")


@pytest.mark.parametrize(
    ("form", "precision"), [("chip", "tf32"), ("cluster", torch.float16), ("chip", torch.bfloat16)], ids=str
)
@pytest.mark.sampled(1)
def test_rounded_products(run, device, form, precision):
    run(chains.world, form, precision, training=device == "cuda", reverse=True)


@pytest.mark.parametrize("form", [pytest.param("cluster", marks=pytest.mark.large), "chip"])
def test_a_product_behind_the_others(run, device, form):
    run(chains.shortcut, form, training=device == "cuda")


def test_attention_over_own_memory(run):
    run(chains.attends, "chip")


@pytest.mark.parametrize("form", ["cluster", pytest.param("chip", marks=pytest.mark.large)])
def test_heads_with_several_rows(run, device, form):
    run(chains.heads, form, training=device == "cuda")


@pytest.mark.parametrize("form", ["block", "chip"])
@pytest.mark.parametrize(("steps", "ends"), [(9, True), (2, False)])
def test_until(run, form, steps, ends):
    found = run(partial(chains.decodes, steps=steps), form, training=False, until=chains.has_run_out)
    assert (len(found["result 3"]) < steps) == ends


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.sampled(1)
def test_sliced_products_of_many_sequences(run, form):
    def is_sliced(chain):
        return any(own.slices > 1 or own.turns > 1 for own in chain.tilings)

    run(partial(chains.linear, batch=27, middle=600), form, wanted=is_sliced, training=False)


@pytest.mark.parametrize(
    ("form", "sizes", "in_place"),
    [
        pytest.param("chip", {}, True, id="ragged"),
        pytest.param("cluster", {"count": 2}, True, id="heads"),
        pytest.param("chip", {"depth": 256, "width": 128, "start": 0, "pitch": 256}, True, id="whole"),
        pytest.param("chip", {"start": 2}, False, id="unaligned"),
    ],
)
def test_weights_in_place(run, form, sizes, in_place):
    def is_as_expected(chain):
        return chain.in_place[0] == in_place

    run(partial(chains.windowed, **sizes), form, wanted=is_as_expected, training=False)


def test_weights_in_place_beyond_registers_and_shared_memory(run, monkeypatch):
    def reads_late(chain):
        return all(chain.in_place) and any(0 < own.in_shared < own.fragments - own.early for own in chain.tilings)

    monkeypatch.setattr(tiling.Tiling, "early", property(lambda own: min(own.fragments, 6)))
    for cached in (tiling.share, tiling._frontier):
        monkeypatch.setattr(tiling, cached.__name__, cached.__wrapped__)
    with planning_for(scan_checks.SMALL):
        run(partial(chains.windowed, depth=300, width=420, pitch=304), "chip", wanted=reads_late, training=False)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_weights_in_place_give_the_bits_of_packed_ones(device, scale):
    def outputs():
        new = Tensors(torch.float32, torch.float32, device, training=False)
        up, down = new.weight(68, 40) * scale, new.weight(40, 68) / scale
        with in_form("chip") as taken, on_path("chain", device):
            _, ys = seqfuse.scan(lambda h, x: (x + (h @ up.T).relu() @ down.T,) * 2, new(3, 40), new(3, 3, 40))
        assert taken
        return ys

    with mock.patch.object(layout, "reads_in_place", return_value=False):
        packed = outputs()
    assert torch.equal(outputs(), packed)


@pytest.mark.parametrize("form", FORMS[1:])
def test_each_sequence_keeps_its_range_and_its_nan(device, form):
    scales = torch.tensor([1, 1e-25, torch.nan, 1e25, 0, torch.inf, 1e-3, 7e4, 1], device=device)[:, None]

    def outputs(scan, dtype):
        step, init, xs = chains.linear(Tensors(dtype, torch.float32, device, training=False))
        return scan(step, init * scales, xs * scales)[1].unbind(1)

    with in_form(form), on_path("chain", device):
        ours = outputs(seqfuse.scan, torch.float32)
    for scale, *own in zip(scales, ours, outputs(python_loop, torch.float32), outputs(python_loop, torch.float64)):
        if scale.isfinite():
            accuracy.assert_accurate(*own, torch.float32, f"scale {scale}")
        else:
            assert not own[0].isfinite().any()


# Their graphs keep operators of torch's, for which a row program has no form.
LEFT_TO_TORCH = ("gather", "cumulative", "padded", "index", "embedding")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.large] * (seed > 0)) for seed in range(60)])
def test_random_steps(device, seed, monkeypatch):
    monkeypatch.setattr(scan_checks, "SMALL", H100._replace(multiprocessors=24))
    operations = [name for name in steps.OPERATIONS if name not in LEFT_TO_TORCH]
    sizes = [(3, 4), (9, 70), (2, 130), (1, 64)][seed % 4]
    case = partial(steps.random_case, seed, device=device, operations=operations, sizes=sizes)
    with in_form(FORMS[seed % 3]), on_path("chain", device):
        ours = steps.outcomes(seqfuse.scan, case(torch.float32))
    truth = steps.outcomes(python_loop, case(torch.float64))
    torch.testing.assert_close(ours, truth, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.gpu
@pytest.mark.parametrize("calls", [300, pytest.param(100_000, marks=pytest.mark.large)])
def test_calls_beside_other_work_repeat_their_bits(calls):
    assert chains.stress(calls)() == 0
