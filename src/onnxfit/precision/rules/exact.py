"""Values that need all of their digits: whole numbers, coordinates, phases and sizes."""

import math
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import operand
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MEASURERS, MULTIPLIERS, ROUNDERS
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import read_values, subgraphs
from onnxfit.graph.shapes import static_shape
from onnxfit.passes.legalize.slots import EXACT_INPUTS
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.rules.reasons import Reason, Reasons, Rule

_PURPOSES = {
    **dict.fromkeys((*ROUNDERS, "Range", "Mod", "Equal"), "a whole number"),
    **dict.fromkeys(("Sin", "Cos", "Tan", "AffineGrid"), "a phase or a coordinate"),
    "NonMaxSuppression": "a coordinate",
}
_SIZE_INPUTS = {
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
    "Loop": (0,),
    "Resize": (1, 2, 3),
    **dict.fromkeys(("Expand", "Reshape", "Tile", "Pad", "Split", "TopK", "Upsample"), (1,)),
    "Slice": (1, 2),
}
_TINY_PRODUCT = 4


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value and tensor_type(value) == FLOAT]


def exact_cones(survey: Survey) -> Reasons:
    """Follow each exact use back to the learned layers, or through them if no error is small."""
    uses = list(_exact_uses(survey))
    shallow, sizing = _cone(survey, uses, through_layers=False), _deciding_sizes(survey.nodes)
    waves = _cone(survey, [u for u in uses if u[0].op_type in ("Sin", "Cos")], through_layers=False)
    sums = [(node, _floats(node), "", True) for node in waves if node.op_type == "CumSum"]
    deep: Reasons = {}
    for reason, origins in (
        (Reason(Rule.FREQUENCY, "it sets a frequency, whose error adds up in the phase"), sums),
        (
            Reason(Rule.DECIDES_SIZE, "it decides a size, which one rounding could change"),
            [u for u in uses if u[0] in sizing],
        ),
    ):
        cone = _cone(survey, origins, through_layers=True)
        # If that is the model's whole job, it is left to the search to see whether it holds.
        if not survey.work or any(node not in cone for node in survey.work):
            deep |= dict.fromkeys(cone, reason)
    return deep | shallow


def _exact_uses(survey: Survey) -> Iterator[tuple[ir.Node, Sequence[ir.Value], str, bool]]:
    """Yield each node, what it needs exact, what for, and whether the node itself stays wide."""
    for node in survey.nodes:
        result = tensor_type(node.outputs[0]) if node.outputs else None
        to_integer = node.op_type == "Cast" and result is not None and result.is_integer()
        to_integer |= node.meta.get("whole_numbers", False)  # The legaliser made integers floats.
        if purpose := "a whole number" if to_integer else _PURPOSES.get(node.op_type):
            if floats := _floats(node):
                yield node, floats, purpose, True
        elif node.op_type in EXACT_INPUTS and (schema := schema_of(survey.model, node)):
            for name in EXACT_INPUTS[node.op_type]:
                index = schema.position(name)
                if index is None or (value := operand(node, index)) not in _floats(node):
                    continue
                assert value is not None
                shared = schema.input(index).parameter == schema.input(0).parameter
                if static_shape(value) != (0,):
                    yield node, [value], f"the {name} of {node.op_type}", shared


def _deciding_sizes(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes whose values, not merely whose shapes, decide the size of something."""
    needed, found = set[ir.Value](), set[ir.Node]()
    for node in reversed(nodes):
        sizes = [operand(node, index) for index in _SIZE_INPUTS.get(node.op_type, ())]
        needed.update(filter(None, sizes))
        if any(tensor_type(value) == FLOAT for value in sizes):
            found.add(node)
        if node.op_type not in MEASURERS and not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(filter(None, node.inputs))
    return found


def _cone(
    survey: Survey,
    uses: Iterable[tuple[ir.Node, Sequence[ir.Value], str, bool]],
    *,
    through_layers: bool,
) -> Reasons:
    reasons: Reasons = {}
    for user, values, purpose, itself in uses:
        reason, pending = Reason(Rule.EXACT_VALUE, f"it computes {purpose}"), list(values)
        if itself:
            reasons.setdefault(user, Reason(Rule.EXACT_VALUE, f"it needs every digit of {purpose}"))
        while pending:
            node = pending.pop().producer()
            if node is None or node in reasons or not (through_layers or _passes(survey, node)):
                continue
            reasons[node] = reason
            pending += [v for v in read_values(node) if tensor_type(v) == FLOAT]
            for body in subgraphs(node):
                pending += [value for value in body.outputs if tensor_type(value) == FLOAT]
    return reasons


def _passes(survey: Survey, node: ir.Node) -> bool:
    """Say whether exactness reaches back through a node. A learned layer's result is inexact."""
    if node.op_type in MULTIPLIERS:
        return survey.depths.get(node, math.inf) <= _TINY_PRODUCT
    return not (node.op_type.endswith("Normalization") or node.op_type == "Softmax")
