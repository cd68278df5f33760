"""PRelu has a slow kernel, and none in the blocked layout.

PRelu(x, a)  ->  Relu(x) + -a * Relu(-1 * x)

With a factor for each channel, the products are blocked kernels which absorb a Relu and the Add.
One of the two terms is always zero, so nothing cancels, and an infinity stays one.
"""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.fixed import is_fixed
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.rewrite import first, take_name


def expand_prelu(model: ir.Model, node: ir.Node) -> ir.Value | None:
    x, slope = first(node), node.inputs[1]
    if x.dtype != ir.DataType.FLOAT or static_shape(slope) is None or not is_fixed(slope):
        return None
    shape = dims(x) or []
    ones = np.ones((shape[1], 1, 1) if len(shape) == 4 and shape[1] else (), np.float32)
    b = Builder(model, before=node)
    correction = b.Mul(b.Relu(b.Mul(x, -ones)), b.Mul(-ones, slope))
    return take_name(model, b.Add(b.Relu(x), correction), node.outputs[0])
