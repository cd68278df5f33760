"""A TFLite file as plain records. Weights stay in the file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array

# A complex tensor is carried as floats, with a last axis of 2 for the real and imaginary parts.
_CARRIED_AS = {
    "FLOAT32": ir.DataType.FLOAT,
    "FLOAT64": ir.DataType.DOUBLE,
    "COMPLEX64": ir.DataType.FLOAT,
    "COMPLEX128": ir.DataType.DOUBLE,
    "FLOAT8_E4M3FN": ir.DataType.FLOAT8E4M3FN,
    "FLOAT8_E5M2": ir.DataType.FLOAT8E5M2,
}
_QUANTIZED_TYPES = frozenset({"INT2", "INT4", "UINT4", "INT8", "UINT8", "INT16", "UINT16"})

Dims = tuple[int | None, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """``real = scale * (stored - zero_point)``.

    Both arrays are scalars, or vectors along ``axis``. With a ``block_size`` they have the tensor's
    rank, and one entry for each block along ``axis``.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    block_size: int = 0


@dataclass(slots=True, eq=False)
class Tensor:
    name: str
    type: str
    """As the schema spells it, such as ``FLOAT32`` or ``RESOURCE``."""
    shape: tuple[int, ...]
    """As stored: 1 for a dynamic size, and perhaps stale where the file gives no ``dims``."""
    signature: Dims = ()
    """The sizes with None for each dynamic one. Empty unless some are, and in old files."""
    dims: Dims | None = None
    """The sizes that the file vouches for, None for a dynamic one; None if the rank is unknown."""
    quantization: Quantization | None = None
    data: ir.TensorProtocol | None = None
    """A constant's contents. Sparse ones read as dense."""
    is_variable: bool = False
    is_requantized: bool = False
    """Whether a QUANTIZE reads or writes it, so that its scale counts whatever its type."""

    @property
    def dtype(self) -> ir.DataType:
        """The ONNX type that carries it; UNDEFINED for a resource or a variant."""
        known = ir.DataType.__members__.get(self.type, ir.DataType.UNDEFINED)
        return _CARRIED_AS.get(self.type, known)

    @property
    def is_complex(self) -> bool:
        return self.type.startswith("COMPLEX")

    @property
    def is_quantized(self) -> bool:
        """Whether it is an integer with a scale. A bias of 32 or 64 bits does not count."""
        has_scale = self.quantization is not None
        return has_scale and (self.type in _QUANTIZED_TYPES or self.is_requantized)

    def has_scale_of(self, other: Tensor) -> bool:
        """Say whether equal stored values stand for equal numbers in both."""
        ours, theirs = self.quantization, other.quantization
        if ours is None or theirs is None:
            return True
        same_scale = np.array_equal(ours.scale, theirs.scale)
        return same_scale and np.array_equal(ours.zero_point, theirs.zero_point)

    def carried(self, dims: Dims) -> Dims:
        """Turn TFLite's sizes into those of the ONNX value."""
        return (*dims, 2) if self.is_complex else dims


@dataclass(slots=True, eq=False)
class Operator:
    name: str
    """A builtin's name in the schema, or a custom operator's own."""
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    """Builtin options in snake case. Enumerations and strings are text, and vectors are lists."""
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: Sequence[Tensor] = ()

    @property
    def is_complex(self) -> bool:
        return any(tensor and tensor.is_complex for tensor in (*self.inputs, *self.outputs))

    @property
    def title(self) -> str:
        """How messages name it."""
        is_variant = self.is_complex and not self.is_custom
        return self.name.removeprefix("Flex") + " on complex numbers" * is_variant

    @property
    def subgraphs(self) -> list[int]:
        """The indices of the subgraphs that it calls."""
        return [
            index
            for key, index in self.options.items()
            if key.endswith("subgraph_index") or key == "subgraph"
        ]


@dataclass(slots=True, eq=False)
class Subgraph:
    name: str
    tensors: Sequence[Tensor]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


@dataclass(frozen=True)
class Model:
    path: Path
    description: str
    subgraphs: Sequence[Subgraph]
    signatures: Mapping[str, Signature]
    metadata: Mapping[str, bytes]
