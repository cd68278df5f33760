"""Resampling images as TensorFlow's kernels do, in the same float32 steps."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import FLOAT, INT64, Context, Value

_TABLE_STEPS = 1024
"""TensorFlow looks bicubic weights up in a table, with this many entries to a pixel."""

Taps = Callable[[int, Value, Value], tuple[Value, Value]]
"""From an axis and its old and new size to the pixels read and their weights, each [taps, new]."""


def _size(b: Context, value: Value, index: int) -> Value:
    return b.cast(b.Gather(value, np.int64(index)), FLOAT)


def _count(b: Context, end: Value) -> Value:
    return b.Range(np.float32(0), end, np.float32(1))


def _resample(b: Context, image: Value, size: Value, taps: Taps) -> Value:
    x = b.cast(image, FLOAT)
    for axis in (1, 2):
        old = _size(b, b.sizes(image, axis, axis + 1), 0)
        pixels, weights = taps(axis, old, _size(b, size, axis - 1))
        indices = b.cast(b.Clip(pixels, 0, b.Sub(old, 1)), INT64)
        weights = b.Unsqueeze(weights, axes=list(range(2, 5 - axis)))
        x = b.ReduceSum(b.Mul(b.Gather(x, indices, axis=axis), weights), axes=[axis], keepdims=0)
    return x


def _step(b: Context, old: Value, new: Value, align_corners: bool) -> Value:
    """Return the distance between two output pixels, in input pixels."""
    if not align_corners:
        return b.Div(old, new)
    corner = b.cast(b.Greater(new, 1), FLOAT)
    return b.Div(b.Sub(old, corner), b.Sub(new, corner))


def _inside(b: Context, positions: Value, last: Value) -> Value:
    return b.And(b.GreaterOrEqual(positions, 0), b.LessOrEqual(positions, last))


def _polynomial(b: Context, x: Value, first: float, *rest: float) -> Value:
    result = b.Mul(x, first)
    for coefficient in rest[:-1]:
        result = b.Mul(b.Add(result, coefficient), x)
    return b.Add(result, rest[-1])


def _cubic(b: Context, distance: Value, a: float) -> Value:
    near = _polynomial(b, distance, a + 2, -(a + 3), 0, 1)
    far = _polynomial(b, distance, a, -5 * a, 8 * a, -4 * a)
    return b.Where(b.Less(distance, 1), near, far)


def _normalized(b: Context, weights: Value, counted: Value) -> Value:
    weights = b.Where(counted, weights, 0.0)
    total = b.ReduceSum(weights, axes=[0])
    return b.Div(weights, b.Where(b.Equal(total, 0), 1.0, total))


def _static_sizes(b: Context, image: Value, size: Value) -> list[tuple[int, int]]:
    """Return the old and new height and width, if all are known."""
    new, old = b.array(size), b.dims(image)[1:3]
    if new is None or None in old:
        return []
    return [(before, int(after)) for before, after in zip(old, new, strict=True) if before]


@flex("ResizeBicubic")
def resize_bicubic(
    b: Context,
    image: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    a = -0.5 if half_pixel_centers else -0.75

    def lands_on_table(old: int, new: int) -> bool:
        step = Fraction(old - 1, new - 1) if align_corners and new > 1 else Fraction(old, new)
        return (step * _TABLE_STEPS / (2 if half_pixel_centers else 1)).denominator == 1

    # Resize computes the weights that the table rounds, which is up to 1e-3 away between entries.
    sizes = _static_sizes(b, image, size)
    if sizes and all(lands_on_table(*pair) for pair in sizes):
        mode = "half_pixel" if half_pixel_centers else "asymmetric"
        resized = b.Resize(
            b.channels_first(b.cast(image, FLOAT)),
            sizes=[new for _, new in sizes],
            axes=[2, 3],
            mode="cubic",
            cubic_coeff_a=a,
            exclude_outside=half_pixel_centers,
            coordinate_transformation_mode="align_corners" if align_corners else mode,
        )
        return b.channels_last(resized)

    def taps(_axis: int, old: Value, new: Value) -> tuple[Value, Value]:
        step, steps = _step(b, old, new, align_corners), _count(b, new)
        if half_pixel_centers:
            centres = b.Sub(b.Mul(b.Add(steps, 0.5), step), 0.5)
        else:
            centres = b.Mul(steps, step)
        whole = b.Floor(centres)
        fraction = b.Div(b.Round(b.Mul(b.Sub(centres, whole), _TABLE_STEPS)), _TABLE_STEPS)
        offsets = np.array([[-1], [0], [1], [2]], np.float32)
        pixels, weights = b.Add(whole, offsets), _cubic(b, b.Abs(b.Sub(fraction, offsets)), a)
        if half_pixel_centers:
            weights = _normalized(b, weights, _inside(b, pixels, b.Sub(old, 1)))
        return pixels, weights

    return _resample(b, image, size, taps)


@flex("ResizeArea")
def resize_area(b: Context, image: Value, size: Value, *, align_corners: bool = False) -> Value:
    sizes = _static_sizes(b, image, size)
    if sizes and not align_corners and all(old % new == 0 for old, new in sizes):
        window = [old // new for old, new in sizes]
        x = b.channels_first(b.cast(image, FLOAT))
        return b.channels_last(b.AveragePool(x, kernel_shape=window, strides=window))

    def taps(_axis: int, old: Value, new: Value) -> tuple[Value, Value]:
        step, steps = _step(b, old, new, align_corners), _count(b, new)
        start, end = b.Mul(steps, step), b.Mul(b.Add(steps, 1), step)
        pixels = b.Add(b.Floor(start), b.Unsqueeze(_count(b, b.Add(step, 1)), axes=[1]))
        covered = b.Relu(b.Sub(b.Min(b.Add(pixels, 1), end), b.Max(pixels, start)))
        return pixels, b.Div(covered, step)

    return _resample(b, image, size, taps)


def _lanczos(b: Context, distance: Value, radius: float) -> Value:
    angle = b.Mul(distance, np.pi)
    waves = b.Mul(b.Mul(b.Sin(angle), radius), b.Sin(b.Div(angle, radius)))
    return b.Where(b.Greater(distance, 1e-3), b.Div(waves, b.Mul(angle, angle)), 1.0)


def _mitchell(b: Context, distance: Value, _radius: float) -> Value:
    near = _polynomial(b, distance, 7 / 6, -2, 0, 8 / 9)
    far = _polynomial(b, distance, -7 / 18, 2, -10 / 3, 16 / 9)
    return b.Where(b.Less(distance, 1), near, far)


_KERNELS: dict[str, tuple[float, Callable[[Context, Value, float], Value]]] = {
    "lanczos1": (1, _lanczos),
    "lanczos3": (3, _lanczos),
    "lanczos5": (5, _lanczos),
    "gaussian": (1.5, lambda b, distance, _: b.Exp(b.Mul(b.Mul(distance, distance), -2))),
    "triangle": (1, lambda b, distance, _: b.Sub(1, distance)),
    "keyscubic": (2, lambda b, distance, _: _cubic(b, distance, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


@flex("ScaleAndTranslate")
def scale_and_translate(
    b: Context,
    image: Value,
    size: Value,
    scale: Value,
    translation: Value,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Value:
    """What ``tf.image.resize`` calls for antialiasing and for its rarer methods."""
    if kernel_type not in _KERNELS:
        raise b.unsupported(f"with a {kernel_type} kernel")
    radius, kernel = _KERNELS[kernel_type]

    def taps(axis: int, old: Value, new: Value) -> tuple[Value, Value]:
        step = b.Reciprocal(_size(b, scale, axis - 1))
        shift = b.Mul(step, _size(b, translation, axis - 1))
        centres = b.Sub(b.Mul(b.Add(_count(b, new), 0.5), step), shift)
        stretch = b.Max(step, 1) if antialias else b.const(1.0)
        reach = b.Mul(stretch, radius)
        offsets = b.Unsqueeze(_count(b, b.Add(b.Mul(reach, 2), 1)), axes=[1])
        pixels = b.Add(b.Ceil(b.Sub(b.Sub(centres, reach), 0.5)), offsets)
        distance = b.Abs(b.Mul(b.Sub(b.Add(pixels, 0.5), centres), b.Reciprocal(stretch)))
        counted = b.And(_inside(b, pixels, b.Sub(old, 1)), _inside(b, centres, old))
        counted = b.And(counted, b.Less(distance, radius))
        return pixels, _normalized(b, kernel(b, distance, radius), counted)

    return _resample(b, image, size, taps)


@flex("CropAndResize")
def crop_and_resize(
    b: Context,
    image: Value,
    boxes: Value,
    box_indices: Value,
    size: Value,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    """RoiAlign treats the border otherwise, so this gathers each sample's neighbours."""
    shape = b.sizes(image)
    rows, columns = (
        b.Unsqueeze(_crop_positions(b, boxes, axis, shape, size), axes=[2 - axis])
        for axis in (0, 1)
    )
    last_row, last_column = (b.Sub(_size(b, shape, axis), 1) for axis in (1, 2))
    inside = b.And(_inside(b, rows, last_row), _inside(b, columns, last_column))
    rows, columns = b.Clip(rows, 0, last_row), b.Clip(columns, 0, last_column)
    height, width = (b.Gather(shape, np.int64(axis)) for axis in (1, 2))
    first_rows = b.Mul(b.Reshape(b.int64(box_indices), [-1, 1, 1]), height)
    pixels = b.Flatten(b.cast(image, FLOAT), axis=3)

    def read(row: Value, column: Value) -> Value:
        start = b.Mul(b.Add(first_rows, b.cast(row, INT64)), width)
        return b.Gather(pixels, b.Add(start, b.cast(column, INT64)))

    is_nearest = method == "nearest"
    crops = _blend(
        b, rows, lambda r: _blend(b, columns, lambda c: read(r, c), is_nearest), is_nearest
    )
    return b.Where(b.Unsqueeze(inside, axes=[3]), crops, extrapolation_value)


def _blend(
    b: Context, position: Value, sample: Callable[[Value], Value], is_nearest: bool
) -> Value:
    low = b.Floor(position)
    share = b.Sub(position, low)
    if is_nearest:  # Halves round up, where Round takes them to an even number.
        return sample(b.Add(low, b.cast(b.GreaterOrEqual(share, 0.5), FLOAT)))
    first, second = sample(low), sample(b.Ceil(position))
    return b.Add(first, b.Mul(b.Sub(second, first), b.Unsqueeze(share, axes=[3])))


def _crop_positions(b: Context, boxes: Value, axis: int, shape: Value, size: Value) -> Value:
    """Return where each box is sampled along one axis, as [boxes, samples]."""
    start, end = (
        b.Gather(boxes, np.array([index], np.int64), axis=1) for index in (axis, axis + 2)
    )
    last, count = b.Sub(_size(b, shape, axis + 1), 1), _size(b, size, axis)
    step = b.Div(b.Mul(b.Sub(end, start), last), b.Max(b.Sub(count, 1), 1))
    spread = b.Add(b.Mul(start, last), b.Mul(_count(b, count), step))
    return b.Where(b.Greater(count, 1), spread, b.Mul(b.Mul(b.Add(start, end), 0.5), last))


@flex("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def warp(
    b: Context,
    image: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Value:
    """Each row of eight numbers maps a pixel of the result to a place in the image."""
    y, x = b.Unsqueeze(_count(b, _size(b, size, 0)), [1]), _count(b, _size(b, size, 1))
    entries = b.node(
        "Split", b.Unsqueeze(transforms, [2]), axis=1, num_outputs=8, outputs=8
    ).outputs
    across, down, depth = (
        b.Add(b.Add(b.Mul(p, x), b.Mul(q, y)), r)
        for p, q, r in (entries[:3], entries[3:6], (*entries[6:], b.const(1.0)))
    )
    height, width = (b.cast(b.size(image, axis), FLOAT) for axis in (1, 2))
    rows, columns = (
        _folded(b, b.Div(p, depth), n, fill_mode) for p, n in ((down, height), (across, width))
    )
    images, pixels = (
        b.Unsqueeze(b.positions(image), [1, 2]),
        b.Flatten(b.cast(image, FLOAT), axis=3),
    )

    def read(row: Value, column: Value) -> Value:
        inside = b.And(_inside(b, row, b.Sub(height, 1)), _inside(b, column, b.Sub(width, 1)))
        start = b.Mul(b.Add(b.Mul(images, b.size(image, 1)), b.cast(row, INT64)), b.size(image, 2))
        found = b.Gather(pixels, b.Where(inside, b.Add(start, b.cast(column, INT64)), 0))
        return b.Where(b.Unsqueeze(inside, [3]), found, fill or 0.0)

    is_nearest = interpolation == "NEAREST"
    return _blend(
        b, rows, lambda r: _blend(b, columns, lambda c: read(r, c), is_nearest), is_nearest
    )


def _folded(b: Context, position: Value, size: Value, mode: str) -> Value:
    """Bring a position outside the image back in."""
    if mode == "CONSTANT":
        return position
    last, is_before = b.Sub(size, 1), b.Less(position, 0)
    if mode == "WRAP":
        periods = b.Floor(b.Div(b.Abs(position), b.Max(last, 1)))
        moved = b.Where(
            is_before,
            b.Add(position, b.Mul(size, b.Add(periods, 1))),
            b.Sub(position, b.Mul(size, periods)),
        )
        position = b.Where(_inside(b, position, last), position, moved)
    elif mode == "REFLECT":
        period = b.Mul(size, 2)
        rest = b.Mod(position, period, fmod=1)
        below = b.Where(b.Less(rest, b.Neg(size)), b.Add(rest, period), b.Sub(b.Neg(rest), 1))
        above = b.Where(b.Less(rest, size), rest, b.Sub(b.Sub(period, rest), 1))
        position = b.Where(is_before, below, above)
    return b.Clip(position, 0, last)
