import numpy as np
import pytest

from tests.support import normal


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_windows(tf, traced, padding):
    def windows(x):
        return [
            tf.nn.max_pool3d(x, (2, 3, 2), (1, 2, 3), padding),
            tf.nn.avg_pool3d(x, (2, 3, 2), (1, 2, 3), padding),
            tf.image.extract_patches(x[0], [1, 2, 3, 1], [1, 3, 2, 1], [1, 2, 1, 1], padding),
        ]

    result = traced(windows, [None, None, None, None, 2])
    for x in (normal(1, 3, 7, 6, 2), normal(2, 2, 6, 7, 2)):
        result.assert_gives(windows(x), x)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pools_and_morphology(tf, same, padding):
    def windows(x):
        nn, steps = tf.nn, ([1, 2, 1, 1], padding, "NHWC", [1, 1, 2, 1])
        return [
            *(pool(x, (3, 2), (2, 3), padding) for pool in (nn.max_pool2d, nn.avg_pool2d)),
            nn.max_pool2d(x, 2, 1, [[0, 0], [1, 0], [0, 1], [0, 0]]),
            nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], padding),
            tf.raw_ops.MaxPoolV2(
                input=x, ksize=[1, 2, 2, 1], strides=[1, 1, 2, 1], padding=padding
            ),
            *(
                nn.max_pool_with_argmax(x, k, 3, padding, include_batch_in_index=k == 2)
                for k in (2, 3)
            ),
            *(
                f(x, h, *steps)
                for f in (nn.dilation2d, nn.erosion2d)
                for h in (normal(2, 3, 4), np.ones((3, 3, 4), "f"))
            ),
            tf.extract_volume_patches(x[..., None], [1, 2, 2, 2, 1], [1, 1, 2, 2, 1], padding),
            nn.local_response_normalization(x, 1, 1.5, 0.5, 0.7),
        ]

    same(windows, [normal(2, 7, 6, 4)], [normal(1, 6, 8, 4)], dynamic=(0, 1, 2))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_convolutions(tf, same, padding):
    def convolutions(x):
        nn, (batch, height, width, _) = tf.nn, tf.unstack(tf.shape(x))
        grown = [batch, 2 * height + (padding == "VALID"), 3 * width, 5]
        explicit = [[0, 0], [2, 0], [1, 1], [0, 0]]
        statistics = [normal(4, seed=seed) ** 2 for seed in range(4)]
        return [
            nn.conv2d(x, normal(3, 2, 4, 5), (2, 1), padding),
            nn.conv2d(x, normal(3, 3, 2, 6), 1, explicit),
            nn.conv2d(x, tf.transpose(x[:, :2, :3], [1, 2, 3, 0]), 1, padding),
            nn.separable_conv2d(x, normal(3, 3, 4, 2), normal(1, 1, 8, 3), [1, 2, 2, 1], padding),
            nn.conv3d(x[..., None], normal(2, 3, 2, 1, 2), [1, 1, 2, 1, 1], padding),
            nn.conv2d_transpose(x, normal(3, 3, 5, 4), grown, (2, 3), padding),
            nn.conv2d_transpose(x, normal(3, 3, 4, 4), tf.shape(x), 1, explicit),
            nn.depthwise_conv2d_backprop_input(tf.shape(x), normal(3, 3, 4, 1), x, [1] * 4, "SAME"),
            tf.raw_ops.FusedPadConv2D(
                input=x[:1],
                paddings=explicit,
                filter=normal(3, 3, 4, 2),
                mode="REFLECT",
                strides=[1] * 4,
                padding=padding,
            ),
            *(
                tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=t)
                for t in (False, True)
            ),
            nn.depth_to_space(x, 2),
        ]

    same(convolutions, [normal(2, 7, 6, 4)], [normal(1, 6, 8, 4)], dynamic=(0, 1, 2))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_dilated_convolution_is_one_node(tf, same, padding):
    def dilated(x):
        return [
            tf.nn.atrous_conv2d(x, normal(3, 3, 2, 3), 2, padding),
            tf.compat.v1.nn.convolution(x[:, 0], normal(2, 2, 3), padding, dilation_rate=[3]),
            tf.nn.depthwise_conv2d(x, normal(2, 3, 2, 2), [1] * 4, padding, dilations=[3, 2]),
        ]

    result = same(dilated, [normal(2, 7, 6, 2)], [normal(1, 6, 8, 2)], dynamic=(0, 1, 2))
    nodes = [node for node in result.source.model.graph if node.op_type == "Conv"]
    assert [node.attributes["dilations"].value for node in nodes] == [(2, 2), (1, 3), (3, 2)]
    assert not result.operators["Mod"]  # No padding depends on the size.


def test_channels_first(keras, imported):
    first, x = {"data_format": "channels_first"}, keras.Input((2, None, 6, 6))
    y = keras.layers.Conv3DTranspose(3, (1, 4, 4), (1, 2, 2), "same", **first)(x)
    model = keras.Model(x, keras.layers.BatchNormalization(1)(y))
    imported(model).assert_gives(model(normal(1, 2, 5, 6, 6)), normal(1, 2, 5, 6, 6))
