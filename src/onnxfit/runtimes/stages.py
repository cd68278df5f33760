"""Running a very long graph as a chain of short ones.

The time that ONNX Runtime takes to load a graph grows with the square of its nodes, and a model
with a tap on every value is several times as long as the model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import parse_type
from onnxfit.runtimes.ort import OrtSession
from onnxfit.runtimes.session import ClosingSession, Feed

_STAGE_NODES = 2500


class Stages(ClosingSession):
    """A session made of one for each stretch of a sorted graph."""

    def __init__(
        self, model: onnx.ModelProto, load: Callable[[onnx.ModelProto], OrtSession]
    ) -> None:
        graph = model.graph
        self._outputs = [port.name for port in graph.output]
        starts = range(0, len(graph.node), _STAGE_NODES)
        stretches = [graph.node[start : start + _STAGE_NODES] for start in starts]
        reads = [dict.fromkeys(_reads(nodes)) for nodes in stretches]
        reads[-1] |= dict.fromkeys(self._outputs)
        self._last_reader = {name: index for index, names in enumerate(reads) for name in names}
        self._stages: list[tuple[OrtSession, list[str]]] = []
        ports = {port.name: port for port in graph.input}
        dense = {tensor.name: tensor for tensor in graph.initializer}
        sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        for index, (nodes, names) in enumerate(zip(stretches, reads, strict=True)):
            made = (name for node in nodes for name in node.output if name)
            passed_on = [name for name in made if self._last_reader.get(name, 0) > index]
            if not (outputs := self._outputs if nodes is stretches[-1] else passed_on):
                continue
            part = onnx.ModelProto(
                ir_version=model.ir_version,
                opset_import=model.opset_import,
                functions=model.functions,
            )
            part.graph.name = graph.name
            part.graph.node.extend(nodes)
            part.graph.input.extend(ports[name] for name in names if name in ports)
            part.graph.initializer.extend(dense[name] for name in names if name in dense)
            part.graph.sparse_initializer.extend(sparse[name] for name in names if name in sparse)
            part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
            stage = load(part)
            self._stages.append((stage, [port.name for port in part.graph.input]))
            for name, kind in stage.output_types.items():
                ports[name] = ir.serde.serialize_value(ir.Value(name=name, type=parse_type(kind)))

    def run(self, feed: Feed) -> Feed:
        values = dict(feed)
        for index, (stage, inputs) in enumerate(self._stages):
            values |= stage.run({name: values[name] for name in inputs if name in values})
            for name in inputs:
                if self._last_reader[name] == index and name not in self._outputs:
                    values.pop(name, None)
        return {name: values[name] for name in self._outputs}

    def close(self) -> None:
        for stage, _ in self._stages:
            stage.close()


def _reads(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _reads(attribute.g.node)
                yield from (port.name for port in attribute.g.output)
