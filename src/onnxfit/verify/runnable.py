"""Edits that let a model run here, made alike to everything that is compared."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.edit import interpose, is_used, remove_node, remove_unused
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.kinds import is_random
from onnxfit.graph.scopes import all_nodes, read_values, subgraphs, with_nested
from onnxfit.graph.shapes import rank
from onnxfit.graph.tensors import INLINE_BYTES, RecastTensor
from onnxfit.verify.instrument import expose

_MICROSOFT = "com.microsoft"


def has_randomness(model: ir.Model) -> bool:
    return any(map(is_random, all_nodes(model.graph)))


def cut_before(model: ir.Model, unrunnable: Collection[str]) -> None:
    """Drop the named nodes and all that depends on them. What they read becomes outputs."""
    graph, lost = model.graph, set[ir.Value]()
    exposed = []
    for node in list(graph):
        inner = with_nested(node)
        blocked = any(each.name in unrunnable for each in inner)
        if blocked or not lost.isdisjoint(read_values(node)):
            lost.update(node.outputs)
        for index, value in enumerate(node.inputs if blocked else ()):
            if value is not None and value.producer() and value.type and value not in lost:
                exposed.append(expose(model, value, f"{node.name} (input {index})"))
    kept = [value for value in graph.outputs if value not in lost and value not in exposed]
    graph.outputs.clear()
    graph.outputs.extend([*kept, *exposed])
    remove_unused(model)


def skip_transposes(model: ir.Model) -> None:
    """Multiply by a tied embedding as it lies. With no optimiser, each run would turn it anew."""
    for node in all_nodes(model.graph):
        if node.op_type not in ("MatMul", "FusedMatMul") or node.inputs[1] is None:
            continue
        turn = _before_idle_casts(node.inputs[1]).producer()
        if turn is None or turn.op_type != "Transpose" or (matrix := turn.inputs[0]) is None:
            continue
        weight = constant_tensor(matrix := _before_idle_casts(matrix))
        is_matrix = weight is not None and weight.dtype == FLOAT and len(weight.shape) == 2
        is_turned = list(attribute(turn, "perm", (1, 0))) == [1, 0]
        if is_matrix and is_turned and (node.domain or (rank(node.inputs[0]) or 0) > 1):
            model.opset_imports.setdefault(_MICROSOFT, 1)
            node.attributes["transB"] = ir.AttrInt64("transB", 1 - attribute(node, "transB", 0))
            node.domain, node.op_type = _MICROSOFT, "FusedMatMul"
            unread: ir.Value | None = node.inputs[1]
            node.replace_input_with(1, matrix)
            while unread and not is_used(unread) and (maker := unread.producer()):
                unread = maker.inputs[0]
                remove_node(maker)


def _before_idle_casts(value: ir.Value) -> ir.Value:
    while (cast := value.producer()) and cast.op_type == "Cast" and (source := cast.inputs[0]):
        if source.dtype != FLOAT or attribute(cast, "to") != FLOAT:
            break
        value = source
    return value


def compute_recasts(model: ir.Model, graph: ir.Graph) -> None:
    """Change weights' types as the model runs, so that no converted copy is stored for one run."""
    pending = {
        value: tensor
        for value in graph.initializers.values()
        if isinstance(tensor := constant_tensor(value), RecastTensor)
        and tensor.nbytes > INLINE_BYTES
    }
    for node in list(graph):
        # Just before the first reader, so that only a few weights are converted at any time.
        for value in read_values(node) if pending else ():
            if value in pending and not value.is_graph_output():
                _compute_recast(model, value, pending.pop(value), node)
        for body in subgraphs(node):
            compute_recasts(model, body)


def _compute_recast(
    model: ir.Model, value: ir.Value, tensor: RecastTensor, reader: ir.Node
) -> None:
    steps = [tensor]
    while isinstance(steps[0].source, RecastTensor):
        steps.insert(0, steps[0].source)
    value.const_value = steps[0].source
    value.type = ir.TensorType(steps[0].source.dtype)

    def convert(b: Builder, stored: ir.Value) -> None:
        def extend(result: ir.Value) -> ir.Value:
            for step in steps:
                if step.factor != 1:
                    result = b.Mul(b.Cast(result, to=ir.DataType.FLOAT), step.factor)
                result = b.Cast(result, to=step.dtype)
            return result

        kind, stored.type = ir.TensorType(tensor.dtype), value.type
        interpose(stored, extend).type = kind

    if all(user.op_type == "Gather" and index == 0 for user, index in value.uses()):
        for user, _ in value.uses():  # Only the rows that are looked up.
            convert(Builder(model, after=user, infer=False), user.outputs[0])
    else:
        convert(Builder(model, before=reader, infer=False), value)
