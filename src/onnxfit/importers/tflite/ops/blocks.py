"""Trading blocks of pixels for channels, or for entries of the batch."""

import math

import onnx_ir as ir

from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.ops.slicing import pad
from onnxfit.importers.tflite.registry import builtin

_NATIVE_TYPES = (FLOAT, ir.DataType.INT8, ir.DataType.UINT8)
"""Those that runtimes have DepthToSpace and SpaceToDepth for."""


@builtin("DEPTH_TO_SPACE", stored=True)
def depth_to_space(b: Context, x: Value, *, block_size: int) -> Value:
    if x.dtype in _NATIVE_TYPES:
        return b.channels_last(b.DepthToSpace(b.channels_first(x), blocksize=block_size))
    batch, height, width, _ = _sizes(b, x)
    blocks = b.Reshape(x, b.vector(batch, height, width, block_size, block_size, -1))
    larger = [_times(b, size, block_size) for size in (height, width)]
    return b.Reshape(b.transpose(blocks, [0, 1, 3, 2, 4, 5]), b.vector(batch, *larger, -1))


@builtin("SPACE_TO_DEPTH", stored=True)
def space_to_depth(b: Context, x: Value, *, block_size: int) -> Value:
    if x.dtype in _NATIVE_TYPES:
        return b.channels_last(b.SpaceToDepth(b.channels_first(x), blocksize=block_size))
    batch, height, width, _ = _sizes(b, x)
    rows, columns = (_over(b, size, block_size) for size in (height, width))
    blocks = b.Reshape(x, b.vector(batch, rows, block_size, columns, block_size, -1))
    return b.Reshape(b.transpose(blocks, [0, 1, 3, 2, 4, 5]), b.vector(batch, rows, columns, -1))


@builtin("SPACE_TO_BATCH_ND", stored=True)
def space_to_batch(b: Context, x: Value, block_shape: Value, paddings: Value) -> Value:
    """The input is [batch, the block's axes..., other axes...]."""
    block = b.static(block_shape, "a block shape")
    x = pad(b, x, _with_unpadded_ends(b, paddings, b.rank(x) - len(block) - 1))
    _, *spatial = _sizes(b, x)
    counts = [_over(b, size, step) for size, step in zip(spatial, block, strict=False)]
    pairs = [size for pair in zip(counts, block, strict=True) for size in pair]
    last, others = len(pairs) + 1, spatial[len(block) :]
    blocks = b.Reshape(x, b.vector(-1, *pairs, *others))
    perm = [*range(2, last, 2), 0, *range(1, last, 2), *range(last, last + len(others))]
    return b.Reshape(b.transpose(blocks, perm), b.vector(-1, *counts, *others))


@builtin("BATCH_TO_SPACE_ND", stored=True)
def batch_to_space(b: Context, x: Value, block_shape: Value, crops: Value) -> Value:
    block = b.static(block_shape, "a block shape")
    batch, *spatial = _sizes(b, x)
    batch, count = _over(b, batch, math.prod(block)), len(block)
    blocks = b.Reshape(x, b.vector(block, batch, *spatial))
    pairs = [axis for index in range(count) for axis in (count + 1 + index, index)]
    larger = [_times(b, size, step) for size, step in zip(spatial, block, strict=False)]
    moved = b.transpose(blocks, [count, *pairs, *range(2 * count + 1, count + b.rank(x))])
    y = b.Reshape(moved, b.vector(batch, *larger, *spatial[count:]))
    axes = list(range(1, count + 1))
    if (amounts := b.array(crops)) is None:
        starts, cut = (b.int64(b.Gather(crops, side, axis=1)) for side in (0, 1))
        return b.Slice(y, starts, b.Sub(b.vector(*larger), cut), axes)
    ends = [-cut or 2**63 - 1 for cut in amounts[:, 1].tolist()]
    return b.Slice(y, amounts[:, 0].tolist(), ends, axes) if amounts.any() else y


def _with_unpadded_ends(b: Context, paddings: Value, trailing: int) -> Value:
    if (amounts := b.array(paddings)) is None:
        return b.Pad(paddings, [1, 0, trailing, 0])
    return b.const([[0, 0], *amounts.tolist(), *[[0, 0]] * trailing])


def _sizes(b: Context, x: Value) -> list[int | Value]:
    return [b.sizes(x, axis, axis + 1) if n is None else n for axis, n in enumerate(b.dims(x))]


def _times(b: Context, size: int | Value, factor: int) -> int | Value:
    return size * factor if isinstance(size, int) else b.Mul(size, factor)


def _over(b: Context, size: int | Value, divisor: int) -> int | Value:
    return size // divisor if isinstance(size, int) else b.Div(size, divisor)
