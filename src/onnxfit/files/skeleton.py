"""A model as protobuf whose large tensors only say where their bytes are."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit.files import protobuf
from onnxfit.graph.clone import with_graph
from onnxfit.graph.scopes import defined_values
from onnxfit.graph.tensors import INLINE_BYTES, SparseTensor

_ENTRY_VALUE = 2

Locate = Callable[[ir.TensorProtocol], tuple[str, int]]
"""Gives the location and offset to record for a large tensor."""

ANNOTATED = "annotated"
"""The key in a graph's ``meta`` for the values whose types and shapes the source stated."""


@dataclass(frozen=True)
class Skeleton:
    """A model that ONNX Runtime can load without a copy of its weights being made."""

    proto: onnx.ModelProto
    root: Path
    """What locations are relative to: the top of the drive, as tensors lie in many folders."""


def refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor message point at its bytes."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    # Runtimes open these very bytes. They need not be UTF-8, which only parsing lets pass.
    field = protobuf.delimited(_ENTRY_VALUE, [os.fsencode(location)])
    encoded = b"".join(piece for piece in field if isinstance(piece, bytes))
    tensor.external_data.add(key="location").MergeFromString(encoded)
    for key, value in (("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def local_name(location: str | bytes) -> str:
    """Return a tensor's location as this locale spells the name of that file."""
    return os.fsdecode(location.encode() if isinstance(location, str) else location)


def serialize(model: ir.Model, locate: Locate) -> onnx.ModelProto:
    """Return a model's protobuf, without reading its large tensors."""
    header = with_graph(model, ir.Graph([], [], nodes=[], opset_imports=model.opset_imports))
    proto = ir.serde.serialize_model(header)
    _graph(proto.graph, model.graph, locate)
    return proto


def _graph(proto: onnx.GraphProto, graph: ir.Graph, locate: Locate) -> None:
    proto.name = graph.name or "graph"
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    for key, text in graph.metadata_props.items():
        proto.metadata_props.add(key=key, value=text)
    for infos, values in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for value in values:
            _value(infos.add(), value)
    for name, value in graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        if isinstance(tensor, SparseTensor):
            sparse = proto.sparse_initializer.add(dims=tensor.shape.numpy())
            ir.serde.serialize_tensor_into(sparse.values, tensor.values)
            ir.serde.serialize_tensor_into(sparse.indices, tensor.indices)
            sparse.values.name = name
        else:
            dense = proto.initializer.add()
            _tensor(dense, tensor, locate)
            dense.name = name
    for node in graph:
        _node(proto, node, locate)
    annotated = graph.meta.get(ANNOTATED, ())
    for value in defined_values(graph):
        # What inference cannot find again is kept: the source's word, and other domains' types.
        producer = value.producer()
        stated = producer is not None and (value.name in annotated or producer.domain)
        if stated and value.type is not None and not value.is_graph_output():
            _value(proto.value_info.add(), value)


def _value(proto: onnx.ValueInfoProto, value: ir.Value) -> None:
    ir.serde.serialize_value_into(proto, value)
    if value.type is None and "type_proto" in value.meta:
        proto.type.CopyFrom(value.meta["type_proto"])


def _node(graph: onnx.GraphProto, node: ir.Node, locate: Locate) -> None:
    outputs = [value.name or "" for value in node.outputs]
    while outputs and not outputs[-1]:
        outputs.pop()
    proto = graph.node.add(
        op_type=node.op_type,
        domain=node.domain or None,
        name=node.name,
        input=["" if value is None else value.name or "" for value in node.inputs],
        output=outputs,
        doc_string=node.doc_string,
    )
    for key, text in node.metadata_props.items():
        proto.metadata_props.add(key=key, value=text)
    for name, given in node.attributes.data.items():
        if given.type is ir.AttributeType.GRAPH:
            _graph(proto.attribute.add(name=name, type="GRAPH").g, given.value, locate)
        else:
            ir.serde.serialize_attribute_into(proto.attribute.add(), given)


def _tensor(proto: onnx.TensorProto, tensor: ir.TensorProtocol, locate: Locate) -> None:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes <= INLINE_BYTES:
        ir.serde.serialize_tensor_into(proto, tensor)
        return
    proto.data_type = int(tensor.dtype)
    proto.dims.extend(tensor.shape.numpy())
    refer(proto, *locate(tensor), tensor.nbytes)
