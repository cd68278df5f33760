"""Non-maximum suppression. Unlike LiteRT, TensorFlow keeps a box whose IoU equals the threshold."""

import numpy as np

from onnxfit.importers.tensorflow.ops.attributes import flex
from onnxfit.importers.tflite.context import FLOAT, INT64, Context, Value
from onnxfit.importers.tflite.suppression import (
    pad_rows,
    suppress,
    suppress_in_rounds,
    suppress_softly,
)

_LOWEST = np.finfo(np.float32).min


@flex("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3")
def indices(
    b: Context,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    iou_threshold: float = 0.5,
) -> Value:
    overlap, least_score = overlap or b.const(iou_threshold), least_score or b.const(_LOWEST)
    return suppress(b, boxes, scores, most, overlap, least_score)


@flex("NonMaxSuppressionV4", "NonMaxSuppressionV5")
def counted(
    b: Context,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    least_score: Value,
    sigma: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    if sigma is not None and ((width := b.array(sigma)) is None or width.any()):
        # Soft suppression drops no box outright.
        overlap = b.Where(b.Greater(sigma, 0), 1.0, overlap)
        found = list(suppress_softly(b, boxes, scores, [most, overlap, least_score], sigma))
    else:
        kept = suppress(b, boxes, scores, most, overlap, least_score)
        found = [kept] if sigma is None else [kept, b.Gather(scores, kept)]
    listed = [pad_rows(b, rows, most) for rows in found] if pad_to_max_output_size else found
    return [*listed, b.Size(found[0])]


@flex("NonMaxSuppressionWithOverlaps")
def with_overlaps(b: Context, overlaps: Value, scores: Value, *limits: Value) -> Value:
    def column(body: Context, best: Value) -> Value:
        return body.Gather(overlaps, best, axis=1)

    return suppress_in_rounds(b, column, scores, limits)[0]


@flex("CombinedNonMaxSuppression")
def combined(
    b: Context,
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    overlap: Value,
    least_score: Value,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Value]:
    """Boxes are [batch, n, 1 or classes, 4], and scores [batch, n, classes]."""
    batch, count, classes = (b.sizes(scores, axis, axis + 1) for axis in range(3))
    table = b.Transpose(scores, perm=[0, 2, 1])
    limits = b.vector(per_class), b.reshape(overlap, [1]), b.reshape(least_score, [1])
    if shared := b.dims(boxes)[2] == 1:
        corners, candidates = b.Squeeze(boxes, axes=[2]), table
    else:  # Each class has its own boxes, so it is suppressed as an image of its own.
        corners = b.Expand(b.Transpose(boxes, perm=[0, 2, 1, 3]), b.vector(classes, 1, 1))
        corners = b.Reshape(corners, b.vector(-1, count, 4))
        candidates = b.Reshape(table, b.vector(-1, 1, count))
    found = b.NonMaxSuppression(corners, candidates, *limits)
    first, label, box = (
        b.Gather(found, np.array([column], np.int64), axis=1) for column in range(3)
    )
    image = first
    if not shared:
        image, label = b.Div(first, classes), b.Mod(first, classes)
    kept_scores = b.GatherND(candidates, found)
    kept_corners = b.GatherND(corners, b.Concat(first, box, axis=1))
    if clip_boxes:
        kept_corners = b.Clip(kept_corners, 0, 1)
    size = b.vector(total)
    if pad_per_class:
        size = b.Min(size, b.Mul(limits[0], classes))
    images = b.Unsqueeze(b.Range(0, b.Squeeze(batch), 1), axes=[1])
    is_own = b.Equal(images, b.Reshape(image, [1, -1]))
    valid = b.Min(b.ReduceSum(b.cast(is_own, INT64), axes=[1], keepdims=0), size)
    ranked = b.Pad(b.Where(is_own, kept_scores, _LOWEST), b.vector(0, 0, 0, size), _LOWEST)
    order = b.node("TopK", ranked, size, outputs=2).outputs[1]
    is_valid = b.Less(b.Range(0, b.Squeeze(size), 1), b.Unsqueeze(valid, axes=[1]))
    order = b.Where(is_valid, order, -1)  # The row of zeros that is padded on below.

    def listed(rows: Value) -> Value:
        return b.Gather(b.Pad(rows, [0, 1], axes=np.zeros(1, np.int64)), order)

    labels = b.cast(b.Squeeze(label, axes=[1]), FLOAT)
    return [listed(b.Reshape(kept_corners, [-1, 4])), listed(kept_scores), listed(labels), valid]
