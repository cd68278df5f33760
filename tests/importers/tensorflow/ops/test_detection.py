import numpy as np
import pytest

from tests.support import normal


def boxes(*shape):
    """Boxes that often overlap, and sometimes leave the unit square."""
    corners = np.random.default_rng(shape).uniform(-0.1, 0.6, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + 0.5], -1))


def test_non_max_suppression(tf, traced):
    def suppress(corners, scores):
        raw, image = tf.raw_ops, tf.image
        common = {"boxes": corners, "scores": scores, "max_output_size": 8}
        limits = {**common, "iou_threshold": 0.5, "score_threshold": 0.1}
        return [
            raw.NonMaxSuppression(**common, iou_threshold=0.3),
            raw.NonMaxSuppressionV2(**common, iou_threshold=0.3),
            image.non_max_suppression(**limits),
            *raw.NonMaxSuppressionV4(**limits),
            *raw.NonMaxSuppressionV4(**limits, pad_to_max_output_size=True),
            *image.non_max_suppression_with_scores(**limits),
            *image.non_max_suppression_with_scores(**limits, soft_nms_sigma=0.5),
            *raw.NonMaxSuppressionV5(**limits, soft_nms_sigma=0.5, pad_to_max_output_size=True),
            image.non_max_suppression_overlaps(corners @ tf.transpose(corners), scores, 8, 0.9),
        ]

    result = traced(suppress, [None, 4], [None])
    at_the_threshold = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5]]), np.float32([0.9, 0.8])
    for arrays in ((boxes(30), np.abs(normal(30))), at_the_threshold, (boxes(3), -np.ones(3, "f"))):
        result.assert_gives(suppress(*arrays), *arrays)


@pytest.mark.parametrize(("per_box", "pad", "clip"), [(1, False, True), (3, True, False)])
def test_combined_non_max_suppression(tf, traced, per_box, pad, clip):
    def suppress(corners, scores):
        return list(
            tf.image.combined_non_max_suppression(corners, scores, 3, 10, 0.5, 0.4, pad, clip)
        )

    result = traced(suppress, [None, None, per_box, 4], [None, None, 3])
    for count, shift in ((20, 0), (3, 0), (2, -9)):
        arrays = boxes(2, count, per_box), normal(2, count, 3) + shift
        result.assert_gives(suppress(*arrays), *arrays)
