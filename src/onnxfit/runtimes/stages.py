"""Running a very long graph as a chain of short ones.

The time that ONNX Runtime takes to load a graph grows with the square of its nodes, and a model
with a tap on every value is several times as long as the model.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxfit.graph.schemas import parse_type
from onnxfit.graph.scopes import NESTING
from onnxfit.runtimes.background import in_background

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
    outputs = [value.name for value in graph.output]
    declared = {value.name: value for value in graph.input}
    if count_stages(model, shown) == 1:
        whole = onnx.ModelProto()
        whole.CopyFrom(model)
        whole.graph.output.extend(onnx.ValueInfoProto(name=k) for k in shown if k not in outputs)
        load(whole)
        return [Stage(list(declared), [])]

    def load_next(part: onnx.ModelProto, inputs: list[str], passed_on: list[str]) -> None:
        part.graph.input.extend(declared[name] for name in inputs)
        types = load(part)
        for name in passed_on:
            value = ir.Value(name=name, type=parse_type(types[name]))
            declared[name] = ir.serde.serialize_value(value)

    stages: list[Stage] = []
    wait: Callable[[], object] = tuple
    for part, stage, passed_on in _parts(model, {*outputs, *shown}):
        wait()  # Each is cut out while the one before it loads.
        wait = in_background(partial(load_next, part, stage.inputs, passed_on))
        stages.append(stage)
    wait()
    return stages


def _parts(
    model: onnx.ModelProto, wanted: AbstractSet[str]
) -> Iterator[tuple[onnx.ModelProto, Stage, list[str]]]:
    """Yield each stretch, as yet without its inputs, and what later ones read of it."""
    graph = model.graph
    stretches = [graph.node[at : at + STAGE_NODES] for at in range(0, len(graph.node), STAGE_NODES)]
    reads = [dict.fromkeys(_reads(nodes)) for nodes in stretches]
    dense = {tensor.name: tensor for tensor in graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    known, outputs = ({value.name for value in each} for each in (graph.input, graph.output))
    unmade = sorted(outputs & {*dense, *sparse, *known})
    reads[-1] |= dict.fromkeys(unmade)
    last_reader = {name: index for index, names in enumerate(reads) for name in names}
    for index, (nodes, names) in enumerate(zip(stretches, reads, strict=True)):
        made = [name for node in nodes for name in node.output[:] if name]
        passed_on = [name for name in made if last_reader.get(name, 0) > index]
        results = [*passed_on, *filter(wanted.__contains__, made)]
        if not (results := results + unmade if nodes is stretches[-1] else results):
            continue
        part = onnx.ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        part.graph.name = graph.name
        part.graph.node.extend(nodes)
        part.graph.initializer.extend(dense[name] for name in names if name in dense)
        part.graph.sparse_initializer.extend(sparse[name] for name in names if name in sparse)
        for name in dict.fromkeys(results):
            part.graph.output.add(name=name)
        inputs = [name for name in names if name in known]
        spent = [name for name in inputs if last_reader[name] == index and name not in outputs]
        known.update(passed_on)
        yield part, Stage(inputs, spent), passed_on


def _reads(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input[:]  # A list is far quicker to go through.
        for attribute in node.attribute if node.domain or node.op_type in NESTING else ():
            if attribute.HasField("g"):
                yield from _reads(attribute.g.node)
                yield from (value.name for value in attribute.g.output)
