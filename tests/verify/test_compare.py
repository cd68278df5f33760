import math

import numpy as np

from onnxfit.verify.compare import changed_ids, measure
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


def test_an_id_among_floats_has_to_be_equal():
    rows = np.stack([np.arange(3001, 3065), normal(64)], 1).astype(np.float32)
    assert measure(rows.astype(np.float16), rows).excess(1e-2) < 1
    assert changed_ids(rows.astype(np.float16), rows).value == 0.5
    assert changed_ids(rows * np.float32([1, 1.001]), rows).excess == 0


def test_scores_are_held_against_their_spread_however_large_they_are():
    scores = normal(32, 6, std=10) + 16000
    assert measure(scores.astype(np.float16), scores).excess(1e-2) > 1
    assert measure(np.nextafter(scores, 0), scores).excess(1e-4) < 1


def test_an_error_in_one_stretch_is_told_from_one_that_is_spread():
    wanted, noise = normal(3200), normal(3200, std=0.01, seed=1)
    assert measure(wanted + noise, wanted).places > 28
    assert measure(wanted + noise * (np.arange(3200) < 200), wanted).places < 2.1
