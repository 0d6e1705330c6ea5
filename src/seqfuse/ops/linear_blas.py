"""The linear layer's three products, straight from the cuBLASLt that torch loaded.

These are the kernels that `torch.addmm` runs. But torch describes the matrices and asks for an algorithm on every call,
and small products wait for the host. Here that happens once for a shape.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

# Names and numbers from cublasLt.h.
_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_FAST_TF32 = 68, 77
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_EPILOGUE_BIAS = 4
_MAX_WORKSPACE_BYTES, _REDUCTION_SCHEME_MASK, _MIN_ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCTION_SCHEME_COMPUTE_TYPE = 2  # A product that is split along its depth adds its parts up in float32.

_WORKSPACE = 32 << 20
_ZERO, _ONE = byref(ctypes.c_float(0.0)), byref(ctypes.c_float(1.0))


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", ctypes.c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), "cublasLt" + name)(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with status {status}")


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class _Thread(threading.local):
    def __init__(self) -> None:
        self.has_context = False


_thread = _Thread()


class _Product:
    """cuBLAS stores by columns, so it sees every matrix transposed, and computes `out.T = b.T @ a.T`."""

    def __init__(
        self, rows: int, columns: int, depth: int, form: str, bias: bool, dtype: torch.dtype, tf32: bool, device: int
    ) -> None:
        a_transposed, b_transposed = form[0] == "T", form[1] == "T"
        self._device, self._bias, self._lock = device, c_void_p(), threading.Lock()
        self._operation = self._create("MatmulDesc", _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F, 0)
        attributes = {_TRANSA: int(b_transposed), _TRANSB: int(a_transposed)}
        if bias:
            attributes[_EPILOGUE] = _EPILOGUE_BIAS
        for attribute, value in attributes.items():
            _call("MatmulDescSetAttribute", self._operation, attribute, byref(c_int(value)), c_size_t(4))
        self._set_bias = functools.partial(
            _library().cublasLtMatmulDescSetAttribute, self._operation, _BIAS_POINTER, byref(self._bias), c_size_t(8)
        )
        b = self._matrix(dtype, *((depth, columns) if b_transposed else (columns, depth)))
        a = self._matrix(dtype, *((rows, depth) if a_transposed else (depth, rows)))
        out = self._matrix(dtype, columns, rows)

        preference = self._create("MatmulPreference")
        wishes = {
            _MAX_WORKSPACE_BYTES: c_size_t(_WORKSPACE),
            _REDUCTION_SCHEME_MASK: c_int(_REDUCTION_SCHEME_COMPUTE_TYPE),
        }
        for attribute, wish in (wishes | dict.fromkeys(_MIN_ALIGNMENTS, c_int(16))).items():
            _call("MatmulPreferenceSetAttribute", preference, attribute, byref(wish), c_size_t(ctypes.sizeof(wish)))
        best, found, handle = _Heuristic(), c_int(), _handle(device)
        _call(
            "MatmulAlgoGetHeuristic", handle, self._operation, b, a, out, out, preference, 1, byref(best), byref(found)
        )
        if not found.value:
            raise RuntimeError(f"cuBLASLt has no algorithm for a product of {rows} x {depth} x {columns} in {dtype}")

        self._workspace_bytes = best.workspace
        self._a, self._b, self._out, self._workspace, self._stream = (c_void_p() for _ in range(5))
        self._multiply = functools.partial(
            _library().cublasLtMatmul,
            *(handle, self._operation, _ONE, self._b, b, self._a, a, _ZERO, self._out, out, self._out, out),
            *(byref(best), self._workspace, c_size_t(best.workspace), self._stream),
        )

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        created = c_void_p()
        _call(kind + "Create", byref(created), *arguments)
        weakref.finalize(self, _call, kind + "Destroy", created).atexit = False
        return created

    def _matrix(self, dtype: torch.dtype, rows: int, columns: int) -> c_void_p:
        return self._create("MatrixLayout", _DATA_TYPES[dtype], c_int64(rows), c_int64(columns), c_int64(rows))

    def __call__(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
        if self._device != torch._C._cuda_getDevice() or not _thread.has_context:
            with _current(self._device):
                return self(out, a, b, bias)
        with self._lock:
            self._out.value, self._a.value, self._b.value = out.data_ptr(), a.data_ptr(), b.data_ptr()
            self._stream.value = torch._C._cuda_getCurrentRawStream(self._device)
            if bias is not None and bias.data_ptr() != self._bias.value:
                self._bias.value = bias.data_ptr()
                self._set_bias()
            if self._workspace_bytes:
                workspace = out.new_empty(self._workspace_bytes, dtype=torch.uint8)
                self._workspace.value = workspace.data_ptr()
            status = self._multiply()
        if status:
            raise RuntimeError(f"cublasLtMatmul failed with status {status}")


@contextlib.contextmanager
def _current(device: int) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.is_current_stream_capturing()  # Any call of the runtime gives a new thread its context.
        _thread.has_context = True
        yield


def _on_cpu(rows: int, columns: int, depth: int, form: str, out: Tensor, a: Tensor, b: Tensor, bias: Any) -> None:
    """For the kernels around the product to be tested in Triton's interpreter."""
    a = a.view(depth, rows).T if form[0] == "T" else a.view(rows, depth)
    b = b.view(columns, depth) if form[1] == "T" else b.view(depth, columns).T
    out.copy_(torch.nn.functional.linear(a, b, bias).view_as(out))


def product(
    rows: int, columns: int, depth: int, form: str, bias: bool, dtype: torch.dtype, tf32: bool, device: int
) -> Callable[[Tensor, Tensor, Tensor, Tensor | None], None]:
    """A function of `(out, a, b, bias)` that writes `out[rows, columns] = a @ b + bias`.

    Tensors are dense and start on 16 bytes. `form` has "T" for an operand that is stored transposed, else "N".
    """
    if device < 0:
        return functools.partial(_on_cpu, rows, columns, depth, form)
    with _current(device):
        return _Product(rows, columns, depth, form, bias, dtype, tf32, device)
