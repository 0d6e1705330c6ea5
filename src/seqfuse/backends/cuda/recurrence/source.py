"""The text of a kernel: a file from kernels/, and generated headers with its constants and its cell."""

import functools
from collections.abc import Mapping

import torch

from seqfuse.backends.common.sources import source
from seqfuse.backends.cuda import printer
from seqfuse.backends.cuda.recurrence.tiling import Tiling, Work
from seqfuse.runtime.nvrtc import Source

RECALL_THREADS = 256
# The attributes that a kernel sees as constants, in capitals.
_OF_WORK = "backward tape resets masked dropout packed layers parts"
_OF_TILING = """clustered units blocks row_warps depth_warps teams bins tiles slices early tiles_per_mma staged held
    ahead in_place pause lead threads pack_threads shared_bytes channel_bytes"""
_REALS = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat"}


def sweeps(work: Work) -> int:
    """Room in a kernel's arguments: for both directions, or for every layer of a wavefront."""
    return max(2, work.layers)


def _config(work: Work, constants: Mapping[str, int]) -> list[str]:
    cell = work.cell
    sizes = {
        "HIDDEN": work.hidden,
        "GATES": cell.gates,
        "SLOTS": cell.slots,
        "STATES": cell.states,
        "VECTORS": cell.vectors,
    }
    slots = "".join(f"gate == {gate} ? {cell.hidden_slot(gate)} : " for gate in cell.split)
    sizes |= {name.upper(): getattr(work, name) for name in _OF_WORK.split()}
    return [
        "#pragma once",
        '#include "types.cuh"',
        f"using Real = {_REALS[work.dtype]};",
        f"constexpr int hidden_slot(int gate) {{ return {slots}gate; }}",
        *(
            f"constexpr {type(value).__name__} {name} = {int(value)};"
            for name, value in {**sizes, "SWEEPS": sweeps(work), **constants}.items()
        ),
    ]


def tiling_config(tiling: Tiling, life: str = "") -> str:
    """The text of config.cuh. `life` names the header with `run_cells`, for a time loop."""
    work = tiling.work
    constants = {name.upper(): getattr(tiling, name) for name in _OF_TILING.split()}
    constants |= {f"{role.upper()}_REGISTERS": count for role, count in tiling.registers._asdict().items()}
    config = [
        *_config(work, constants),
        f"#define CLUSTER_SHAPE {'CLUSTER_OF(BLOCKS)' if tiling.blocks > 1 else ''}",
    ]
    if life:
        config += [f'#define PASS "{life}.cuh"', f'#define PRODUCT "{"staged" if tiling.staged else "product"}.cuh"']
    return "\n".join(config)


@functools.cache
def pack_weights(tiling: Tiling) -> Source:
    return source("pack_weights", {"config.cuh": tiling_config(tiling)})


@functools.cache
def recurrence(tiling: Tiling) -> Source:
    work = tiling.work
    # The slope of a nearly saturated gate is lost in the quickest forms, and float32 can tell.
    cell = printer.header(
        work.cell, work.backward, careful=work.backward and work.dtype == torch.float32, exact=work.exact
    )
    generated = {"config.cuh": tiling_config(tiling, "backward" if work.backward else "forward"), "cell.cuh": cell}
    return source("cluster" if tiling.clustered else "wide", generated)


@functools.cache
def recall(work: Work) -> Source:
    generated = {
        "config.cuh": "\n".join(_config(work, {"THREADS": RECALL_THREADS})),
        "cell.cuh": printer.header(work.cell, backward=False, exact=work.exact),
    }
    return source("recall", generated)
