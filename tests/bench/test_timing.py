import time

import pytest
import torch

from seqfuse.bench import ceiling, timing
from seqfuse.bench.compare import Mismatch, verify


def test_the_median_ignores_one_slow_call(monkeypatch):
    durations = iter([7.0, 5.0, 900.0, 6.0])
    monkeypatch.setattr(timing, "_sample", lambda call, device, count: count * next(durations))
    assert timing.plain_ms(lambda: None, torch.device("cpu"), seconds=0) == 6.0


def test_the_sides_take_turns(monkeypatch):
    order = []
    monkeypatch.setattr(timing, "_sample", lambda call, device, count: order.append(call) or float(call))
    assert timing.in_turns([1, 2], torch.device("cpu"), seconds=0) == [1, 2]
    assert order == [1] + [1, 2] * 3


@pytest.mark.parametrize("milliseconds", [(0.01, 1.0), (1.0, 0.01)])
def test_the_sides_run_equally_many_calls_in_a_row(monkeypatch, milliseconds):
    counts = []
    monkeypatch.setattr(timing, "_sample", lambda call, device, count: counts.append(count) or count * call)
    assert timing.in_turns(milliseconds, torch.device("cpu"), seconds=0) == pytest.approx(milliseconds)
    assert len(set(counts[-6:])) == 1 and counts[-1] * milliseconds[0] > 0.35


def test_host_time_counts_in_a_plain_call(device):
    assert 20 <= timing.plain_ms(lambda: time.sleep(0.021), torch.device(device), seconds=0) < 2000


@pytest.mark.gpu
def test_host_time_does_not_count_in_a_replay():
    counter = torch.zeros(1, device="cuda")

    def call():
        time.sleep(0.2)
        counter.add_(1)

    assert timing.replayed_ms(call, torch.device("cuda", 0), seconds=0) < 100
    assert counter.item() >= 5  # the warm-up, the upload and three samples


def test_the_peak_is_what_is_held_at_one_time(device):
    def call():
        for _ in range(3):
            held = [torch.empty(2**17, device=device) for _ in range(2)]
            del held

    assert timing.peak_bytes(call, torch.device(device)) == 2**20


@pytest.mark.gpu
def test_the_last_calls_gradients_do_not_hide_part_of_the_peak():
    x = torch.ones(2**20, device="cuda", requires_grad=True)

    def call():
        return torch.autograd.grad(x.sin().sum(), x)

    peaks = set()
    for _ in range(100):
        call()
        peaks.add(timing.peak_bytes(call, x.device))
    assert len(peaks) == 1 and peaks.pop() >= 2 * x.nbytes


def test_the_fma_peak_is_one_that_a_core_can_have():
    """A loop that the compiler had dropped, or that waited on memory, would fall outside."""
    assert 0.002 < ceiling.fma_tflops(1) < 0.5


def test_the_rule_is_twice_the_peers_error():
    truth = {"y": torch.ones(4, dtype=torch.float64)}
    peer = {"y": torch.full([4], 1.01)}
    assert verify({"y": torch.full([4], 1.019)}, peer, truth) == pytest.approx((0.019, 0.01), rel=1e-3)
    for wrong in (torch.full([4], 1.021), torch.full([4], torch.nan), torch.ones(1)):
        with pytest.raises(Mismatch):
            verify({"y": wrong}, peer, truth)
