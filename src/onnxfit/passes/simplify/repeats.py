"""Find a node whose result an earlier one has computed already."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxfit.graph.kinds import is_random
from onnxfit.graph.shapes.inference import attribute_key
from onnxfit.graph.shapes.sizes import Element, literal


class Repeats:
    """The nodes of one graph that have been seen so far."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, ir.Node] = {}

    def original(self, node: ir.Node, numbers: Sequence[Element] | None) -> ir.Node | None:
        """Return an equal earlier node, or else remember this one.

        Shape arithmetic is compared by its result, whichever tensor was measured.
        """
        # Each QDQ group is fused with a DequantizeLinear of its own.
        if is_random(node) or node.op_type == "DequantizeLinear":
            return None
        key: Hashable
        if numbers and None not in numbers:
            output = node.outputs[0]
            key = numbers, output.dtype, len(output.shape or ())
        else:
            inputs = tuple([value and (literal(value) or value) for value in node.inputs])
            named = tuple([bool(value.name) for value in node.outputs])
            key = node.op_type, inputs, attribute_key(node), named
        earlier = self._seen.get(key)
        if earlier is not None and earlier is not node and earlier.graph is not None:
            return earlier
        self._seen[key] = node
        return None
