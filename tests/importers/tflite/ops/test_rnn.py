import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from onnxfit.errors import InputError
from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.importers.tflite.ops.test_lstm import NONE, RELU, RELU6, TANH, Layer, several, sizes
from tests.support import normal, op_counts

activations = st.sampled_from([NONE, RELU, RELU6, TANH])


def operands(net, layer, depth, batch):
    weights = [layer.weights(net, layer.units, width) for width in (depth, layer.units)]
    return [*weights, layer.numbers(layer.units), net.variable([batch, layer.units])]


@given(sizes, sizes, sizes, activations, st.just(False))
@example(2, 16, 8, TANH, True)
def test_single_steps(batch, depth, units, activation, hybrid):
    net = Net()
    x, layer = net.input(normal(batch, depth)), Layer(units, hybrid=hybrid)
    y = net.op("RNN", [x, *operands(net, layer, depth, batch)], schema.RNNOptionsT(activation))
    net.check(y, steps=several((batch, depth)), tolerance=5e-2 if hybrid else 1e-5)


@given(st.tuples(sizes, sizes, sizes), sizes, activations, st.booleans())
def test_sequences(shape, units, activation, time_major):
    net = Net()
    inputs = [net.input(normal(*shape)), *operands(net, Layer(units), shape[2], shape[time_major])]
    options = schema.SequenceRNNOptionsT(time_major, activation)
    model = net.check(net.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, options), steps=several(shape))
    assert op_counts(model)["RNN"] == (activation in (TANH, RELU))


@given(
    st.integers(2, 3),
    activations,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "weighted", "backward"]),
)
def test_both_directions(backward_units, activation, time_major, merge, auxiliary):
    net, shapes = Net(), [(3, 2, 4)] * (2 if auxiliary else 1)
    x, extra = [*(net.input(normal(*shape)) for shape in shapes), None][:2]
    both = Layer(3), Layer(backward_units, seed=50)
    inputs = [x, *(o for layer in both for o in operands(net, layer, 4, shapes[0][time_major]))]
    inputs.append(extra)
    inputs += [layer.numbers(layer.units, 4) if auxiliary == "weighted" else None for layer in both]
    options = schema.BidirectionalSequenceRNNOptionsT(time_major, activation, merge)
    ys = net.op("BIDIRECTIONAL_SEQUENCE_RNN", inputs, options, [np.float32] * (2 - merge))
    net.check(ys, steps=several(*shapes))


@given(sizes, sizes, sizes, sizes, activations, st.booleans(), st.just(False))
@example(2, 8, 2, 3, RELU, True, True)
def test_svdf(batch, units, rank, memory, activation, has_bias, hybrid):
    net, layer, filters = Net(), Layer(hybrid=hybrid), units * rank
    inputs = [net.input(normal(batch, 5)), *(layer.weights(net, filters, n) for n in (5, memory))]
    inputs += [normal(units) if has_bias else None, net.variable([batch, filters * memory])]
    y = net.op("SVDF", inputs, schema.SVDFOptionsT(rank, activation))
    net.check(y, steps=several((batch, 5)) * 2, tolerance=5e-2 if hybrid else 1e-5)


@pytest.mark.parametrize("state_scale", [1e-3, 2e-5], ids=["linear", "saturating"])
def test_integer_svdf(state_scale):
    net = Net()
    inputs = [
        net.input(integers(2, 5), quant=(0.02, 9)),
        net.const(integers(6, 5), quant=(0.005, 0)),
        net.const(integers(6, 4, dtype=np.int16, low=-500, high=500), quant=(1e-3, 0)),
        net.const(integers(3, dtype=np.int32, low=-(10**5), high=10**5), quant=(1.0, 0)),
        net.variable([2, 24], np.int16, (state_scale, 0)),
    ]
    y = net.op("SVDF", inputs, schema.SVDFOptionsT(2, RELU), net.tensor(np.int8, quant=(0.02, -20)))
    net.check(y, steps=[[integers(2, 5, seed=step)] for step in range(6)], off_by=1)


def test_an_svdf_whose_state_has_the_wrong_size():
    net = Net()
    inputs = [net.input(normal(1, 4)), normal(6, 4), normal(6, 7), None, net.variable([1, 9])]
    net.returns(net.op("SVDF", inputs, schema.SVDFOptionsT(1, RELU)))
    with pytest.raises(InputError, match="does not hold 7 steps of 6 filters"):
        net.translate()


def test_the_sum_of_an_integer_svdf_wraps_around():
    net = Net()
    inputs = [
        net.input(integers(1, 5), quant=(0.02, 0)),
        net.const(integers(16, 5), quant=(0.005, 0)),
        net.const(integers(16, 8, dtype=np.int16), quant=(1e-3, 0)),
        net.const(np.zeros(16, np.int32), quant=(1.0, 0)),
        net.variable([1, 128], np.int16, (1e-5, 0)),
    ]
    y = net.op("SVDF", inputs, schema.SVDFOptionsT(1, RELU), net.tensor(np.int8, quant=(0.2, 0)))
    net.check(y, steps=[[integers(1, 5, seed=step)] for step in range(12)], off_by=1)
