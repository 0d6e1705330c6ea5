"""Drop-in modules: subclasses of their `torch.nn` namesakes that run on fused kernels."""

from seqfuse.nn.rnn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]
