"""What only a GPU can get wrong: streams, graphs, synchronisation, memory and size."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support.layers import assert_close, assert_identical, make, outcomes, parts, random_input, random_state, torch_twin
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import seqfuse
from seqfuse.nn import checks

pytestmark = pytest.mark.gpu
LENGTHS = [9, 12, 1, 5, 12, 3, 7, 2, 11]


def stack(kind="LSTM", **options):
    return make(kind, "cuda", torch.float32, 64, 64, num_layers=2, bidirectional=True, **options)


def training_step(form, **options):
    """A function that runs forward and backward, and the input that it reads."""
    layer = stack(**options)
    input, hx = random_input(layer, 12, 9), random_state(layer, 9)
    arguments = {
        "lengths on the GPU": {"lengths": torch.tensor(LENGTHS, device="cuda"), "reset": input[..., 0] > 1},
        "lengths on the host": {"lengths": LENGTHS, "reset": input[..., 0] > 1},
    }.get(form, {})
    given = pack_padded_sequence(input, LENGTHS, enforce_sorted=False) if form == "packed" else input
    leaf = (given.data if form == "packed" else given).requires_grad_()

    def step():
        output, final = layer(given, hx, **arguments)
        results = [output.data if isinstance(output, PackedSequence) else output, *final]
        grads = torch.autograd.grad(results, (leaf, *layer.parameters()), results)
        return [tensor.detach() for tensor in (*results, *grads)]

    return step, leaf.detach()


forms = pytest.mark.parametrize("form", ["plain", "lengths on the GPU", "lengths on the host", "packed"])


@contextmanager
def device_stays_busy():
    """Whatever waits for the current stream, through torch or not, waits for this sleep to end."""
    torch.cuda._sleep(10**9)
    awake = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@forms
def test_the_host_never_waits(form):
    step, _ = training_step(form, dropout=0.2)
    step(), step()
    torch.cuda.synchronize()
    with device_stays_busy():
        step()


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


@forms
def test_a_cuda_graph_replays_on_new_input(form):
    step, input = training_step(form)
    graph, results = captured(step)
    for _ in range(2):
        input.normal_()
        # Host memory that the graph reads must not be given to anyone else.
        for size in 2 ** torch.arange(12):
            torch.zeros(size, dtype=torch.int32).pin_memory()
        graph.replay()
        assert_identical(results, step())


def test_a_cuda_graph_reads_new_lengths_and_draws_new_masks():
    layer = stack()
    input, lengths = random_input(layer, 12, 9), torch.tensor(LENGTHS, device="cuda")
    with torch.no_grad():
        graph, results = captured(lambda: layer(input, lengths=lengths))
        lengths.copy_(lengths.flip(0))
        graph.replay()
        assert_identical(results, layer(input, lengths=LENGTHS[::-1]))

        layer.dropout = 0.5
        graph, (output, _) = captured(lambda: layer(input))
        graph.replay()
        first = output.clone()
        graph.replay()
        assert not torch.equal(output, first)


@forms
def test_calls_run_on_the_current_stream(form):
    step, input = training_step(form)
    expected, values, side = step(), input.clone(), torch.cuda.Stream()
    input.fill_(float("nan"))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the NaNs
        input.copy_(values)
        results = step()
    side.synchronize()
    assert_identical(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    layer = stack()
    input = random_input(layer, 12, 9)
    expected = {name: value.cpu() for name, value in outcomes(layer, input, lengths=LENGTHS).items()}
    assert_close(outcomes(layer.to("cuda:1"), input, lengths=LENGTHS), expected)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_equal_inputs_give_equal_bits(kind):
    layer = make(kind, "cuda", torch.float16, 128, 256, num_layers=2)
    input, hx = random_input(layer, 50, 70), random_state(layer, 70)
    first = outcomes(layer, input, hx)
    for _ in range(5):
        assert_identical(outcomes(layer, input, hx), first)


def test_tf32_off_gives_float32_accuracy():
    layer = stack()
    input = random_input(layer, 12, 9)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(outcomes(layer, input), outcomes(torch_twin(layer), input), torch.float32)


def test_backward_keeps_the_path_of_its_forward_pass():
    layer = stack()
    input = random_input(layer, 12, 9)

    def forced(layer, input, hx):
        with seqfuse.use_path("step"):
            return layer(input, hx)

    with seqfuse.use_path("step"):
        expected = outcomes(layer, input)
    assert_identical(outcomes(layer, input, None, forced), expected)


def test_training_memory_is_linear_in_the_steps():
    layer = stack()

    def peak(steps):
        input = random_input(layer, steps, 64)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(layer(input)[0].sum(), layer.parameters())
        return torch.cuda.max_memory_allocated() - before

    _, short, middle, long = map(peak, (8, 200, 400, 800))
    assert long - middle == pytest.approx(2 * (middle - short), rel=0.1)


def test_tensors_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    layer, steps, batch = make("RNN", "cuda", torch.float16, 128, 128), 4100, 4096
    input = torch.randn(steps, batch, 128, device="cuda", dtype=torch.float16, requires_grad=True)
    assert input.numel() > 2**31
    output, h_n = layer(input)
    (gradient,) = torch.autograd.grad(h_n, input, torch.ones_like(h_n))
    ours = [output[-4:, -8:].clone(), gradient[-4:, -8:].clone()]
    # The cell forgets within some dozens of steps, so the end needs only the steps before it.
    end = input[-100:, -8:].detach().cpu().double().requires_grad_()
    del input, output, h_n, gradient
    torch.cuda.empty_cache()
    truth, h_n = torch_twin(layer)(end)
    assert_close(ours, (truth[-4:], torch.autograd.grad(parts(h_n)[0].sum(), end)[0][-4:]))


@pytest.mark.parametrize("batch", [1, 64, 65, 500, 501])
def test_lengths_of_any_batch_reach_the_device(batch):
    input, lengths = torch.empty(9, batch, 1, device="cuda"), torch.randint(10, (batch,))
    for given in lengths.tolist(), lengths, lengths.cuda(), lengths.cuda().int():
        assert_identical(checks.lengths(given, input), lengths.cuda().int())


@pytest.mark.parametrize("path", ["cluster", "wide", "step"])
def test_inference_takes_lengths_as_they_lie_on_the_device(path):
    layer, lengths = stack(), torch.tensor(LENGTHS, device="cuda")
    input, hx = random_input(layer, 12, 9), tuple(1e3 * part for part in random_state(layer, 9))
    with torch.no_grad(), seqfuse.use_path(path):
        for given in lengths, lengths.int(), lengths.repeat_interleave(2)[::2]:
            assert_identical(layer(input, hx, lengths=given), layer(input, hx, lengths=LENGTHS))


def test_lengths_may_be_overwritten_before_the_backward_pass():
    layer, lengths = stack(), torch.tensor(LENGTHS, device="cuda", dtype=torch.int32)
    input = random_input(layer, 12, 9)

    def overwriting(layer, input, hx):
        results = layer(input, lengths=lengths)
        lengths.zero_()
        return results

    assert_identical(outcomes(layer, input, None, overwriting), outcomes(layer, input, lengths=LENGTHS))


@pytest.mark.parametrize(
    ("training", "length", "dtype"),
    [(True, -1, "long"), (False, 2**32, "long"), (False, -1, "int"), (False, 6, "long")],
)
def test_lengths_out_of_range_trip_a_device_side_assertion(training, length, dtype):
    # The assertion ends the CUDA context, so it needs a process of its own.
    script = (
        "import torch, seqfuse\n"
        f"torch.set_grad_enabled({training})\n"
        f"layer, lengths = seqfuse.nn.GRU(6, 12).cuda(), torch.tensor([5, {length}, 0], device='cuda').{dtype}()\n"
        "layer(torch.zeros(5, 3, 6, device='cuda'), lengths=lengths)\n"
        "torch.cuda.synchronize()\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "lengths must lie between 0 and the number of steps" in done.stderr
