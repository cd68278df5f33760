"""TensorFlow 1's loops and branches, as the Object Detection API nests them."""

import numpy as np
import pytest

from tests.support import normal


@pytest.fixture
def same_as_session(tf, frozen, imported):
    def check(function, shape, *samples):
        expected = []

        def build(v1):
            x = v1.placeholder("float32", shape, name="x")
            ys = [v1.identity(y, f"y{i}") for i, y in enumerate(tf.nest.flatten(function(v1, x)))]
            with v1.Session() as session:
                expected.extend(session.run(ys, {x: sample}) for sample in samples)

        result = imported(frozen(build), outputs="y?")
        for sample, wanted in zip(samples, expected, strict=True):
            result.assert_gives(wanted, sample)
        assert result.check_nodes(samples[0])
        return result

    return check


def test_detection_for_each_image(same_as_session):
    def detect(v1, images):
        def prepare(image):
            tall = v1.shape(image)[0] > v1.shape(image)[1]
            with v1.control_dependencies([v1.Assert(v1.reduce_all(image < 1e6), ["too large"])]):
                image = v1.cond(tall, lambda: v1.transpose(image, [1, 0, 2]), lambda: image * 2)
            return v1.image.resize_images(image, [4, 4]), v1.shape(image)

        def suppress(found):
            corners = v1.concat([found[:, :2], found[:, :2] + found[:, 2:4]], 1)
            kept = v1.gather(found, v1.image.non_max_suppression(corners, found[:, 4], 9, 0.3, 0.6))
            count = v1.shape(kept)[0]
            pad = v1.pad(kept, [[0, v1.maximum(3 - count, 0)], [0, 0]])
            return v1.cond(count > 3, lambda: kept[:3], lambda: pad), count

        small, shapes = v1.map_fn(prepare, images, ("float32", "int32"))
        found = v1.reshape(
            v1.sigmoid(v1.nn.conv2d(small, normal(3, 3, 2, 5), 1, "SAME")), [-1, 16, 5]
        )
        return shapes, v1.map_fn(suppress, found, ("float32", "int32"))

    same_as_session(detect, [None, None, None, 2], normal(2, 7, 5, 2), normal(3, 4, 6, 2) / 9)


def test_arrays_that_grow_in_a_branch_of_a_loop(same_as_session):
    def collect(v1, x):
        def step(index, count, rows, pieces):
            def keep():
                return count + 1, rows.write(count, x[index])

            count, rows = v1.cond(x[index, 0] > 0, keep, lambda: (count, rows))
            return index + 1, count, rows, pieces.write(index, x[:index])

        rows = v1.TensorArray("float32", 0, dynamic_size=True)
        pieces = v1.TensorArray("float32", 0, dynamic_size=True, infer_shape=False)
        _, count, rows, pieces = v1.while_loop(
            lambda i, *_: i < v1.shape(x)[0], step, (0, 0, rows, pieces)
        )
        return count, rows.stack() @ normal(3, 2), pieces.concat()

    same_as_session(collect, [None, 3], normal(6, 3), np.abs(normal(2, 3)))


def test_loops_and_branches_within_each_other(same_as_session):
    def nest(v1, x):
        def shrink(row):
            return v1.while_loop(
                lambda r: v1.reduce_max(r) > 0.1, lambda r: r * 0.5 + x[0] * 0, [row]
            )

        def both():
            shared = v1.exp(x)
            return v1.map_fn(shrink, shared), v1.cond(flag, lambda: shared, lambda: -shared)

        flag = x[0, 0] > 0
        cases = [(x[0, 1] > limit, lambda n=limit: x + n) for limit in (1.0, 0.0)]
        return v1.cond(flag, both, lambda: (x, x * x)), v1.case(cases, lambda: x * 3)

    same_as_session(nest, [None, 2], *(np.float32([[a, a], [3, 4]]) for a in (2, 0.5, -1)))


def test_a_dynamic_rnn_is_one_node(same_as_session):
    def layer(v1, x):
        def step(state, row):
            total = v1.concat([row, state[0]], 1) @ normal(7, 16) + normal(16)
            i, j, f, o = v1.split(total, 4, 1)
            memory = state[1] * v1.sigmoid(f + 1) + v1.sigmoid(i) * v1.tanh(j)
            return v1.tanh(memory) * v1.sigmoid(o), memory

        return v1.scan(step, x, (v1.zeros([v1.shape(x)[1], 4]),) * 2)[0]

    result = same_as_session(layer, [None, None, 3], normal(5, 2, 3), normal(1, 3, 3))
    assert (result.operators["LSTM"], result.operators["Loop"]) == (1, 0)


def test_a_choice_by_index(tf, same):
    def choose(x, index):
        return tf.switch_case(index, [lambda n=n: x * n for n in (2.0, 3.0, 4.0, 5.0)])

    same(choose, *([normal(2), np.array(index, np.int32)] for index in (0, 1, 2, 3, 9, -1)))
    same(
        lambda x, index: tf.switch_case(index, [lambda: x, lambda: -x]),
        [normal(2), np.array(5, np.int32)],
    )


def test_a_branch_for_training_is_left_out(tf, frozen, imported):
    statistics = [normal(3, seed=seed) ** 2 for seed in range(4)]

    def build(v1):
        x = v1.placeholder("float32", [None, 2, 2, 3])

        def train():
            return v1.nn.fused_batch_norm(x, *statistics[:2])[0] + v1.math.digamma(x)

        def infer():
            return v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]

        v1.identity(v1.cond(v1.placeholder_with_default(False, []), train, infer), "y")

    result, x = imported(frozen(build), outputs="y"), normal(2, 2, 2, 3)
    wanted = tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]
    np.testing.assert_allclose(result.run(x)[0], wanted, rtol=1e-5, atol=1e-6)
    assert not result.operators["If"]
