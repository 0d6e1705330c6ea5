"""Drop-in PyTorch LSTM, GRU, attention and linear layers on fused kernels, for GPU and CPU."""

from seqfuse.ops.paths import use_path

__all__ = ["use_path"]
