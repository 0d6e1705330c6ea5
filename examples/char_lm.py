"""Train a two-layer character model on Python's own manual, once on torch.nn and once on seqfuse, from one seed.

python examples/char_lm.py [--layer GRU] [--steps 200] [--device cpu]
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from torch import Tensor

import seqfuse

BATCH, CONTEXT, EMBEDDING, HIDDEN = 32, 128, 64, 256


class CharModel(torch.nn.Module):
    def __init__(self, layer: type[torch.nn.Module]) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(256, EMBEDDING)
        self.recur = layer(EMBEDDING, HIDDEN, num_layers=2)
        self.predict = torch.nn.Linear(HIDDEN, 256)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte of [steps, batch] from those before it."""
        output, _ = self.recur(self.embed(text[:-1]))
        return torch.nn.functional.cross_entropy(self.predict(output).flatten(0, 1), text[1:].flatten())


def train(layer: type[torch.nn.Module], text: Tensor, steps: int) -> tuple[float, float, float]:
    """The mean loss of the last tenth of the steps, the seconds for all steps, and those for the first."""
    torch.manual_seed(0)
    model = CharModel(layer).to(text.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    starts = torch.randint(len(text) - CONTEXT, (steps, 1, BATCH)).to(text.device)
    offsets = torch.arange(CONTEXT + 1, device=text.device)[:, None]
    losses, began = [], time.perf_counter()
    for start in starts:
        loss = model(text[start + offsets])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if len(losses) == 1:
            loss.item()  # waits for the device
            first = time.perf_counter() - began
    final_loss = torch.stack(losses[-max(1, steps // 10) :]).mean().item()
    return final_loss, time.perf_counter() - began, first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layer", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--steps", type=int, help="default: 1000 on a GPU, 100 on the CPU")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    steps = options.steps or (100 if options.device.type == "cpu" else 1000)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=options.device)

    train(torch.nn.RNN, text, 1)  # so that neither run below pays for starting torch's libraries
    print(f"{options.layer}, {steps} steps on {len(text):,} bytes, {options.device}")
    for library in torch.nn, seqfuse.nn:
        loss, seconds, first = train(getattr(library, options.layer), text, steps)
        print(f"{library.__name__:<10}  loss {loss:.4f}  {seconds:6.2f} s, of which the first step {first:.2f} s")


if __name__ == "__main__":
    main()
