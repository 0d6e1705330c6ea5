"""A PPO update of a recurrent policy whose episodes end inside the rollout: the usual loop over steps, and `reset=`.

python examples/policy_resets.py [--layer LSTM] [--device cpu]
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch
from torch import Tensor

import seqfuse

STEPS, ENVIRONMENTS, OBSERVATION, HIDDEN, ACTIONS = 128, 64, 32, 128, 6


class Rollout(NamedTuple):
    """Each is [steps, environments, ...]."""

    observations: Tensor
    first: Tensor  # this observation starts an episode: the `done` of the step before
    actions: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor


class Loop(torch.nn.Module):
    """What reinforcement-learning libraries write, since torch's layers cannot reset their state."""

    def __init__(self, layer: str) -> None:
        super().__init__()
        self.cell = getattr(torch.nn, f"{layer}Cell")(HIDDEN, HIDDEN)

    def forward(self, features: Tensor, reset: Tensor) -> Tensor:
        h = c = torch.zeros_like(features[0])
        outputs = []
        for x, keep in zip(features, (~reset)[..., None].to(features.dtype)):
            if isinstance(self.cell, torch.nn.LSTMCell):
                h, c = self.cell(x, (h * keep, c * keep))
            else:
                h = self.cell(x, h * keep)
            outputs.append(h)
        return torch.stack(outputs)


class Fused(torch.nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.layer = getattr(seqfuse.nn, layer)(HIDDEN, HIDDEN)

    def forward(self, features: Tensor, reset: Tensor) -> Tensor:
        return self.layer(features, reset=reset)[0]


class Policy(torch.nn.Module):
    def __init__(self, memory: torch.nn.Module) -> None:
        super().__init__()
        self.memory = memory
        self.encode = torch.nn.Linear(OBSERVATION, HIDDEN)
        self.heads = torch.nn.Linear(HIDDEN, ACTIONS + 1)

    def forward(self, rollout: Rollout) -> Tensor:
        """PPO's clipped loss."""
        memory = self.memory(self.encode(rollout.observations).relu(), rollout.first)
        logits, values = self.heads(memory).split(ACTIONS, -1)
        ratio = (logits.log_softmax(-1).gather(-1, rollout.actions) - rollout.log_probabilities).exp()
        gain = torch.minimum(ratio * rollout.advantages, ratio.clamp(0.8, 1.2) * rollout.advantages)
        return (0.5 * (values - rollout.returns).square() - gain).mean()


def random_rollout(device: torch.device) -> Rollout:
    """Random numbers stand in for an environment: they change neither the work nor its time."""
    shape = (STEPS, ENVIRONMENTS)
    first, actions = torch.rand(shape) < 0.05, torch.randint(ACTIONS, (*shape, 1))
    uniform = torch.full((*shape, 1), 1 / ACTIONS).log()
    parts = (torch.randn(*shape, OBSERVATION), first, actions, uniform, *torch.randn(2, *shape, 1))
    return Rollout(*(part.to(device) for part in parts))


def train(memory: type[torch.nn.Module], layer: str, rollout: Rollout, updates: int) -> tuple[float, float]:
    """The last loss, and the median milliseconds of an update."""
    torch.manual_seed(0)
    policy = Policy(memory(layer)).to(rollout.first.device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3, fused=True)
    seconds = []
    for _ in range(updates):
        began = time.perf_counter()
        loss = policy(rollout)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        last_loss = loss.item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return last_loss, statistics.median(seconds) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layer", choices=["LSTM", "GRU"], default="GRU")
    parser.add_argument("--updates", type=int, default=15)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(1)
    rollout = random_rollout(options.device)
    print(f"{options.layer} of {HIDDEN}, {STEPS} steps of {ENVIRONMENTS} environments, {options.device}")
    for name, memory in ("loop over steps", Loop), ("reset=", Fused):
        loss, milliseconds = train(memory, options.layer, rollout, max(1, options.updates))
        print(f"{name:<15}  loss {loss:.5f}  {milliseconds:8.2f} ms an update")


if __name__ == "__main__":
    main()
