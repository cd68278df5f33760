"""Loops over sequences, written as TensorFlow's converter writes those of Keras layers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tflite.flatbuffer import Net, integers, schema
from tests.support import normal, op_counts

LENGTH, BATCH, DEPTH, UNITS = 5, 2, 3, 4
ROW, ONE = (BATCH, UNITS), np.int32(1)


class Body:
    """A subgraph whose float results have declared shapes."""

    def __init__(self, net, weights):
        self.net, self.weights, self.seed = net, weights, 0

    def op(self, name, *inputs, shape=ROW, options=None):
        return self.net.op(name, inputs, options, self.net.tensor(np.float32, shape))

    def dense(self, x, depth, gates, biased=False):
        self.seed += 1
        shape = gates * UNITS, depth
        weights = normal(*shape, std=0.5, seed=self.seed)
        if self.weights == "float16":
            weights = self.op("DEQUANTIZE", weights.astype(np.float16), shape=shape)
        elif self.weights == "int8":
            weights = self.net.const(integers(*shape, low=-127, seed=self.seed), quant=(0.005, 0))
        bias = normal(shape[0], seed=self.seed) if biased else None
        options = schema.FullyConnectedOptionsT()
        return self.op(
            "FULLY_CONNECTED", x, weights, bias, shape=(BATCH, shape[0]), options=options
        )

    def split(self, x, count):
        parts = [self.net.tensor(np.float32, ROW) for _ in range(count)]
        return self.net.op("SPLIT", [ONE, x], schema.SplitOptionsT(count), parts)

    def put(self, items, i, item, spelling):
        net, shape = self.net, (LENGTH, *ROW)
        item = self.op("RESHAPE", item, [1, *ROW], shape=(1, *ROW))

        def vector(first, rest):
            parts = [net.op("RESHAPE", [first, [1]]), [rest, rest]]
            return net.op("CONCATENATION", parts, schema.ConcatenationOptionsT())

        if spelling == "update":
            return self.op("DYNAMIC_UPDATE_SLICE", items, item, vector(i, 0), shape=shape)
        head = net.op("SLICE", [items, [0, 0, 0], vector(i, -1)])
        tail = net.op("SLICE", [items, vector(net.op("ADD", [i, ONE]), 0), [-1, -1, -1]])
        options = schema.ConcatenationOptionsT()
        return self.op("CONCATENATION", head, item, tail, shape=shape, options=options)


def lstm(g, x, h, c, order=(0, 1, 2, 3), last="TANH"):
    wide = BATCH, 4 * UNITS
    total = g.op("ADD", g.dense(x, DEPTH, 4), g.dense(h, UNITS, 4), shape=wide)
    parts = g.split(g.op("ADD", total, normal(4 * UNITS), shape=wide), 4)
    i, f, news, o = (parts[index] for index in order)
    news = g.op("MUL", g.op("TANH", news), g.op("LOGISTIC", i))
    c = g.op("ADD", g.op("MUL", g.op("LOGISTIC", f), c), news)
    return g.op("MUL", g.op("LOGISTIC", o), g.op(last, c)), c


def gru(g, x, h, c, one=1.0):
    xz, xr, xn = g.split(g.dense(x, DEPTH, 3, biased=True), 3)
    recurrent, options = g.dense(h, UNITS, 3, biased=True), schema.StridedSliceOptionsT(1, 1)
    hz, hr, hn = (
        g.op("STRIDED_SLICE", recurrent, [0, at], [0, at + UNITS], [1, 1], options=options)
        for at in range(0, 3 * UNITS, UNITS)
    )
    z, r = (g.op("LOGISTIC", g.op("ADD", *pair)) for pair in ((xz, hz), (xr, hr)))
    news = g.op("TANH", g.op("ADD", xn, g.op("MUL", r, hn)))
    return g.op("ADD", g.op("MUL", z, h), g.op("MUL", g.op("SUB", one, z), news)), c


def layer(
    cell,
    *,
    rounds=LENGTH,
    is_fed=False,
    first=0,
    is_blank=False,
    spelling="slices",
    weights="float32",
):
    """Check a loop against LiteRT, and count the operators of its import."""
    net = Net()
    state = [normal(LENGTH, *ROW), normal(*ROW), normal(*ROW, seed=1), normal(LENGTH, BATCH, DEPTH)]
    condition, body = net.subgraph(), net.subgraph()
    i, limit, *_ = (condition.input(sample) for sample in (0, 0, *state))
    below = [condition.op("LESS", [i, bound], None, bool) for bound in (limit, np.int32(LENGTH))]
    condition.returns(condition.op("LOGICAL_AND", below))

    g = Body(body, weights)
    i, limit, items, h, c, xs = (body.input(sample) for sample in (0, 0, *state))
    h, c = cell(
        g, g.op("GATHER", xs, i, shape=(BATCH, DEPTH), options=schema.GatherOptionsT()), h, c
    )
    body.returns(body.op("ADD", [i, ONE]), limit, g.put(items, i, h, spelling), h, c, xs)

    operands = [np.int32(first), net.input(rounds) if is_fed else np.int32(rounds)]
    operands.append(np.zeros_like(state[0]) if is_blank else net.input(state[0]))
    operands += map(net.input, state[1:])
    options = schema.WhileOptionsT(condition.index, body.index)
    results = net.op("WHILE", operands, options, [np.int32] * 2 + [np.float32] * 4)
    # With int8 weights, LiteRT also rounds the activations.
    tolerance = 4e-2 if weights == "int8" else 1e-5
    return op_counts(net.check(results[0], results[2:5], tolerance=tolerance))


@given(
    st.sampled_from([lstm, gru]),
    st.integers(0, LENGTH + 1),
    st.booleans(),
    st.sampled_from(["slices", "update"]),
    st.sampled_from(["float32", "float16", "int8"]),
)
def test_a_keras_layer_becomes_one_node(cell, rounds, is_fed, spelling, weights):
    counts = layer(cell, rounds=rounds, is_fed=is_fed, spelling=spelling, weights=weights)
    is_fused = bool(rounds and not is_fed)  # ONNX Runtime's LSTM aborts on no steps.
    assert (counts[cell.__name__.upper()], counts["Loop"]) == (is_fused, not is_fused)


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.sampled_from(["TANH", "RELU"]))
def test_gates_may_come_in_any_order(order, last):
    assert layer(lambda *operands: lstm(*operands, order=order, last=last))["LSTM"] == 1


@pytest.mark.parametrize("spelling", ["slices", "update"])
@pytest.mark.parametrize("rounds", [0, 3, LENGTH])
@pytest.mark.parametrize(
    "cell",
    [
        lambda *operands: lstm(*operands, last="SIN"),
        lambda *operands: gru(*operands, one=2.0),
    ],
)
def test_another_cell_stays_a_loop_that_does_not_rebuild_its_list(cell, rounds, spelling):
    counts = layer(cell, rounds=rounds, spelling=spelling)
    assert (counts["Loop"], counts["Less"], counts["ScatterElements"]) == (1, 0, 0)
    assert counts["Concat"] == (rounds != LENGTH)


@pytest.mark.parametrize("cell", [lstm, lambda *operands: gru(*operands, one=2.0)])
def test_a_list_that_starts_as_zeros_is_padded(cell):
    counts = layer(cell, rounds=3, is_fed=True, is_blank=True)
    assert counts["Pad"]


def test_a_loop_that_starts_late_keeps_its_places():
    assert layer(lstm, first=2)["Loop"] == 1
