"""The cluster and wide kernels against float64: on a GPU, and in the emulator."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support.accuracy import FLOORS, error
from support.cells import EVERY_OPERATION, PEEPHOLE, SLSTM
from support.stacks import EVERYTHING, PACKED, check_path, random_call, results

import seqfuse
from seqfuse.backends.cuda.recurrence import cost, large_states, launch, planning, source
from seqfuse.cells import GRU, LSTM, RNN_RELU, RNN_TANH
from seqfuse.ops import paths
from seqfuse.ops.recurrence.operator import on_reference, recurrence

PATHS = ("cluster", "wide")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
BOTH = (False, True)
ROUNDED = EVERYTHING | {"initial": False}  # a short float32 call that is given a state keeps 22 bits


@contextmanager
def preferring(**wishes):
    """The planner takes a tiling with these attributes where it can: `layers` first, and then in their order."""
    estimate, layers = cost.estimate, wishes.pop("layers", 1)

    def biased(problem, schedule, gpu):
        misses = [getattr(schedule.tiling, name) != value for name, value in wishes.items()]
        penalty = sum(miss / 2**rank for rank, miss in enumerate([problem.layers != layers, *misses]))
        return estimate(problem, schedule, gpu) + 1e6 * penalty

    paths.forget()
    with (
        mock.patch.object(cost, "estimate", biased),
        mock.patch.object(planning, "_cheapest", planning._cheapest.__wrapped__),
    ):
        yield
    paths.forget()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("cell", "hidden"), [(LSTM, 37), (GRU, 48)], ids=["lstm", "gru"])
@pytest.mark.sampled(4)
def test_every_option_at_once(device, path, dtype, cell, hidden):
    options = dict(dtype=dtype, device=device, reverse=BOTH, **EVERYTHING)
    check_path(path, *random_call(cell, 7, 11, 9, hidden, **options))


@pytest.mark.parametrize(
    ("path", "cell", "dtype", "wishes"),
    [
        ("cluster", LSTM, torch.float32, {}),
        ("wide", GRU, torch.float16, {"slices": 2}),
        ("wide", LSTM, torch.float16, {"layers": 2}),
    ],
    ids=["cluster", "wide", "wavefront"],
)
@pytest.mark.sampled(1)
def test_packed_batches(device, path, cell, dtype, wishes):
    options = dict(dtype=dtype, device=device, reverse=(True,) if "layers" in wishes else BOTH, **PACKED)
    with preferring(**wishes):
        for batch in (33,) if device == "cpu" else (33, 40, 530):  # 33 and 40 are the ends of one range
            check_path(path, *random_call(cell, 9, batch, 9, 21, layers=2, dropout=True, **options))


@pytest.mark.parametrize(
    ("path", "cell", "layers", "scale"), [("cluster", LSTM, 1, 1.0), ("wide", GRU, 1, 1e-25), ("wide", LSTM, 2, 1e20)]
)
@pytest.mark.sampled(1)
def test_with_tf32_off(device, path, cell, layers, scale):
    options = dict(device=device, layers=layers, reverse=BOTH if layers == 1 else (False,), **EVERYTHING)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), preferring(layers=layers):
        for batch, hidden in [(11, 37)] if device == "cpu" else [(11, 37), (70, 256)]:
            check_path(path, *random_call(cell, 7, batch, 9, hidden, **options), grad_scale=scale)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("training", BOTH)
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(1, 1, 1), (6, 1, 22), (1, 2, 22)])
@pytest.mark.sampled(3)
def test_no_option(device, path, training, steps, batch, hidden):
    check_path(path, *random_call(LSTM, steps, batch, 3, hidden, device=device, bias=False), training=training)


@pytest.mark.parametrize(
    ("path", "cell"),
    [("cluster", RNN_RELU), ("wide", RNN_TANH), ("cluster", PEEPHOLE), ("wide", SLSTM), ("cluster", EVERY_OPERATION)],
    ids=["relu", "tanh", "peephole", "slstm", "every operation"],
)
@pytest.mark.sampled(2)
def test_other_cells(device, path, cell):
    check_path(path, *random_call(cell, 6, 5, 4, 20, device=device, reverse=BOTH, lengths=True, reset=True))


@pytest.mark.parametrize(
    ("path", "wishes"),
    [
        ("cluster", {"blocks": 1, "teams": 2}),
        ("cluster", {"blocks": 3, "teams": 1, "row_warps": 2, "depth_warps": 4}),
        ("cluster", {"blocks": 2, "tiles_per_mma": 2, "teams": 2}),
        ("wide", {"units": 8, "teams": 4, "slices": 4}),
        ("wide", {"units": 16, "tiles_per_mma": 2, "teams": 2, "slices": 1}),
        ("wide", {"units": 24, "teams": 1, "tiles_per_mma": 1, "slices": 2}),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_tilings(device, path, wishes):
    batch = 70 if device == "cpu" else 1100
    with preferring(**wishes):
        check_path(path, *random_call(LSTM, 4, batch, 8, 44, dtype=torch.float16, device=device, **EVERYTHING))


@pytest.mark.parametrize(
    ("cell", "dtype", "hidden", "layers", "options"),
    [
        (LSTM, torch.float16, 140, 1, {}),
        (GRU, torch.float32, 61, 1, {"reverse": BOTH, **ROUNDED}),
        (RNN_RELU, torch.float32, 70, 1, {"bias": False}),
        (LSTM, torch.bfloat16, 27, 3, {"dropout": True, **EVERYTHING}),
        (LSTM, torch.float32, 40, 2, {}),
    ],
    ids=["float16", "float32", "unbounded", "wavefront with everything", "wavefront"],
)
@pytest.mark.sampled(2)
def test_warpgroups(device, monkeypatch, cell, dtype, hidden, layers, options):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("warpgroups multiply on Hopper only")
    monkeypatch.setattr(planning, "_LEAST_STAGED_HIDDEN", 0)  # large layers would take the emulator too long
    monkeypatch.setattr(planning, "_fitting", planning._fitting.__wrapped__)
    steps, batch = (
        10 if layers > 1 else 3,
        (110 if layers == 1 else 59) if device == "cpu" else 55 * (7 + 3000 // hidden // layers),
    )
    stack, call = random_call(cell, steps, batch, 8, hidden, dtype=dtype, device=device, layers=layers, **options)
    if cell is RNN_RELU:
        call = call._replace(input=call.input * torch.logspace(-9, 9, batch, device=device)[:, None])
    with (
        preferring(layers=layers, staged=True),
        mock.patch.object(source, "recurrence", wraps=source.recurrence) as loaded,
    ):
        ours = check_path("wide", stack, call, training=cell is not RNN_RELU and hidden < 100)
    assert loaded.call_args_list[0].args[0].staged
    truth = results(on_reference, stack, call, training=False, dtype=torch.float64)["output"]
    worst = ((ours["output"] - truth).norm(dim=(0, 2)) / truth.norm(dim=(0, 2)).clamp(min=1e-30)).max()
    assert worst < 8 * FLOORS["tf32" if dtype == torch.float32 else dtype]


@pytest.mark.parametrize(
    ("cell", "dtype", "wishes", "options"),
    [
        (LSTM, torch.float16, {"slices": 1, "tiles_per_mma": 1}, {}),
        (LSTM, torch.float32, {"slices": 2, "tiles_per_mma": 2}, dict(dropout=True, reverse=(True,), **ROUNDED)),
        (
            GRU,
            torch.bfloat16,
            {"slices": 2, "tiles_per_mma": 1},
            dict(dropout=True, state_dtype=torch.float32, **EVERYTHING),
        ),
    ],
    ids=["lstm", "lstm with everything", "gru with everything"],
)
@pytest.mark.sampled(1)
def test_wavefront(device, cell, dtype, wishes, options):
    """With enough steps for every ring to come round twice."""
    batch = 13 if device == "cpu" else 190
    with preferring(layers=3, units=16, **wishes):
        check_path("wide", *random_call(cell, 19, batch, 5, 27, dtype=dtype, device=device, layers=3, **options))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.sampled(1)
def test_the_tape_survives_until_its_last_use(device, path):
    stack, call = random_call(GRU, 7, 11, 9, 48, device=device, reverse=BOTH, **EVERYTHING)
    leaves = [tensor.requires_grad_() for tensor in (call.input, *call.parameters)]
    with seqfuse.use_path(path):
        loss = recurrence(stack, call)[0].square().sum()
    first, second, last = (torch.autograd.grad(loss, leaves, retain_graph=keep) for keep in (True, True, False))
    assert all(torch.equal(a, b) and torch.equal(a, c) for a, b, c in zip(first, second, last))


@pytest.mark.parametrize("path", PATHS)
class TestRangeOfFloat32:
    """Products have float16 operands, and must not have its range."""

    def call(self, device, cell=GRU):
        return random_call(cell, 7, 11, 9, 48, device=device, reverse=BOTH, **EVERYTHING)

    @pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e8, 1e30])
    @pytest.mark.sampled(2)
    def test_gradients(self, device, path, scale):
        check_path(path, *self.call(device), grad_scale=scale)

    @pytest.mark.parametrize("scale", [1e-12, 50, 1e6])
    @pytest.mark.sampled(2)
    def test_states_against_weights(self, device, path, scale):
        stack, call = self.call(device)
        parameters = [p / scale if index % 4 == 1 else p for index, p in enumerate(call.parameters)]
        # One step, since the next h would be of order 1 again.
        call = call._replace(input=call.input[:1], reset=call.reset[:1], lengths=call.lengths.clamp(max=1))
        check_path(path, stack, call._replace(parameters=parameters, initial=(call.initial[0] * scale,)))

    @pytest.mark.parametrize("scale", [1e-12, 1e12])
    @pytest.mark.sampled(1)
    def test_unbounded_h(self, device, path, scale):
        stack, call = random_call(RNN_RELU, 6, 5, 4, 20, device=device, bias=False)
        check_path(path, stack, call._replace(input=call.input * scale), training=False)


@pytest.mark.parametrize(
    ("path", "cell", "layers", "scale", "few_steps"),
    [("cluster", LSTM, 1, 1e3, 0), ("wide", LSTM, 2, 30, 0), ("wide", GRU, 1, 30, 0), ("cluster", LSTM, 1, 30, 40)],
    ids=["lstm", "stack", "gru", "short"],
)
@pytest.mark.sampled(2)
def test_a_large_state_is_not_rounded(device, monkeypatch, path, cell, layers, scale, few_steps):
    """Nor is it by cuDNN in a layer this small. The other sequences keep their very bits."""
    monkeypatch.setattr(large_states, "FEW_STEPS", few_steps)
    batch = 11 if device == "cpu" else 300
    options = dict(device=device, layers=layers, reverse=BOTH if layers == 1 else (False,), **EVERYTHING)
    stack, call = random_call(cell, 7, batch, 9, 37, **options)
    large = (torch.arange(batch) % 3 > 0) & (torch.arange(batch) < batch // 2)
    with preferring(layers=layers):
        with seqfuse.use_path(path):
            before = results(recurrence, stack, call)["output"]
        call.initial[0][-1, large] *= scale
        ours = check_path(path, stack, call)
    truth = results(on_reference, stack, call, dtype=torch.float64)
    assert all(error(ours[name], truth[name]) < 3 * FLOORS["tf32"] for name in ("output", "gradient of initial 0"))
    assert torch.equal(ours["output"][:, ~large], before[:, ~large])


@pytest.mark.parametrize(
    ("path", "dtype", "options"),
    [
        ("cluster", torch.float32, {"initial": True, "layers": 2}),
        ("wide", torch.float16, {"initial": True, "state_dtype": torch.float32}),
        ("wide", torch.bfloat16, {"lengths": True, "reset": True}),
        ("cluster", torch.float16, {"packed": True}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_projections(device, path, dtype, options):
    for hidden, size in [(24, 8)] if device == "cpu" else [(24, 8), (256, 96)]:
        stack, call = random_call(
            LSTM, 5, 7, 9, hidden, dtype=dtype, device=device, reverse=BOTH, proj_size=size, **options
        )
        check_path(path, stack, call)


def test_explain_shows_the_plan(device):
    layer = seqfuse.nn.LSTM(3, 22, 2, bias=False, device=device)
    with seqfuse.use_path("cluster"), torch.no_grad():
        report = seqfuse.explain(layer, torch.randn(6, 1, 3, device=device))
    assert re.search(r"units of 1 x 1 sequences; about \d+ us", report[0].plan)
    assert re.search(r"\n  2 x cluster: \d+ blocks of \d+ threads", report.plans())


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.sampled(1)
def test_a_long_call_in_two_halves(device, monkeypatch, layers):
    monkeypatch.setattr(launch, "_LARGE_GATES", 0)
    stack, call = random_call(LSTM, 7, 5, 9, 21, dtype=torch.float16, device=device, layers=layers, initial=True)
    with preferring(layers=layers):
        for steps in (7, 2):
            check_path("wide", stack, call._replace(input=call.input[:steps]), training=False)
