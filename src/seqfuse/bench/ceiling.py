"""The most float32 arithmetic that this CPU can do: fused multiply-adds on registers, with nothing to wait for."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

_ROUNDS = 10_000_000
_ATTEMPTS = 7


def _loop(lanes: int, chains: int) -> str:
    """LLVM for `spin(rounds, data)`. The chains are independent, and enough to hide the latency of a multiply-add."""
    vector, each = f"<{lanes} x float>", range(chains)
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    return "\n".join(
        [
            f"declare {fma}({vector}, {vector}, {vector})",
            "define void @spin(i64 %rounds, ptr %data) {",
            "entry:",
            *(f"%start{n} = load volatile {vector}, ptr %data, align 4" for n in range(chains + 1)),
            "br label %loop",
            "loop:",
            "%left = phi i64 [%rounds, %entry], [%fewer, %loop]",
            *(f"%sum{n} = phi {vector} [%start{n}, %entry], [%next{n}, %loop]" for n in each),
            *(
                f"%next{n} = call {fma}({vector} %start{chains}, {vector} %start{chains}, {vector} %sum{n})"
                for n in each
            ),
            "%fewer = sub i64 %left, 1",
            "%done = icmp eq i64 %fewer, 0",
            "br i1 %done, label %exit, label %loop",
            "exit:",
            *(f"store volatile {vector} %next{n}, ptr %data, align 4" for n in each),
            "ret void",
            "}",
        ]
    )


@functools.cache
def fma_tflops(threads: int) -> float:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes, chains = (16, 24) if features.get("avx512f") else (8, 12) if "avx" in features else (4, 24)
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features.flatten(), jit=True)
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_loop(lanes, chains)), machine) as engine:
        engine.finalize_object()
        spin = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(engine.get_function_address("spin"))
        seconds = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_ATTEMPTS):
                data = [(ctypes.c_float * lanes)(*[0.1] * lanes) for _ in range(threads)]
                began = time.perf_counter()
                list(pool.map(spin, [_ROUNDS] * threads, data))
                seconds.append(time.perf_counter() - began)
    return 2 * lanes * chains * _ROUNDS * threads / min(seconds) / 1e12
