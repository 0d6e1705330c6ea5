"""The planners, for GPUs that are not here, and whether the kernels that they choose compile."""

import json
import re
from importlib import resources

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gpus
from support.cells import EVERY_OPERATION, RESET_FIRST_GRU, SLSTM

from seqfuse import cells
from seqfuse.backends.common import sources
from seqfuse.backends.contracts.recurrence import Declined, Problem
from seqfuse.backends.cuda.recurrence import cluster, source, wide
from seqfuse.backends.cuda.recurrence.launch import OnChipPlan
from seqfuse.ops.paths import choose_for
from seqfuse.runtime import nvrtc

WORKLOADS = {w["name"]: w for w in json.loads((resources.files("seqfuse.bench") / "workloads.json").read_text())}
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def problem(cell=cells.LSTM, hidden=128, batch=16, dtype=torch.float16, **options):
    return Problem(cells.trace(cell), 32, hidden, batch, dtype, dtype, **options)


def workload(name, dtype, **options):
    w = WORKLOADS[name]
    options |= {"reverse": (False, True)[: 1 + w["bidirectional"]], "layers": w["layers"], "training": True}
    return problem(getattr(cells, w["cell"]), w["hidden"], w["batch"], dtype, **options)


def schedules(plan):
    """Of every CUDA kernel in a plan."""
    if isinstance(plan, OnChipPlan):
        return list(plan.schedules)
    return [schedule for layer in getattr(plan, "plans", ()) for schedule in schedules(layer)]


def assert_fits(schedule, problem, gpu):
    tiling, registers = schedule.tiling, schedule.tiling.registers
    sequences = schedule.tiles * schedule.width
    assert (schedule.groups - 1) * sequences < problem.batch <= schedule.groups * sequences
    assert schedule.width <= 8 and schedule.tiles <= tiling.tiles and tiling.early < schedule.tiles
    assert tiling.blocks * tiling.units >= problem.hidden_size
    assert tiling.shared_bytes <= gpu.shared_memory
    assert tiling.threads <= 1024 and tiling.threads * registers.launch <= gpu.registers
    assert gpu.capability == (9, 0) or len(set(registers)) == 1
    if tiling.clustered:
        assert schedule.groups < 2**16
        assert tiling.blocks <= max(dict(gpu.clusters), default=1)
    else:
        assert tiling.blocks * schedule.groups * (schedule.at_once + tiling.work.layers - 1) <= gpu.multiprocessors


def spilled_bytes(log):
    stack, spilled = map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups())
    assert stack <= spilled + 8  # any more is an array in local memory, from a loop that was not unrolled
    return spilled


def assert_compiles(tiling, gpu):
    log = nvrtc.compile(source.recurrence(tiling), gpu.capability).log
    assert "setmaxnreg" not in log and "wgmma" not in log  # the assembler says so when it ignores or serialises them
    if len(set(tiling.registers)) > 1:  # with fewer, a warpgroup would wait for its registers for ever
        assert f"Used {tiling.registers.launch} registers" in log
    assert nvrtc.compile(source.pack_weights(tiling), gpu.capability).cubin
    return spilled_bytes(log)


@pytest.mark.parametrize("gpu", gpus.ALL, ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_has_a_plan(name, gpu):
    for dtype in DTYPES:
        choice = choose_for(workload(name, dtype), gpu)
        assert choice.path in (("cluster", "wide") if gpu is gpus.H100 else ("cluster", "wide", "step", "torch"))
        for schedule in schedules(choice.plan):
            assert_fits(schedule, workload(name, dtype), gpu)


@pytest.mark.parametrize("gpu", gpus.ALL, ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("stack512", torch.float16),
        ("diarize", torch.float32),
        ("word-lm", torch.bfloat16),
        ("deepspeech", torch.float32),
    ],
    ids=str,
)
@pytest.mark.sampled(10)
def test_chosen_kernels_compile(name, dtype, gpu):
    tilings = {schedule.tiling for schedule in schedules(choose_for(workload(name, dtype), gpu).plan)}
    assert tilings or (gpu is not gpus.H100 and name in ("stack512", "deepspeech"))
    for tiling in tilings:
        assert assert_compiles(tiling, gpu) <= 256


@pytest.mark.parametrize("planner", [cluster.plan, wide.plan])
@pytest.mark.parametrize("cell", [SLSTM, EVERY_OPERATION], ids=["slstm", "every operation"])
def test_users_cells_compile_with_every_option(planner, cell):
    asked = problem(cell, 45, dtype=torch.float32, training=True, reset=True, recurrent_dropout=True)
    forward, backward = schedules(planner(asked, gpus.H100))
    assert_compiles(forward.tiling, gpus.H100)
    assert_compiles(backward.tiling, gpus.H100)
    assert nvrtc.compile(source.recall(forward.tiling.work), (9, 0)).cubin


@pytest.mark.parametrize("name", ["copy", "clear", "add_up", "upload", "check_lengths", "find_large", "small_products"])
def test_the_small_kernels_compile(name):
    spills = [spilled_bytes(nvrtc.compile(sources.source(name), target).log) for target in ((7, 5), (9, 0), (12, 0))]
    assert spills == [0, 0, 0]


@pytest.mark.parametrize(("dtype", "tf32"), [(torch.float16, True), (torch.float32, False)], ids=str)
def test_a_t4_gets_kernels_on_the_chip(dtype, tf32):
    for schedule in schedules(wide.plan(problem(cells.LSTM, 256, dtype=dtype, tf32=tf32, training=True), gpus.T4)):
        assert_compiles(schedule.tiling, gpus.T4)


@settings(max_examples=60)
@given(
    st.sampled_from(gpus.ALL),
    st.sampled_from([cells.LSTM, cells.GRU, cells.RNN_TANH, SLSTM]),
    st.integers(1, 2500),
    st.integers(1, 3000),
    st.sampled_from(DTYPES),
    st.integers(1, 5),
    st.booleans(),
)
def test_any_plan_fits_its_gpu(gpu, cell, hidden, batch, dtype, layers, bidirectional):
    asked = problem(
        cell, hidden, batch, dtype, layers=layers, reverse=(False, True)[: 1 + bidirectional], training=True
    )
    choice = choose_for(asked, gpu, cudnn=False)
    assert choice.plan is not None
    for schedule in schedules(choice.plan):
        assert_fits(schedule, asked, gpu)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("hidden", [1, 7, 129, 255, 383, 511, 512])
@pytest.mark.parametrize("batch", [1, 63, 1_000_000])
def test_a_cluster_takes_any_batch_up_to_hidden_512(dtype, hidden, batch):
    options = {"reverse": (False, True), "training": True, "reset": True, "recurrent_dropout": True}
    asked = problem(cells.LSTM, hidden, batch, dtype, **options)
    for schedule in schedules(cluster.plan(asked, gpus.H100)):
        assert_fits(schedule, asked, gpus.H100)


def test_batches_share_a_few_kernels():
    plans = [cluster.plan(problem(hidden=256, batch=batch), gpus.H100) for batch in range(1, 257)]
    assert len({schedule.tiling for plan in plans for schedule in schedules(plan)}) <= 10


@pytest.mark.parametrize("planner", [cluster.plan, wide.plan])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"proj_size": 15}, "multiples of 8"),
        ({"proj_size": 16, "recurrent_dropout": True}, "fold"),
        ({"cell": RESET_FIRST_GRU}, "two"),
        ({"hidden": 8192}, "do not fit"),
    ],
)
def test_a_planner_says_why_it_declines(planner, options, reason):
    with pytest.raises(Declined, match=reason):
        planner(problem(**options), gpus.H100)
