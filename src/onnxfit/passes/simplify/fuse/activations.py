"""Turn a Gelu or HardSwish that is spelt out into its operator."""

import math

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import setting
from onnxfit.graph.schemas import find_schema
from onnxfit.graph.shapes import rank
from onnxfit.passes.patterns import Either, Match, Op, Pattern, matches
from onnxfit.passes.rewrite import Rule, take_name
from onnxfit.passes.simplify.fuse.norms import FUSED_TYPES


def _over(x: Pattern, divisor: float) -> Pattern:
    return Either(Op("Div", x, divisor), Op("Mul", x, 1 / divisor))


def _gated(gate: Pattern, divisor: float) -> Pattern:
    """Return ``x * gate / divisor``, in each order."""
    return Either(
        _over(Op("Mul", "x", gate), divisor),
        Op("Mul", _over("x", divisor), gate),
        Op("Mul", "x", _over(gate, divisor)),
    )


_CUBE = Either(Op("Pow", "x", 3), Op("Mul", Op("Mul", "x", "x"), "x"))
_CUBIC = Op("Mul", Op("Add", "x", Op("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi))
TANH_GELU = _gated(Op("Add", Op("Tanh", _CUBIC), 1), 2)
_ERF_GELU = _gated(Op("Add", Op("Erf", _over("x", math.sqrt(2))), 1), 2)
GELUS = Either(_ERF_GELU, TANH_GELU)
_HARD_SIGMOID = Op("HardSigmoid", "x")
_HARD_SWISH = Either(Op("Mul", "x", _HARD_SIGMOID), _gated(Op("Clip", Op("Add", "x", 3), 0, 6), 6))
_ACTIVATIONS: list[tuple[str, dict[str, str], Pattern]] = [
    ("HardSwish", {}, _HARD_SWISH),
    ("Gelu", {}, _ERF_GELU),
    ("Gelu", {"approximate": "tanh"}, TANH_GELU),
]


def _fuse(model: ir.Model, node: ir.Node) -> ir.Value | None:
    output = node.outputs[0]
    if output.dtype not in FUSED_TYPES or output.shape is None:
        return None
    for op_type, settings, pattern in _ACTIVATIONS:
        if find_schema("", op_type, model.opset_imports[""]) is None:
            continue
        for match in matches(pattern, output):
            x = match.values["x"]
            if rank(x) == rank(output) and _has_standard_slope(model, match):
                result = Builder(model, before=node).op(op_type, x, **settings)
                return take_name(model, result, output)
    return None


def _has_standard_slope(model: ir.Model, match: Match) -> bool:
    node = match.node(_HARD_SIGMOID)
    if node is None:
        return True
    alpha, beta = setting(model, node, "alpha"), setting(model, node, "beta")
    return math.isclose(alpha, 1 / 6, rel_tol=2**-22) and bool(beta == 0.5)


ACTIVATIONS: dict[str, Rule] = dict.fromkeys(("Mul", "Div"), _fuse)
