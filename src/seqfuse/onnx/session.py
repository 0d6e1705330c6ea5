"""The face of a whole ONNX model. It imports onnx and ONNX Runtime only when one is loaded."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from seqfuse.interop.arguments import require, usable_device

if TYPE_CHECKING:
    from onnx import NodeProto

    from seqfuse.onnx.values import NodeArg


class InferenceSession:
    """Runs an ONNX model as ONNX Runtime's class of this name does, with its recurrent nodes on seqfuse.

    Args:
        path_or_bytes: the model. One with external data must be given by its path.
        device: where the LSTM, GRU and RNN nodes of the top-level graph run. ONNX Runtime runs the rest on the CPU.
    """

    def __init__(self, path_or_bytes: str | bytes | os.PathLike[str], device: str | torch.device = "cpu") -> None:
        require("onnx", "onnx", "onnxruntime")
        from seqfuse.onnx.program import Program

        self._program = Program(path_or_bytes, usable_device(device))

    @property
    def fused_nodes(self) -> list["NodeProto"]:
        """The nodes that seqfuse runs."""
        return list(self._program.fused_nodes)

    def get_inputs(self) -> list["NodeArg"]:
        """The `name`, `shape` and `type` of each input that a call must feed."""
        return list(self._program.required)

    def get_outputs(self) -> list["NodeArg"]:
        return list(self._program.outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them for None, from NumPy arrays by name. Threads may call it at once."""
        return self._program.run(output_names, input_feed, run_options)
