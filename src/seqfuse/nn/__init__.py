"""Drop-in modules: subclasses of their `torch.nn` namesakes that run on fused kernels."""

from seqfuse.nn.attention import MultiheadAttention
from seqfuse.nn.cells import GRUCell, LSTMCell, RNNCell
from seqfuse.nn.linear import Linear
from seqfuse.nn.recurrent import Recurrent
from seqfuse.nn.rnn import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "Linear", "MultiheadAttention", "RNNCell", "Recurrent"]
