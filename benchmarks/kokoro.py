"""The time of Kokoro's six LSTM nodes inside the whole model, beside that in ONNX Runtime's own profile.

python benchmarks/kokoro.py      # downloads 326 MB; needs the test extra
"""

import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from seqfuse.onnx import InferenceSession

TOKENS, RUNS = 40, 9


def our_times(model: str, feed: dict[str, np.ndarray]) -> list[list[float]]:
    from seqfuse.onnx.program import FusedNode

    times, run = defaultdict(list), FusedNode.run

    def timed(node: FusedNode, *arguments: object) -> object:
        start = time.perf_counter()
        results = run(node, *arguments)
        times[node].append(1e3 * (time.perf_counter() - start))
        return results

    session = InferenceSession(model)
    with mock.patch.object(FusedNode, "run", timed):
        for _ in range(RUNS):
            session.run(None, feed)
    return list(times.values())


def runtime_times(model: str, feed: dict[str, np.ndarray]) -> list[list[float]]:
    import onnxruntime

    times, options = defaultdict(list), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = torch.get_num_threads(), True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        for _ in range(RUNS):
            session.run(None, feed)
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event.get("args", {}).get("op_name") == "LSTM" and event["name"].endswith("kernel_time"):
                times[event["name"]].append(event["dur"] / 1e3)
    return list(times.values())


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    model, draw = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), np.random.default_rng(0)
    style = 0.1 * draw.standard_normal((1, 256), np.float32)
    feed = {"input_ids": draw.integers(1, 150, (1, TOKENS)), "style": style, "speed": np.ones(1, np.float32)}
    for name, measure in (("seqfuse", our_times), ("ONNX Runtime", runtime_times)):
        nodes = measure(model, feed)
        total = sum(map(statistics.median, nodes))
        print(f"{name}: {total:.1f} ms in {len(nodes)} nodes, on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
