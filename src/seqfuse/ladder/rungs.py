"""An LSTM's forward pass from torch's products and streams, with each optimisation behind one `if`."""

import enum
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from seqfuse.functional import lstm_gates
from seqfuse.ladder.data import Data, Result


class Optimisation(enum.IntFlag):
    GROUPED = 1  # one product for the four gates
    STREAMS = 2  # input and recurrent products side by side, and the layers as a wavefront
    FUSED = 4  # one kernel for the element-wise work
    TRANSPOSED = 8  # weights transposed once, beforehand
    PAIRED = 16  # one input product for two steps


def _product(x: Tensor, weight: Tensor, grouped: bool) -> Tensor:
    """[N, H] times [H, 4H]."""
    if grouped:
        return x @ weight
    gates = x.new_empty(len(x), weight.shape[1])
    for gate, columns in zip(gates.chunk(4, 1), weight.chunk(4, 1)):
        torch.mm(x, columns, out=gate)
    return gates


def _separate_gates(wx: Tensor, wh: Tensor, c: Tensor, bias_x: Tensor, bias_h: Tensor) -> tuple[Tensor, Tensor]:
    """What `lstm_gates` computes, in 21 kernels that each read their operands from memory and write a result back."""
    by_gate = zip(*(term.chunk(4, -1) for term in (wx, wh, bias_x, bias_h)))
    i, f, g, o = (x + h + bx + bh for x, h, bx, bh in by_gate)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


class _Lane:
    """A queue of work: a CUDA stream of its own, or else the caller's, where everything is in order anyway."""

    def __init__(self, device: torch.device, own: bool) -> None:
        self.stream = torch.cuda.Stream(device) if own else None

    def after(self, event: torch.cuda.Event | None) -> AbstractContextManager:
        """What is launched in this context goes to the lane, and starts once `event` has happened."""
        if self.stream is None:
            return nullcontext()
        if event is not None:
            self.stream.wait_event(event)
        return torch.cuda.stream(self.stream)

    def mark(self) -> torch.cuda.Event | None:
        """An event that happens when the lane has done what it holds now."""
        return None if self.stream is None else self.stream.record_event()


class Rung:
    """`Rung(data, mask)()` runs the stack with the optimisations in `mask`. A CPU ignores the bit for streams."""

    def __init__(self, data: Data, mask: int) -> None:
        if not 0 <= mask < 32:
            raise ValueError(f"mask must be in 0..31, got {mask}")
        self.data, self.options = data, Optimisation(mask)
        self._streams = Optimisation.STREAMS in self.options and data.x.is_cuda
        self._lanes = [(_Lane(data.x.device, self._streams), _Lane(data.x.device, self._streams)) for _ in data.h]

    @torch.no_grad()
    def __call__(self) -> Result:
        data, layers = self.data, len(self.data.h)
        grouped = Optimisation.GROUPED in self.options
        cell = lstm_gates if Optimisation.FUSED in self.options else _separate_gates
        span = 2 if Optimisation.PAIRED in self.options else 1

        transposed = data.weights.mT  # only a view: each product reads it across its rows
        if Optimisation.TRANSPOSED in self.options:
            transposed = transposed.contiguous()
        weights, biases = ([pair.unbind() for pair in stacked] for stacked in (transposed, data.biases))

        # A piece of work is `span` steps of one layer. It needs the piece before it and the piece below it, so the
        # pieces on a diagonal are independent, and streams can run them at once.
        pieces = [(layer, first) for layer in range(layers) for first in range(0, len(data.x), span)]
        if self._streams:
            pieces.sort(key=lambda piece: piece[0] + piece[1] // span)
            caller = torch.cuda.current_stream(data.x.device)
            streams = [lane.stream for pair in self._lanes for lane in pair if lane.stream]
            for stream in streams:
                stream.wait_stream(caller)

        sequences = [list(data.x)] + [[] for _ in range(layers)]  # layer n reads sequences[n] and fills the next
        h, c = list(data.h), list(data.c)
        done: dict[tuple[int, int], torch.cuda.Event | None] = {}
        in_flight = []  # torch would reuse the memory of a freed tensor while another stream still reads it
        for layer, first in pieces:
            (input_lane, recurrent_lane), (weight_x, weight_h) = self._lanes[layer], weights[layer]
            with input_lane.after(done.get((layer - 1, first))):
                inputs = sequences[layer][first : first + span]
                wx = _product(torch.cat(inputs) if len(inputs) > 1 else inputs[0], weight_x, grouped)
            if self._streams:
                in_flight.append(wx)
            multiplied = input_lane.mark()
            for wx_step in wx.chunk(len(inputs)):
                with recurrent_lane.after(None):
                    wh = _product(h[layer], weight_h, grouped)
                with recurrent_lane.after(multiplied):
                    h[layer], c[layer] = cell(wx_step, wh, c[layer], *biases[layer])
                sequences[layer + 1].append(h[layer])
            done[layer, first] = recurrent_lane.mark()

        if self._streams:
            for stream in streams:
                caller.wait_stream(stream)
        return Result(torch.stack(sequences[-1]), torch.stack(h), torch.stack(c))
