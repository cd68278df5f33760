"""XNNPACK runs three of these operators. The others are held to statements in numpy."""

import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import UnsupportedError
from tests.importers.tflite.flatbuffer import XNNPACK, Net, assert_close, run_steps
from tests.support import assert_valid, normal

SAME, VALID = 1, 2
pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
seeds = st.integers(0, 99)


def imported(name, inputs, options, outputs=1):
    net = Net()
    net.returns(net.op(name, [net.input(x) for x in inputs], options, [np.float32] * outputs))
    model = net.translate().model
    assert_valid(model)
    return run_steps(model, [inputs])[0]


def pooling(padding, strides, window):
    return struct.pack("<10i", padding, *strides[::-1], *window[::-1], *[0] * 5)


@given(pairs, pairs, st.sampled_from([SAME, VALID]), st.booleans())
def test_transpose_convolution(strides, overhang, padding, is_dynamic):
    kernel, size = np.add(strides, overhang) - 1, np.array([3, 4])
    wanted = size * strides + (kernel - strides) * (padding == VALID)
    net = Net()
    operands = [net.input(normal(1, *size, 2)), normal(3, *kernel, 2), normal(3)]
    y = net.tensor(np.float32, [1, *wanted.tolist(), 3])
    net.op("Convolution2DTransposeBias", operands, struct.pack("<3i", padding, *strides[::-1]), y)
    net.returns(y)
    [[expected]] = net.litert(kernels=XNNPACK)
    for tensor in (operands[0], y) if is_dynamic else ():
        net.graph.tensors[tensor].shapeSignature = [1, -1, -1, net.graph.tensors[tensor].shape[3]]
    assert_close(run_steps(net.translate().model, [net.feed])[0][0], expected)


@given(pairs, pairs, st.sampled_from([SAME, VALID]), seeds)
def test_pooling_counts_within_each_window(strides, window, padding, seed):
    x = normal(2, 5, 6, 2, seed=seed).round()  # The first of equals wins.
    totals = np.maximum(np.subtract(window, 1) - np.array([4, 5]) % strides, 0) * (padding == SAME)
    pads = [(0, 0), *((n // 2, n - n // 2) for n in totals), (0, 0)]
    views = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, pads, constant_values=-np.inf), window, (1, 2)
    )[:, :: strides[0], :: strides[1]]
    views = views.reshape(*views.shape[:4], -1)
    pooled, index = imported("MaxPoolingWithArgmax2D", [x], pooling(padding, strides, window), 2)
    assert_close(pooled, views.max(-1))
    assert_close(index, (views.argmax(-1) + 0.1).astype(np.float32))


@pytest.mark.parametrize("window", [(2, 2), (2, 3)])
def test_unpooling_undoes_pooling(window):
    net, options, shape = Net(), pooling(VALID, window, window), [1, 4, 6, 3]
    small = [1, 4 // window[0], 6 // window[1], 3]
    halves = [net.tensor(np.float32, small) for _ in range(2)]
    net.op("MaxPoolingWithArgmax2D", [net.input(normal(*shape))], options, halves)
    y = net.op("MaxUnpooling2D", halves, options, net.tensor(np.float32, shape))
    net.returns(y)
    [[actual]], x = run_steps(net.translate().model, [net.feed]), net.feed[0]
    tiles = x.reshape(1, small[1], window[0], small[2], window[1], 3)
    assert_close(actual, (tiles * (tiles == tiles.max((2, 4), keepdims=True))).reshape(shape))


def rotation(angle):
    matrix = np.eye(4)
    matrix[:2, :2] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return matrix


def shift(x, y):
    matrix = np.eye(4)
    matrix[:2, 3] = x, y
    return matrix


@given(seeds, st.sampled_from([0.0, 1.0, -2.5]), st.sampled_from([1, 4]))
def test_landmarks_to_transform_matrix(seed, target, right):
    landmarks, subset = normal(1, 9, 3, std=30, seed=seed), [0, 2, 3, 7, 8]
    options = {"left_rotation_idx": 1, "right_rotation_idx": right, "subset_idxs": subset}
    options |= {"output_width": 12, "output_height": 8, "scale_x": 1.5, "scale_y": 2.0}
    options["target_rotation_radians"] = target
    dx, dy, _ = landmarks[0, right] - landmarks[0, 1]
    angle = target - np.arctan2(dy, dx)
    turned = landmarks[0, subset, :2] @ rotation(angle)[:2, :2].T
    centre = rotation(-angle)[:2, :2] @ (turned.min(0) + turned.max(0)) / 2
    scale = np.diag([*np.ptp(turned, axis=0) * [1.5 / 12, 2.0 / 8], 1, 1])
    expected = shift(*centre) @ rotation(-angle) @ scale @ shift(-6, -4)
    [matrix] = imported("Landmarks2TransformMatrix", [landmarks], options)
    assert_close(matrix, expected[None].astype(np.float32))


@pytest.mark.parametrize("axes", [2, 3])
def test_transform_landmarks(axes):
    landmarks, matrix = normal(1, 5, axes), normal(1, 4, 4)
    expected = landmarks.copy()
    expected[..., :2] = landmarks[..., :2] @ matrix[0, :2, :2].T + matrix[0, :2, 3]
    assert_close(imported("TransformLandmarks", [landmarks, matrix], None)[0], expected)


@pytest.mark.parametrize("matrix", [np.eye(4), shift(2.2, -0.7) @ rotation(0.6) * 1.1])
def test_transform_tensor_bilinear(matrix):
    image, expected = normal(1, 5, 7, 2), np.zeros((1, 6, 8, 2), np.float32)
    for row, column in itertools.product(range(6), range(8)):
        x, y = (matrix @ [column + 0.5, row + 0.5, 0, 1])[:2] - 0.5
        if 0 <= x <= 6 and 0 <= y <= 4:
            down, across = (np.maximum(1 - abs(np.arange(n) - at), 0) for n, at in ((5, y), (7, x)))
            expected[0, row, column] = np.einsum("h,w,hwc->c", down, across, image[0])
    inputs, options = [image, matrix[None].astype(np.float32)], {"output_height": 6}
    [crop] = imported("TransformTensorBilinear", inputs, options | {"output_width": 8})
    assert_close(crop, expected)


def test_the_first_version_is_refused_and_not_misread():
    with pytest.raises(UnsupportedError, match="first version"):
        imported("TransformLandmarks", [normal(1, 1, 1, 6), normal(1, 1, 4, 4)], {"dimensions": 2})
