"""Making the model that a plan describes. This is the one place that inserts float casts."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone
from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.edit import remove_unused, replace_node
from onnxfit.graph.floats import FLOAT, FLOATS, TYPE_ATTRIBUTES, set_element_type, tensor_type
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import all_nodes, all_values, owner, subgraphs
from onnxfit.graph.tensors import Array, derived, recast
from onnxfit.passes.batch_transposes import equalize_ranks
from onnxfit.passes.legalize.slots import WIDE, takes_any_float
from onnxfit.passes.rewrite import kind
from onnxfit.precision.analysis.ranges import limits_of
from onnxfit.precision.plan import Plan
from onnxfit.precision.weights.packing import pack, rounded_values


def apply_plan(baseline: ir.Model, plan: Plan, io_types: Mapping[str, ir.DataType]) -> ir.Model:
    """Return a clone that shares the weights. Values keep their names, whatever their new types."""
    graph = baseline.graph
    if not (plan.narrow or plan.stored or rounded_values(baseline)) and all(
        io_types.get(name_of(value), value.dtype) == value.dtype
        for value in (*graph.inputs, *graph.outputs)
    ):
        return baseline
    model = clone(baseline)
    stored = [value for value in all_values(model.graph) if value.name in plan.stored]
    caster = _Caster(model, plan)
    for value in stored:
        if value.name in plan.clamped:
            _clamp(value, plan.dtype)
        caster.retype(value, plan.dtype)
    for value in model.graph.inputs:
        if value.name in io_types:
            caster.retype(value, io_types[name_of(value)])
    caster.visit(model.graph, [io_types.get(name_of(value)) for value in model.graph.outputs])
    for node in all_nodes(model.graph):
        is_idle = node.op_type == "Cast" and tensor_type(node.inputs[0]) == node.outputs[0].dtype
        if is_idle and not node.domain:
            replace_node(model, node, node.inputs[0])
    equalize_ranks(model)
    remove_unused(model)
    pack(model)
    return model


def _clamp(value: ir.Value, dtype: ir.DataType) -> None:
    """Keep an epsilon from becoming zero, and a mask from overflowing when a score is added."""
    tensor, limits = value.const_value, limits_of(dtype)
    assert tensor is not None

    def clamped() -> Array:
        values: Array = np.clip(tensor.numpy(), -limits.largest / 2, limits.largest)
        is_epsilon = values.size == 1 and 0 < values.item() < limits.tiniest
        return np.full_like(values, limits.tiniest) if is_epsilon else values

    value.const_value = derived(clamped, FLOAT, tensor.shape.numpy())


class _Caster:
    """Retypes what narrow nodes make, and gives each reader the type that it needs."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._former: dict[ir.Value, ir.DataType | None] = {}
        self._copies: dict[tuple[ir.Value, ir.DataType, ir.Graph], ir.Value] = {}
        self._reached: dict[ir.Graph, ir.Node | None] = {}
        """In each enclosing graph the node being visited, or None at its end."""

    def retype(self, value: ir.Value, dtype: ir.DataType) -> None:
        self._former.setdefault(value, value.dtype)
        set_element_type(value, dtype)

    def visit(self, graph: ir.Graph, results: Sequence[ir.DataType | None]) -> None:
        """``results`` has the type of each output, or None to leave it as it was."""
        dtype = self._plan.dtype
        for node in list(graph):
            self._reached[graph] = node
            slots = self._plan.narrow.get(name_of(node), WIDE)
            for index, value in enumerate(() if takes_any_float(node) else node.inputs):
                if value is not None and (index in slots.inputs or value in self._former):
                    wanted = dtype if index in slots.inputs else self._former[value]
                    node.replace_input_with(index, self._as(value, wanted))
            for body in subgraphs(node):
                self.visit(
                    body, [dtype if i in slots.outputs else None for i in range(len(body.outputs))]
                )
            for index in slots.outputs:
                self.retype(node.outputs[index], dtype)
            if slots.outputs:
                _set_type_attribute(node, dtype)
        self._reached[graph] = None
        for index, wanted in enumerate(results):
            self._finish(graph, index, wanted)
        del self._reached[graph]

    def _finish(self, graph: ir.Graph, index: int, wanted: ir.DataType | None) -> None:
        value = graph.outputs[index]
        if (wanted := wanted or self._former.get(value)) is None:
            return
        result = graph.outputs[index] = self._as(value, wanted, by_node=True)
        if result is not value and not value.is_graph_input() and not result.meta.get("is_output"):
            result.name, value.name = (
                value.name,
                fresh_name(self._model, _copy_name(value, value.dtype)),
            )
            result.doc_string, result.meta["is_output"] = value.doc_string, True
            result.metadata_props.update(value.metadata_props)

    def _as(self, value: ir.Value, dtype: ir.DataType | None, *, by_node: bool = False) -> ir.Value:
        if (
            dtype is None
            or value.dtype == dtype
            or (value.type and tensor_type(value) not in FLOATS)
        ):
            return value
        tensor, name = constant_tensor(value), _copy_name(value, dtype)
        is_stored = tensor is not None and tensor.dtype == FLOAT and not by_node
        graph = owner(value) if is_stored else self._place_for(value)
        copy = self._copies.get((value, dtype, graph))
        if copy is None or (by_node and copy.producer() is None):
            b = Builder(self._model, graph, before=self._reached[graph], prefix=name, infer=False)
            if tensor is not None and is_stored:
                copy = b.const(recast(tensor, dtype), name=name)
            else:
                copy = b.Cast(value, to=dtype)
                copy.name, copy.type, copy.shape = (
                    fresh_name(self._model, name),
                    value.type,
                    value.shape,
                )
                set_element_type(copy, dtype)
            self._copies[value, dtype, graph] = copy
        return copy

    def _place_for(self, value: ir.Value) -> ir.Graph:
        """Cast inside a branch, which may not be taken, and outside a loop, which runs often."""
        graphs = list(self._reached)
        for graph in graphs[graphs.index(owner(value)) :]:
            if kind(self._reached[graph]) != "If":
                break
        return graph


def _set_type_attribute(node: ir.Node, dtype: ir.DataType) -> None:
    if node.op_type == "ConstantOfShape":
        given = node.attributes.get("value")
        fill = given.value if given else ir.Tensor(np.zeros(1, np.float32))
        node.attributes["value"] = ir.AttrTensor("value", recast(fill, dtype))
    for name in TYPE_ATTRIBUTES:
        if attribute(node, name) == FLOAT:
            node.attributes[name] = ir.AttrInt64(name, int(dtype))


def _copy_name(value: ir.Value, dtype: ir.DataType | None) -> str:
    return f"{value.name}/{'float32' if dtype is None or dtype == FLOAT else dtype.name.lower()}"
