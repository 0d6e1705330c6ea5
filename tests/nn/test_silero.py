"""The trained LSTM of silero-vad, over a minute of speech, against ONNX Runtime."""

import functools

import numpy as np
import pytest
import torch
from support.accuracy import assert_accurate
from support.layers import torch_twin
from support.models import require, silero_file, silero_frames

import seqfuse

onnx, onnxruntime = require("onnx"), require("onnxruntime")


@functools.cache
def recorded():
    """The model's layer, what it was fed in ONNX Runtime, and the output, h and c that it gave there."""
    model = onnx.load(silero_file("silero_vad_16k_sequence.onnx"))
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (node.input[0], node.output[0]))
    zeros = np.zeros((1, 1, 128), np.float32)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run([node.input[0], *node.output], {"input": silero_frames(), "h": zeros, "c": zeros})
    input, output, h, c = map(torch.from_numpy, results)

    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    w, r, b = (torch.tensor(constants[name][0]) for name in node.input[1:4])
    layer = seqfuse.nn.LSTM(128, 128).requires_grad_(False)
    for parameter, iofc in zip(layer.parameters(), (w, r, *b.chunk(2))):
        parameter.copy_(torch.cat([iofc.chunk(4)[gate] for gate in (0, 2, 3, 1)]))
    return layer, input, (output[:, 0], h, c)


@pytest.mark.parametrize("chunk", [None, 1, 97], ids=["one call", "frame by frame", "in chunks"])
def test_speech(chunk):
    layer, input, expected = recorded()
    assert len(input) == 60 * 16_000 // 512
    outputs, state = [], None
    for frames in input.split(chunk or len(input)):
        output, state = layer(frames, state)
        outputs.append(output)
    exact, exact_state = torch_twin(layer)(input.double())
    for ours, theirs, truth in zip((torch.cat(outputs), *state), expected, (exact, *exact_state)):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        assert_accurate(ours, theirs, truth, torch.float32)
