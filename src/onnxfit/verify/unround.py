"""Taking the rounding of activations out of a quantised model.

Each integer activation gets a float beside it that holds the same steps, clipped and not rounded.
The steps count from the zero point, so small ones keep their digits in int8 and uint8 alike.
Whatever can read that float does, and the integers die out. Weights stay as they are.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone_node
from onnxfit.graph.constants import attribute, constant_tensor, operand, scalar
from onnxfit.graph.edit import interpose, remove_unused
from onnxfit.graph.floats import FLOAT, FLOATS, tensor_type
from onnxfit.graph.kinds import COMPARISONS, INTEGER_PRODUCTS, MEASURERS, MOVERS, MULTIPLIERS
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import all_graphs, all_nodes, fed_inputs, owner, read_values, subgraphs
from onnxfit.graph.shapes import rank, static_shape

GRID = "points of the grid in a step"

_KEEP_STEPS = MOVERS | {"Pad", "Clip", "Max", "Min", "MaxPool", "ReduceMax", "ReduceMin", "Resize"}
_READ_STEPS = {"ArgMax", "ArgMin", "TopK"} | COMPARISONS
_ARITHMETIC = ("Add", "Sub", "Mul")
_SCALING = ("Add", "Sub", "Mul", "Div", "Clip", "Max", "Min")
_QUANTIZING = INTEGER_PRODUCTS | {"MatMulNBits", "Round", "Floor"}
_BYTE_STEPS = 127.0
_SPANS = (15, 255, 65535)


@dataclass
class Rounding:
    """What was taken out of a model."""

    is_present: bool = False
    """Whether it rounds activations, or has weights beside which runtimes do."""
    zero_points: dict[str, float] = field(default_factory=dict)
    """Of the integer outputs that are now floats."""


def may_round(model: ir.Model) -> bool:
    """Rule most models out by their operators alone."""
    return any(
        node.op_type in _QUANTIZING or "Linear" in node.op_type or _casts_to_steps(node)
        for node in all_nodes(model.graph)
    )


def unround(model: ir.Model, keep: Collection[str] = (), *, regrid: bool = False) -> Rounding:
    """Edit a model. The outputs to ``keep`` stay integers, so that they can be fed back.

    With ``regrid`` it rounds after all, on the grid that a new input, ``GRID``, sets.
    """
    lifter = _Lifter(model, regrid)
    lifter.visit_graph(model.graph)
    for output in list(model.graph.outputs):
        if output in lifter.steps and output.name not in keep:
            lifter.found.zero_points[name_of(output)] = lifter.zero_points.get(output, 0.0)
            lifter.replace(b := Builder(model), output, lifter.as_steps(b, output), FLOAT)
    remove_unused(model)
    return lifter.found


class _Lifter:
    def __init__(self, model: ir.Model, regrid: bool) -> None:
        self._model, self.found = model, Rounding()
        self._varying = {value for graph in all_graphs(model.graph) for value in fed_inputs(graph)}
        self._dequantized: set[ir.Value | None] = set()
        self._float_steps: set[ir.Value | None] = set()
        """The steps of quantisers that are spelt out."""
        self.steps: dict[ir.Value | None, ir.Value] = {}
        self.zero_points: dict[ir.Value | None, float] = {}
        self._grid = ir.Value(name=GRID, type=ir.TensorType(FLOAT), shape=ir.Shape([]))
        self._regrid = regrid
        if regrid:
            model.graph.inputs.append(self._grid)

    def visit_graph(self, graph: ir.Graph) -> None:
        for node in list(graph):
            kind, is_varying = node.op_type, not self._varying.isdisjoint(read_values(node))
            for body in subgraphs(node):
                self.visit_graph(body)
            passes_on = kind in _KEEP_STEPS or kind in ("If", "Cast")
            reads = [*node.inputs, *(v for body in subgraphs(node) for v in body.outputs)]
            stored = tensor_type(node.inputs[0]) if kind == "DequantizeLinear" else None
            if (stored and stored.bitwidth <= 8) or (passes_on and self._dequantized & set(reads)):
                self._dequantized.update(node.outputs)
            if is_varying and kind not in MEASURERS:
                self._varying.update(node.outputs)
                self._lift(Builder(self._model, before=node), node)

    def replace(
        self, b: Builder, old: ir.Value, new: ir.Value, dtype: ir.DataType | None = None
    ) -> ir.Value:
        new = b.Cast(new, to=dtype or old.dtype or FLOAT)
        new.shape, self.found.is_present = old.shape, True
        interpose(old, lambda _: new)
        self._varying.add(new)
        self._dequantized.update([new] if old in self._dequantized else ())
        return new

    def _lift(self, b: Builder, node: ir.Node) -> None:
        kind, x, result = node.op_type, operand(node, 0), node.outputs[0]
        is_lifted = any(value in self.steps for value in node.inputs)
        if x is None:
            return
        if kind == "If":
            self._pass_steps_out(node)
        elif kind == "QuantizeLinear" and not attribute(node, "block_size"):
            self._quantize(b, result, x, node.inputs[1:], attribute(node, "axis", 1))
        elif kind == "DynamicQuantizeLinear":
            b = Builder(self._model, after=node)
            steps = self._rounded(b, b.Div(x, node.outputs[1]))
            self.steps[result] = b.Add(steps, b.cast(node.outputs[2], FLOAT))
        elif kind == "DequantizeLinear" and is_lifted:
            self.replace(b, result, self._real(b, node.inputs, attribute(node, "axis", 1)))
        elif kind in INTEGER_PRODUCTS or kind.startswith("QLinear"):
            self._fused(b, node)
        elif kind in ("Round", "Floor") and _is_on_grid(node):
            value = b.cast(x, FLOAT) if kind == "Round" else b.Sub(b.cast(x, FLOAT), 0.5)
            self._float_steps.add(self.replace(b, result, self._rounded(b, value)))
        elif x in self._float_steps and kind in ("ArgMax", "ArgMin"):
            _centre(b, node, x)
        elif self._float_steps.intersection(node.inputs) and kind in (*_KEEP_STEPS, "Add"):
            self._float_steps.update(node.outputs)
        elif _casts_to_steps(node):
            self.steps[result] = self._rounded(b, b.cast(x, FLOAT))
        elif kind == "Cast" and is_lifted and result.dtype in FLOATS:
            self.replace(b, result, self.as_steps(b, x))
        elif kind == "Cast" and is_lifted and result.dtype and 8 <= result.dtype.bitwidth <= 32:
            self.steps[result] = _wrapped(b, self.as_steps(b, x), result)
        elif kind in _ARITHMETIC and is_lifted:
            total = b.op(kind, *(self.as_steps(b, value) for value in node.inputs))
            self.steps[result] = _wrapped(b, total, result)
        elif is_lifted and (kind in _KEEP_STEPS or kind in _READ_STEPS):
            self._copy_in_floats(b, node)
        elif kind in MULTIPLIERS and x not in self._dequantized:
            weights = (v for v in node.inputs[1:3] if v not in self._varying)
            if kind == "MatMulNBits" or self._dequantized.intersection(weights):
                node.replace_input_with(0, self._as_runtimes_round(b, x))

    def _pass_steps_out(self, node: ir.Node) -> None:
        bodies = subgraphs(node)
        for index, result in enumerate(list(node.outputs)):
            if any(body.outputs[index] in self.steps for body in bodies):
                zero = self.zero_points[result] = self.zero_points.get(bodies[0].outputs[index], 0)
                for body in bodies:
                    steps = self.as_steps(
                        b := Builder(self._model, body), body.outputs[index], zero
                    )
                    body.outputs.append(b.Identity(steps))
                node.resize_outputs(len(node.outputs) + 1)
                self.steps[result] = new = node.outputs[-1]
                new.name = fresh_name(self._model, f"{result.name}/steps")
                new.type, new.shape = ir.TensorType(FLOAT), result.shape

    def _copy_in_floats(self, b: Builder, node: ir.Node) -> None:
        data = next(value for value in node.inputs if value in self.steps)
        assert data is not None
        is_index = node.op_type.startswith("Gather") and node.inputs[0] not in self.steps
        if is_index or (node.op_type == "Equal" and not all(v in self.steps for v in node.inputs)):
            return
        # The copy takes the name, by which a decision is paired.
        name, node.name = name_of(node), fresh_name(self._model, f"{node.name}/rounded")
        copy = clone_node(node, fresh_name(self._model, f"{name}/steps"))
        copy.name, zero = name, self.zero_points.get(data, 0.0)
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == data.dtype:
                copy.replace_input_with(index, self.as_steps(b, value, zero))
        if node.op_type == "Pad" and operand(node, 2) is None and zero:
            copy.resize_inputs(max(3, len(copy.inputs)))
            copy.replace_input_with(2, b.const(-zero))
        owner(node).insert_before(node, copy)
        if node.op_type in ("ArgMax", "ArgMin"):
            _centre(Builder(self._model, before=copy), copy, data)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.shape = old.shape
            if old.dtype == data.dtype:
                new.type, self.steps[old] = ir.TensorType(FLOAT), new
                self.zero_points[old] = zero
            elif old.name:
                self.replace(b, old, new)

    def _fused(self, b: Builder, node: ir.Node) -> None:
        """Spell out an operator that dequantises, computes and quantises in one."""
        kind, given, result = node.op_type, [*node.inputs, *[None] * 9], node.outputs[0]
        settings = {name: each.value for name, each in node.attributes.items()}
        plain = kind.removeprefix("QLinear").removesuffix("Integer")
        axis = 0 if plain == "Conv" or settings.get("transB") else -1
        self.found.is_present = True
        if settings.pop("channels_last", 0) or kind in ("DynamicQuantizeLSTM", "QAttention"):
            return
        if kind in ("MatMulInteger", "ConvInteger"):
            left, right = (self._real(b, (given[i], None, given[i + 2]), axis) for i in (0, 1))
            self.steps[result] = b.op(plain, left, right, **settings)
        elif kind in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            if kind == "DynamicQuantizeMatMul":
                assert given[0] is not None
                left, weights, bias = self._as_runtimes_round(b, given[0]), given[1:4], given[4]
            else:
                left, weights, bias = self._real(b, given[0:5:2], -1), given[1:6:2], given[6]
            product = b.MatMul(left, self._real(b, weights, -1))
            self.replace(b, result, b.Add(product, b.cast(bias, FLOAT)) if bias else product)
        elif kind in ("QLinearConv", "QLinearMatMul", "QGemm"):
            bias, output = (given[6], given[7:9]) if kind == "QGemm" else (given[8], given[6:8])
            operands = [self._real(b, given[0:3], -1), self._real(b, given[3:6], axis)]
            if bias is not None:
                step = b.Mul(b.Mul(given[1], given[4]), settings.get("alpha", 1.0))
                operands.append(b.Mul(b.cast(bias, FLOAT), step))
            product = b.op("Gemm" if kind == "QGemm" else plain, *operands, **settings)
            if output[0] is None:
                self.replace(b, result, product)
            else:
                self._quantize(b, result, product, output, 1)
        elif kind != "QLinearWhere":
            count = len(node.inputs)
            first, last = (2, count) if kind == "QLinearConcat" else (0, (count - 1) // 3 * 3)
            operands = [self._real(b, given[at : at + 3], 1) for at in range(first, last, 3)]
            settings.pop("opset", None)
            output = given[:2] if first else given[last : last + 2]
            self._quantize(b, result, b.op(plain, *operands, **settings), output, 1)

    def _quantize(
        self,
        b: Builder,
        result: ir.Value,
        x: ir.Value,
        parameters: Sequence[ir.Value | None],
        axis: int,
    ) -> None:
        scale, zero = (*parameters, None)[:2]
        steps = self._rounded(b, b.Div(b.cast(x, FLOAT), _along(b, scale, x, axis)))
        dtype, origin = result.dtype or ir.DataType.UINT8, scalar(zero) or 0.0
        if zero is not None and scalar(zero) is None:
            steps = b.Add(steps, _along(b, zero, x, axis))
        self.steps[result] = b.Clip(steps, min=dtype.min - origin, max=dtype.max - origin)
        self.zero_points[result] = origin

    def _real(self, b: Builder, given: Sequence[ir.Value | None], axis: int) -> ir.Value:
        """Return the numbers that integers with a scale and a zero point stand for."""
        steps, scale, zero = (*given, None)[:3]
        value = self.as_steps(b, steps, scalar(zero) or 0.0)
        if zero is not None and scalar(zero) is None:
            value = b.Sub(value, _along(b, zero, value, axis))
        return b.Mul(value, _along(b, scale, value, axis)) if scale else value

    def as_steps(self, b: Builder, value: ir.Value | None, origin: float = 0) -> ir.Value:
        """Return a value as floats, less ``origin``."""
        assert value is not None
        steps = self.steps.get(value) or b.cast(value, FLOAT)
        shift = self.zero_points.get(value, 0) - origin
        return b.Add(steps, shift) if shift else steps

    def _rounded(self, b: Builder, steps: ir.Value) -> ir.Value:
        return b.Div(b.Round(b.Mul(steps, self._grid)), self._grid) if self._regrid else steps

    def _as_runtimes_round(self, b: Builder, x: ir.Value) -> ir.Value:
        """Beside quantised weights, runtimes take float activations to 8 bits by themselves."""
        self.found.is_present = True
        if not self._regrid or x.dtype != FLOAT:
            return x
        step = b.Div(b.Add(b.ReduceMax(b.Abs(x), keepdims=0), 1e-30), _BYTE_STEPS)
        return b.Mul(self._rounded(b, b.Div(x, step)), step)


def _along(b: Builder, parameter: ir.Value | None, data: ir.Value, axis: int) -> ir.Value | None:
    """Return a scale or a zero point as floats that broadcast against the data."""
    if parameter is None:
        return None
    floats, count = b.cast(parameter, FLOAT), rank(data)
    if static_shape(parameter) == (1,):
        return b.Reshape(floats, [])
    if rank(parameter) != 1 or not count:
        return floats
    return b.Reshape(floats, [-1, *[1] * (count - 1 - axis % count)])


def _centre(b: Builder, ranking: ir.Node, source: ir.Value) -> None:
    """What enters a ranking is compared, and steps may count from any zero point."""
    steps = ranking.inputs[0]
    centred = b.Sub(steps, b.ReduceMean(steps, axes=[attribute(ranking, "axis", 0)]))
    # Like names promise like numbers, and a ranking keeps its own name in any layout.
    centred.name = fresh_name(b.model, f"{source.name}/centred")
    ranking.replace_input_with(0, centred)


def _wrapped(b: Builder, steps: ir.Value, result: ir.Value) -> ir.Value:
    """Wrap around as a small integer does, by which int8 and uint8 turn into each other."""
    dtype = result.dtype
    if dtype is None or dtype.bitwidth > 16 or not dtype.is_integer():
        return steps
    period = float(1 << dtype.bitwidth)
    return b.Sub(steps, b.Mul(b.Floor(b.Div(b.Sub(steps, dtype.min - 0.5), period)), period))


def _casts_to_steps(node: ir.Node) -> bool:
    if node.op_type != "Cast" or tensor_type(node.inputs[0]) not in FLOATS:
        return False
    dtype = tensor_type(node.outputs[0])
    return dtype is not None and dtype.is_integer() and dtype.bitwidth <= 16


def _is_on_grid(node: ir.Node) -> bool:
    """Tell a quantiser that is spelt out: it clips, rounds, and then scales back or stores."""
    before, after = _scalings(node, forwards=False), _scalings(node, forwards=True)
    users = (after or [node])[-1].outputs[0].consumers()
    is_stored = bool(users) and all(map(_casts_to_steps, users))
    kinds = {each.op_type for each in (*before, *after)}
    is_scaled_back = any(each.op_type in ("Mul", "Div") for each in after)
    is_index = any(user.op_type == "Cast" for user in users)
    is_clipped = bool(kinds & {"Clip", "Max", "Min"})
    return is_clipped and (is_stored or is_scaled_back or (_spans_a_type(after) and not is_index))


def _spans_a_type(nodes: Sequence[ir.Node]) -> bool:
    """Steps may be moved about as floats before they are scaled back."""
    limits = (
        [attribute(node, name, scalar(operand(node, at))) for at, name in ((1, "min"), (2, "max"))]
        for node in nodes
        if node.op_type == "Clip"
    )
    return any(None not in (low, high) and high - low in _SPANS for low, high in limits)


def _scalings(node: ir.Node, *, forwards: bool) -> list[ir.Node]:
    """Return the unbranched run of arithmetic with constants on one side of a node."""
    found: list[ir.Node] = []
    while True:
        computed = [value for value in node.inputs if value and not _is_constant(value)]
        nearest = node.outputs[0].consumers() if forwards else [v.producer() for v in computed]
        if len(nearest) != 1 or (other := nearest[0]) is None:
            return found
        is_cast = other.op_type == "Cast" and other.outputs[0].dtype in FLOATS
        is_scaling = other.op_type in _SCALING
        if not (is_cast or is_scaling) or sum(not _is_constant(v) for v in other.inputs) != 1:
            return found
        found.append(node := other)


def _is_constant(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    source = node.inputs[0] if node and node.op_type == "Cast" else value
    return source is None or constant_tensor(source) is not None
