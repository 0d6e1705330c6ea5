"""Frozen stacks on a GPU's kernels: there, or in the emulator and Triton's interpreter."""

import contextlib

import pytest
import torch
from support import cells, emulator, gpus
from support.accuracy import error
from support.emulator import programs
from support.frozen import INT8_ERROR, check_frozen, frozen_stack
from support.stacks import random_call

import seqfuse
from seqfuse.backends.triton.recurrence import int8
from seqfuse.cells import GRU, LSTM, RNN_TANH
from seqfuse.ops.recurrence.operator import recurrence

EPISODES = {"initial": True, "lengths": True, "reset": True}


@pytest.fixture
def device(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(gpus.planning_for(gpus.H100._replace(multiprocessors=10, clusters=((1, 4), (2, 2)))))
            stack.enter_context(emulator.emulating())
        programs.launched.clear()
        yield device


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(int8, "_LEAST_HIDDEN", 1)
    monkeypatch.setattr(int8, "_LEAST_UNITS", 1)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (LSTM, {"layers": 3, "dtype": torch.float16}),
        (GRU, {"layers": 2, "reverse": (True,), **EPISODES}),
        (cells.PEEPHOLE, {"reverse": (False, True), "dtype": torch.float16, "state_dtype": torch.float32, **EPISODES}),
        (RNN_TANH, {"layers": 2, "reverse": (False, True), "bias": False}),
    ],
    ids=["LSTM", "GRU", "peepholes", "RNN"],
)
def test_int8_tensor_cores(device, any_size, cell, options):
    batch, input_size = (5, 19) if device == "cpu" else (300, 150)
    with seqfuse.use_path("step"):
        check_frozen(*random_call(cell, 3, batch, input_size, 40, device=device, **options), "int8")
    assert device == "cuda" or "quantise" in programs.launched


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_int8_sequence_owes_nothing_to_its_neighbours(device, any_size):
    stack, call = random_call(LSTM, 2, 4, 19, 20, device=device)
    frozen, call = frozen_stack(stack, call, "int8"), call._replace(parameters=())
    expected = frozen(call)[0]
    call.input[0, 0], call.input[0, 1], call.input[0, 2, 3] = 0.0, 1e30, torch.nan
    output = frozen(call)[0]
    assert torch.equal(output[:, 3], expected[:, 3]) and output[:, :2].isfinite().all() and output[:, 2].isnan().all()


@pytest.mark.parametrize("path", [pytest.param("cluster", marks=pytest.mark.large), "wide"])
def test_weights_are_packed_once(device, path):
    stack, call = random_call(LSTM, 3, 2, 16, 32, dtype=torch.float32, device=device)
    frozen = frozen_stack(stack, call, None)
    with seqfuse.use_path(path):
        expected, _ = recurrence(stack, call)[0], frozen(call._replace(parameters=()))
        programs.launched.clear()
        assert torch.equal(frozen(call._replace(parameters=()))[0], expected)
    assert "pack_weights" not in programs.launched


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(("steps", "batch"), [(1, 3), (9, 3), (5, 1100)])
def test_a_model_moves_to_the_gpu_and_into_a_graph(weights, steps, batch):
    frozen, x = seqfuse.freeze(torch.nn.LSTM(40, 256, 2), weights=weights), torch.randn(steps, batch, 40)
    expected = frozen(x)[0]
    frozen, x = frozen.cuda().half(), x.cuda().half()
    for _ in range(2):  # Its first call is captured, and then one that has its weights packed.
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            seqfuse.freeze(torch.nn.LSTM(40, 256, 2).cuda().half())(x)  # libraries set themselves up
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            output = frozen(x)[0]
        graph.replay()
        assert error(output, expected) < INT8_ERROR and error(frozen(x)[0], expected) < INT8_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_cell_on_the_gpu(weights):
    cell, x = torch.nn.LSTMCell(24, 40, device="cuda"), torch.randn(3, 24, device="cuda")
    frozen = seqfuse.freeze(cell, weights=weights)
    assert error(frozen(x, frozen(x, frozen(x)))[0], cell(x, cell(x, cell(x)))[0]) < (INT8_ERROR if weights else 1e-3)
