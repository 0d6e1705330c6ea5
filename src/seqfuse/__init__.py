"""Drop-in PyTorch LSTM, GRU, attention and linear layers on fused kernels, for GPU and CPU."""

from seqfuse import nn
from seqfuse.ops.paths import use_path
from seqfuse.report import explain

__all__ = ["explain", "nn", "use_path"]
