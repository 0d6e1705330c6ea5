"""ONNX's recurrent operators, and whole ONNX models with those operators on seqfuse."""

from seqfuse.onnx.operators import gru, lstm, rnn
from seqfuse.onnx.session import InferenceSession

__all__ = ["InferenceSession", "gru", "lstm", "rnn"]
