"""Making one constant from others without reading large ones, or storing one twice."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.tensors import INLINE_BYTES, Array, SparseTensor, derived
from onnxfit.passes.rewrite import is_private, made_by

_MAX_STEPS = 32  # A lazy tensor repeats all of its steps on each use, and nests a call for each.


def dense(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a constant that others may be derived from. Sparse ones have to stay as they are."""
    tensor = constant_tensor(value)
    if tensor is None or isinstance(tensor, SparseTensor) or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor if _steps([tensor]) < _MAX_STEPS else None


def replaceable(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a constant if a changed copy for its reader would not grow the file much."""
    tensor = dense(value)
    if value is None or tensor is None:
        return None
    return tensor if tensor.nbytes <= INLINE_BYTES or is_private(value) else None


def expander(value: ir.Value | None) -> ir.Node | None:
    """Return the Cast or DequantizeLinear that makes a value from a replaceable constant."""
    node = made_by(value, "Cast", "DequantizeLinear")
    stored = replaceable(node.inputs[0]) if node and node.inputs else None
    if value is None or stored is None:
        return None
    return node if stored.nbytes <= INLINE_BYTES or is_private(value) else None


def derive(
    compute: Callable[[], Array],
    dtype: ir.DataType,
    shape: Sequence[int],
    sources: Sequence[ir.TensorProtocol | None],
) -> ir.TensorProtocol:
    """As ``derived``, keeping count of the steps behind a lazy result."""
    tensor = derived(compute, dtype, shape)
    if isinstance(tensor, ir.LazyTensor):
        tensor.meta["steps"] = 1 + _steps(sources)
    return tensor


def _steps(tensors: Sequence[ir.TensorProtocol | None]) -> int:
    return sum(each.meta.get("steps", 0) for each in tensors if isinstance(each, ir.LazyTensor))
