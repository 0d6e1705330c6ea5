"""Cells: each one's equations are written once, as a plain function, and traced for every path."""

from seqfuse.cells.builtin import GRU, LSTM, RNN_RELU, RNN_TANH
from seqfuse.cells.checks import BadCell, check_states
from seqfuse.cells.lowering import Unfusable
from seqfuse.cells.trace import trace

__all__ = ["GRU", "LSTM", "RNN_RELU", "RNN_TANH", "BadCell", "Unfusable", "check_states", "trace"]
