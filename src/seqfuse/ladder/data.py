"""What the ladder computes on: well-behaved random numbers, or the sample's own, which give its checksums."""

import ctypes
import ctypes.util
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_DEFAULT_GENERATOR, _SAMPLE_SEED = 100, 1337


class Data(NamedTuple):
    """T is steps, L layers, H the hidden and the input size, and B the batch."""

    x: Tensor  # [T, B, H]
    h: Tensor  # [L, B, H]
    c: Tensor  # [L, B, H]
    weights: Tensor  # [L, 2, 4H, H]: the input side, then the recurrent one; gates in torch's order
    biases: Tensor  # [L, 2, 4H]


class Result(NamedTuple):
    output: Tensor  # [T, B, H], of the top layer
    h: Tensor  # [L, B, H]
    c: Tensor  # [L, B, H]


def normal_data(steps: int, layers: int, hidden: int, batch: int, device: torch.device | str = "cpu") -> Data:
    """Scaled so that no gate saturates, and a wrong offset shows in the result."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    x, h, c = draw(steps, batch, hidden), draw(layers, batch, hidden), draw(layers, batch, hidden)
    return Data(x, h, c, draw(layers, 2, 4 * hidden, hidden) / hidden**0.5, draw(layers, 2, 4 * hidden) / 4)


def _curand() -> ctypes.CDLL:
    wheels = find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    files = [str(file) for folder in folders for file in sorted(Path(folder).glob("*/lib/libcurand.so*"))]
    if not (library := files[0] if files else ctypes.util.find_library("curand")):
        raise ImportError("the sample's data comes from cuRAND: pip install nvidia-curand")
    return ctypes.CDLL(library)


def sample_data(steps: int, layers: int, hidden: int, batch: int, device: torch.device | str = "cpu") -> Data:
    """cuRAND's host generator gives the numbers that the sample drew on the GPU, if asked for the same amounts."""
    curand, generator = _curand(), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(curand, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")

    def draw(*shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        call("curandGenerateUniform", generator, ctypes.c_void_p(values.data_ptr()), ctypes.c_size_t(values.numel()))
        return values

    call("curandCreateGeneratorHost", ctypes.byref(generator), _DEFAULT_GENERATOR)
    try:
        call("curandSetPseudoRandomGeneratorSeed", generator, ctypes.c_uint64(_SAMPLE_SEED))
        h, c = (draw(layers, steps + 1, batch, hidden)[:, 0].clone() for _ in range(2))
        x = draw(layers + 1, steps, batch, hidden)[0].clone()
        weights, biases = draw(layers, 2, 4 * hidden, hidden), draw(layers, 2, 4 * hidden)
    finally:
        call("curandDestroyGenerator", generator)
    return Data(*(tensor.to(device) for tensor in (x, h, c, weights, biases)))


def checksums(result: Result) -> str:
    """In the sample's words: sums of the output (i) and of the final h and c, for sequence 0 and for all."""
    sums = {name: tensor.double().sum((0, 2)) for name, tensor in zip("ihc", result)}
    lines = [f"{name} checksum (example 0) {sums[name][0]:E}" for name in "ihc"]
    return "\n".join([*lines, "     ".join(f"{name} checksum {sums[name].sum():E}" for name in "ich")])
