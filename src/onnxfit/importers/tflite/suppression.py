"""Non-maximum suppression of one class. Boxes are rows of corners: y, x, y, x."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tflite.context import BOOL, FLOAT, INT64, Context, Value


def suppress(
    b: Context, boxes: Value, scores: Value, most: Value, overlap: Value, least_score: Value
) -> Value:
    """Return the kept boxes' indices, best first.

    A box needs more than ``least_score``, and goes if its IoU with a kept one exceeds ``overlap``.
    """
    found = b.NonMaxSuppression(
        b.Unsqueeze(boxes, axes=[0]),
        b.Unsqueeze(scores, axes=[0, 1]),
        b.vector(most),
        b.reshape(overlap, [1]),
        b.reshape(least_score, [1]),
    )
    return b.Gather(found, np.int64(2), axis=1)


def suppress_softly(
    b: Context, boxes: Value, scores: Value, limits: Sequence[Value], sigma: Value
) -> Sequence[Value]:
    """As ``suppress``, but each kept box also lowers its neighbours' scores, which are returned.

    The factor is ``exp(-IoU^2 / (2 sigma))``, or 1 if ``sigma`` is 0.
    """
    first, second = b.node("Split", boxes, split=[2, 2], axis=1, outputs=2).outputs
    low, high = b.Min(first, second), b.Max(first, second)
    areas = b.ReduceProd(b.Sub(high, low), axes=[1], keepdims=0)
    rate = b.Where(b.Greater(sigma, 0), b.Div(-0.5, sigma), 0)

    def overlaps(body: Context, best: Value) -> Value:
        top, bottom = body.Max(low, body.Gather(low, best)), body.Min(high, body.Gather(high, best))
        shared = body.ReduceProd(body.Relu(body.Sub(bottom, top)), axes=[1], keepdims=0)
        union = body.Sub(body.Add(areas, body.Gather(areas, best)), shared)
        return body.Where(body.Greater(shared, 0), body.Div(shared, union), 0)

    return suppress_in_rounds(b, overlaps, scores, limits, rate)


def suppress_in_rounds(
    b: Context,
    overlaps: Callable[[Context, Value], Value],
    scores: Value,
    limits: Sequence[Value],
    rate: Value | None = None,
) -> Sequence[Value]:
    """Keep one box in each round of a Loop. ``overlaps`` compares that box with all."""
    most, overlap, least_score = limits
    positions = b.Range(0, b.Size(scores), 1)

    def has_candidate(scope: Context, remaining: Value) -> Value:
        count = scope.ReduceSum(scope.Cast(scope.Greater(remaining, least_score), to=INT64))
        return scope.Greater(scope.Squeeze(count), 0)

    body = b.nested("round")
    body.parameter(ir.TensorType(INT64), [])
    body.parameter(ir.TensorType(BOOL), [])
    lowered = current = body.parameter(ir.TensorType(FLOAT), [None])
    iou = overlaps(body, best := body.ArgMax(current, keepdims=0))
    if rate:
        lowered = body.Mul(current, body.Exp(body.Mul(body.Mul(iou, iou), rate)))
    is_live = body.Greater(current, least_score)
    is_out = body.Or(body.Greater(iou, overlap), body.Equal(positions, best))
    remaining = body.Where(body.And(is_live, body.Not(is_out)), lowered, least_score)
    results = [has_candidate(body, remaining), remaining, best, body.Gather(current, best)]

    rounds, start = b.reshape(b.int64(most), []), has_candidate(b, scores)
    loop = b.node("Loop", rounds, start, scores, body=body.close(results), outputs=3)
    for value, dtype in zip(loop.outputs, (FLOAT, INT64, FLOAT), strict=True):
        value.type, value.shape = ir.TensorType(dtype), ir.Shape([None])
    return loop.outputs[1:]


def pad_rows(b: Context, x: Value, count: Value | int) -> Value:
    """Append rows of zeros until there are ``count``."""
    rest = b.rank(x) - 1
    missing = b.Sub(b.vector(count), b.Shape(x, end=1))
    padded = b.Pad(x, b.vector([0] * (rest + 1), missing, [0] * rest))
    return b.Reshape(padded, b.vector(count, b.sizes(x, 1)), allowzero=1)
