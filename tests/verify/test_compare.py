import math

import numpy as np
import pytest

from onnxfit.verify.compare import measure, unmatched_rows
from tests.support import normal


def test_logits_with_a_large_mean_do_not_hide_their_error():
    logits = normal(32, 1000, std=3) - 66
    found = measure(logits + normal(32, 1000, std=0.55, seed=1), logits)
    assert found.error < 1e-2
    assert found.excess(1e-2) > 1
    assert found.top1 < 0.9


def test_coordinates_do_not_drown_the_scores_beside_them():
    rows = np.abs(normal(1, 100, 6)) * np.float32([300, 300, 300, 300, 0.4, 0.4])
    wrong = rows * np.float32([1, 1, 1, 1, 0.5, 1])
    assert measure(wrong, rows).error < 1e-2
    assert measure(wrong, rows).excess(1e-2) > 1
    assert measure(rows.astype(np.float16), rows).excess(1e-2) < 0.1


def test_what_is_not_finite_has_to_be_so_in_the_same_places():
    expected = np.float32([1, -np.inf, np.nan, 3e38])
    assert measure(expected.copy(), expected).error == 0
    assert measure(np.float32([1, -65504, np.nan, 3e38]), expected).error == math.inf
    assert measure(np.float32([np.nan, 1]), np.float32([1, 1])).error == math.inf


def test_tiny_values_are_compared_and_not_lost():
    assert measure(np.zeros(8, np.float32), np.full(8, 1e-30, np.float32)).error == 1


def test_integers_and_shapes_have_to_be_equal():
    assert measure(np.arange(1000), np.arange(1000).clip(1)).excess(0.5) == math.inf
    assert measure(normal(2, 3), normal(3, 2)).excess(0.5) == math.inf
    assert measure([normal(2)], [normal(2), normal(2)]).excess(0.5) == math.inf


def test_rows_are_matched_in_any_order():
    boxes = normal(10, 4)
    assert unmatched_rows(boxes[::-1] * 1.001, boxes, 1e-2) == 0
    assert unmatched_rows(boxes[:8], boxes, 1e-2) == pytest.approx(0.2)
    assert unmatched_rows(normal(10, 4, seed=1), boxes, 1e-2) == 1
