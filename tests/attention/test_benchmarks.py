from unittest import mock

import pytest
import torch

from seqfuse.bench import attention, linear
from seqfuse.bench.compare import Mismatch, Setting
from seqfuse.bench.record import Refused


def setting(device, backward=True):
    return Setting(torch.device(device, 0) if device == "cuda" else torch.device(device), backward=backward, seconds=0)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 33, 7)])
def test_linear_times_each_product(device, sizes):
    rows = list(linear.run(*sizes, setting(device), activation="gelu"))
    assert [row.name.split(", ")[1] for row in rows[:3]] == ["forward", "input gradient", "weight gradient"]
    assert all(row.ms > 0 and row.peer_ms > 0 and row.tflops > 0 and row.error < 1e-5 for row in rows)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 3, "ragged": True}, {"kernel": True}], ids=str)
def test_attention(device, options, backward):
    with mock.patch.object(attention, "_SCORES", 64):
        (row,) = attention.run(2, 20, 16, 2, setting(device, backward), **options)
    assert row.ms > 0 and row.peer_ms > 0 and row.error < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"ragged": True}], ids=str)
def test_smallest_attention(device, options, dtype):
    (row,) = attention.run(1, 1, 1, 1, setting(device)._replace(dtype=dtype), **options)
    assert row.ms > 0


def test_impossible_sizes_are_refused():
    for rows, reason in [
        (linear.run(10**7, 10**7, 10**7, setting("cpu")), "memory"),
        (attention.run(10**4, 10**7, 1024, 8, setting("cpu")), "memory"),
        (attention.run(1, 8, 10, 3, setting("cpu")), "multiple"),
    ]:
        with pytest.raises(Refused, match=reason):
            next(rows)


def test_a_wrong_result_is_not_timed():
    wrong = mock.patch.object(attention, "attention", lambda q, k, v, **masks: q + k + v)
    with wrong, pytest.raises(Mismatch):
        next(attention.run(2, 20, 16, 2, setting("cpu"), window=3))
