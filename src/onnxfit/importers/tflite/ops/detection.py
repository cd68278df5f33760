"""Non-maximum suppression, and the detection head of the Object Detection API."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxfit.graph.tensors import Array
from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.registry import builtin, custom, flexbuffer_map
from onnxfit.importers.tflite.schema.model import Operator, Tensor
from onnxfit.importers.tflite.suppression import pad_rows, suppress, suppress_softly

_POST_PROCESS = "TFLite_Detection_PostProcess"
_FLOAT32 = np.finfo(np.float32)


@builtin("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    b: Context,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    least_score: Value,
    sigma: Value | None = None,
) -> list[Value]:
    """LiteRT also drops a box whose IoU equals the threshold, which ONNX keeps."""
    known = b.array(overlap)
    if known is None:
        overlap = b.Mul(overlap, 1 - _FLOAT32.epsneg)
    else:
        overlap = b.const(_just_below(known.item()))
    is_soft = sigma is not None and ((width := b.array(sigma)) is None or width.any())
    if is_soft or (known is not None and known <= 0):  # ONNX has no negative threshold.
        sigma = sigma or b.const(0.0)
        kept, kept_scores = suppress_softly(b, boxes, scores, [most, overlap, least_score], sigma)
    else:
        kept = suppress(b, boxes, scores, most, overlap, least_score)
        kept_scores = b.Gather(scores, kept)
    listed = [kept, kept_scores][: len(b.operator.outputs) - 1]
    return [*(pad_rows(b, rows, most) for rows in listed), b.Size(kept)]


@custom(_POST_PROCESS)
def detection_post_process(
    b: Context,
    encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    num_classes: int,
    max_detections: int,
    max_classes_per_detection: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Value]:
    """Boxes, classes and scores, best first and padded with zeros; and their count."""
    boxes = _decode(b, encodings, anchors, [y_scale, x_scale], [h_scale, w_scale])
    scores = b.Squeeze(scores, axes=[0])
    if b.dims(scores)[1] != num_classes:  # The background comes first.
        scores = b.Slice(scores, starts=[-num_classes], ends=[np.iinfo(np.int32).max], axes=[1])
    # LiteRT keeps a score that equals the threshold, which ONNX drops.
    limits = b.const([float(nms_iou_threshold)]), b.const([_just_below(nms_score_threshold)])
    if use_regular_nms:
        per_class = min(detections_per_class, max_detections)
        kept, *labelled = _by_class(b, boxes, scores, per_class, max_detections, *limits)
        found = [b.Gather(boxes, kept), *labelled]
    else:
        best = b.ReduceMax(scores, axes=[1], keepdims=0)
        kept = suppress(b, boxes, best, b.const([max_detections]), *limits)
        found = _best_classes(b, boxes, scores, kept, num_classes, max_classes_per_detection)
    rows = max_detections * max_classes_per_detection
    padded = [b.Unsqueeze(pad_rows(b, part, rows), axes=[0]) for part in found]
    return [*padded, b.Shape(kept)]


def clear_unwritten(
    operators: Sequence[Operator], index: Mapping[Tensor, int], results: dict[int, Array]
) -> None:
    """In LiteRT's results, zero the rows that fast suppression leaves as stale memory."""
    for operator in operators:
        if operator.name != _POST_PROCESS or index[operator.outputs[3]] not in results:
            continue
        *lists, count = (index[tensor] for tensor in operator.outputs)
        options = flexbuffer_map(operator.custom_options)
        for key in results.keys() & lists:
            rows = np.arange(results[key].shape[1])
            box, place = np.divmod(rows, options["max_classes_per_detection"])
            is_stale = (box >= results[count]) | (place >= options["num_classes"])
            results[key] = results[key].copy()
            results[key][
                :, rows >= results[count] if options.get("use_regular_nms") else is_stale
            ] = 0


def _just_below(threshold: float) -> np.float32:
    """Return the next float32 down, but no denormal: runtimes may flush those to zero."""
    return np.nextafter(np.float32(threshold), -_FLOAT32.max) if threshold else -_FLOAT32.tiny


def _decode(
    b: Context, encodings: Value, anchors: Value, shift_unit: list[float], size_unit: list[float]
) -> Value:
    """Turn offsets from the anchors into corners. Key points may follow the first four."""
    if (known := b.array(anchors)) is not None:
        anchors = b.const(known)
    encodings = b.Squeeze(encodings, axes=[0])
    centre, size, shift, growth = (
        b.Slice(rows, starts=[start], ends=[start + 2], axes=[1])
        for rows in (anchors, encodings)
        for start in (0, 2)
    )
    centre = b.Add(b.Mul(shift, b.Div(size, shift_unit)), centre)
    half = b.Mul(b.Exp(b.Div(growth, size_unit)), b.Mul(size, 0.5))
    return b.Concat(b.Sub(centre, half), b.Add(centre, half), axis=1)


def _best_classes(
    b: Context, boxes: Value, scores: Value, kept: Value, classes: int, per_box: int
) -> list[Value]:
    """Give each kept box ``per_box`` rows, one for each of its best classes."""
    filled = min(per_box, classes)
    # Older releases of ONNX Runtime crash on a TopK of no rows, so it gets a spare one.
    rows = b.Gather(scores, b.Concat(kept, [0], axis=0))
    ranked = b.node("TopK", rows, [filled], outputs=2).outputs
    top, labels = (b.Slice(each, starts=[0], ends=[-1], axes=[0]) for each in ranked)
    corners = b.Unsqueeze(b.Gather(boxes, kept), axes=[1])
    if filled > 1:
        corners = b.Tile(corners, [1, filled, 1])
    parts = [corners, b.cast(labels, FLOAT), top]
    if filled < per_box:
        parts = [b.Pad(part, [0, per_box - filled], axes=b.vector(1)) for part in parts]
    shapes = [-1, 4], [-1], [-1]
    return [b.Reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _by_class(
    b: Context, boxes: Value, scores: Value, per_class: int, most: int, *limits: Value
) -> list[Value]:
    """Suppress within each class, and return the best of all: box indices, classes and scores."""
    table = b.Unsqueeze(b.Transpose(scores), axes=[0])
    found = b.NonMaxSuppression(b.Unsqueeze(boxes, axes=[0]), table, [per_class], *limits)
    count = b.Min(b.Shape(found, end=1), [most])
    top, order = b.node("TopK", b.GatherND(table, found), count, outputs=2).outputs
    labels, kept = (b.Gather(b.Gather(found, np.int64(i), axis=1), order) for i in (1, 2))
    return [kept, b.cast(labels, FLOAT), top]
