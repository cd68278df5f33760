"""The weights that can be stored in fewer bits, each as a matrix with a row for each output."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.graph.constants import attribute, constant_tensor
from onnxfit.graph.floats import FLOAT, FLOATS
from onnxfit.graph.kinds import INTEGER_PRODUCTS, MOVERS, VIEWS
from onnxfit.graph.masks import is_penalty
from onnxfit.graph.scopes import all_values
from onnxfit.graph.shapes import rank
from onnxfit.graph.tensors import Array
from onnxfit.passes.rewrite import kind, made_by
from onnxfit.passes.weights import dense

FEWEST_ELEMENTS, _SHORTEST_ROW = 1024, 16
"""Below these, the scales and the nodes take what the bits save."""
_NARROWEST_TABLE = 64


class Use(Enum):
    PRODUCT = auto()
    """MatMul or Gemm."""
    CONVOLUTION = auto()
    LOOKUP = auto()
    POSITIONS = auto()
    """An embedding table that is added whole, or a stretch of it."""


class Reader(NamedTuple):
    node: ir.Node
    slot: int
    use: Use
    is_turned: bool = False
    """Whether its outputs go with the weight's columns."""


@dataclass(frozen=True, eq=False)
class Weight:
    value: ir.Value
    tensor: ir.TensorProtocol
    readers: Sequence[Reader]

    @property
    def is_turned(self) -> bool:
        return self.readers[0].is_turned

    @property
    def uses(self) -> set[Use]:
        return {reader.use for reader in self.readers}

    @property
    def depth(self) -> int:
        shape = self.tensor.shape.numpy()
        if Use.CONVOLUTION in self.uses:
            return math.prod(shape[1:])
        return shape[0 if self.is_turned else -1]

    @property
    def rows(self) -> int:
        return self.tensor.size // self.depth

    def matrix(self) -> Array:
        values: Array = self.tensor.numpy()
        return values.T if self.is_turned else values.reshape(-1, self.depth)


def find_weights(model: ir.Model, kept: Collection[ir.Node] = ()) -> list[Weight]:
    """Return those whose readers all agree on their rows, and are not to be ``kept`` exact."""
    found = []
    for value in all_values(model.graph):
        tensor = dense(value)
        if tensor is None or tensor.dtype != FLOAT or tensor.size < FEWEST_ELEMENTS:
            continue
        readers = list(readers_of(value))
        known = [each for each in readers if each is not None and each.node not in kept]
        kinds = {(each.is_turned, each.use is Use.CONVOLUTION) for each in known}
        is_free = len(known) == len(readers) and not value.is_graph_output()
        if is_free and len(kinds) == 1 and len(tensor.shape) > 1:
            found.append(Weight(value, tensor, known))
    widths = {weight.depth for weight in found if Use.PRODUCT in weight.uses}
    return [w for w in found if w.depth >= _SHORTEST_ROW and _is_learnt(w, widths)]


def readers_of(value: ir.Value, is_transposed: bool = False) -> Iterator[Reader | None]:
    """Yield the readers of a constant, behind its casts too, and None for one of no known kind."""
    is_matrix = value.shape is not None and len(value.shape) == 2
    for node, index in value.uses():
        result = node.outputs[0]
        match kind(node), index:
            case "Cast", 0 if result.dtype in FLOATS and not result.is_graph_output():
                yield from readers_of(result, is_transposed)
            case "Transpose", 0 if is_matrix and not result.is_graph_output():
                swaps = tuple(attribute(node, "perm", (1, 0))) == (1, 0)
                yield from readers_of(result, is_transposed ^ swaps)
            case (("MatMul" | "Gemm"), 1) if is_matrix and not attribute(node, "transA"):
                yield Reader(
                    node, index, Use.PRODUCT, is_transposed == bool(attribute(node, "transB"))
                )
            case _ if is_transposed:
                yield None
            case "Conv", 1:
                yield Reader(node, index, Use.CONVOLUTION)
            case "Gather", 0 if is_matrix and attribute(node, "axis", 0) in (0, -2):
                yield None if rank(node.inputs[1]) is None else Reader(node, index, Use.LOOKUP)
            case ("Add", _) | ("Slice", 0):
                yield Reader(node, index, Use.POSITIONS)
            case _:
                yield None


def _is_learnt(weight: Weight, widths: Collection[int]) -> bool:
    """Masks, anchors and rotations are added and sliced too, but are not as wide as a layer."""
    if Use.POSITIONS in weight.uses:
        is_table = weight.depth in widths and min(weight.rows, weight.depth) > _NARROWEST_TABLE
        return is_table and not is_penalty(weight.value)
    return True


def stored_bits(model: ir.Model) -> int | None:
    """Return the fewest bits of a model's quantised weights, or None if it has none."""
    found = [
        bits
        for value in all_values(model.graph)
        if (tensor := constant_tensor(value)) is not None and tensor.size >= FEWEST_ELEMENTS // 2
        if tensor.dtype.bitwidth <= 8 and tensor.dtype != ir.DataType.BOOL
        if (bits := _bits_read(value, tensor.dtype.bitwidth))
    ]
    return min(found, default=None)


def _bits_read(value: ir.Value, bits: int) -> int | None:
    """Follow integers to what scales them. A mask of bytes is never scaled by a constant."""
    pending, seen = [value], {value}
    while pending:
        for node in (current := pending.pop()).consumers():
            if "bits" in node.attributes or node.op_type == "MatMulNBits":
                return int(attribute(node, "bits", 4))
            if node.op_type in INTEGER_PRODUCTS or "Dequantize" in node.op_type:
                return bits
            if node.op_type == "Mul" and any(_is_scale(v) for v in node.inputs if v is not current):
                return bits
            if node.op_type in MOVERS or node.op_type in ("Cast", "Sub", "If"):
                pending += (fresh := [v for v in node.outputs if v not in seen])
                seen.update(fresh)
    return None


def _is_scale(value: ir.Value | None) -> bool:
    while node := made_by(value, "Cast", "Gather", *VIEWS):
        value = node.inputs[0]
    tensor = constant_tensor(value)
    return tensor is not None and tensor.size > 1
