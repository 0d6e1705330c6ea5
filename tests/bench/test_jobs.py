import sys

import pytest
import torch
from support.command import measured, seqfuse
from support.published import published

from seqfuse.bench.python_loop import python_loop
from seqfuse.nn import LSTM


@pytest.mark.parametrize(
    ("name", "trains"),
    [
        ("tagger", True),
        ("transducer", False),
        *(pytest.param(name, True, marks=pytest.mark.large) for name in ("speech", "speech_autocast", "runoff")),
        *(pytest.param(name, name != "deepar", marks=pytest.mark.large) for name in ("ppo", "dreamer", "deepar")),
    ],
)
def test_a_job_is_checked_and_timed(device, name, trains):
    (row,) = measured(f"bench jobs {name} --small", device)
    assert (row["name"], row["backward"]) == (name, trains)
    assert row["ms"] > 0 and row["peer_ms"] > 0 and row["startup_seconds"] >= 0
    assert (row["peer_error"] > 0.01) == (name in ("tagger", "deepar"))  # the two that draw random numbers
    assert "reference" not in row["path"]
    assert bool(row["peak_bytes"] and row["peer_peak_bytes"]) == (device == "cuda")


@pytest.mark.large
@pytest.mark.parametrize("name", ["tacotron2", "tacotron2_speaks", "wavernn_speaks"])
def test_a_published_job_is_checked_and_timed(device, name):
    published("torchaudio.models")
    (row,) = measured(f"bench jobs {name} --small", device)
    assert row["ms"] > 0 and row["peer_ms"] > 0 and "reference" not in row["path"]


def test_a_job_without_its_library_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = seqfuse("bench jobs encodec runoff --device cpu --seconds 0")
    assert "Skipped: encodec: it needs transformers" in result.stderr
    assert "runoff" in result.stdout and "start-up" in result.stdout and "encodec" not in result.stdout


@pytest.mark.parametrize("words", ["jobs deepar", "loops wavernn --shrink 16"])
def test_measuring_nothing_is_no_success(words):
    assert "nothing was measured" in seqfuse(f"bench {words} --backward --device cpu", status=2).stderr


def test_a_wrong_job_is_not_timed(monkeypatch):
    forward = LSTM.forward
    monkeypatch.setattr(LSTM, "forward", lambda layer, x: forward(layer, x.flip(1)))
    result = seqfuse("bench jobs runoff --device cpu --seconds 0 --json", status=1)
    assert "Mismatch: runoff" in result.stderr and "runoff" not in result.stdout


def test_an_unknown_job_lists_the_others():
    assert "choose from speech," in seqfuse("bench jobs speach", status=2).stderr


def test_the_python_loop():
    def step(total, x):
        return total + x["a"] * x["b"][0], [total, None]

    a, zero = torch.arange(1.0, 7).view(2, 3), torch.zeros(2)
    total, (before, nothing) = python_loop(step, zero, {"a": a, "b": (a,)}, dim=1, reverse=True)
    assert (total.tolist(), before.tolist(), nothing) == ([14, 77], [[13, 9, 0], [61, 36, 0]], None)
    count, seen = python_loop(lambda n, _: (n + 1, n), zero, length=10**9, until=lambda n: n >= 2)
    assert (count.tolist(), seen.tolist()) == ([2, 2], [[0, 0], [1, 1]])
