"""ONNX's own definitions of operators in terms of others, as lowerings."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.names import fresh_name
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.shapes import infer_node
from onnxfit.passes.legalize.retyping import cast
from onnxfit.passes.opset.change import CannotMove, model_at
from onnxfit.passes.opset.versions import restate


def expand_function(b: Builder, node: ir.Node) -> list[ir.Value | None] | None:
    """Build a node's function body, if it has one without control flow."""
    schema = schema_of(b.model, node)
    standard = schema.standard if schema and not node.domain else None
    body = _body(standard, node, b.opset) if standard else None
    if standard is None or body is None:
        return None
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in standard.attributes.items()
        if formal.default_value.type
    }
    written_for = next(entry.version for entry in body.opset_import if not entry.domain)
    values: dict[str, ir.Value | None] = dict(zip(body.input, node.inputs, strict=False))
    for step in body.node:
        inputs = [values.get(name) for name in step.input]
        attributes = _resolve(step, {**defaults, **node.attributes})
        results: Sequence[ir.Value | None] | None = _shortcut(b, step.op_type, inputs, attributes)
        if results is None:
            try:
                added = _add(b, step, inputs, attributes, written_for)
                results = restate(b.model, added, written_for)
            except CannotMove:
                return None
        values.update(zip(step.output, results, strict=False))
    return [values.get(name) for name in body.output]


def _body(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    plain: list[int] = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = plain or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not versions or not all(value is None or value.type for value in node.inputs):
        return None
    version = max((each for each in versions if each <= opset), default=min(versions))
    if plain:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version,
                ir.serde.serialize_node(node).SerializeToString(),
                [kind.SerializeToString() for kind in types],
            )
        except RuntimeError, ValueError:  # It has no body for these attributes.
            return None
    body = onnx.FunctionProto.FromString(data)
    branches = any(each.HasField("g") for step in body.node for each in step.attribute)
    return body if body.node and not branches else None


def _resolve(step: onnx.NodeProto, given: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    attributes = {}
    for each in step.attribute:
        if not each.ref_attr_name:
            attributes[each.name] = ir.serde.deserialize_attribute(each)
        elif (source := given.get(each.ref_attr_name)) is not None:
            attributes[each.name] = ir.Attr(each.name, source.type, source.value)
    return attributes


def _shortcut(
    b: Builder, op_type: str, inputs: list[ir.Value | None], attributes: Mapping[str, ir.Attr]
) -> list[ir.Value] | None:
    """Constants become initializers, and a cast whose type is known needs no CastLike."""
    if op_type == "Constant":
        (given,) = attributes.values()
        return [b.const(given.value)]
    if op_type == "CastLike" and inputs[0] and inputs[1] and inputs[1].dtype:
        return [cast(b, inputs[0], inputs[1].dtype)]
    return None


def _add(
    b: Builder,
    step: onnx.NodeProto,
    inputs: list[ir.Value | None],
    attributes: Mapping[str, ir.Attr],
    written_for: int,
) -> ir.Node:
    name = fresh_name(b.model, f"{b.prefix}/{step.op_type}")
    outputs = [ir.Value(name=fresh_name(b.model, f"{name}:{i}")) for i in range(len(step.output))]
    added = ir.Node("", step.op_type, inputs, attributes.values(), outputs=outputs, name=name)
    b.graph.append(added)
    infer_node(model_at(written_for), added)
    return added
