import numpy as np

from tests.support import normal


def test_real_arithmetic(tf, traced):
    def arithmetic(x):
        m, small = tf.math, tf.tanh(x)
        return [
            *(f(x) for f in (m.erf, m.erfc, m.tan, m.atan, m.sinh, m.cosh, m.asinh, m.softplus)),
            *(f(small) for f in (m.asin, m.acos, m.atanh, m.reciprocal, m.log1p, m.expm1)),
            *(f(x) for f in (tf.nn.selu, tf.nn.softsign)),
            *(f(m.log(m.round(x))) for f in (m.is_nan, m.is_inf, m.is_finite)),
            tf.einsum("bii->bi", x),
            tf.einsum("...ij,...kj->...ik", x, x),
            tf.einsum("bij,bjk->k", x, x),
            tf.linalg.band_part(x, -1, 0),
            tf.linalg.band_part(x, 1, 1),
            tf.roll(x, [1, -2], [0, -1]),
            m.divide_no_nan(x, m.round(x)),
            tf.clip_by_value(x, -small, 2.0),
        ]

    x = normal(2, 4, 4)
    traced(arithmetic, [None, 4, 4]).assert_gives(arithmetic(x), x)


def test_quotients_and_what_is_near_zero(tf, same):
    def arithmetic(x, y):
        m, raw, whole = tf.math, tf.raw_ops, tf.cast(x * 20, tf.int32)
        some, divisor = tf.round(y), tf.cast(tf.sign(y) * 3, tf.int32)
        return [
            *(m.lgamma(x * 3), m.lgamma(y * y * 50), tf.matmul(x, y, True, a_is_sparse=True)),
            *(m.log1p(x * 1e-6), m.expm1(x * 1e-6), m.log1p(x * x * 0.01), m.expm1(x * 0.01)),
            *(m.multiply_no_nan(x / some, some), m.xdivy(some, x), m.xlogy(some, y * y)),
            *(m.xlog1py(some, y * y), tf.truncatediv(x, y), tf.truncatemod(x, y), raw.Inv(x=x)),
            *(f(whole, divisor) for f in (tf.truncatediv, tf.truncatemod, m.floordiv, m.floormod)),
            *(tf.bitwise.left_shift(whole, 3), tf.bitwise.right_shift(whole, 2), ~whole),
            *(whole & divisor, whole | divisor, whole ^ divisor, tf.round(whole), m.rint(x * 2)),
            *(
                raw.ApproximateEqual(x=x, y=y, tolerance=0.5),
                tf.nn.l2_loss(x),
                tf.linalg.cross(x, y),
            ),
            *(m.reduce_euclidean_norm(x, 1), raw.LinSpace(start=x[0, 0], stop=y[0, 0], num=5)),
            *(
                m.cumprod(some),
                m.cumprod(x, -1, exclusive=True, reverse=True),
                m.cumsum(x, 1, True),
            ),
        ]

    same(arithmetic, [normal(4, 3), normal(4, 3, seed=1)], [normal(2, 3), normal(2, 3, seed=1)])


def test_losses_and_ranks(tf, same):
    def losses(logits, labels):
        return [
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
            tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-logits), logits),
            tf.math.in_top_k(labels, logits, 2),
        ]

    same(losses, [normal(5, 4), np.int32([0, 3, 1, 1, 2])])


def test_simulated_quantisation(tf, same):
    def rounded(x):
        q, ends = tf.quantization, np.float32([[-1.3, 0.2, -4], [0.9, 2, -1]])
        return [
            q.fake_quant_with_min_max_args(x, -1.1, 2, 4),
            q.fake_quant_with_min_max_vars(x, -0.6, 0.6, narrow_range=True),
            q.fake_quant_with_min_max_vars_per_channel(x, *ends),
            q.quantize_and_dequantize_v2(x, -1.5, 1.0, range_given=True),
            q.quantize_and_dequantize_v2(x, 0.0, 1.0, False, 4, True, "HALF_UP"),
            q.quantize_and_dequantize_v2(x, *ends, narrow_range=True, axis=1),
        ]

    same(rounded, [normal(40, 3)])


def test_a_models_own_gradients(tf, same):
    kernel, bias = normal(3, 3, 2, 4), tf.constant(normal(4))

    def saliency(x):
        with tf.GradientTape() as tape:
            tape.watch([x, bias])
            h = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 2, "SAME"), bias))
            h = tf.nn.max_pool2d(tf.tanh(h) * tf.sigmoid(h), 2, 1, "VALID")[:, 1:]
            h = tf.math.rsqrt(tf.nn.softplus(h)) + tf.sqrt(1 + h) * tf.reduce_mean(h, 3, True)
            score = tf.reduce_sum(
                tf.nn.relu6(h)
                + tf.nn.selu(tf.nn.elu(tf.nn.leaky_relu(h - 2)))
                + tf.math.reciprocal(h)
            )
        return tape.gradient(score, [x, bias])

    same(saliency, [normal(2, 7, 6, 2)], [normal(1, 7, 6, 2)])


def test_draws_follow_their_distributions(tf, traced):
    def draws(x):
        shape = tf.shape(x)
        return (
            tf.random.truncated_normal(shape),
            tf.random.uniform(shape, -2, 3, tf.int32),
            tf.random.shuffle(x),
        )

    x = np.arange(20_000, dtype=np.float32)
    truncated, whole, shuffled = traced(draws, [None]).run(x)
    assert (np.abs(truncated).max() <= 2, round(float(truncated.std()), 1)) == (True, 0.9)
    assert np.allclose(np.bincount(whole + 2), 4000, rtol=0.1)
    assert (np.sort(shuffled) == x).all() and (shuffled != x).any()
