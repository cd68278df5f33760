import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.importers.tflite.flatbuffer import Net, check_op, integers, schema
from tests.support import normal

COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
FUSING = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
BINARY = [*FUSING, "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"]
shapes = mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=4)


def _options(name, activation):
    return getattr(schema, f"{FUSING[name]}OptionsT")(activation) if name in FUSING else None


@pytest.mark.parametrize("name", ["ABS", "CEIL", "COS", "EXP", "FLOOR", "NEG", "ROUND", "SIGN"])
def test_unary(name):
    check_op(name, [np.float32([-2.5, -1.5, -0.7, 0, 0.5, 1.5, 2.5, 3.2])])


@pytest.mark.parametrize("name", ["LOG", "RSQRT", "SIN", "SQRT", "SQUARE"])
def test_unary_on_positive_numbers(name):
    check_op(name, [np.abs(normal(3, 5)) + 0.1])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("name", BINARY + COMPARISONS)
@settings(max_examples=4)
@given(shapes=shapes, activation=st.integers(0, 3))
def test_binary(name, dtype, shapes, activation):
    x, y = (np.asarray(normal(*s, std=5, seed=i), dtype) for i, s in enumerate(shapes.input_shapes))
    operands = [x, np.where(y == 0, dtype(-3), y)]
    outputs = bool if name in COMPARISONS else None
    check_op(name, operands, options=_options(name, activation), outputs=outputs)


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD", "DIV"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_division_with_every_pair_of_signs(name, dtype):
    operands = [
        np.array([7, -7, 7, -7, 6, -6, 0], dtype),
        np.array([2, 2, -2, -2, -3, 3, -1], dtype),
    ]
    check_op(name, operands, options=_options(name, 0))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
@pytest.mark.parametrize("activation", [0, 1, 3])
def test_quantized_arithmetic(name, dtype, activation):
    net, (scale, zero) = Net(), {np.int8: (1, 5), np.uint8: (1, 120), np.int16: (1 / 256, 0)}[dtype]
    x = net.input(integers(4, 9, dtype=dtype), quant=(0.03 * scale, zero))
    y = net.input(integers(9, dtype=dtype), quant=(0.021 * scale, 2 * zero))
    z = net.tensor(dtype, quant=(0.07 * scale, zero))
    net.check(net.op(name, [x, y], _options(name, activation), z), off_by=1)


def test_pow():
    check_op("POW", [np.abs(normal(3, 4)), normal(4)])


def test_add_n():
    check_op("ADD_N", [normal(2, 3, seed=seed) for seed in range(3)])


def test_atan2_in_every_quadrant_and_on_the_axes():
    y, x = np.meshgrid(*[np.float32([-2, -0.0, 0, 0.5])] * 2)
    check_op("ATAN2", [y, x])


@pytest.mark.parametrize("name", ["LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"])
def test_logic(name):
    operands = [normal(3, 4) > 0, normal(4) > 0]
    check_op(name, operands[:1] if name == "LOGICAL_NOT" else operands)


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.int64, bool])
@pytest.mark.parametrize(
    ("name", "condition"), [("SELECT", (4, 4)), ("SELECT", (4,)), ("SELECT_V2", (4,))]
)
def test_select(name, condition, dtype):
    x, y = (normal(4, 4, std=2, seed=seed).round().astype(dtype) for seed in (1, 2))
    check_op(name, [np.resize([True, False, False], condition), x, y], outputs=dtype)
