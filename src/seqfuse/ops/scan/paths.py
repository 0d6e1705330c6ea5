"""Choosing the path that runs a cycle."""

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.backends.common import interpreter, operations
from seqfuse.backends.contracts.scan import Declined, Problem, Run, emitted
from seqfuse.ir import primitives
from seqfuse.ir.cycle import Cycle
from seqfuse.ir.values import Value
from seqfuse.ops import fallback, paths
from seqfuse.runtime import dispatch_log, flags, internals
from seqfuse.runtime.device import Gpu

_Function = Callable[[Tensor], Tensor]

# Each path's name, whether it is for GPUs, and its module, which is imported on first use.
_PLANNERS: list[tuple[str, bool, str]] = [
    ("elementwise", True, "seqfuse.backends.cuda.scan.elementwise"),
    ("cluster", True, "seqfuse.backends.cuda.scan.cluster"),
    ("wide", True, "seqfuse.backends.cuda.scan.wide"),
    ("chain", True, "seqfuse.backends.cuda.scan.chain.planner"),
    ("step", True, "seqfuse.backends.triton.scan.planner"),
    ("cpu", False, "seqfuse.backends.cpu.scan.planner"),
]


class Switches(NamedTuple):
    """What steers the choice, besides the cycle."""

    device: torch.device
    forced: str | None
    tf32: bool = False
    tf32_convolutions: bool = False
    threads: int = 1
    steps_axis: int = 0

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu" and paths.gpu_of(self.device) is None

    @staticmethod
    def now(device: torch.device) -> "Switches":
        if device.type != "cuda":
            return Switches(device, dispatch_log.local.forced, threads=torch.get_num_threads())
        allowed = [internals.fp32_precision("cuda", kind) == "tf32" for kind in ("matmul", "conv")]
        return Switches(device, dispatch_log.local.forced, *(own and not flags.TF32_OVERRIDDEN for own in allowed))


def multiply_for(switches: Switches) -> operations.Multiply:
    """For the products around a loop."""
    is_wanted = not switches.on_cpu or switches.forced in (None, "cpu")
    if not is_wanted or fallback.why_not(switches.device, torch.float32):
        return operations.multiply
    products = importlib.import_module("seqfuse.ops.scan.products")
    return products.on_cpu() if switches.on_cpu else functools.partial(products.on_gpu, switches.tf32)


def triton_kernels(module: str, device: torch.device) -> ModuleType | None:
    """For the work around a loop, if they serve this device."""
    if device.type != "cuda" or fallback.why_no_tensor_core_kernels(device, torch.float32):
        return None
    return importlib.import_module(f"seqfuse.backends.triton.scan.{module}")


def _by_triton(x: Tensor, module: str, plan: Callable[[ModuleType], _Function], on_torch: _Function) -> Tensor:
    def choose() -> _Function:
        kernels = triton_kernels(module, x.device)
        return plan(kernels) if kernels else on_torch

    return fallback.planned(choose, x.device)(x)


def round_images(x: Tensor) -> Tensor:
    """An `operations.Round`."""
    return _by_triton(x, "rounding", lambda own: own.to_tf32(x.get_device(), x.shape[1:]), operations.to_tf32)


def column_sums(x: Tensor) -> Tensor:
    """On a GPU, torch's own sum over many rows takes up to twice their room for its partial sums."""
    on_torch = functools.partial(torch.sum, dim=0)
    return _by_triton(x, "totals", lambda own: own.column_sums(x.get_device(), x.shape[1], x.dtype), on_torch)


def totals_for(switches: Switches, results: Sequence[Value], timed: Collection[Value]) -> Sequence[Value]:
    """The results of a backward pass, with its sums over all steps on our kernels where there are some."""
    totals = triton_kernels("totals", switches.device)
    return totals.joined(results, timed, switches.tf32) if totals else results


class Choice(NamedTuple):
    path: str
    plan: Any
    reason: str  # what kept each other path from running


def choose_for(problem: Problem, gpu: Gpu | None, forced: str | None, why_not: Callable[[str], str]) -> Choice:
    """The plan with the lowest expected cost. Raises `Declined` if the `forced` path cannot serve.

    `why_not` says what keeps a path's kernels from the device.
    """
    plans, reasons = [], dict[str, str]()
    for path, for_gpu, module in _PLANNERS:
        if (
            forced in (None, path)
            and for_gpu == (gpu is not None)
            and (problem.cycle.carries or path in ("step", "cpu"))
        ):
            try:
                if reason := why_not(path):
                    raise Declined(reason)
                plan = importlib.import_module(module).plan(problem, gpu)
                plans.append(Choice(path, plan, getattr(plan, "remark", "")))
                reasons[path] = "expected to be slower"
            except Declined as objection:
                reasons[path] = str(objection)
            except RecursionError:
                reasons[path] = "the step is too long"
    if forced in (None, "step"):
        without = f"on torch's kernels ({reasons['step']})" if "step" in reasons else ""
        plans.append(Choice("step", interpreter.plan(problem, gpu), without))
        reasons.setdefault("step", "expected to be slower")
    if not plans:
        raise Declined(reasons.get(str(forced), "it runs no such scan on this device"))
    best = min(plans, key=lambda choice: choice.plan.cost)
    others = (
        ["forced by use_path"] if forced else [f"{path}: {why}" for path, why in reasons.items() if path != best.path]
    )
    return best._replace(reason="; ".join(filter(None, [best.reason, *others])))


@functools.lru_cache(1024)
def choose(cycle: Cycle, switches: Switches) -> Choice:
    device, forced, *options = switches
    problem = Problem(primitives.lower(cycle), cycle, *options)  # type: ignore[arg-type]
    reason = fallback.why_not(device, torch.float32)
    if reason or not all(x.size for x in problem.cycle.values):
        reason = reason or "a tensor is empty"
        if forced not in (None, "step"):
            raise Declined(reason)
        return Choice("step", interpreter.plan(problem, None), f"on torch's kernels ({reason})")

    def why_not(path: str) -> str:
        return fallback.why_not(device, torch.float32, "triton" if path == "step" else "on-chip")

    return choose_for(problem, paths.gpu_of(device), forced, why_not)


@functools.lru_cache(1024)
def _started(cycle: Cycle, switches: Switches, private: tuple[int, ...]) -> Callable[[], Run]:
    plan, device = choose(cycle, switches).plan, switches.device
    if not hasattr(plan, "emit"):
        return functools.cache(functools.partial(plan.on, device))
    if device.type == "cuda":
        return functools.cache(emitted(cycle, plan, device.index))
    # Each allocation starts and ends on small pages, whose faults can cost more than the steps that fill them.
    return functools.cache(emitted(cycle, plan, -1, [k for k in private if cycle.outputs[k].dtype == torch.float32]))


def start(cycle: Cycle, switches: Switches, private: tuple[int, ...] = ()) -> None:
    """Begins to compile what `runner` will need, so that a call's cycles compile side by side."""
    fallback.planned(lambda: _started(cycle, switches, private), switches.device)


def runner(cycle: Cycle, switches: Switches, private: tuple[int, ...] = ()) -> Run:
    """Compiles what the chosen plan needs. The `private` outputs never reach the user, and are freed together."""
    return fallback.planned(lambda: _started(cycle, switches, private)(), switches.device)


def forget() -> None:
    choose.cache_clear()
    _started.cache_clear()
