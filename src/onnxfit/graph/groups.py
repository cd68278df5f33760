"""Operators between quantisers, which a runtime computes in integers."""

import onnx_ir as ir

from onnxfit.graph.floats import FLOATS
from onnxfit.graph.kinds import QUANTIZERS


def is_grouped(node: ir.Node) -> bool:
    """Say whether a node is a quantiser, or has one at each of its computed floats."""
    makers = [
        v.producer() for v in node.inputs if v and v.dtype in FLOATS and v.const_value is None
    ]
    readers = [reader for v in node.outputs if v.dtype in FLOATS for reader in v.consumers()]
    return node.op_type in QUANTIZERS or (
        {maker and maker.op_type for maker in makers} == {"DequantizeLinear"}
        and all(reader.op_type == "QuantizeLinear" for reader in readers)
        and not any(value.is_graph_output() and value.dtype in FLOATS for value in node.outputs)
    )
