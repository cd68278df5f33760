"""What each weight is multiplied by, measured a few layers at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import onnx_ir as ir

from onnxfit.graph.clone import clone, with_graph
from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import read_values
from onnxfit.graph.tensors import Array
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


def stream_moments(
    harness: Harness, weights: Sequence[Weight], feeds: Sequence[Feed]
) -> Iterator[dict[Weight, dict[str, Moments]]]:
    """Run a few layers at a time on all the feeds. Yield the weights whose readers have all run."""
    subject = harness.on_cpu(harness.baseline, "the calibration")
    model = harness.copy_of(subject)
    feeds = follow_branches(harness, subject, model, feeds)
    readers = {r.node.name: (w, r) for w in weights for r in w.readers if _has_inputs(r)}
    tapped = {node: readers[node.name] for node in model.graph if node.name in readers}
    model.graph.outputs.clear()
    model.graph.outputs.extend(dict.fromkeys(filter(None, (node.inputs[0] for node in tapped))))
    order = {node: place for place, node in enumerate(model.graph)}
    stages = list(_stages(tapped))
    needed = clone(model)
    remove_unused(needed)
    nodes = {node.name: node for node in needed.graph}
    stretches = [
        [nodes[node.name] for node in itertools.islice(order, start, end) if node.name in nodes]
        for start, end in itertools.pairwise([0, *(order[stage[-1]] for stage in stages)])
    ]
    last_read = {
        name_of(value): at
        for at, (stretch, stage) in enumerate(zip(stretches, stages, strict=True))
        for value in (*_reads(stretch), *(node.inputs[0] for node in stage))
        if value is not None
    }
    last_reader = {weight: node for node, (weight, _) in tapped.items()}
    types = {name_of(each): each.dtype for each in model.graph.inputs}
    given = {name_of(v): v.const_value for v in needed.graph.initializers.values() if v.const_value}
    frontiers = [{k: as_type(v, types[k]) for k, v in f.items() if k in types} for f in feeds]
    pending: dict[Weight, dict[str, Moments]] = {}
    for at, (stretch, stage) in enumerate(zip(stretches, stages, strict=True)):
        taps = {name_of(value) for node in stage if (value := node.inputs[0])}
        wanted = [
            value
            for node in stretch
            for value in node.outputs
            if value.name in taps or last_read.get(name_of(value), 0) > at
        ]
        moments: dict[object, tuple[ir.Node, Moments]] = {}
        for node in stage:  # Layers that read the same rows share their moments.
            weight, reader = tapped[node]
            key = node if reader.use is Use.CONVOLUTION else node.inputs[0]
            if key not in moments:
                moments[key] = node, Moments(weight.depth)
            pending.setdefault(weight, {})[name_of(node)] = moments[key][1]
        for values in _run(harness, needed, stretch, wanted, frontiers):
            for node, found in moments.values():
                name = name_of(node.inputs[0] or node)
                data = values[name] if name in values else given[name].numpy()
                found.add(_as_rows(data, node, tapped[node][0]))
            for name in [name for name in values if last_read.get(name, 0) <= at]:
                del values[name]
        yield {w: pending.pop(w) for w in list(pending) if last_reader[w] in stage}


def _has_inputs(reader: Reader) -> bool:
    return reader.use in (Use.PRODUCT, Use.CONVOLUTION)


def _stages(tapped: Mapping[ir.Node, tuple[Weight, Reader]]) -> Iterator[list[ir.Node]]:
    stage: list[ir.Node] = []
    held = 0
    for node, (weight, _) in tapped.items():
        if not stage or node.inputs[0] is not stage[-1].inputs[0]:
            size = weight.depth * min(weight.depth, STRETCH)
            if stage and (held + size > _STAGE_MOMENTS or len(stage) >= _STAGE_READERS):
                yield stage
                stage, held = [], 0
            held += size
        stage.append(node)
    yield from [stage] if stage else ()


def _reads(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    return list(dict.fromkeys(value for node in nodes for value in read_values(node)))


def _run(
    harness: Harness,
    model: ir.Model,
    nodes: Sequence[ir.Node],
    wanted: Sequence[ir.Value],
    frontiers: Sequence[Feed],
) -> Iterator[Feed]:
    """Yield each feed's values, with those that a stretch of nodes adds to them."""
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
    with replace(harness, is_random=False).open(subject, part) as player:
        for values in frontiers:
            values |= next(player.play([values]))
            yield values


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
