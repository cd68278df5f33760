"""Moving arrays between a source's input or output and its form under ``--layout`` and ``--io``."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass(frozen=True)
class IoChange:
    """How an input or output of the result differs from the source's."""

    transposed: bool = False
    quantization: tuple[float, int, ir.DataType] | None = None

    def to_source(self, array: Array) -> Array:
        if self.quantization:
            scale, zero_point, dtype = self.quantization
            steps = np.rint(array.astype(np.float32) / np.float32(scale)) + zero_point
            array = np.clip(steps, dtype.min, dtype.max).astype(dtype.numpy())
        return np.ascontiguousarray(array.transpose(TO_NHWC)) if self.transposed else array

    def from_source(self, array: Array) -> Array:
        if self.quantization:
            scale, zero_point, _ = self.quantization
            array = (array.astype(np.float32) - zero_point) * np.float32(scale)
        return np.ascontiguousarray(array.transpose(TO_NCHW)) if self.transposed else array
