"""How long a call takes, plain and replayed from a CUDA graph, and how much memory it needs."""

import functools
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_FEWEST_TURNS = 3
_TURN_SECONDS = 0.3
_PATIENCE_MS = 2000  # a side gets fewer turns once its calls have taken this long, and twice what was asked
# Shorter calls are timed several in a row, so that the clock's own cost stays out of the figure.
_SHORTEST_SAMPLE_MS = 0.4


def _sample(call: Callable[[], object], device: torch.device, count: int) -> float:
    """Milliseconds for `count` calls, starting from an idle device."""
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - began) * 1e3
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record(stream)
    for _ in range(count):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)


def _in_a_row(call: Callable[[], object], device: torch.device) -> int:
    """How many calls make a sample. A short call is timed twice, since a single one comes out too long."""
    count = 1
    for _ in range(2):
        count = max(1, int(count * _SHORTEST_SAMPLE_MS / max(_sample(call, device, count), 1e-3)))
        if count == 1:
            break
    return count


def in_turns(calls: Sequence[Callable[[], object]], device: torch.device, seconds: float) -> list[float]:
    """The median times of calls that have run before, each over `seconds` and at least three samples.

    The calls take turns, so that a machine whose speed drifts favours none of them. Of several calls in a row only
    the last waits for the GPU, so every side runs as many in a row as the first.
    """
    turns, count = max(_FEWEST_TURNS, round(seconds / _TURN_SECONDS)), _in_a_row(calls[0], device)
    samples: list[list[float]] = [[] for _ in calls]
    for turn in range(turns):
        for call, own in zip(calls, samples):
            if device.type == "cpu" and (len(calls) > 1 or not turn):
                time.sleep(min(seconds, 0.2))  # the threads of whichever runtime ran last stop spinning
                if own and own[-1] < seconds * 1e3:
                    call()  # the first call after a pause pays for waking threads and for fresh pages
            deadline = time.perf_counter() + seconds / turns
            while True:
                own.append(_sample(call, device, count) / count)
                if time.perf_counter() >= deadline:
                    break
        if count * sum(map(sum, samples)) > len(calls) * max(_PATIENCE_MS, seconds * 2e3):
            break
    return list(map(statistics.median, samples))


def plain_ms(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    return in_turns([call], device, seconds)[0]


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextmanager
def on_capture_stream() -> Iterator[None]:
    """Autograd ties a parameter to the stream of its oldest live graph, and a capture fails if that is another one."""
    if not torch.cuda.is_initialized():
        yield
        return
    stream = _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def capture(call: Callable[[], object], device: torch.device, pool: Any = None) -> torch.cuda.CUDAGraph:
    stream, graph = _capture_stream(device.index or 0), torch.cuda.CUDAGraph()
    if stream != torch.cuda.current_stream(device):
        gc.collect()  # graphs of earlier calls; slow, which `on_capture_stream` avoids
        stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        call()  # libraries set up a workspace for each stream, which they cannot do during a capture
    with torch.cuda.graph(graph, pool, stream):
        call()
    return graph


def replayed_in_turns(calls: Sequence[Callable[[], object]], device: torch.device, seconds: float) -> list[float]:
    """`in_turns` for the calls' CUDA graphs: what is left when the host costs nothing."""
    pool = torch.cuda.graph_pool_handle()  # nobody reads the results, so the graphs may share their memory
    graphs = [capture(call, device, pool) for call in calls]
    for graph in graphs:
        graph.replay()  # the first replay uploads the graph
    return in_turns([graph.replay for graph in graphs], device, seconds)


def replayed_ms(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    return replayed_in_turns([call], device, seconds)[0]


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that one call holds at a time from torch's allocator, results included."""
    gc.disable()  # or older garbage could be freed meanwhile, and hide part of the peak
    try:
        return _gpu_peak(call, device) if device.type == "cuda" else _cpu_peak(call)
    finally:
        gc.enable()


def _gpu_peak(call: Callable[[], object], device: torch.device) -> int:
    # Autograd's thread may still hold the last call's gradients. It lets go of them before it takes new work.
    torch.ones((), device=device, requires_grad=True).backward()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def _cpu_peak(call: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
