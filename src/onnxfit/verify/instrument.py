"""Reading values as a model runs: whole, or a few numbers off each, inside bodies too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import following
from onnxfit.graph.names import fresh_name, name_of
from onnxfit.graph.scopes import subgraphs

_BUNDLE = 256


def expose(model: ir.Model, value: ir.Value, name: str) -> ir.Value:
    """Make a value of the main graph an extra output, under a name."""
    copy = Builder(model, infer=False).Identity(value)
    copy.name, copy.type = name, value.type
    model.graph.outputs.append(copy)
    return copy


@dataclass(frozen=True)
class Channel:
    """One kind of reading: ``width`` numbers for each value, merged over a loop's trips."""

    merge: str
    neutral: float
    """What a value reads as if it was never computed."""
    width: int = 1
    dtype: ir.DataType = ir.DataType.FLOAT

    def blank(self, count: int) -> np.ndarray:
        return np.full(count * self.width, self.neutral, self.dtype.numpy())


Choose = Callable[[ir.Graph], Sequence[ir.Value]]
Read = Callable[[Builder, ir.Value], Sequence[ir.Value]]
"""Builds one vector for each channel from a value."""


@dataclass(frozen=True)
class Taps:
    """Row ``i`` of each added output belongs to the value ``names[i]``."""

    names: Sequence[str]
    outputs: Sequence[str]


def add_taps(model: ir.Model, channels: Sequence[Channel], choose: Choose, read: Read) -> Taps:
    """Give a model one more output for each channel. Each value is read as soon as it is made."""
    names, vectors = _Tapper(model, channels, choose, read).tap(model.graph)
    model.graph.outputs.extend(vectors)
    return Taps(names, [name_of(vector) for vector in vectors])


@dataclass(frozen=True)
class _Tapper:
    model: ir.Model
    channels: Sequence[Channel]
    choose: Choose
    read: Read

    def tap(self, graph: ir.Graph) -> tuple[list[str], list[ir.Value]]:
        nodes, values = list(graph), self.choose(graph)
        names = [name_of(value) for value in values]
        rows = [self.read(following(self.model, value, infer=False), value) for value in values]
        rows = self._bundled(values, rows)
        for node in nodes:
            if node.op_type == "If":
                inner, vectors = self._branches(node)
            elif node.op_type == "Loop" or (node.op_type == "Scan" and self._opset > 8):
                inner, vectors = self._loop(node)
            else:
                continue
            names += inner
            rows.append(vectors)
        return names, self._joined(graph, rows)

    def _bundled(
        self, values: Sequence[ir.Value], rows: list[Sequence[ir.Value]]
    ) -> list[Sequence[ir.Value]]:
        """Join readings as the graph goes, so that few are alive at any point of a long one."""
        bundles: list[Sequence[ir.Value]] = []
        for start in range(0, len(rows), _BUNDLE):
            some = rows[start : start + _BUNDLE]
            makers = [value.producer() for value in values[start : start + _BUNDLE]]
            # Only then is the last value's reading sure to come after all the others.
            if len(some) == _BUNDLE and makers[-1] not in (None, makers[-2]):
                b = following(self.model, some[-1][-1], infer=False)
                some = [[b.Concat(*column, axis=0) for column in zip(*some, strict=True)]]
            bundles += some
        return bundles

    @property
    def _opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def _branches(self, node: ir.Node) -> tuple[list[str], list[ir.Value]]:
        tapped = [(body, *self.tap(body)) for body in subgraphs(node)]
        for body, _, own in tapped:
            rows = [
                own if other is body else self._blank(body, names) for other, names, _ in tapped
            ]
            body.outputs.extend(self._joined(body, rows))
        return [name for _, names, _ in tapped for name in names], self._more_outputs(node)

    def _loop(self, node: ir.Node) -> tuple[list[str], list[ir.Value]]:
        (body,) = subgraphs(node)
        names, vectors = self.tap(body)
        body.outputs.extend(vectors)
        for key in ("scan_output_axes", "scan_output_directions"):
            if given := attribute(node, key):
                node.attributes[key] = ir.AttrInt64s(key, [*given, *[0] * len(vectors)])
        b, merged = Builder(self.model, after=node, infer=False), []
        for channel, trips in zip(self.channels, self._more_outputs(node), strict=True):
            blank = channel.blank(len(names))  # Also serves a loop of no trips.
            rows = b.Reshape(
                b.Concat(b.Reshape(trips, [-1]), blank, axis=0), [-1, max(blank.size, 1)]
            )
            merged.append(
                b.op(channel.merge, rows, axes=[0], keepdims=0) if names else b.const(blank)
            )
        return names, merged

    def _more_outputs(self, node: ir.Node) -> list[ir.Value]:
        count = len(node.outputs)
        node.resize_outputs(count + len(self.channels))
        for value in node.outputs[count:]:
            value.name = fresh_name(self.model, "tap")
        return list(node.outputs[count:])

    def _blank(self, graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
        b = Builder(self.model, graph)
        return [b.const(channel.blank(len(names))) for channel in self.channels]

    def _joined(self, graph: ir.Graph, rows: Sequence[Sequence[ir.Value]]) -> list[ir.Value]:
        b, vectors = Builder(self.model, graph, prefix="taps", infer=False), []
        columns = zip(*(rows or [self._blank(graph, [])]), strict=True)
        for channel, column in zip(self.channels, columns, strict=True):
            vectors.append(b.Concat(*column, axis=0))
            vectors[-1].type = ir.TensorType(channel.dtype)
        return vectors
