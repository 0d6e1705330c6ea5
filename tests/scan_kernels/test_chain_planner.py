"""The chain's plans, without running them."""

import itertools
import pickle
import re
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from support import chains
from support.gpus import A100, ALL, H100, RTX_4090, T4
from support.scan_checks import Tensors
from support.steps import planned_afresh

import seqfuse
from seqfuse.backends.contracts.scan import Declined, Problem
from seqfuse.backends.cuda.scan.chain import planner
from seqfuse.backends.cuda.scan.chain.launch import Plan
from seqfuse.ir import primitives
from seqfuse.ops.scan import paths
from seqfuse.runtime import nvrtc


def problem_of(case, **options):
    """Of its first cycle, in inference."""

    class Found(BaseException):
        pass

    def stop(cycle, switches):
        raise Found(Problem(primitives.lower(cycle), cycle))

    with planned_afresh(), mock.patch.object(paths, "choose", stop), pytest.raises(Found) as found:
        seqfuse.scan(*case(Tensors(torch.float32, torch.float32, "cpu", training=False)), **options)
    return found.value.args[0]


@pytest.mark.parametrize("gpu", [H100, RTX_4090], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("batch", "hidden"), [(1, 1500), (33, 520), (300, 96)])
@pytest.mark.parametrize("until", [None, chains.has_run_out], ids=["endless", "until"])
def test_blocks_that_wait_for_each_other_run_at_once(gpu, batch, hidden, until):
    problem = problem_of(partial(chains.decodes, batch=batch, hidden=hidden, words=700), until=until)
    for chain in planner.candidates(problem, gpu):
        blocks, groups = chain.grid
        assert chain.shared_bytes <= gpu.shared_memory
        assert chain.row_blocks * chain.teams * groups >= batch
        if chain.is_clustered:
            assert not until
            assert blocks <= max(dict(gpu.clusters))
        else:
            assert chain.is_cooperative
            assert blocks * groups <= gpu.multiprocessors


def test_a_round_shares_out_its_blocks_and_rounds_their_shared_memory():
    chain = planner.plan(problem_of(partial(chains.world, hidden=700, groups=32, classes=32)), H100).chain
    placed = list(zip(chain.rows.exchanged.values(), chain.tilings))
    assert [slot.round for slot, _ in placed] == [0, 0, 2]
    for (slot, own), (next_slot, following) in itertools.combinations(placed, 2):
        if slot.round == next_slot.round:
            assert own.first_block + own.blocks <= following.first_block
        else:
            assert own.shared_bytes <= following.kept_at


def test_a_product_with_time_to_spare_runs_behind_the_others():
    slots = planner.plan(problem_of(partial(chains.shortcut, hidden=600)), H100).chain.rows.exchanged.values()
    assert [(slot.phase, slot.is_urgent) for slot in slots] == [(0, True), (0, False), (1, True), (2, True)]


@pytest.mark.parametrize(("hidden", "form"), [(16, "block"), (200, "cluster"), (1500, "chip")])
def test_the_form_follows_the_weights(hidden, form):
    problem = problem_of(partial(chains.linear, hidden=hidden, middle=hidden))
    assert chains.form_of(planner.plan(problem, H100).chain) == form


@pytest.mark.parametrize(
    ("change", "tf32", "in_place"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"start": 2}, False, False),
        ({"pitch": 1030}, False, False),
        ({"depth": 1022}, False, False),
    ],
    ids=["aligned", "tf32", "start", "pitch", "depth"],
)
def test_only_weights_that_cannot_be_read_in_place_take_scratch(change, tf32, in_place):
    sizes = {"batch": 1, "depth": 1024, "width": 2048, "start": 4, "pitch": 1028} | change
    chain = planner.plan(problem_of(partial(chains.windowed, **sizes))._replace(tf32=tf32), H100).chain
    assert chain.in_place == [in_place, not tf32]
    packed = 2 * 1024 * 2048 * (2 if tf32 or not in_place else 0)
    assert chain.channel_bytes + chain.fragment_offsets[-1] <= 1.1 * packed + 2**17


def test_the_step_path_takes_very_many_wide_sequences():
    problem = problem_of(partial(chains.linear, steps=1, batch=4000, hidden=1024, middle=1024))
    assert paths.choose_for(problem, H100, None, lambda path: "").path == "step"


def test_says_why_it_declines():
    def sorts(new):
        return lambda h, x: ((h + x).sort().values, None), new(3, 8), new(2, 3, 8)

    with pytest.raises(Declined, match="no form for sort"):
        planner.plan(problem_of(sorts), H100)
    with pytest.raises(Declined, match=r"compute capability 8\.0"):
        planner.plan(problem_of(chains.linear), T4)


@pytest.mark.parametrize(
    "gpu", [pytest.param(gpu, id=gpu.name, marks=[pytest.mark.large] * (gpu not in (H100, A100))) for gpu in ALL]
)
def test_compiles_without_spilling(gpu):
    found = planner.candidates(problem_of(partial(chains.linear, hidden=200)), gpu)
    chain = min((own for own in found if own.tilings), key=lambda own: own.cost(gpu))
    log = nvrtc.compile(Plan(chain, 0).kernel.source, gpu.capability).log
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]


def test_the_compiler_finishes_if_a_loop_carries_a_pointer():
    """NVRTC 13.0 does not if any of the kernel's arguments goes through `global_pointer`."""
    problem = problem_of(partial(chains.decodes, batch=2, hidden=70, words=90), until=chains.has_run_out)
    chain = next(own for own in planner.candidates(problem, H100) if not all(own.in_place))
    source, place = Plan(chain, 0).kernel.source, "stage_weights(args);"
    assert place in source.text
    walk = "for (int* p = tensor<int>(args, 0); *p; p += *p) --*p;"
    source = source._replace(text=source.text.replace(place, walk + place))
    script = "import pickle, sys; from seqfuse.runtime import nvrtc; nvrtc.compile(*pickle.load(sys.stdin.buffer))"
    subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps((source, H100.capability)), check=True, timeout=120
    )
