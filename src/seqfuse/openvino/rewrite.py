"""Replacing the recurrent nodes of an OpenVINO model."""

import openvino
import torch
from torch import Tensor

from seqfuse.interop.arguments import blaming
from seqfuse.openvino.node import SeqfuseRecurrence, Work, view
from seqfuse.openvino.operators import INPUTS, WEIGHTS, Operator

_VARYING = ("Parameter", "ReadValue", "RandomUniform", "Multinomial")


def _constant_values(outputs: list[openvino.Output]) -> list[Tensor]:
    """Weights often come out of a Concat, a Gather or a decompression."""
    sources = [output.get_node() for output in outputs]
    if all(isinstance(source, openvino.op.Constant) for source in sources):
        return [view(source.get_tensor_view()).clone() for source in sources]
    model = openvino.Model([openvino.op.Result(output) for output in outputs], [], "weights")
    request = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request()
    request.infer()
    return [view(tensor).clone() for tensor in request.output_tensors]


def _work(node: openvino.Node, constant: set[int], device: torch.device) -> Work:
    name, label = node.get_type_name(), f"{node.get_type_name()} node {node.get_friendly_name()!r}"
    dtypes = {"f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}
    dtype = dtypes.get(node.get_input_element_type(0).get_type_name(), torch.float32)
    with blaming(label):
        if node.get_input_element_type(0).is_integral():
            raise TypeError(f"X must hold floating-point numbers, got {node.get_input_element_type(0)}")
        operator, roles, layer = Operator(name, node.get_attributes()), INPUTS[name], None
        weights = node.input_values()[-len(WEIGHTS) :]
        if all(weight.get_node().get_instance_id() in constant for weight in weights):
            layer = operator.prepare(*(weight.to(device, dtype) for weight in _constant_values(weights))).pack()
            roles = roles[: -len(WEIGHTS)]
    return Work(label, operator, roles, layer, device, dtype)


def _rewrite(model: openvino.Model, device: torch.device) -> None:
    """The bodies of loops stay as they are: the plugin turns a loop around a cell into a sequence of its own."""
    constant = set[int]()
    for node in model.get_ordered_ops():
        name, inputs = node.get_type_name(), node.input_values()
        if name == "If":
            _rewrite(node.get_then_body(), device)
            _rewrite(node.get_else_body(), device)
        elif len(inputs) == len(INPUTS.get(name, ())) > 0:  # opset 1's LSTMCell has more, and is another operator
            work = _work(node, constant, device)
            fused = SeqfuseRecurrence(inputs[: len(work.roles)], work)
            fused.set_friendly_name(node.get_friendly_name())
            for old, new in zip(node.outputs(), fused.outputs()):
                old.replace(new)
        elif name not in _VARYING and all(value.get_node().get_instance_id() in constant for value in inputs):
            constant.add(node.get_instance_id())


def with_fused_nodes(model: openvino.Model, device: torch.device) -> openvino.Model:
    if not isinstance(model, openvino.Model):
        raise TypeError(f"expected an openvino.Model, as Core.read_model gives, got {type(model).__name__}")
    copy = model.clone()
    _rewrite(copy, device)
    copy.validate_nodes_and_infer_types()
    return copy
