"""Taking part of a tensor, and padding one."""

import numpy as np
import onnx_ir as ir

from onnxfit.graph.constants import constant
from onnxfit.graph.shapes import dims
from onnxfit.graph.shapes.sizes import elements
from onnxfit.importers.tflite.context import INT64, Context, Value
from onnxfit.importers.tflite.registry import builtin

# ONNX clamps a bound to the axis, so these mean "to the very end" in each direction.
_LAST, _FIRST = 2**63 - 1, -(2**63)


@builtin("SLICE", stored=True)
def slice_of(b: Context, x: Value, begin: Value, size: Value) -> Value:
    """A size of -1 takes all the rest."""
    starts, sizes = constant(begin), constant(size)
    if starts is None or sizes is None:
        begin, size = b.int64(begin), b.int64(size)
        y = b.Slice(x, begin, b.Where(b.Less(size, 0), _LAST, b.Add(begin, size)))
        cuts = zip(elements(begin) or (), elements(size) or (), dims(x) or (), strict=False)
        if known := [
            n if type(n) is int and n >= 0 else w if (s, n) == (0, -1) else None for s, n, w in cuts
        ]:
            y.shape = ir.Shape(known)  # ONNX infers no size at all.
        return y
    ends = np.where(sizes < 0, _LAST, starts.astype(np.int64) + sizes)
    axes = [
        axis
        for axis, whole in enumerate(b.dims(x))
        if starts[axis] or ends[axis] < (_LAST if whole is None else whole)
    ]
    return b.Slice(x, starts[axes].tolist(), ends[axes].tolist(), axes) if axes else x


@builtin("STRIDED_SLICE", stored=True)
def strided_slice(
    b: Context,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """Numpy's indexing. Each entry is an ellipsis, a new axis, an index or a range."""
    steps = b.static(strides, "strides")
    entries, axes, dropped, added = [], [], [], []
    axis = position = 0  # In the input, and in the result.
    for entry, step in enumerate(steps):
        bit = 1 << entry
        if ellipsis_mask & bit:
            new_axes = (new_axis_mask & ~ellipsis_mask & ((1 << len(steps)) - 1)).bit_count()
            skipped = b.rank(x) + new_axes - len(steps) + 1
            axis, position = axis + skipped, position + skipped
        elif new_axis_mask & bit:
            added.append(position)
            position += 1
        else:
            if shrink_axis_mask & bit:
                dropped.append(axis)
                steps[entry] = 1
            if shrink_axis_mask & bit or not begin_mask & end_mask & bit or step != 1:
                entries.append(entry)
                axes.append(axis)
            axis, position = axis + 1, position + (not shrink_axis_mask & bit)

    if entries:
        steps = [steps[entry] for entry in entries]
        starts = _bounds(b, begin, entries, begin_mask, [0 if n > 0 else _LAST for n in steps])
        ends = b.Add(b.int64(begin), b.int64(end)) if offset else end
        ends = _bounds(b, ends, entries, end_mask, [_LAST if n > 0 else _FIRST for n in steps])
        if dropped:
            ends = _after_index(b, starts, ends, [axis in dropped for axis in axes])
        x = b.Slice(x, starts, ends, axes, steps if set(steps) != {1} else None)
    x = b.Squeeze(x, dropped) if dropped else x
    return b.Unsqueeze(x, added) if added else x


@builtin("GATHER", stored=True)
def gather(b: Context, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    indices = b.widened(indices)
    if not batch_dims:
        return b.Gather(x, indices, axis=axis)
    axis, batch = axis % b.rank(x), batch_dims + b.rank(indices) * (batch_dims < 0)
    # GatherND reads the axis that follows the batch, so those between step aside and come back.
    between, picked = axis - batch, b.rank(indices) - batch
    x = b.transpose(x, _swapped(b.rank(x), batch, between, 1))
    y = b.GatherND(x, b.Unsqueeze(b.int64(indices), [-1]), batch_dims=batch)
    return b.transpose(y, _swapped(b.rank(x) - 1 + picked, batch, picked, between))


@builtin("GATHER_ND", stored=True)
def gather_nd(b: Context, x: Value, indices: Value) -> Value:
    return b.GatherND(x, b.int64(indices))


@builtin("PAD", "PADV2", stored=True)
def pad(b: Context, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    if fill is not None:
        fill = b.widened(b.reshape(fill, []))
    x, quantization = b.widened(x), b.output.quantization
    if fill is None and quantization is not None and quantization.zero_point.any():
        fill = b.const(quantization.zero_point, x.dtype)
    return b.Pad(x, _pads(b, paddings), fill)


@builtin("MIRROR_PAD", stored=True)
def mirror_pad(b: Context, x: Value, paddings: Value, *, mode: str = "REFLECT") -> Value:
    """SYMMETRIC repeats the edge before it reflects, which no mode of Pad does past one element."""
    amounts = constant(paddings)
    if mode == "REFLECT" or (amounts is not None and amounts.max() <= 1):
        kind = "reflect" if mode == "REFLECT" else "edge"
        return b.Pad(b.widened(x), _pads(b, paddings), mode=kind)

    def flipped(value: Value, axis: int) -> Value:
        return b.Slice(value, [-1], [_FIRST], [axis], [-1])

    count = b.rank(x)
    for axis in range(count):
        if amounts is None or amounts[axis].any():
            before, after = (_picked(b, _pads(b, paddings), [i]) for i in (axis, count + axis))
            head = b.Slice(x, [0], before, [axis])
            tail = b.Slice(flipped(x, axis), [0], after, [axis])
            x = b.Concat(flipped(head, axis), x, tail, axis=axis)
    return x


def _pads(b: Context, paddings: Value) -> Value:
    """TFLite lists a pair for each axis, and ONNX all the starts and then all the ends."""
    return b.vector(b.transpose(paddings, [1, 0]))


def _picked(b: Context, vector: Value, entries: list[int]) -> Value:
    if (array := constant(vector)) is not None:
        return b.const(array[entries], INT64)
    whole = b.dims(vector) == [len(entries)]
    return b.int64(vector if whole else b.Gather(vector, entries))


def _bounds(b: Context, vector: Value, entries: list[int], mask: int, masked: list[int]) -> Value:
    """Pick some entries of a vector, and replace those that a mask covers."""
    covered = np.array([mask >> entry & 1 for entry in entries], bool)
    if covered.all():
        return b.vector(masked)
    picked = _picked(b, vector, entries)
    if (array := constant(picked)) is not None:
        return b.const(np.where(covered, masked, array))
    return b.Where(covered, masked, picked) if covered.any() else picked


def _after_index(b: Context, starts: Value, ends: Value, is_index: list[bool]) -> Value:
    """End each single index one element after it. After -1 comes the end, and not 0."""
    first, last = constant(starts), constant(ends)
    if first is not None and last is not None:
        return b.const(np.where(is_index, np.where(first == -1, _LAST, first + 1), last))
    following = b.Where(b.Equal(starts, -1), _LAST, b.Add(starts, 1))
    return following if all(is_index) else b.Where(np.array(is_index), following, ends)


def _swapped(count: int, start: int, first: int, second: int) -> list[int]:
    """Return the permutation that swaps two neighbouring runs of axes."""
    axes, middle = list(range(count)), start + first
    end = middle + second
    return axes[:start] + axes[middle:end] + axes[start:middle] + axes[end:]
