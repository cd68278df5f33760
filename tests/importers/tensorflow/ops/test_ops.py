"""TensorFlow's own operators, through its converter, against TensorFlow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import UnsupportedError
from onnxfit.importers.tflite import translate_tflite
from tests.support import normal, run

IMAGES, SIZE = [None, None, None, 2], ([2], "int32")
sides = st.integers(1, 40)


def boxes(*shape):
    """Boxes that often overlap, and sometimes leave the unit square."""
    corners = np.random.default_rng(shape).uniform(-0.1, 0.6, (*shape, 2))
    return np.float32(np.concatenate([corners, corners + 0.5], -1))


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


@pytest.mark.parametrize("shape", [[2, 4, 6, 10], [None, None, None, None]])
def test_fourier_transforms(tf, traced, shape):
    def transforms(x, y):
        z, signal = tf.complex(x, y), tf.signal
        complex_ones = signal.fft, signal.ifft, signal.fft2d, signal.ifft2d, signal.fft3d
        return [
            *(transform(z) for transform in (*complex_ones, signal.ifft3d)),
            *(signal.rfft(x, [length]) for length in (7, 16)),
            *(signal.irfft(z, [length]) for length in (9, 18, 32)),
            signal.rfft(x),
            signal.irfft(z),
            signal.rfft2d(x),
            signal.rfft3d(x),
            signal.irfft2d(signal.rfft2d(x) * z[..., :6]),
            signal.irfft3d(signal.rfft3d(x)),
        ]

    arrays = normal(2, 4, 6, 10), normal(2, 4, 6, 10, seed=1)
    traced(transforms, shape, shape).assert_gives(transforms(*arrays), *arrays)


def test_a_spectrogram_and_its_inverse(tf, traced):
    def filtered(audio):
        spectrum = tf.signal.stft(audio, 32, 8)
        phase = tf.exp(1j * tf.cast(tf.math.angle(spectrum), tf.complex64))
        return tf.signal.inverse_stft(tf.cast(tf.abs(spectrum) ** 0.5, tf.complex64) * phase, 32, 8)

    result = traced(filtered, [None, None])
    for audio in (normal(1, 64), normal(2, 100)):
        result.assert_gives(filtered(audio), audio)


def test_complex_arithmetic(tf, traced):
    def arithmetic(x, y):
        z, w = tf.complex(x, y), tf.complex(y + 1, 2.0)
        return [
            *(z + w, z - w, z * w, z / w, -z, tf.math.conj(z), tf.square(z), tf.sqrt(z)),
            *(tf.exp(z), tf.math.log(z), tf.abs(z), tf.math.angle(z), tf.math.imag(z * z)),
            *(tf.matmul(z, w, adjoint_b=True), tf.linalg.adjoint(z), tf.reduce_sum(z, -1)),
            *(tf.concat([z, w], -1), tf.stack([z, w], -1), tf.gather(z, [2, 0], axis=-1)),
            *(tf.pad(z, [[0, 1], [1, 0]]), tf.reshape(z, [-1]), z[..., None, ::-1]),
        ]

    arrays = normal(2, 3), normal(2, 3, seed=1)
    traced(arithmetic, [None, 3], [None, 3]).assert_gives(arithmetic(*arrays), *arrays)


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


def test_non_max_suppression(tf, traced):
    def suppress(corners, scores):
        raw, image = tf.raw_ops, tf.image
        common = {"boxes": corners, "scores": scores, "max_output_size": 8}
        limits = {**common, "iou_threshold": 0.5, "score_threshold": 0.1}
        return [
            raw.NonMaxSuppression(**common, iou_threshold=0.3),
            raw.NonMaxSuppressionV2(**common, iou_threshold=0.3),
            image.non_max_suppression(**limits),
            *raw.NonMaxSuppressionV4(**limits),
            *raw.NonMaxSuppressionV4(**limits, pad_to_max_output_size=True),
            *image.non_max_suppression_with_scores(**limits),
            *image.non_max_suppression_with_scores(**limits, soft_nms_sigma=0.5),
            *raw.NonMaxSuppressionV5(**limits, soft_nms_sigma=0.5, pad_to_max_output_size=True),
            image.non_max_suppression_overlaps(corners @ tf.transpose(corners), scores, 8, 0.9),
        ]

    result = traced(suppress, [None, 4], [None])
    at_the_threshold = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5]]), np.float32([0.9, 0.8])
    for arrays in ((boxes(30), np.abs(normal(30))), at_the_threshold, (boxes(3), -np.ones(3, "f"))):
        result.assert_gives(suppress(*arrays), *arrays)


@pytest.mark.parametrize(("per_box", "pad", "clip"), [(1, False, True), (3, True, False)])
def test_combined_non_max_suppression(tf, traced, per_box, pad, clip):
    def suppress(corners, scores):
        return list(
            tf.image.combined_non_max_suppression(corners, scores, 3, 10, 0.5, 0.4, pad, clip)
        )

    result = traced(suppress, [None, None, per_box, 4], [None, None, 3])
    for count, shift in ((20, 0), (3, 0), (2, -9)):
        arrays = boxes(2, count, per_box), normal(2, count, 3) + shift
        result.assert_gives(suppress(*arrays), *arrays)


def test_tensor_lists(tf, traced):
    def lists(x):
        def fill(array, count):
            def step(index, items):
                return index + 1, items.write(index, x[index] * 2)

            return tf.while_loop(lambda index, _: index < count, step, (0, array))[1]

        count = tf.shape(x)[0]
        grown = fill(
            tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False), count
        )
        return [
            tf.TensorArray(tf.float32, count, element_shape=[1, None]).unstack(x[:, None]).concat(),
            tf.map_fn(lambda row: row - tf.reduce_max(row), x),
            tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True),
            fill(tf.TensorArray(tf.float32, count), count - 1).stack(),
            *(grown.stack(), grown.size(), grown.gather([1, 0]), grown.read(1)),
            tf.TensorArray(tf.float32, count).scatter(tf.range(count)[::-1], x).stack(),
        ]

    result = traced(lists, [None, None])
    for x in (normal(2, 3), normal(5, 1)):
        result.assert_gives(lists(x), x)


def test_list_operators_that_no_tensor_array_uses(tf, traced):
    def lists(x):
        raw, floats = tf.raw_ops, {"element_dtype": tf.float32, "element_shape": -1}
        items = raw.EmptyTensorList(max_num_elements=-1, **floats)
        for row in (x[0], x[1], x[0] * 2):
            items = raw.TensorListPushBack(input_handle=items, tensor=row)
        rest, last = raw.TensorListPopBack(input_handle=items, **floats)
        longer = raw.TensorListResize(input_handle=rest, size=4)
        spread = raw.TensorListScatterV2(tensor=x, indices=[3, 1], element_shape=-1, num_elements=5)
        return [last, *(raw.TensorListStack(input_handle=h, **floats) for h in (longer, spread))]

    traced(lists, [2, None]).assert_gives(lists(normal(2, 3)), normal(2, 3))


def test_items_of_any_length_cannot_be_joined(tf, traced):
    def prefixes(x):
        def step(index, items):
            return index + 1, items.write(index, x[: index + 1])

        items = tf.TensorArray(tf.float32, 3, infer_shape=False)
        return tf.while_loop(lambda index, _: index < 3, step, (0, items))[1].concat()

    with pytest.raises(UnsupportedError, match="may differ in length"):
        traced(prefixes, [None])


def test_a_mapped_function_writes_each_result_once(tf, traced):
    result = traced(lambda x: tf.map_fn(tf.math.cumsum, x), [None, None])
    assert (result.operators["Loop"], result.operators["ScatterND"]) == (1, 0)
    result.assert_gives(np.cumsum(normal(3, 4), 1), normal(3, 4))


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


def test_a_tflite_file_may_hold_them_too(tf, tmp_path):
    function = tf.function(tf.math.erf).get_concrete_function(tf.TensorSpec([3]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.SELECT_TF_OPS]
    (tmp_path / "erf.tflite").write_bytes(converter.convert())
    model, x = translate_tflite(tmp_path / "erf.tflite").model, normal(3)
    np.testing.assert_allclose(run(model, {"x": x})[0], tf.math.erf(x), rtol=1e-6)


def test_one_error_lists_every_missing_operator(tf, traced):
    with pytest.raises(UnsupportedError, match=r"Cholesky, FlexMatrixDeterminant"):
        traced(lambda x: tf.linalg.det(tf.linalg.cholesky(x)), [3, 3])
