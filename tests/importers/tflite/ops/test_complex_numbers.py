import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, assert_close, check_op, run_steps, schema
from tests.support import normal, op_counts


def waves(*shape, seed=0):
    return normal(*shape, 2, seed=seed).view(np.complex64)[..., 0]


@pytest.mark.parametrize("name", ["REAL", "IMAG", "COMPLEX_ABS", "CAST"])
def test_to_real(name):
    check_op(name, [waves(2, 3)], outputs=np.float32)


def test_from_real():
    check_op("CAST", [normal(2, 3)], outputs=np.complex64)


def test_a_product_broadcasts():
    check_op("MUL", [waves(2, 1, 3)], [waves(4, 1)], schema.MulOptionsT())


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=3),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([2, 8, 16, 1024]),
    st.booleans(),
)
def test_rfft2d_cuts_or_pads(shape, height, width, is_fed):
    operands = [normal(*shape), [height, width]]
    check_op("RFFT2D", operands[: 1 + is_fed], operands[1 + is_fed :], outputs=np.complex64)


def test_a_length_that_only_tensorflow_runs():
    net, x = Net(), normal(3, 1, 400)
    net.returns(net.op("RFFT2D", [net.input(x), [1, 400]], None, np.complex64))
    [[spectrum]] = run_steps(net.translate().model, [[x]])
    assert_close(spectrum, np.fft.rfft(x), tolerance=2e-6)


def test_a_spectrogram_is_split_into_parts_once():
    net = Net()
    z = net.op("RFFT2D", [net.input(normal(5, 1, 30), dynamic=[0]), [1, 32]], None, np.complex64)
    z = net.op("RESHAPE", [z, [-1, 17]])
    counts = op_counts(net.check(net.op("COMPLEX_ABS", [z], None, np.float32)))
    assert (counts["Gather"], counts["Concat"]) == (2, 0)


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("RESHAPE", [[3, -1]], None),
        ("SQUEEZE", [], schema.SqueezeOptionsT([-2])),
        ("EXPAND_DIMS", [np.int32(-1)], None),
        ("TRANSPOSE", [[2, 0, 1]], None),
    ],
)
def test_moving_elements_leaves_the_parts_together(name, operands, options):
    check_op(name, [waves(2, 1, 3)], operands, options)


@pytest.mark.parametrize(
    ("name", "operands", "options", "statement"),
    [
        ("SUB", [waves(3)], None, lambda z: z - waves(3)),
        ("PAD", [[[0, 0], [1, 2]]], None, lambda z: np.pad(z, [(0, 0), (1, 2)])),
        ("PACK", [waves(2, 3)], schema.PackOptionsT(2, -1), lambda z: np.stack([z, z], -1)),
        ("GATHER", [[2, 0]], schema.GatherOptionsT(-1), lambda z: z[:, [2, 0]]),
        ("SUM", [[-1]], None, lambda z: z.sum(-1)),
    ],
)
def test_operators_that_litert_lacks_for_complex_numbers(name, operands, options, statement):
    net, z = Net(), waves(2, 3)
    net.returns(net.op(name, [net.input(z), *operands], options))
    assert_close(run_steps(net.translate().model, [[z]])[0][0], statement(z))


def test_the_shape_has_no_axis_for_the_parts():
    net = Net()
    z = net.input(waves(2, 3), dynamic=[1])
    net.check(net.op("SHAPE", [z], schema.ShapeOptionsT(schema.TensorType.INT32), np.int32))
