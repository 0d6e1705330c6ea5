"""A `PackedSequence` as a padded batch with lengths, which is what the kernels take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqfuse.nn.transfer import is_readable, upload


class Packing(NamedTuple):
    """The batch keeps the packed order, longest first, so that sequences which share a tile end together."""

    steps: int
    batch: int
    rows: Tensor  # for each row of the packed data, its row among the steps * batch of the padded batch
    lengths: Tensor

    def pad(self, data: Tensor) -> Tensor:
        """Nothing reads the padding, so nothing fills it."""
        padded = data.new_empty((self.steps * self.batch, data.shape[1])).index_put_((self.rows,), data)
        return padded.view(self.steps, self.batch, data.shape[1])

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)


def _check(packed: PackedSequence) -> None:
    sizes, rows = packed.batch_sizes.tolist(), packed.data.shape[0]
    if not sizes or sizes[-1] < 0 or sizes != sorted(sizes, reverse=True) or sum(sizes) != rows:
        raise RuntimeError(f"input.batch_sizes must never grow, and add up to the {rows} rows of data, got {sizes}")
    for name in ("sorted_indices", "unsorted_indices"):
        order = getattr(packed, name)
        if order is not None and order.shape != (sizes[0],):
            raise RuntimeError(f"input.{name} must have shape [{sizes[0]}], got {list(order.shape)}")


def packing_of(packed: PackedSequence) -> Packing:
    """`batch_sizes` lives on the host, so all is worked out there and costs the device one copy."""
    data, sizes, order, _ = packed
    if data.dim() != 2:
        raise RuntimeError(f"input.data must have 2 dimensions, got {data.dim()}: {list(data.shape)}")
    if is_readable(sizes):
        _check(packed)
    steps, count = sizes.shape[0], data.shape[0]
    batch: Any = order.shape[0] if order is not None else sizes[0] if torch.jit.is_tracing() else int(sizes[0])
    running = torch.arange(batch, device="cpu") < sizes[:, None]
    rows = running.view(-1).nonzero_static(size=count).view(-1)
    table = upload(torch.cat([running.sum(0), rows]), torch.int32, data.device)
    return Packing(steps, batch, table[batch:], table[:batch])
