"""Which sizes pass through a model's strides, kernels and position tables."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor, operand, scalar
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import dims

_LARGEST_STRIDE = 1 << 14
_SHORTEST_TABLE = 64  # Smaller ones are token types or buckets of relative distance.
_CONVOLUTIONS = frozenset(["Conv", "ConvInteger", "QLinearConv", "FusedConv", "DeformConv"])
_WINDOWED = _CONVOLUTIONS | {"MaxPool", "AveragePool", "LpPool"}
_FORGET_SIZE = frozenset(["Shape", "Size", "GlobalAveragePool", "GlobalMaxPool"])
_ENLARGE = frozenset(["Resize", "Upsample", "ConvTranspose", "DepthToSpace"])


@dataclass(frozen=True)
class Stride:
    """Along one axis: how far the input has been thinned out, and the least that gives a result."""

    step: int = 1
    least: int = 1

    def round(self, size: int) -> int:
        """Return the nearest size that divides evenly and is long enough."""
        return self.step * max(round(size / self.step), math.ceil(self.least / self.step), 1)


Grid = tuple[Stride, ...]


@dataclass(frozen=True)
class Geometry:
    line: Stride = Stride()
    height: Stride = Stride()
    width: Stride = Stride()
    exact: int | None = None
    """The one size that fits a table of positions that is added whole."""


def read_geometry(model: ir.Model, inputs: Iterable[ir.Value]) -> Geometry:
    """Follow the sizes of some inputs through the graph, in one pass."""
    grids: dict[ir.Value | None, Grid] = dict.fromkeys(inputs, ())
    if not grids:
        return Geometry()
    coarsest: dict[int, Grid] = {}
    exact = None
    for node in all_nodes(model.graph):
        reaching = [grids[value] for value in node.inputs if value in grids]
        if not reaching or node.op_type in _FORGET_SIZE:
            continue
        grid = reaching[0] if len(reaching) == 1 else max(reaching, key=_coarseness)
        if node.op_type in _ENLARGE:
            grid = ()  # What follows is no coarser than what came before, or than a skip.
        elif window := _window(node):
            grid = _slide(grid, window)
            coarsest[len(grid)] = _join(coarsest.get(len(grid), grid), grid)
        elif node.op_type == "Add" and grid and exact is None:
            exact = _table_size(node, grid)
        grids.update(dict.fromkeys(node.outputs, grid))
    plane = coarsest.get(2) or coarsest.get(3) or (Stride(), Stride())
    (line,) = coarsest.get(1) or _join(plane[-2:-1], plane[-1:])
    return Geometry(line, plane[-2], plane[-1], exact)


def _coarseness(grid: Grid) -> int:
    return sum(stride.step + stride.least for stride in grid)


def _join(first: Grid, second: Grid) -> Grid:
    pairs = zip(first, second, strict=True)
    return tuple(Stride(max(a.step, b.step), max(a.least, b.least)) for a, b in pairs)


def _window(node: ir.Node) -> Sequence[tuple[int, int]]:
    """Return for each spatial axis a node's stride, and how much of the axis its kernel uses up."""
    if node.op_type == "SpaceToDepth":
        return [(attribute(node, "blocksize", 1), 0)] * 2
    if node.op_type == "STFT":
        frame = scalar(operand(node, 3)) or (dims(operand(node, 2)) or [1])[0] or 1
        return [(int(scalar(node.inputs[1]) or 1), int(frame) - 1)]
    if node.op_type not in _WINDOWED:
        return ()
    weight = operand(node, 3 if node.op_type == "QLinearConv" else 1)
    kernel = attribute(node, "kernel_shape") or (dims(weight) or [])[2:]
    ones = [1] * len(kernel)
    pads = attribute(node, "pads") or [0] * 2 * len(kernel)
    unpadded = not attribute(node, "auto_pad", "").startswith("SAME")
    steps, gaps = attribute(node, "strides") or ones, attribute(node, "dilations") or ones
    return [
        (step, unpadded * (((size or 1) - 1) * gap - before - after))
        for size, step, gap, before, after in zip(
            kernel, steps, gaps, pads, pads[len(kernel) :], strict=False
        )
    ]


def _slide(grid: Grid, window: Sequence[tuple[int, int]]) -> Grid:
    if len(grid) != len(window):
        grid = (Stride(),) * len(window)
    return tuple(
        Stride(
            min(stride.step * max(step, 1), _LARGEST_STRIDE),
            min(stride.least + used * stride.step, _LARGEST_STRIDE),
        )
        for stride, (step, used) in zip(grid, window, strict=True)
    )


def _table_size(node: ir.Node, grid: Grid) -> int | None:
    for tensor in filter(None, map(constant_tensor, node.inputs)):
        sizes = [size for size in tensor.shape.numpy() if size > 1]
        if len(sizes) == 2:  # Positions by features, with perhaps a class token among them.
            return (sizes[0] if len(grid) == 1 else math.isqrt(sizes[0])) * grid[-1].step
    return None


def longest_sequence(model: ir.Model) -> int | None:
    """Return the length of the shortest table that is read by position, if there is one."""
    lengths = []
    for node in all_nodes(model.graph):
        if node.op_type in ("Gather", "Slice"):
            table = constant_tensor(node.inputs[0])
            computed = any(value and value.const_value is None for value in node.inputs[1:])
            if table is not None and computed:
                lengths.append(next((size for size in table.shape.numpy() if size > 1), 1))
    # Some models keep the first two rows for padding.
    return min(
        (size - 2 * (size % 8 == 2) for size in lengths if size >= _SHORTEST_TABLE), default=None
    )
