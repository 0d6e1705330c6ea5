"""Differentiable functions on fused kernels, for GPU and CPU."""

from seqfuse.functional._attention import attention
from seqfuse.functional._gates import gru_gates, lstm_gates
from seqfuse.functional._linear import linear

__all__ = ["attention", "gru_gates", "linear", "lstm_gates"]
