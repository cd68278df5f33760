"""What each weight is multiplied by, measured a few layers at a time."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir

from onnxfit.graph.clone import clone, with_graph
from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import read_values
from onnxfit.graph.tensors import Array
from onnxfit.passes.rewrite import first
from onnxfit.precision.sensitivity.backward import follow_branches
from onnxfit.precision.weights.find import Reader, Use, Weight
from onnxfit.precision.weights.rounding import STRETCH, Moments
from onnxfit.runtimes.session import Feed
from onnxfit.verify.answers import as_type
from onnxfit.verify.harness import Harness

_STAGE_MOMENTS, _STAGE_READERS = 8 << 20, 16
"""How many numbers and layers one stage may hold, if it has more than one."""
_MOST_PATCHES = 2048
"""Of one feed. Neighbouring ones say much the same."""


Tapped = Mapping[ir.Node, tuple[Weight, Reader]]


class _Stage(NamedTuple):
    nodes: Sequence[ir.Node]
    readers: Sequence[ir.Node]
    """Those whose inputs exist once the nodes have run."""


def stream_moments(
    harness: Harness, weights: Sequence[Weight], feeds: Sequence[Feed]
) -> Iterator[dict[Weight, dict[str, Moments]]]:
    """Run a few layers at a time on all the feeds. Yield the weights whose readers have all run."""
    subject = harness.on_cpu(harness.baseline, "the calibration")
    model = harness.copy_of(subject)
    feeds = follow_branches(harness, subject, model, feeds)
    readers = {r.node.name: (w, r) for w in weights for r in w.readers if _has_inputs(r)}
    tapped = {node: readers[node.name] for node in model.graph if node.name in readers}
    stages = _stages(model.graph, tapped)
    last_read = {
        value.name: at
        for at, stage in enumerate(stages)
        for value in (*_reads(stage.nodes), *map(first, stage.readers))
    }
    last_reader = {weight: node for node, (weight, _) in tapped.items()}
    types = {each.name: each.dtype for each in model.graph.inputs}
    frontiers = [{k: as_type(v, types[k]) for k, v in f.items() if k in types} for f in feeds]
    pending: dict[Weight, dict[str, Moments]] = {}
    for at, stage in enumerate(stages):
        taps = set(map(first, stage.readers))
        made = [value for node in stage.nodes for value in node.outputs]
        kept = {name_of(value) for value in made if last_read.get(value.name, 0) > at}
        wanted = [value for value in made if value in taps or value.name in kept]
        found = _measure(stage, tapped, _run(harness, model, stage.nodes, wanted, kept, frontiers))
        for node, moments in found.items():
            pending.setdefault(tapped[node][0], {})[name_of(node)] = moments
        frontiers = [{k: v for k, v in f.items() if last_read.get(k, 0) > at} for f in frontiers]
        yield {w: pending.pop(w) for w in list(pending) if last_reader[w] in found}


def _measure(stage: _Stage, tapped: Tapped, runs: Iterator[Feed]) -> dict[ir.Node, Moments]:
    """Products that read the same rows share their moments."""
    firsts: dict[object, ir.Node] = {}
    leaders = {
        n: firsts.setdefault(n if n.op_type == "Conv" else first(n), n) for n in stage.readers
    }
    found = {node: Moments(tapped[node][0].depth) for node in firsts.values()}
    for values in runs:
        for node, moments in found.items():
            x = first(node)
            data = x.const_value.numpy() if x.const_value else values[name_of(x)]
            moments.add(_as_rows(data, node, tapped[node][0]))
    return {node: found[leader] for node, leader in leaders.items()}


def _has_inputs(reader: Reader) -> bool:
    return reader.use in (Use.PRODUCT, Use.CONVOLUTION)


def _stages(graph: ir.Graph, tapped: Tapped) -> list[_Stage]:
    """Cut what the readers' inputs depend on into stretches, each ending before its last reader."""
    needed = set(map(first, tapped))
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(read_values(node))
    nodes, groups = list(graph), list(_groups(tapped))
    places = {node: place for place, node in enumerate(nodes)}
    spans = itertools.pairwise([0, *(places[group[-1]] for group in groups)])
    return [
        _Stage([node for node in nodes[start:end] if not needed.isdisjoint(node.outputs)], group)
        for (start, end), group in zip(spans, groups, strict=True)
    ]


def _groups(tapped: Tapped) -> Iterator[list[ir.Node]]:
    group: list[ir.Node] = []
    held = 0
    for node, (weight, _) in tapped.items():
        if not group or node.inputs[0] is not group[-1].inputs[0]:
            size = weight.depth * min(weight.depth, STRETCH)
            if group and (held + size > _STAGE_MOMENTS or len(group) >= _STAGE_READERS):
                yield group
                group, held = [], 0
            held += size
        group.append(node)
    yield from [group] if group else ()


def _reads(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in read_values(node)))


def _run(
    harness: Harness,
    model: ir.Model,
    nodes: Sequence[ir.Node],
    wanted: Sequence[ir.Value],
    kept: Collection[str],
    frontiers: Sequence[Feed],
) -> Iterator[Feed]:
    """Yield each feed's values, with those that some nodes make. The ``kept`` ones join them."""
    if not wanted:
        yield from frontiers
        return
    inside = set(nodes)
    outer = [value for value in _reads(nodes) if value.producer() not in inside]
    view = ir.GraphView(
        [value for value in outer if constant_tensor(value) is None],
        wanted,
        nodes=nodes,
        initializers=[value for value in outer if value.const_value is not None],
        opset_imports=model.opset_imports,
        name="stage",
    )
    part = clone(with_graph(model, cast(ir.Graph, view)))
    for value in (*part.graph.inputs, *part.graph.outputs):
        value.shape = None  # An exporter's may be stale, and would now be enforced.
    subject = harness.on_cpu(part, "the calibration")
    with replace(harness, fix_draws=None).open(subject, part) as player:
        for values in frontiers:
            made = next(player.play([values]))
            yield values | made
            values.update((name, made[name]) for name in kept)


def _as_rows(data: Array, node: ir.Node, weight: Weight) -> Array:
    """Return what a row of the weight is multiplied by: for a convolution, some of its patches."""
    if node.op_type != "Conv":
        return data.reshape(-1, weight.depth)
    _, channels, *kernel = weight.tensor.shape.numpy()
    gaps = attribute(node, "dilations", [1] * len(kernel))
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
    margins = [(span // 2, (span - 1) // 2) for span in spans]
    padded = np.pad(data.reshape(-1, channels, *data.shape[2:]), [(0, 0), (0, 0), *margins])
    axes = tuple(range(2, padded.ndim))
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
    taps = tuple(slice(None, None, gap) for gap in [*[1] * padded.ndim, *gaps])
    patches = np.moveaxis(windows[taps], 1, padded.ndim - 1)
    places = patches.shape[: padded.ndim - 1]
    count = math.prod(places)
    chosen = np.random.default_rng(0).choice(count, min(count, _MOST_PATCHES), replace=False)
    rows: Array = patches[np.unravel_index(chosen, places)].reshape(-1, weight.depth)
    return rows
