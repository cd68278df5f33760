import threading

import pytest

from onnxfit.runtimes.background import one_ahead


def test_work_on_the_next_item_overlaps_and_results_keep_their_order():
    pair = threading.Barrier(2, timeout=60)

    def square(number):
        pair.wait()
        return number**2

    assert list(one_ahead(square, [2, 3])) == [(2, 4), (3, 9)]


def test_an_error_comes_in_its_turn():
    results = one_ahead(lambda number: 6 // number, [2, 0, 3])
    assert next(results) == (2, 3)
    with pytest.raises(ZeroDivisionError):
        next(results)
