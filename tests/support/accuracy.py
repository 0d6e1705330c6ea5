"""The rule for every test: at most twice the peer's error against float64, plus a floor near the dtype's rounding."""

import torch

FLOORS = {torch.float64: 1e-13, torch.float32: 5e-7, "tf32": 3e-4, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def error(value, truth):
    """Relative L2. NaN passes no comparison."""
    assert value.shape == truth.shape
    value, truth = value.detach().cpu().double(), truth.detach().cpu().double()
    same_infinity = truth.isinf() & (value == truth)
    value, truth = value.masked_fill(same_infinity, 0), truth.masked_fill(same_infinity, 0)
    if torch.equal(value, truth):
        return 0.0
    scale = truth.abs().max()  # behind saturated gates, the squares of a gradient underflow even float64
    return (((value - truth) / scale).norm() / (truth / scale).norm()).item()


def assert_accurate(ours, peer, truth, precision, name=""):
    """`precision` is a key of FLOORS."""
    got, allowed = error(ours, truth), 2 * error(peer, truth) + FLOORS[precision]
    assert got <= allowed, f"{name}: error {got:.2e}, allowed {allowed:.2e}"
