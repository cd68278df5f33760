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

_LONGEST_WHOLE, STAGE_NODES = 8000, 500


class Stage(NamedTuple):
    inputs: list[str]
    spent: list[str]
    """Those of them that nothing later needs."""


def count_stages(model: onnx.ModelProto, shown: Sequence[str] = ()) -> int:
    """A stage lets go of the values that it shows, so a graph that shows many is split too."""
    nodes = len(model.graph.node)
    is_long = nodes > _LONGEST_WHOLE or len(shown) > 2 * STAGE_NODES
    return -(-nodes // STAGE_NODES) if is_long else 1


def split(
    model: onnx.ModelProto,
    shown: Sequence[str],
    load: Callable[[onnx.ModelProto], Mapping[str, str]],
) -> list[Stage]:
    """Load each stretch of a sorted graph, or a short one whole. ``load`` gives its outputs' types.

    Each of the ``shown`` results of nodes becomes an output of its stretch.
    """
    graph = model.graph
    outputs, declared = (
        [value.name for value in graph.output],
        {value.name: value for value in graph.input},
    )
    if count_stages(model, shown) == 1:
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        whole.graph.output.extend(onnx.ValueInfoProto(name=k) for k in shown if k not in outputs)
        load(whole)
        return [Stage(list(declared), [])]
    stretches = [graph.node[at : at + STAGE_NODES] for at in range(0, len(graph.node), STAGE_NODES)]
    reads = [dict.fromkeys(_reads(nodes)) for nodes in stretches]
    dense = {tensor.name: tensor for tensor in graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    unmade = [name for name in outputs if name in dense or name in sparse or name in declared]
    reads[-1] |= dict.fromkeys(unmade)
    last_reader = {name: index for index, names in enumerate(reads) for name in names}
    wanted, stages = {*outputs, *shown}, []
    for index, (nodes, names) in enumerate(zip(stretches, reads, strict=True)):
        made = [name for node in nodes for name in node.output[:] if name]
        passed_on = [name for name in made if last_reader.get(name, 0) > index]
        results = [*passed_on, *filter(wanted.__contains__, made)]
        if not (results := results + unmade if nodes is stretches[-1] else results):
            continue
        part = onnx.ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        inputs = [name for name in names if name in declared]
        part.graph.name = graph.name
        part.graph.node.extend(nodes)
        part.graph.input.extend(declared[name] for name in inputs)
        part.graph.initializer.extend(dense[name] for name in names if name in dense)
        part.graph.sparse_initializer.extend(sparse[name] for name in names if name in sparse)
        for name in dict.fromkeys(results):
            part.graph.output.add(name=name)
        types = load(part)
        for name in passed_on:
            declared[name] = ir.serde.serialize_value(
                ir.Value(name=name, type=parse_type(types[name]))
            )
        spent = [name for name in inputs if last_reader[name] == index and name not in outputs]
        stages.append(Stage(inputs, spent))
    return stages


def _reads(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input[:]  # A list is far quicker to go through.
        for attribute in node.attribute if node.domain or node.op_type in NESTING else ():
            if attribute.HasField("g"):
                yield from _reads(attribute.g.node)
                yield from (value.name for value in attribute.g.output)
