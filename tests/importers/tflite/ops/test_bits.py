import numpy as np
import pytest

from tests.importers.tflite.flatbuffer import check_op, integers
from tests.support import normal

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_xor(dtype):
    check_op("BITWISE_XOR", [integers(2, 5, dtype=dtype), integers(5, dtype=dtype)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_shift_keeps_the_sign_and_is_clamped(dtype):
    places = np.arange(max(np.iinfo(dtype).min, -2), 40).astype(dtype)
    check_op("RIGHT_SHIFT", [integers(6, 1, dtype=dtype), places])


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (normal(2, 3), np.int32),
        (integers(5, dtype=np.int32), np.uint32),
        (normal(2, 3), np.uint8),
        (integers(3, dtype=np.int64), np.int16),
        (normal(3).view(np.int8).reshape(3, 4), np.float32),
        (integers(3, 2, dtype=np.int32), np.int64),
    ],
)
def test_bitcast(x, dtype):
    check_op("BITCAST", [x], outputs=dtype, tolerance=0)
