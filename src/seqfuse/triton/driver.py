"""Loading and launching compiled Triton kernels. `ctypes` reaches the driver in less time than `cuda.bindings`."""

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_uint, c_void_p
from typing import Any

import torch

from seqfuse.triton.compiler import Binary, Tiles

_MAX_DYNAMIC_SHARED_SIZE = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_OVERLAP = (ctypes.c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)  # a CUlaunchAttribute
_L2_PROMOTION_128_BYTES = 2
_TENSOR_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        name = ctypes.c_char_p(b"an unknown error")
        _cuda().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"CUDA reported {(name.value or b'').decode()}")


@functools.cache
def _context(device: int) -> c_void_p:
    context = c_void_p()
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextmanager
def _entered(device: int) -> Iterator[None]:
    _check(_cuda().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield
    finally:
        _check(_cuda().cuCtxPopCurrent_v2(byref(c_void_p())))


@functools.cache
def _load(cubin: bytes, name: str, shared: int, device: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    with _entered(device):
        _check(_cuda().cuModuleLoadData(byref(module), cubin))
        _check(_cuda().cuModuleGetFunction(byref(function), module, name.encode()))
        _check(_cuda().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, shared))
    return function


@functools.lru_cache(1024)
def _encode(
    device: int, address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], *wanted: int
) -> bytes:
    swizzle, *box = wanted
    room = ctypes.create_string_buffer(256)
    start = -ctypes.addressof(room) % 128
    # The driver lists axes from the innermost, and leaves that one's stride out.
    sizes, pitches = array("Q", shape[::-1]), array("Q", [stride * dtype.itemsize for stride in strides[-2::-1]] + [0])
    lists = (sizes, pitches, array("I", box[::-1]), array("I", [1] * len(shape)))
    with _entered(device):
        _check(
            _cuda().cuTensorMapEncodeTiled(
                *(byref(room, start), _TENSOR_MAP_TYPES[dtype], len(shape), c_void_p(address)),
                *(c_void_p(values.buffer_info()[0]) for values in lists),
                *(0, swizzle, _L2_PROMOTION_128_BYTES, 0),
            )
        )
    return room.raw[start : start + 128]


def tensor_map(tiles: Tiles, wanted: dict[str, Any]) -> bytes:
    """What the copy engine reads. Elements outside the shape load as zeros."""
    base, shape, strides, _ = tiles
    return _encode(
        base.get_device(), base.data_ptr(), base.dtype, shape, strides, wanted["swizzle"], *wanted["block_size"]
    )


class Loaded:
    """A kernel on one device, with its grid and a block of parameters that stays from launch to launch.

    A parameter is a *word*: an integer, a float, or the bytes of a tensor map.
    """

    def __init__(
        self, binary: Binary, device: int, grid: tuple[int, ...], words: Sequence[Any], changing: int, overlap: bool
    ) -> None:
        self._device, self._context, self._current = device, _context(device).value, c_void_p()
        self._lock = threading.Lock()
        grid = (*grid, 1, 1)[:3]
        self._scratch = binary.scratch * grid[0] * grid[1] * grid[2]
        words = [*words, 0, 0]  # Triton adds the addresses of its scratch and of its profiler's.
        formats = ["q" if isinstance(word, int) else "f4x" if isinstance(word, float) else "128s" for word in words]
        self._block = ctypes.create_string_buffer(struct.pack("=" + "".join(formats), *words))
        self._pack = struct.Struct("=" + "".join(formats[:changing])).pack_into
        self._addresses, address = array("Q"), ctypes.addressof(self._block)
        for format in formats:
            self._addresses.append(address)
            address += 128 if format == "128s" else 8
        self._config = _LaunchConfig(
            grid, (binary.threads, 1, 1), binary.shared, 0, ctypes.addressof(_OVERLAP), overlap
        )
        function = _load(binary.cubin, binary.name, binary.shared, device)
        parameters = c_void_p(self._addresses.buffer_info()[0])
        self._launch = functools.partial(_cuda().cuLaunchKernelEx, byref(self._config), function, parameters, None)
        self._read_context = functools.partial(_cuda().cuCtxGetCurrent, byref(self._current))

    def __call__(self, words: Sequence[Any]) -> None:
        """Launch on the current stream, with the first `changing` words replaced."""
        with self._lock:
            self._pack(self._block, 0, *words)
            if self._scratch:
                scratch = torch.empty(self._scratch, dtype=torch.uint8, device=self._device)
                c_void_p.from_address(self._addresses[-2]).value = scratch.data_ptr()
            self._config.stream = torch._C._cuda_getCurrentRawStream(self._device)
            self._read_context()
            if self._current.value == self._context:
                status = self._launch()
            elif self._current.value is None and torch.cuda.current_device() == self._device:
                # A new thread, such as autograd's. CUDA's runtime would bind the same context on its first launch.
                status = _cuda().cuCtxSetCurrent(_context(self._device)) or self._launch()
            else:
                with _entered(self._device):
                    status = self._launch()
        if status:
            _check(status)
