"""Transformer-shaped models of any size, written without holding their weights."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfit.files.onnx_writer import ExternalData, write_onnx
from onnxfit.graph.builder import Builder
from onnxfit.graph.tensors import derived

NODES_PER_LAYER = 17


def transformer(path: Path, width: int, layers: int, external_data: ExternalData = "auto") -> Path:
    """Write a pre-norm encoder of ``48 * width**2`` bytes a layer."""
    x = ir.val("x", ir.DataType.FLOAT, ["batch", "length", width])
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="transformer")
    b = Builder(ir.Model(graph, ir_version=8))
    # Each weight is another stretch of the same noise, which is far quicker than drawing more.
    noise = np.random.default_rng(0).standard_normal(4 * width**2 + 8 * layers, np.float32)
    offsets = iter(range(8 * layers))

    def dense(value: ir.Value, rows: int, columns: int) -> ir.Value:
        stretch = noise[next(offsets) :][: rows * columns].reshape(rows, columns)
        weight = derived(lambda: stretch * np.float32(rows**-0.5), ir.DataType.FLOAT, stretch.shape)
        return b.MatMul(value, b.const(weight))

    gain, stream = b.const(np.ones(width, np.float32)), x
    for _ in range(layers):
        unit = b.LayerNormalization(stream, gain)
        query, key, value = (dense(unit, width, width) for _ in range(3))
        scores = b.Mul(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), 1 / width)
        stream = b.Add(stream, dense(b.MatMul(b.Softmax(scores), value), width, width))
        hidden = b.Relu(dense(b.LayerNormalization(stream, gain), width, 4 * width))
        stream = b.Add(stream, dense(b.Mul(hidden, 0.5), 4 * width, width))
    graph.outputs.append(b.LayerNormalization(stream, gain))
    write_onnx(b.model, path, external_data)
    return path
