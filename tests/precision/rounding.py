"""Running a 16-bit model as a device would, with nothing but onnx and ONNX Runtime.

The CPU provider loads no bfloat16 model, and skips float16's roundings. So the model is made
float32, and each value that was 16-bit goes through a pair of casts.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support import as_proto, run

NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def run_rounded(model, feed):
    """Return the outputs of a path or ModelProto. Its 16-bit ports take and give float32."""
    model = onnx.shape_inference.infer_shapes(as_proto(model), strict_mode=True)
    _spell_out(model.graph)
    return run(model, feed)


def _spell_out(graph):
    described = (*graph.input, *graph.value_info, *graph.output)
    types = {info.name: info.type.tensor_type.elem_type for info in described}
    typed = {info.name for info in described if info.type.WhichOneof("value")}
    read = {name for node in graph.node for name in node.input}
    for info in described:
        for held in (info.type, info.type.sequence_type.elem_type):
            if held.tensor_type.elem_type in NARROW:
                held.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        _widen(tensor)
    nodes = []
    for node in graph.node:
        assert read.intersection(node.output) <= typed | {""}, f"{node.name} has no known type"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _spell_out(attribute.g)
            elif attribute.HasField("t"):
                _widen(attribute.t)
            elif attribute.name in ("to", "dtype", "output_dtype") and attribute.i in NARROW:
                attribute.i = TensorProto.FLOAT
        nodes.append(node)
        for index, name in enumerate(node.output):
            if types.get(name) in NARROW:
                node.output[index] = exact = f"{name} before rounding"
                nodes.append(helper.make_node("Cast", [exact], [f"{name} bits"], to=types[name]))
                nodes.append(helper.make_node("Cast", [f"{name} bits"], [name], to=1))
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def _widen(tensor):
    if tensor.data_type in NARROW:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
