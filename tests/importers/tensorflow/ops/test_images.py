import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.importers.tensorflow.ops.test_detection import boxes
from tests.support import normal

IMAGES, SIZE = [None, None, None, 2], ([2], "int32")
sides = st.integers(1, 40)


@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("ResizeBicubic", {"half_pixel_centers": True}),
        ("ResizeBicubic", {"align_corners": True}),
        ("ResizeBicubic", {}),
        ("ResizeArea", {"align_corners": True}),
        ("ResizeArea", {}),
    ],
)
def test_resizing_is_exact_at_any_size(tf, traced, operator, settings):
    def resize(images, size):
        return getattr(tf.raw_ops, operator)(images=images, size=size, **settings)

    result = traced(resize, IMAGES, SIZE)

    @given(st.tuples(st.integers(2, 40), st.integers(2, 40)), st.tuples(sides, sides))
    def check(old, new):
        arrays = normal(2, *old, 2), np.int32(new)
        result.assert_gives(resize(*arrays), *arrays)

    check()


@pytest.mark.parametrize("method", ["bilinear", "bicubic", "lanczos3", "gaussian", "mitchellcubic"])
def test_antialiased_resizing(tf, traced, method):
    def resize(images, size):
        return tf.image.resize(images, size, method, antialias=True)

    result = traced(resize, IMAGES, SIZE)
    for size in ([5, 23], [16, 4]):
        arrays = normal(2, 17, 11, 2), np.int32(size)
        result.assert_gives(resize(*arrays), *arrays)


@pytest.mark.parametrize(
    ("method", "shape", "size", "node"),
    [
        ("bilinear", IMAGES, (13, 7), "Resize"),
        ("nearest", IMAGES, (13, 7), "Resize"),
        ("bicubic", [None, 9, 6, 2], (18, 24), "Resize"),
        ("area", [None, 9, 6, 2], (3, 3), "AveragePool"),
    ],
)
def test_a_constant_size_is_one_node(tf, traced, method, shape, size, node):
    result, x = traced(lambda x: tf.image.resize(x, size, method), shape), normal(2, 9, 6, 2)
    assert result.operators[node] == 1
    assert set(result.operators) <= {node, "Transpose"}
    result.assert_gives(tf.image.resize(x, size, method), x)


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crop_and_resize(tf, traced, method):
    def crop(images, corners, indices, size):
        return tf.image.crop_and_resize(images, corners, indices, size, method, 7.0)

    result = traced(crop, IMAGES, [None, 4], ([None], "int32"), SIZE)
    corners = np.concatenate([boxes(4), np.float32([[0, 0, 1, 1], [1, 1, 0, 0]])])
    for size in ([5, 3], [1, 4]):
        arrays = normal(2, 7, 6, 2), corners, np.int32([0, 1, 1, 0, 1, 0]), np.int32(size)
        result.assert_gives(crop(*arrays), *arrays)


@pytest.mark.parametrize("method", ["NEAREST", "BILINEAR"])
def test_a_projective_transform(tf, same, method):
    def warp(images, transforms):
        return [
            tf.raw_ops.ImageProjectiveTransformV3(
                images=images,
                transforms=transforms,
                output_shape=[9, 8],
                fill_value=2.0,
                interpolation=method,
                fill_mode=mode,
            )
            for mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
        ]

    transforms = np.float32([2.1, 0.63, -9.31, -0.47, 1.83, -3.27, 0.011, 0.017]) + normal(
        2, 8, std=0.01
    )
    same(warp, [normal(2, 5, 6, 2), transforms], tolerance=1e-4)


def test_colours(tf, same):
    def adjust(x):
        image = tf.image
        return [
            *(image.adjust_hue(x, turn) for turn in (0.3, -0.45)),
            *(image.adjust_saturation(x, factor) for factor in (0.4, 3.0)),
            *(image.adjust_contrast(x, 1.7), image.rgb_to_hsv(x), image.hsv_to_rgb(x)),
            *(image.rgb_to_grayscale(x), image.rgb_to_yuv(x), image.per_image_standardization(x)),
        ]

    pixels = np.random.default_rng(0).random((2, 6, 5, 3), np.float32)
    same(adjust, [pixels], [np.round(pixels[:1] * 2) / 2])  # Greys, black, and equal colours.
