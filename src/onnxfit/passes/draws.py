"""Giving every copy of a random model the same draws. The written file stays random.

Runtimes have generators of their own, so noise is read from a table where that changes nothing
else. The other random nodes get seeds, which hold only in a fresh session of ONNX Runtime's CPU.
"""

import zlib
from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import interpose, remove_node
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import is_random
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes, subgraphs
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.rewrite import first

_TABLE = 16411
"""A prime, so that the rows of a large tensor differ."""
_SLICING_OPSET, _ALLOWZERO_OPSET = 10, 14


def fix_draws(model: ir.Model, draw: int = 0) -> None:
    """Each node's numbers follow from its name, and from which ``draw`` this is."""
    if model.opset_imports[""] < _SLICING_OPSET and any(_noise_nodes(model.graph)):
        move_to_opset(model, _SLICING_OPSET)
    for node in list(_noise_nodes(model.graph)):
        interpose(node.outputs[0], partial(_noise, Builder(model, after=node), node, draw))
        remove_node(node)
    for node in filter(is_random, all_nodes(model.graph)):
        kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = kind("seed", _seed(node, draw))


def _noise_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """A loop is left out, since each of its trips needs other numbers."""
    for node in graph:
        if node.op_type.startswith("Random") and is_random(node):
            yield node
        for branch in subgraphs(node) if node.op_type == "If" else ():
            yield from _noise_nodes(branch)


def _seed(node: ir.Node, draw: int) -> int:
    return zlib.crc32(name_of(node).encode(), draw) % 2**24


def _noise(b: Builder, node: ir.Node, draw: int, drawn: ir.Value) -> ir.Value:
    if is_normal := "Normal" in node.op_type:
        shift, scale = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
    else:
        shift = attribute(node, "low", 0.0)
        scale = attribute(node, "high", 1.0) - shift
    table = b.Add(b.Mul(b.const(_table(_seed(node, draw), is_normal)), scale), shift)
    if node.inputs:
        shape = b.Shape(first(node))
    else:
        shape = b.const(list(attribute(node, "shape", ())), ir.DataType.INT64)
    count = b.ReduceProd(b.Concat(shape, [1], axis=0))
    row = b.Slice(b.Tile(table, b.Add(b.Div(count, _TABLE), 1)), [0], count)
    shaped = b.Reshape(row, shape, allowzero=1 if b.opset >= _ALLOWZERO_OPSET else None)
    result = b.Cast(shaped, to=drawn.dtype or FLOAT)
    result.shape = drawn.shape
    return result


@lru_cache(maxsize=256)
def _table(seed: int, is_normal: bool) -> ir.TensorProtocol:
    generator = np.random.default_rng(seed)
    draw = generator.standard_normal if is_normal else generator.random
    return ir.Tensor(draw(_TABLE, np.float32))
