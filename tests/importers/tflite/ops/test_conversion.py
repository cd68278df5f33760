import itertools

import numpy as np
import pytest

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal

SCALES = {np.int8: (0.03, -9), np.uint8: (0.02, 100), np.int16: (2e-4, 0)}


@pytest.mark.parametrize(
    ("source", "target"),
    list(itertools.permutations([np.float32, np.int32, np.uint8, np.int64, bool], 2)),
)
def test_cast(source, target):
    check_op("CAST", [np.array([0, 0.4, 1.6, 7.5, 200]).astype(source)], outputs=target)


def test_cast_ignores_a_scale():
    net = Net()
    net.check(net.op("CAST", [net.input(integers(5), quant=(0.1, 3))], outputs=np.float32))


@pytest.mark.parametrize("dtype", SCALES)
def test_quantize_then_dequantize(dtype):
    net = Net()
    stored = net.op(
        "QUANTIZE", [net.input(normal(50, std=3))], None, net.tensor(dtype, None, SCALES[dtype])
    )
    net.check(stored, net.op("DEQUANTIZE", [stored], outputs=np.float32))


@pytest.mark.parametrize(("source", "target"), [(np.int8, np.uint8), (np.int16, np.int8)])
def test_requantize(source, target):
    net = Net()
    x = net.input(integers(50, dtype=source), quant=SCALES[source])
    net.check(net.op("QUANTIZE", [x], None, net.tensor(target, None, SCALES[target])), off_by=1)


@pytest.mark.parametrize("zero_point", [0, 500])
def test_requantize_to_32_bits_and_back(zero_point):
    net, narrow = Net(), SCALES[np.int16]
    x = net.input(integers(50, dtype=np.int16), quant=narrow)
    wide = net.op("QUANTIZE", [x], None, net.tensor(np.int32, None, (narrow[0] / 3, zero_point)))
    net.check(wide, net.op("QUANTIZE", [wide], None, net.tensor(np.int16, None, narrow)), off_by=1)


@pytest.mark.parametrize(("low", "high", "bits"), [(-1.1, 2.3, 8), (0.5, 3.0, 4), (-6, -1, 16)])
def test_fake_quant(low, high, bits):
    check_op("FAKE_QUANT", [normal(60, std=2)], options=schema.FakeQuantOptionsT(low, high, bits))
