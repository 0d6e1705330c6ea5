"""Why an LSTM is slow: five optimisations, switched on one at a time, after NVIDIA's 2016 sample "optimized_lstm"."""

from seqfuse.ladder.data import Data, Result, checksums, normal_data, sample_data
from seqfuse.ladder.rungs import Optimisation, Rung

__all__ = ["Data", "Optimisation", "Result", "Rung", "checksums", "normal_data", "sample_data"]
