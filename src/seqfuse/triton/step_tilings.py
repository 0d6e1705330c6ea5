"""The ways to run one stage of a step, a product and the element-wise work after it, and what each costs."""

from typing import Literal, NamedTuple

from seqfuse.core.contract import ceil_div
from seqfuse.core.device import Gpu


class Tiling(NamedTuple):
    """Who multiplies: the element-wise kernel itself ("fused"), a Triton kernel before it ("split"), or cuBLAS."""

    kind: Literal["fused", "split", "library"]
    rows: int = 0  # sequences of a program
    columns: int = 0  # its units times gates, with gates padded to a power of two
    depth: int = 0  # bytes of a row that one round of the product's loop takes
    stages: int = 1
    warps: int = 4
    parts: int = 1  # programs that share one sum
    tma: bool = False
    overlap: int = 0
    early: bool = True
    turn: int = 0
    cell: tuple[int, int, int] = (2, 256, 4)


class Stage(NamedTuple):
    """`[directions, batch, depth]` times `[directions, gates, units, depth]`"""

    directions: int
    batch: int
    gates: int
    units: int
    depth: int
    itemsize: int
    exact: bool  # float32 with TF32 off
    fusable: bool = True


def padded_gates(gates: int) -> int:
    return 1 << (gates - 1).bit_length()


def best(stage: Stage, gpu: Gpu) -> tuple[float, Tiling]:
    hopper = gpu.capability >= (9, 0)
    if stage.fusable:
        return 1e3 + ceil_div(1, 1), Tiling("fused", 16, 64, 128, 3, 4, 1, hopper, int(hopper))
    return 1e3, Tiling("split", 16, 64, 128, 3, 4, 2, hopper, int(hopper))
