"""Seeded random graphs, imported and simplified, against TensorFlow."""

import numpy as np
import pytest

from onnxfit.options import Options
from onnxfit.passes.manager import Context
from onnxfit.passes.prepare import prepare
from onnxfit.targets import load_profile
from tests.support import relative_error, run


def layers(tf, rng):
    """Each takes two tensors of [batch, 6, 6, 4], and makes a third."""
    nn, pick = tf.nn, lambda *choices: choices[rng.integers(len(choices))]

    def weights(*shape):
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype("f")

    def constant():
        return weights(*pick((1,), (4,), (6, 1), (6, 1, 4), (1, 6, 6, 1)))

    def padded(x):
        before, after = rng.integers(0, 3, 2)
        margins = [[0, 0], [before, 2 - before], [after, 2 - after], [0, 0]]
        return pick(
            lambda: tf.pad(x, margins, pick("CONSTANT", "REFLECT", "SYMMETRIC")),
            lambda: tf.pad(x, margins, constant_values=0.5),
        )()

    def flat_product(x, y):
        rows, others = tf.reshape(x, [-1, 4]), tf.reshape(y, [-1, 4])[:4]
        return tf.reshape(
            pick(nn.relu, nn.relu6, tf.tanh)(
                tf.matmul(rows, others, transpose_b=pick(True, False))
            ),
            tf.shape(x),
        )

    activations = nn.relu, nn.relu6, nn.elu, nn.swish, nn.gelu, nn.leaky_relu, nn.softmax, tf.abs
    arithmetic = (
        tf.add,
        tf.subtract,
        tf.multiply,
        tf.maximum,
        tf.minimum,
        tf.math.squared_difference,
    )
    reductions = (
        tf.reduce_mean,
        tf.reduce_max,
        tf.reduce_min,
        tf.reduce_logsumexp,
        tf.math.reduce_std,
    )
    return [
        flat_product,
        lambda x, y: pick(*activations)(x),
        lambda x, y: pick(*arithmetic)(x, y),
        lambda x, y: pick(*arithmetic)(*[x, constant()][:: pick(1, -1)]),
        lambda x, y: x - pick(*reductions)(y, pick(1, -1, [1, 2]), keepdims=True),
        lambda x, y: nn.conv2d(x, weights(pick(1, 2, 3), 3, 4, 4), 1, "SAME", dilations=pick(1, 2)),
        lambda x, y: nn.atrous_conv2d(x, weights(3, 3, 4, 4), pick(2, 3), "SAME"),
        lambda x, y: nn.conv2d(padded(x), weights(3, 3, 4, 4), 1, "VALID"),
        lambda x, y: nn.depthwise_conv2d(x, weights(3, 3, 4, 1), [1] * 4, "SAME"),
        lambda x, y: pick(nn.max_pool2d, nn.avg_pool2d)(padded(x), 3, 1, "VALID"),
        lambda x, y: nn.conv2d_transpose(x[:, ::2, 1::2], weights(3, 3, 4, 4), tf.shape(x), 2),
        lambda x, y: tf.image.resize(
            nn.avg_pool2d(x, 3, 2, "SAME"), [6, 6], pick("bilinear", "nearest")
        ),
        lambda x, y: nn.batch_normalization(
            x, *nn.moments(x, pick(3, [1, 2]), keepdims=True), weights(4), weights(4), 0.1
        ),
        lambda x, y: nn.bias_add(tf.tensordot(x, weights(4, 4), 1), weights(4)),
        lambda x, y: nn.softmax(tf.matmul(x, y, transpose_b=True)) @ x,
        lambda x, y: tf.einsum("bhwc,bkwc->bhwk", x, y[:, :4]) / 4,
        lambda x, y: tf.transpose(x, [0, 2, 1, 3]),
        lambda x, y: tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [-1, 6, 6, 4]),
        lambda x, y: tf.concat(
            [tf.split(x, 2, axis := pick(1, 2, -1))[1], tf.split(y, 2, axis)[0]], axis
        ),
        lambda x, y: tf.stack(tf.unstack(x, axis=1)[::-1], 2),
        lambda x, y: tf.gather(x, rng.integers(0, 4, 4), axis=3),
        lambda x, y: nn.depth_to_space(nn.space_to_depth(x, 2)[..., ::-1], 2),
        lambda x, y: tf.clip_by_value(x, -0.5, pick(0.5, 6.0)),
        lambda x, y: nn.l2_normalize(x + 0.1, -1),
        lambda x, y: tf.map_fn(lambda one: one * weights(4), x),
        lambda x, y: tf.cond(tf.shape(x)[0] > 2, lambda: nn.relu(x), lambda: x + y),
    ]


def check_graph(tf, traced, seed):
    def graph(x):
        rng, values = np.random.default_rng(seed), [x]
        choices = layers(tf, rng)
        for index in rng.integers(len(choices), size=10):
            values.append(choices[index](values[-1], values[rng.integers(len(values))]))
        return values[-1], values[5]

    result = traced(graph, [None if seed % 2 else 3, 6, 6, 4])
    options = Options(target=("generic", "cpu")[seed % 4 // 2])
    prepare(result.source.model, Context(load_profile(options.target), options, None))
    x = np.random.default_rng(seed).normal(size=(3, 6, 6, 4)).astype("f")
    (expected,) = result.source.reference.run([{"x0": x}]).steps
    for got, wanted in zip(
        run(result.source.model, {"x0": x}, optimise=True), expected.values(), strict=True
    ):
        assert relative_error(got, wanted) < 1e-4


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_keeps_its_answers(tf, traced, seed):
    check_graph(tf, traced, seed)
