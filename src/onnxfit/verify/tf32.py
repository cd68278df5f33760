"""What NVIDIA's runtimes do by default: they round both sides of a float32 product to 11 bits."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import PRODUCTS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_nodes

_SPLITTER = 2.0**13 + 1


def float32_products(model: ir.Model) -> set[str]:
    products = (node for node in all_nodes(model.graph) if node.op_type in PRODUCTS)
    return {name_of(node) for node in products if node.outputs[0].dtype == FLOAT}


def round_to_tf32(model: ir.Model, products: Collection[str]) -> None:
    """Veltkamp's splitting keeps a number's leading bits, at any exponent."""
    for node in all_nodes(model.graph):
        for index, value in enumerate(node.inputs[:2] if node.name in products else ()):
            b = Builder(model, before=node)
            scaled = b.Mul(value, _SPLITTER)
            node.replace_input_with(index, b.Sub(scaled, b.Sub(scaled, value)))
