import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support.models import hub_file, silero_file, silero_frames
from support.onnx_nodes import helper, onnx, runtime_session

from seqfuse.core import trail
from seqfuse.onnx import InferenceSession


def speech_probabilities(session, chunk):
    frames, probabilities = silero_frames(), []
    h = c = np.zeros((1, 1, 128), np.float32)
    for start in range(0, len(frames), chunk):
        found, h, c = session.run(None, {"input": frames[start : start + chunk], "h": h, "c": c})
        probabilities.append(found)
    return np.concatenate(probabilities)


@pytest.mark.parametrize("chunk", [1875, 50])
def test_silero_hears_the_same_speech(chunk):
    path = silero_file("silero_vad_16k_sequence.onnx")
    session = InferenceSession(path)
    with trail.listening() as notes:
        ours = speech_probabilities(session, chunk)
    assert [node.op_type for node in session.fused_nodes] == ["LSTM"] and {note.path for note in notes} == {"cpu"}
    assert ours.min() < 0.05 and ours.max() > 0.95
    np.testing.assert_allclose(ours, speech_probabilities(runtime_session(path), chunk), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["silero_vad.onnx", "silero_vad_16k_op15.onnx"])
def test_sileros_models_without_a_recurrent_node(name):
    feed = {"input": silero_frames()[100:102], "state": np.zeros((2, 2, 128), np.float32), "sr": np.array(16000)}
    ours, theirs = InferenceSession(silero_file(name)), runtime_session(silero_file(name))
    assert ours.fused_nodes == []
    assert ours.get_inputs() == [(value.name, value.shape, value.type) for value in theirs.get_inputs()]
    for mine, other in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=1e-6)


@pytest.mark.large
def test_kokoros_lstms_agree_and_take_less_time(tmp_path):
    from seqfuse.onnx.program import FusedNode

    # The audio itself is too sensitive to compare.
    model = onnx.load(hub_file("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    names = [name for node in model.graph.node if node.op_type == "LSTM" for name in node.output if name]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    ours = InferenceSession(model.SerializeToString())
    theirs = runtime_session(model, torch.get_num_threads(), profile=tmp_path / "profile")
    assert len(ours.fused_nodes) == 6
    rng = np.random.default_rng(0)
    style = 0.1 * rng.standard_normal((1, 256), np.float32)
    feed = {"input_ids": rng.integers(1, 150, (1, 40)), "style": style, "speed": np.ones(1, np.float32)}

    our_times, their_times, run = defaultdict(list), defaultdict(list), FusedNode.run

    def timed(node, *arguments):
        start = time.perf_counter()
        results = run(node, *arguments)
        our_times[node].append(1e3 * (time.perf_counter() - start))
        return results

    with mock.patch.object(FusedNode, "run", timed):
        for _ in range(5):
            for mine, other in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
                np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-4)
    for event in json.loads(Path(theirs.end_profiling()).read_text()):
        if event.get("args", {}).get("op_name") == "LSTM" and event["name"].endswith("kernel_time"):
            their_times[event["name"]].append(event["dur"] / 1e3)
    assert len(our_times) == len(their_times) == 6
    ms, peer_ms = (sum(map(statistics.median, times.values())) for times in (our_times, their_times))
    print(f"Kokoro's LSTM nodes on {torch.get_num_threads()} threads: {ms:.1f} ms, in ONNX Runtime {peer_ms:.1f} ms")
    assert ms < peer_ms
