"""The hardware and the versions that a figure belongs to."""

import contextlib
import functools
import importlib.metadata
import platform
from pathlib import Path

import torch


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def installed(*packages: str) -> dict[str, str]:
    """The versions of those packages that are installed. None of them is imported."""
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def describe(device: torch.device) -> dict[str, str]:
    common = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        libraries = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        return {"hardware": torch.cuda.get_device_name(device), **common, **libraries, **installed("triton", "seqfuse")}
    hardware = {"hardware": processor(), "threads": str(torch.get_num_threads())}
    return hardware | common | installed("llvmlite", "onnxruntime", "openvino", "seqfuse")
