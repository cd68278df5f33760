import numpy as np
import pytest

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal

CASES = [
    *[(name, None) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "ELU", "TANH")],
    *[(name, None) for name in ("HARD_SWISH", "LOGISTIC", "LOG_SOFTMAX")],
    ("LEAKY_RELU", schema.LeakyReluOptionsT(0.3)),
    ("GELU", schema.GeluOptionsT(approximate=False)),
    ("GELU", schema.GeluOptionsT(approximate=True)),
    ("SOFTMAX", schema.SoftmaxOptionsT(1.0)),
    ("SOFTMAX", schema.SoftmaxOptionsT(0.4)),
    ("L2_NORMALIZATION", schema.L2NormOptionsT()),
]
FIXED_SCALES = {
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_float(name, options):
    check_op(name, [normal(2, 3, 4, 7, std=4)], options=options)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_int8(name, options):
    net = Net()
    x = net.input(integers(8, 16), quant=(0.05, 7))
    y = net.tensor(np.int8, quant=FIXED_SCALES.get(name, (0.04, -20)))
    net.check(net.op(name, [x], options, y), off_by=1)


def test_l2_normalization_of_zeros_is_zero():
    check_op("L2_NORMALIZATION", [np.zeros((2, 3), np.float32)], options=schema.L2NormOptionsT())


@pytest.mark.parametrize("slope", [(4,), (1, 1, 4), (3, 1, 4), (2, 3, 1, 1), (1,)])
def test_prelu(slope):
    check_op("PRELU", [normal(2, 3, 1, 4)], [normal(*slope)])


@pytest.mark.parametrize("radius", [0, 1, 5])
def test_local_response_normalization(radius):
    options = schema.LocalResponseNormalizationOptionsT(radius, 2.0, 0.3, 0.75)
    check_op("LOCAL_RESPONSE_NORMALIZATION", [normal(1, 3, 4, 6)], options=options)
