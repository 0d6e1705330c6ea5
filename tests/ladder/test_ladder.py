import pytest
import torch
from support.accuracy import error
from support.command import measured, seqfuse
from support.models import unavailable

from seqfuse.bench import timing
from seqfuse.ladder import Rung, checksums, normal_data, rungs, sample_data

PUBLISHED = """\
i checksum (example 0) 5.113463E+04
h checksum (example 0) 2.048000E+03
c checksum (example 0) 2.058137E+05
i checksum 3.272639E+06     c checksum 1.317278E+07     h checksum 1.310720E+05"""


def exact(data):
    x, h, c, weights, biases = (tensor.cpu().double() for tensor in data)
    lstm = torch.nn.LSTM(x.shape[2], x.shape[2], len(h)).double()
    lstm.load_state_dict(
        {
            f"{kind}_{side}_l{layer}": values[layer, index]
            for kind, values in (("weight", weights), ("bias", biases))
            for index, side in enumerate(("ih", "hh"))
            for layer in range(len(h))
        }
    )
    output, (h, c) = lstm(x, (h, c))
    return output, h, c


@pytest.mark.parametrize("shape", [(7, 3, 20, 5), (4, 1, 33, 1), (1, 2, 1, 3)])
def test_every_mask_gives_the_same_lstm(shape, device):
    data = normal_data(*shape, device)
    truth, untouched = exact(data), [tensor.clone() for tensor in data]
    for mask in range(32):
        assert max(map(error, Rung(data, mask)(), truth)) < 2e-6, mask
    assert all(map(torch.equal, data, untouched))


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [2, 7, 18, 31])
def test_streams_keep_their_order_in_a_graph(mask):
    """A replay has no host between the kernels, which would hide a missing event."""
    data, results = normal_data(11, 20, 96, 40, "cuda"), []
    rung = Rung(data, mask)
    graph = timing.capture(lambda: results.append(rung()), data.x.device)
    for _ in range(3):
        data.x.normal_()
        graph.replay()
        assert max(map(error, results[-1], exact(data))) < 5e-6


@pytest.mark.parametrize("mask, products", [(0, 2 * 5 * 8), (1, 2 * 5 * 2), (16, 2 * (5 + 3) * 4), (17, 2 * (5 + 3))])
def test_the_masks_change_the_number_of_products(mask, products):
    with torch.autograd.profiler.profile() as profile:
        Rung(normal_data(5, 2, 8, 3), mask)()
    assert sum(event.name == "aten::mm" for event in profile.function_events) == products


@pytest.fixture
def curand():
    try:
        sample_data(1, 1, 1, 1)
    except ImportError as missing:
        unavailable(str(missing))


def test_the_checksums_are_the_published_ones(device, curand):
    assert checksums(Rung(sample_data(100, 4, 512, 64, device), 31)()) == PUBLISHED


def test_the_command_prints_the_checksums(curand):
    expected = checksums(Rung(sample_data(3, 2, 8, 2), 5)())
    assert expected in seqfuse("ladder 3 2 8 2 --opts 5 --checksums --seconds 0 --device cpu").stdout


def test_the_default_run_climbs_to_our_own_paths(device):
    rows = measured("ladder 5 2 16 3", device)
    assert [row["name"].partition(":")[0] for row in rows[:6]] == ["0", "1", "3", "7", "15", "31"]
    paths = [row["path"] for row in rows[6:]]
    assert paths == ["torch", "cpu"] if device == "cpu" else paths[:3] == ["ladder", "torch", "step"]
    assert all(row["ms"] > 0 and row["peer_ms"] > 0 and row["error"] < 2e-3 for row in rows)
    assert all((row["replayed_ms"] is None) == (device == "cpu") for row in rows)


def test_one_rung_on_the_cpu_says_that_streams_are_left_out():
    text = seqfuse("ladder 3 2 8 2 --opts 18 --device cpu --seconds 0").stdout
    assert "18: streams, paired" in text and "no streams" in text


def test_a_wrong_rung_is_not_timed(monkeypatch):
    gates = rungs.lstm_gates
    monkeypatch.setattr(rungs, "lstm_gates", lambda wx, wh, c, first, second: gates(wx, wh, c, first, first))
    assert "Mismatch: mask 4" in seqfuse("ladder 3 2 8 2 --opts 4 --device cpu", status=1).stderr


@pytest.mark.parametrize("line", ["--opts 32", "--opts -1", "10 2", "0 1 1 1", "100 4 5000000 64", "--device cuda:99"])
def test_a_wrong_call_is_refused(line):
    assert not seqfuse(f"ladder {line}", status=2).stdout
