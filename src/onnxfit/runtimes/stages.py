"""Running a very long graph as a chain of short ones.

The time that ONNX Runtime takes to load a graph grows with the square of its nodes, and a model
with a tap on every value is several times as long as the model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import parse_type
from onnxfit.graph.scopes import NESTING

_LONGEST_WHOLE, _STAGE_NODES = 8000, 1000


class Stage(NamedTuple):
    inputs: list[str]
    spent: list[str]
    """Those of them that nothing later needs."""


def is_long(model: onnx.ModelProto) -> bool:
    return len(model.graph.node) > _LONGEST_WHOLE


def split(
    model: onnx.ModelProto,
    shown: Sequence[str],
    load: Callable[[onnx.ModelProto], Mapping[str, str]],
) -> list[Stage]:
    """Load each stretch of a sorted graph, or a short one whole. ``load`` gives its outputs' types.

    Each of the ``shown`` results of nodes becomes an output of its stretch.
    """
    graph = model.graph
    outputs, ports = [port.name for port in graph.output], {port.name: port for port in graph.input}
    if not is_long(model):
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        whole.graph.output.extend(onnx.ValueInfoProto(name=k) for k in shown if k not in outputs)
        load(whole)
        return [Stage(list(ports), [])]
    starts = range(0, len(graph.node), _STAGE_NODES)
    reads = [dict.fromkeys(_reads(graph.node[at : at + _STAGE_NODES])) for at in starts]
    reads[-1] |= dict.fromkeys(outputs)
    last_reader = {name: index for index, names in enumerate(reads) for name in names}
    dense = {tensor.name: tensor for tensor in graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    is_shown, stages = set(shown).__contains__, []
    for index, (start, names) in enumerate(zip(starts, reads, strict=True)):
        nodes = graph.node[start : start + _STAGE_NODES]
        made = [name for node in nodes for name in node.output if name]
        passed_on = [name for name in made if last_reader.get(name, 0) > index]
        passed_on = outputs if start == starts[-1] else passed_on
        if not (results := dict.fromkeys([*passed_on, *filter(is_shown, made)])):
            continue
        part = onnx.ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        inputs = [name for name in names if name in ports]
        part.graph.name = graph.name
        part.graph.node.extend(nodes)
        part.graph.input.extend(ports[name] for name in inputs)
        part.graph.initializer.extend(dense[name] for name in names if name in dense)
        part.graph.sparse_initializer.extend(sparse[name] for name in names if name in sparse)
        part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        types = load(part)
        for name in passed_on:
            ports[name] = ir.serde.serialize_value(
                ir.Value(name=name, type=parse_type(types[name]))
            )
        spent = [name for name in inputs if last_reader[name] == index and name not in outputs]
        stages.append(Stage(inputs, spent))
    return stages


def _reads(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute if node.domain or node.op_type in NESTING else ():
            if attribute.HasField("g"):
                yield from _reads(attribute.g.node)
                yield from (port.name for port in attribute.g.output)
