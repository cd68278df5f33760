"""Which inputs and outputs of a node change type when it is narrowed, by schema and target."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.floats import FLOAT, is_opaque, tensor_type
from onnxfit.graph.groups import is_grouped
from onnxfit.graph.kinds import MEASURERS, RANDOM
from onnxfit.graph.schemas import Slot, schema_of, type_string
from onnxfit.graph.scopes import subgraphs
from onnxfit.targets import Profile

# Inputs that need their digits whatever the type of the data beside them.
EXACT_INPUTS = {
    "Resize": ("roi", "scales"),
    "Upsample": ("scales",),
    "GridSample": ("grid",),
    "RoiAlign": ("rois",),
    "MaxRoiPool": ("rois",),
    "DeformConv": ("offset",),
    "OneHot": ("indices", "depth"),
    "BatchNormalization": ("input_mean", "input_var", "mean", "var"),
    "Dropout": ("ratio",),
}


@dataclass(frozen=True)
class Slots:
    """The positions that are 16-bit in a narrow node. For an If, its branches' results are too."""

    inputs: frozenset[int]
    outputs: frozenset[int]

    def values(self, node: ir.Node) -> list[ir.Value]:
        read = filter(None, (node.inputs[index] for index in sorted(self.inputs)))
        return [*read, *(node.outputs[index] for index in sorted(self.outputs))]


WIDE = Slots(frozenset(), frozenset())


def takes_any_float(node: ir.Node) -> bool:
    """Say whether a node's input can stay in whichever float type it has."""
    return not node.domain and (node.op_type == "Cast" or node.op_type in MEASURERS)


def narrow_slots(
    model: ir.Model, node: ir.Node, dtype: ir.DataType, profile: Profile
) -> Slots | str | None:
    """Return how a node narrows, or why it cannot, or None if it has no float32 to narrow."""
    reads = () if takes_any_float(node) else node.inputs
    floats = [value for value in (*reads, *node.outputs) if value and value.dtype == FLOAT]
    if not floats:
        return None
    schema = schema_of(model, node)
    if schema is None or is_opaque(model, node):
        return "its types are not known to be free, so it stays as it is"
    if any(tensor_type(value) is None for value in floats):
        return "it works on sequences or optionals, which cannot be cast"
    if profile.rounds_float32 and is_grouped(node):
        return "it is quantised, so the device computes it in integers"
    if node.op_type in RANDOM:
        return "it draws random numbers, whose values depend on their type"
    if node.op_type == "EyeLike" or (node.op_type != "ConstantOfShape" and _holds_tensor(node)):
        return "its attributes fix its type"
    if subgraphs(node) and node.op_type != "If":
        return "rounding its carried values would add up over the trips"
    inputs = {i: schema.input(i) for i, value in enumerate(reads) if value is not None}
    outputs = {i: schema.output(i) for i, value in enumerate(node.outputs) if value.name}
    types = {
        slot.parameter: type_string(kind)
        for values, slots in ((node.inputs, inputs), (node.outputs, outputs))
        for index, slot in slots.items()
        if (value := values[index]) is not None and (kind := value.type) is not None
        if slot.homogeneous or value.dtype == FLOAT
    }
    narrow, opset = type_string(dtype), model.opset_imports.get(node.domain, 1)
    free = _free_parameters(node, inputs, outputs, types, narrow)
    if not free:
        return f"it has no {dtype.name.lower()} form at opset {opset}"
    for chosen in (free, free[:1]):
        if profile.takes(model, node, types | dict.fromkeys(chosen, narrow)):
            return Slots(
                frozenset(i for i, slot in inputs.items() if slot.parameter in chosen),
                frozenset(
                    i
                    for i, slot in outputs.items()
                    if slot.parameter in chosen and node.outputs[i].dtype == FLOAT
                ),
            )
    return f"{profile.name} has no {dtype.name.lower()} kernel for it"


def _holds_tensor(node: ir.Node) -> bool:
    return any(given.type is ir.AttributeType.TENSOR for given in node.attributes.data.values())


def _free_parameters(
    node: ir.Node,
    inputs: dict[int, Slot],
    outputs: dict[int, Slot],
    types: dict[str, str],
    narrow: str,
) -> list[str]:
    """Return the type parameters that can be narrowed, that of the node's data first."""
    exact = EXACT_INPUTS.get(node.op_type, ())
    read = [slot.parameter for slot in inputs.values()]
    settable = node.op_type in ("If", "ConstantOfShape", "Cast")
    settable |= node.op_type == "DequantizeLinear"  # Its result follows its scale, where it can.
    slots = [slot for slot in inputs.values() if slot.name not in exact]
    slots += [slot for slot in outputs.values() if slot.parameter in read or settable]
    wide = type_string(FLOAT)
    floats = [slot for slot in slots if types.get(slot.parameter) == wide]
    if not floats or narrow not in floats[0].allowed:
        return []
    return list(dict.fromkeys(slot.parameter for slot in floats if narrow in slot.allowed))
