"""What the ONNX and OpenVINO front ends share: their operators are the same cells, in other orders and layouts."""
