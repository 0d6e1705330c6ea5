"""One recurrent node, with its weights in the order and form that the kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqfuse.interop.arguments import CPU, Array, blaming, same_kind, to_tensor
from seqfuse.interop.variants import GATES, Variant, cell_of
from seqfuse.nn import checks
from seqfuse.ops.passes import Call
from seqfuse.ops.recurrence import recurrence
from seqfuse.ops.stack import Result, Stack

_TORCH_ORDER = {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"}


def checked_lengths(name: str, given: Any, input: Tensor) -> Tensor | None:
    """None if every sequence is known to be whole, which spares the kernels their masks."""
    if given is None:
        return None
    if isinstance(given, np.ndarray):
        given = to_tensor(name, given, CPU)
    with blaming(name):
        lengths = checks.lengths(given, input)
    whole = isinstance(given, Tensor) and given.is_cpu and all(n == input.shape[0] for n in given.tolist())
    return None if whole else lengths


class Layer:
    """`matrices` are W and R, `biases` theirs if any, and `peepholes` [D, 3 H]: all checked, with a row a direction.

    `order` spells the order of their gates. The layer keeps copies, so nobody else can change what it has packed.
    """

    def __init__(
        self,
        variants: Sequence[Variant],
        reverse: tuple[bool, ...],
        order: str,
        matrices: Sequence[Tensor],
        biases: Sequence[Tensor] = (),
        peepholes: Tensor | None = None,
    ) -> None:
        kind = variants[0].kind
        self.gates, self.states, self.directions = GATES[kind], 2 if kind == "LSTM" else 1, len(reverse)
        self.input_size, self.hidden_size = matrices[0].shape[-1], matrices[1].shape[-1]

        def reordered(weight: Tensor) -> Tensor:
            by_gate = dict(zip(order, weight.chunk(self.gates)))
            return torch.cat([by_gate[gate] for gate in _TORCH_ORDER[kind]])

        self._weights = [[reordered(weight[d]) for weight in (*matrices, *biases)] for d in range(self.directions)]
        if peepholes is not None:
            for own, row in zip(self._weights, peepholes):
                own += [vector.clone() for vector in row.chunk(3)]
        self.weight = self._weights[0][1]  # whose dtype and device every input must have

        # Directions that have the same cell run side by side in one call.
        groups = [slice(0, 1), slice(1, 2)] if variants[0] != variants[-1] else [slice(0, self.directions)]
        self._calls = [
            (
                Stack(cell_of(variants[rows][0], peepholes is not None), reverse=reverse[rows], bias=bool(biases)),
                [weight for own in self._weights[rows] for weight in own],
                rows,
            )
            for rows in groups
        ]

    def pack(self) -> "Layer":
        """Do now what the CPU path would repeat on every call. GPU kernels read the weights as they are."""
        if self.weight.is_cpu and self.weight.dtype != torch.float64:
            from seqfuse.cpu.packing import pack_once

            for own in self._weights:
                for matrix in own[:2]:
                    pack_once(matrix, self.gates)
        return self

    def __call__(
        self, input: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None, like: Array
    ) -> list[Any]:
        """From a checked input [T, N, I] and states [D, N, H] to the output [T, N, D, H] and the final states."""
        output, final = self._run(input, initial, lengths)
        output = same_kind(like, output).reshape(*input.shape[:2], self.directions, self.hidden_size)
        return [output, *(same_kind(like, part) for part in final)]

    def _run(self, input: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None) -> Result:
        steps, batch, _ = input.shape
        shape = (self.directions, batch, self.hidden_size)
        if steps == 0 or batch == 0:
            output = input.new_zeros((steps, batch, self.directions * self.hidden_size))
            return output, tuple(input.new_zeros(shape) for _ in initial)
        state = None
        if any(part is not None for part in initial):
            state = tuple(input.new_zeros(shape) if part is None else part for part in initial)
        if len(self._calls) == 1:
            stack, parameters, _ = self._calls[0]
            output, final = recurrence(stack, Call(input, parameters, state, lengths))
        else:
            halves = [
                recurrence(stack, Call(input, parameters, state and tuple(part[rows] for part in state), lengths))
                for stack, parameters, rows in self._calls
            ]
            output = torch.cat([half[0] for half in halves], -1)
            final = tuple(map(torch.cat, zip(*(half[1] for half in halves))))
        if lengths is not None and state is not None:  # in both runtimes an empty sequence ends in zeros
            empty = (lengths == 0).unsqueeze(1)
            final = tuple(part.masked_fill(empty, 0) for part in final)
        return output, final
