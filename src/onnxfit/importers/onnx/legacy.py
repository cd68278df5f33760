"""Raising a model from before opset 7, which today's runtimes and the other passes do not read."""

import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant
from onnxfit.graph.edit import is_used
from onnxfit.graph.schemas import find_schema
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import infer_node, rank, static_shape
from onnxfit.targets.profile import OLDEST_OPSET

_OBSOLETE = ("consumed_inputs", "is_test", "broadcast", "output_sequence")
_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")


def raise_legacy_opset(model: ir.Model) -> None:
    """Restate a sorted model at opset 7, as a model for inference."""
    written_for, model.opset_imports[""] = model.opset_imports[""], OLDEST_OPSET
    for node in all_nodes(model.graph):
        if not node.domain and (schema := find_schema("", node.op_type, written_for)):
            _restate(Builder(model, before=node), node, schema.since)
            for name in _OBSOLETE:
                node.attributes.pop(name, None)
        infer_node(model, node)


def _restate(b: Builder, node: ir.Node, version: int) -> None:
    def take(name: str) -> ir.Attr:
        return node.attributes.pop(name)

    add, given = node.attributes.add, node.attributes
    match node.op_type, version:
        case op_type, _ if op_type in _BINARY and "axis" in given:
            axis = take("axis").as_int()
            if attribute(node, "broadcast"):
                _align(b, node, axis)
        case "PRelu", _ if rank(node.inputs[1]) == 1:  # One slope for each channel.
            _align(b, node, 1)
        case (("Dropout" | "BatchNormalization"), _) if not any(map(is_used, node.outputs[1:])):
            node.resize_outputs(1)
        case "Cast", 1:
            add(ir.AttrInt64("to", ir.DataType[take("to").as_string()]))
        case "Concat", 1 if "axis" not in given:
            add(ir.AttrInt64("axis", 1))
        case (("LpPool" | "GlobalLpPool"), 1) if "p" in given:
            if not (power := take("p").as_float()).is_integer():
                raise _stuck(node, "its p is no whole number")
            add(ir.AttrInt64("p", int(power)))
        case "Pad", 1:
            add(ir.AttrInt64s("pads", take("paddings").as_ints()))
        case "Reshape", 1:
            node.resize_inputs(2)
            node.replace_input_with(1, b.const(list(take("shape").as_ints())))
        case "Selu", 1:  # Its defaults had fewer digits.
            add(ir.AttrFloat32("alpha", attribute(node, "alpha", 1.6732)))
            add(ir.AttrFloat32("gamma", attribute(node, "gamma", 1.0507)))
        case "Split", 1 if len(node.inputs) > 1:
            if (sizes := constant(node.inputs[1])) is None:
                raise _stuck(node, "its sizes are not constant")
            add(ir.AttrInt64s("split", [int(size) for size in sizes]))
            node.resize_inputs(1)
        case "Tile", 1 if len(node.inputs) > 2:
            raise _stuck(node, "it repeats along one axis")
        case "Upsample", 1:
            scales = [take(f"{side}_scale").as_float() for side in ("height", "width")]
            add(ir.AttrFloat32s("scales", [1, 1, *scales]))
            if attribute(node, "mode") == "bilinear":
                add(ir.AttrString("mode", "linear"))


def _align(b: Builder, node: ir.Node, axis: int) -> None:
    """The second operand used to start at an axis of the first. Now the two end together."""
    first, second = map(rank, node.inputs)
    if static_shape(node.inputs[1]) in ((), (1,)):
        return
    if first is None or second is None:
        raise _stuck(node, "the ranks of its inputs are unknown")
    if missing := range(second, first - axis % first):
        node.replace_input_with(1, b.Unsqueeze(node.inputs[1], axes=missing))


def _stuck(node: ir.Node, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"the {node.op_type} node {node.name!r} cannot move to opset {OLDEST_OPSET}, as {cause};"
        " export the model again at a newer opset"
    )
