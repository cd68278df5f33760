"""The ways to store a matrix in few bits."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array

BITS = {"int8": 8, "int4": 4}


class Layout(Enum):
    """What reads the codes."""

    DEQUANTIZE = auto()
    ARITHMETIC = auto()
    """Cast and Mul, for only the rows that are looked up, or once as the model loads.

    A product still reads through DequantizeLinear, which runtimes fuse with it.
    """
    VENDOR = auto()
    """ONNX Runtime's MatMulNBits and GatherBlockQuantized."""


@dataclass(frozen=True)
class Format:
    """Each row is cut into blocks, and a block's weights are steps of one scale."""

    bits: int
    block: int
    """0 for a whole row."""
    has_zero_point: bool
    scale_type: ir.DataType
    layout: Layout = Layout.DEQUANTIZE
    rounds_inputs: bool = False
    """Whether MatMulNBits may take its activations to 8 bits, which a CPU needs to be fast."""
    is_copied: bool = False
    """Whether each DequantizeLinear of shared codes reads a copy, made as the model loads."""

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def middle(self) -> int:
        """The code that stands for zero where there is no zero point."""
        return 1 << (self.bits - 1)

    def width(self, depth: int) -> int:
        return self.block or depth

    def size(self, rows: int, depth: int) -> int:
        """Return a matrix's bytes."""
        blocks = math.ceil(depth / self.width(depth))
        zeros = blocks if self.layout is Layout.ARITHMETIC else math.ceil(blocks * self.bits / 8)
        settings = blocks * self.scale_type.itemsize + zeros * self.has_zero_point
        return math.ceil(rows * (depth * self.bits / 8 + settings))


class Rounded(NamedTuple):
    """A matrix as ``(codes - zeros) * scales``, with a scale and a zero for each block of a row."""

    format: Format
    codes: Array
    scales: Array
    zeros: Array

    def rows(self, some: slice) -> Rounded:
        return Rounded(self.format, self.codes[some], self.scales[some], self.zeros[some])

    def real(self) -> Array:
        depth = self.codes.shape[1]
        scales, zeros = (spread(each, self.format, depth) for each in (self.scales, self.zeros))
        values: Array = np.subtract(self.codes, zeros, dtype=np.float32)
        values *= scales
        return values


def spread(by_block: Array, format: Format, depth: int) -> Array:
    """Return what broadcasts each block's number over its weights."""
    return np.repeat(by_block, format.block, 1)[:, :depth] if format.block else by_block


class RoundedTensor(ir.LazyTensor):
    """Reads as the float32 weight that the codes stand for, until a plan is applied."""

    def __init__(
        self, rounded: Rounded, shape: Sequence[int], is_turned: bool, scratch: Path
    ) -> None:
        """``is_turned`` if the matrix's rows are the weight's columns. The codes go to disk."""
        self.format, self.matrix_shape = rounded.format, rounded.codes.shape
        self.first_row = Rounded(rounded.format, *(part[:1].copy() for part in rounded[1:]))
        self.packed: dict[object, ir.TensorProtocol] = {}
        """Its parts as they are stored. Every trial gets the same ones, which are written once."""
        with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
            for part in rounded[1:]:
                np.save(file.file, part)
        self._path = Path(file.name)

        def real() -> ir.TensorProtocol:
            matrix = self.load().real()
            return ir.Tensor(np.ascontiguousarray(matrix.T if is_turned else matrix).reshape(shape))

        super().__init__(real, ir.DataType.FLOAT, ir.Shape(shape, frozen=True))

    def load(self) -> Rounded:
        with self._path.open("rb") as file:
            return Rounded(self.format, np.load(file), np.load(file), np.load(file))
