from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, integers, run_steps, schema
from tests.support import normal, op_counts

NONE, RELU, RELU6, TANH = 0, 1, 3, 4


@dataclass
class Layer:
    """Makes the operands of one direction, in float or with dynamic-range weights."""

    units: int = 4
    coupled: bool = False
    peephole: bool = False
    projection: int = 0
    norm: bool = False
    hybrid: bool = False
    diagonal: bool = False
    seed: int = 0

    def numbers(self, *shape):
        self.seed += 1
        return normal(*shape, std=0.5, seed=self.seed)

    def weights(self, net, *shape):
        real = self.numbers(*shape)
        if not self.hybrid:
            return real
        scale = np.abs(real).max() / 127
        return net.const(np.round(real / scale).astype(np.int8), quant=(scale, 0))

    def gates(self, make, count=4):
        return [None if self.coupled and gate == 0 else make() for gate in range(count)]

    def operands(self, net, depth):
        units, width = self.units, self.projection or self.units
        recurrent = (units,) if self.diagonal else (units, width)
        return [
            *self.gates(lambda: self.weights(net, units, depth)),
            *self.gates(lambda: self.weights(net, *recurrent)),
            *self.gates(lambda: self.weights(net, units) if self.peephole else None, 3),
            *self.gates(lambda: self.numbers(units)),
            self.weights(net, width, units) if self.projection else None,
            self.numbers(width) if self.projection else None,
        ]

    def states(self, net, batch):
        return [net.variable([batch, n]) for n in (self.projection or self.units, self.units)]

    def norms(self):
        return self.gates(lambda: self.numbers(self.units) if self.norm else None)


def several(*shapes):
    return [[normal(*shape, seed=step) for shape in shapes] for step in range(3)]


def sequence_lstm(layer, shape, time_major=False, activation=TANH, clip=0.0, proj_clip=0.0):
    net = Net()
    x = net.input(normal(*shape))
    operands = [*layer.operands(net, shape[2]), *layer.states(net, shape[time_major])]
    options = schema.UnidirectionalSequenceLSTMOptionsT(activation, clip, proj_clip, time_major)
    return net, net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *operands, *layer.norms()], options)


layers = st.builds(
    Layer,
    units=st.integers(3, 6),
    coupled=st.booleans(),
    peephole=st.booleans(),
    projection=st.sampled_from([0, 0, 2]),
    norm=st.sampled_from([False, False, True]),
)
sizes = st.integers(1, 4)
# With no activation, LiteRT's LSTM reads memory that it never wrote.
activations = st.sampled_from([TANH, TANH, RELU, RELU6])
clips = st.sampled_from([0.0, 0.4, 10.0])


@given(layers, st.tuples(sizes, sizes, sizes), st.booleans(), activations, clips, clips)
def test_sequences(layer, shape, time_major, activation, clip, proj_clip):
    net, y = sequence_lstm(layer, shape, time_major, activation, clip, proj_clip)
    net.check(y, steps=several(shape), tolerance=1e-4)


@given(layers, st.tuples(sizes, sizes), activations, clips)
def test_single_steps(layer, shape, activation, clip):
    net = Net()
    x = net.input(normal(*shape))
    operands = [x, *layer.operands(net, shape[1]), *layer.states(net, shape[0]), *layer.norms()]
    y = net.op("LSTM", operands, schema.LSTMOptionsT(activation, clip, clip))
    net.check(y, steps=several(shape), tolerance=1e-4)


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("peephole", [False, True])
def test_a_layer_with_no_clip_is_one_node(coupled, peephole):
    net, y = sequence_lstm(Layer(coupled=coupled, peephole=peephole), (2, 5, 3))
    counts = op_counts(net.check(y, steps=several((2, 5, 3))))
    assert (counts["LSTM"], counts["Scan"]) == (1, 0)


def test_one_step_of_a_keras_layer_needs_no_scan():
    net, y = sequence_lstm(Layer(), (2, 1, 3), clip=10.0)
    counts = op_counts(net.check(y, steps=several((2, 1, 3))))
    assert (counts["LSTM"], counts["Scan"], counts["Transpose"]) == (1, 0, 0)


def test_a_memory_that_reaches_the_clip_of_keras_comes_back_from_there():
    net = Net()
    ramp = np.repeat(np.float32([1, -1]), [30, 14]).reshape(1, -1, 1)
    zero, wide_open = np.zeros((1, 1), np.float32), [20.0]
    operands = [zero, zero, [[5.0]], zero, *[zero] * 4, None, None, None]
    operands += [wide_open, wide_open, [0.0], wide_open, None, None, *Layer(1).states(net, 1)]
    options = schema.UnidirectionalSequenceLSTMOptionsT(TANH, 10.0)
    model = net.check(
        net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [net.input(ramp), *operands], options),
        tolerance=1e-4,
    )
    assert run_steps(model, [[ramp]])[0][0][0, -1, 0] < -0.99


@pytest.mark.parametrize("clip", [0.0, 0.5, 10.0])
def test_the_length_may_be_dynamic(clip):
    net, y = sequence_lstm(Layer(), (2, 1, 3), clip=clip)
    net.graph.tensors[0].shapeSignature = [2, -1, 3]
    net.check(y, steps=several((2, 6, 3)))


def test_diagonal_recurrent_weights():
    net, y = sequence_lstm(Layer(diagonal=True), (2, 3, 5))
    net.check(y, steps=several((2, 3, 5)))


@pytest.mark.parametrize("settings", [{}, {"coupled": True}, {"peephole": True, "projection": 3}])
def test_dynamic_range_weights_stay_small(settings):
    net, y = sequence_lstm(Layer(16, hybrid=True, **settings), (2, 3, 12))
    # LiteRT also rounds the activations to 8 bits.
    model = net.check(y, steps=several((2, 3, 12)), tolerance=4e-2)
    largest = max(model.graph.initializers.values(), key=lambda value: value.const_value.size)
    assert largest.dtype.numpy() == np.int8


@given(
    layers,
    layers,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "weighted", "backward"]),
    clips,
)
def test_both_directions(forward, backward, time_major, merge, auxiliary, clip):
    # With merged outputs and the batch first, LiteRT reads past the state of its first sequence.
    shape = (1, 3, 4) if merge and not time_major else (3, 2, 4)
    net, shapes = Net(), [shape] * (2 if auxiliary else 1)
    x, extra = [*(net.input(normal(*shape)) for shape in shapes), None][:2]
    backward.seed, backward.coupled = 100, forward.coupled
    backward.units, backward.projection = forward.units, forward.projection  # As LiteRT insists.
    both = forward, backward
    operands = [x, *(operand for layer in both for operand in layer.operands(net, 4))]
    operands += [state for layer in both for state in layer.states(net, shapes[0][time_major])]
    operands.append(extra)
    for layer in both:
        weights = layer.gates(lambda layer=layer: layer.numbers(layer.units, 4))
        operands += weights if auxiliary == "weighted" else [None] * 4
    options = schema.BidirectionalSequenceLSTMOptionsT(TANH, clip, clip, merge, time_major)
    ys = net.op("BIDIRECTIONAL_SEQUENCE_LSTM", operands, options, [np.float32] * (2 - merge))
    net.check(ys, steps=several(*shapes), tolerance=1e-4)


def test_like_directions_share_one_node():
    net, both = Net(), (Layer(), Layer(seed=100))
    operands = [net.input(normal(3, 2, 5)), *(o for each in both for o in each.operands(net, 5))]
    operands += [state for layer in both for state in layer.states(net, 2)]
    options = schema.BidirectionalSequenceLSTMOptionsT(TANH, mergeOutputs=True)
    y = net.op("BIDIRECTIONAL_SEQUENCE_LSTM", operands + [None] * 9, options)
    assert op_counts(net.check(y, steps=several((3, 2, 5))))["LSTM"] == 1


class IntegerLayer(Layer):
    """The operands of the kernel with 8-bit activations and 16-bit gates."""

    def whole(self, net, *shape, dtype=np.int8, limit=127, scale=0.004):
        self.seed += 1
        stored = integers(*shape, dtype=dtype, low=-limit, high=limit, seed=self.seed)
        return net.const(stored, quant=(scale, 0))

    def operands(self, net, depth):
        units, width = self.units, self.projection or self.units

        def vector(size=units, dtype=np.int32, limit=2000, scale=1e-4):
            return self.whole(net, size, dtype=dtype, limit=limit, scale=scale)

        def fine():
            return vector(dtype=np.int16, limit=20000, scale=4e-5)

        return [
            *self.gates(lambda: self.whole(net, units, depth)),
            *self.gates(lambda: self.whole(net, units, width)),
            *self.gates(lambda: fine() if self.peephole else None, 3),
            *self.gates(lambda: vector(limit=10**7 if self.norm else 2000)),
            self.whole(net, width, units) if self.projection else None,
            vector(width) if self.projection else None,
            net.variable([2, width], np.int8, (1 / 128, 5)),
            net.variable([2, units], np.int16, (2.0**-13, 0)),
            *self.gates(lambda: fine() if self.norm else None),
        ]


@pytest.mark.parametrize("name", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
@pytest.mark.parametrize("scale", [0.02, 0.2], ids=["linear", "saturating"])
@pytest.mark.parametrize(
    "settings", [{}, {"coupled": True}, {"peephole": True}, {"projection": 5}, {"norm": True}]
)
def test_integer_layers(name, scale, settings):
    net, shape = Net(), (2, 6) if name == "LSTM" else (2, 4, 6)
    x = net.input(integers(*shape), quant=(scale, -7))
    operands = [x, *IntegerLayer(8, **settings).operands(net, 6)]
    gates = [net.tensor(np.int16, [0], (2.0**-11, 0)) for _ in range(4)]
    hidden = net.tensor(np.int8, [0], (1 / 128, 100 if "projection" in settings else 5))
    kind = schema.LSTMOptionsT if name == "LSTM" else schema.UnidirectionalSequenceLSTMOptionsT
    y = net.tensor(np.int8, quant=(1 / 128, 5))
    net.op(name, operands, kind(TANH, 10.0, 0.5), y, intermediates=[*gates, hidden])
    model = net.check(y, steps=[[integers(*shape, seed=step)] for step in range(3)], off_by=1)
    assert model.opset_imports[""] == 18


def test_the_basic_kernel():
    net = Net()
    x, hidden, memory = (net.input(normal(2, n, seed=i)) for i, n in enumerate((3, 4, 4)))
    options = schema.LSTMOptionsT(TANH, kernelType=schema.LSTMKernelType.BASIC)
    operands = [x, hidden, normal(16, 7), normal(16), memory]
    net.check(net.op("LSTM", operands, options, [np.float32] * 4))
