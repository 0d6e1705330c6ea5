"""Loading and launching CUDA kernels, in torch's context and on its current stream."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from seqfuse.core.device import Gpu
from seqfuse.jit.nvrtc import Source, checked, cubin

_ATTRIBUTE = driver.CUfunction_attribute
_CLUSTER_SIZES = (1, 2, 4, 8, 16)


@functools.cache
def _context(device: int) -> Any:
    torch.cuda.init()
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))


@contextmanager
def _entered(context: Any) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


class Kernel:
    """A kernel on one device. Its only parameter is a struct of 64-bit fields: addresses and integers."""

    def __init__(self, source: Source, device: int, threads: int, shared: int = 0, cooperative: bool = False) -> None:
        self._device, self._context = device, _context(device)
        self._threads, self._shared, self._cooperative = threads, shared, cooperative
        capability = torch.cuda.get_device_capability(device)
        image = cubin(source, capability)
        with _entered(self._context):
            module = checked(driver.cuModuleLoadData(image))
            self.function = checked(driver.cuModuleGetFunction(module, source.name.encode()))
            self._allow(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            if capability >= (9, 0):
                self._allow(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

    def _allow(self, attribute: Any, value: int) -> None:
        checked(driver.cuFuncSetAttribute(self.function, attribute, value))

    def __call__(self, grid: tuple[int, int, int], fields: Sequence[int]) -> None:
        if int(driver.cuCtxGetCurrent()[1]) != int(self._context):  # another device's, or none yet on this thread
            with _entered(self._context):
                return self(grid, fields)
        struct = array("q", fields)
        parameters = array("Q", struct.buffer_info()[:1])
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        launch = (self.function, *grid, self._threads, 1, 1, self._shared, stream, parameters.buffer_info()[0])
        checked(driver.cuLaunchCooperativeKernel(*launch) if self._cooperative else driver.cuLaunchKernel(*launch, 0))


def _resident_clusters(device: int, shared: int) -> tuple[tuple[int, int], ...]:
    """Clusters cannot straddle the chip's groups of multiprocessors, whose sizes only the driver knows."""
    idle = Kernel(Source("idle", 'extern "C" __global__ void idle() {}'), device, 32, shared)
    counts = []
    for size in _CLUSTER_SIZES:
        shape = driver.CUlaunchAttribute()
        shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = size, 1, 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 32, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared, [shape], 1
        with _entered(_context(device)):
            too_large, count = driver.cuOccupancyMaxActiveClusters(idle.function, config)
        if not too_large and count:
            counts.append((size, count))
    return tuple(counts)


@functools.cache
def describe(device: int) -> Gpu:
    facts: Any = torch.cuda.get_device_properties(device)
    capability, shared = (facts.major, facts.minor), facts.shared_memory_per_block_optin
    clusters = _resident_clusters(device, shared) if capability >= (9, 0) else ()
    return Gpu(facts.name, capability, facts.multi_processor_count, shared, facts.regs_per_multiprocessor, clusters)
