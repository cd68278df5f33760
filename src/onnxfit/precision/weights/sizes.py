"""What a file holds besides its quantised weights, before its types are planned."""

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.files.skeleton import serialize
from onnxfit.graph.floats import FLOAT
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_values
from onnxfit.graph.tensors import INLINE_BYTES
from onnxfit.precision.weights.find import Weight

_NAMES_PER_READER, _BYTES_PER_READER = 12, 200
_CASTS = 0.4
"""Of the graph's own bytes."""


class Rest(NamedTuple):
    least: int
    likely: int
    """On the high side, since a result that comes out too large has to be planned again."""


def other_bytes(model: ir.Model, weights: Collection[Weight], narrow: ir.DataType | None) -> Rest:
    own = {weight.value for weight in weights}
    tensors = (v.const_value for v in all_values(model.graph) if v not in own)
    others = sum(
        tensor.nbytes // (2 if narrow and tensor.dtype == FLOAT else 1)
        for tensor in tensors
        if tensor is not None and tensor.dtype != ir.DataType.STRING
        if tensor.nbytes > INLINE_BYTES
    )
    graph = serialize(model, lambda _: ("", 0)).ByteSize() * (1 + _CASTS * bool(narrow))
    readers = sum(
        _BYTES_PER_READER + _NAMES_PER_READER * len(name_of(reader.node))
        for weight in weights
        for reader in weight.readers
    )
    return Rest(others, others + int(graph) + readers)
