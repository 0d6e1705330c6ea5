"""The benchmarks: seqfuse beside torch, through the public interface, checked against float64 before they are timed."""
