"""Matrix products whose precision the caller chooses.

`torch.mm` takes TF32 from a process-wide flag that is not the recurrent layers' own, and that we must not flip. So on a
GPU we call the cuBLAS that torch loaded, on torch's handle, which carries the current stream and its workspace.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

_DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_32F_FAST_TF32 = 68, 69, 77
_DEFAULT_ALGORITHM = -1
_ZERO, _ONE = ctypes.pointer(ctypes.c_float(0.0)), ctypes.pointer(ctypes.c_float(1.0))


@functools.cache
def _gemm() -> Callable[..., int]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    gemm = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path).cublasGemmEx_64
    address, enum, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    matrix = (address, enum, size)
    gemm.argtypes = [address, enum, enum, size, size, size, address, *matrix, *matrix, address, *matrix, enum, enum]
    return gemm


def _layout(matrix: Tensor) -> tuple[bool, int]:
    """Whether the matrix is stored by columns, and its leading dimension."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if column_stride == 1 and (row_stride >= columns or rows == 1):
        return False, max(row_stride, columns)
    if row_stride == 1 and (column_stride >= rows or columns == 1):
        return True, max(column_stride, rows)
    raise ValueError(f"a matrix of shape {(rows, columns)} with strides {matrix.stride()} has no dense axis")


def matmul(out: Tensor, a: Tensor, b: Tensor, *, tf32: bool, accumulate: bool = False) -> None:
    """`out = a @ b`, or `out += a @ b`, summed in float32. `out` has dense rows, in `a`'s dtype or in float32."""
    if not out.is_cuda:
        product = a.float() @ b.float()
        out.copy_(out + product if accumulate else product)
        return
    if out.get_device() != torch.cuda.current_device():
        with torch.cuda.device(out.device):
            return matmul(out, a, b, tf32=tf32, accumulate=accumulate)
    (a_by_columns, a_leading), (b_by_columns, b_leading) = _layout(a), _layout(b)
    (rows, inner), columns, operands = a.shape, b.shape[1], _DATA_TYPES[a.dtype]
    compute = _COMPUTE_32F
    if a.dtype == torch.float32:
        compute = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F_PEDANTIC
    # cuBLAS stores by columns, so it sees every matrix transposed, and computes out.T = b.T @ a.T.
    status = _gemm()(
        *(torch.cuda.current_blas_handle(), b_by_columns, a_by_columns, columns, rows, inner, _ONE),
        *(b.data_ptr(), operands, b_leading),
        *(a.data_ptr(), operands, a_leading),
        _ONE if accumulate else _ZERO,
        *(out.data_ptr(), _DATA_TYPES[out.dtype], max(out.stride(0), columns)),
        *(compute, _DEFAULT_ALGORITHM),
    )
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status} on a product of {tuple(a.shape)} and {tuple(b.shape)}")
