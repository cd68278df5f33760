"""The user's arrays and pictures, in the forms in which people have them."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx_ir import DataType
from PIL import Image

from onnxfit.errors import InputError, UsageError
from onnxfit.options import Options
from onnxfit.samples import gather_samples
from onnxfit.samples.given.casting import LossError, convert
from onnxfit.samples.io_change import IoChange
from tests.samples.trial import i64, trial
from tests.support import normal, parse

TWO = """(float[1,N,3] x, int64[1,N] ids) => (float[1,N,3] y) {
    rows = Gather(table, ids)
    y = Add(x, rows)
}"""
TABLE = {"table": normal(9, 3)}
X, IDS = normal(1, 4, 3), i64([1, 2, 3, 4])
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 10, 3), np.uint8)


def echo(*ports, **options):
    names = [port.split()[-1] for port in ports]
    body = " ".join(f"{name}2 = Identity({name})" for name in names)
    return trial(f"({', '.join(ports)}) => ({'2, '.join(ports)}2) {{ {body} }}", **options)


@pytest.mark.parametrize(
    "contents",
    [
        {"x": X, "ids": IDS},
        {"x": X.astype(np.float64), "ids": IDS.astype(np.int32)},
        {"x": X.astype(">f4"), "ids": IDS.astype(np.float64)},
        {"x": np.asfortranarray(X[0]), "ids": IDS[0]},
        {"x": X[None], "ids": IDS[None]},
        {"arr_0": X, "arr_1": IDS},
        {"arr_0": IDS, "arr_1": X},
        {"x": X, "arr_0": IDS},
        {"x": X, "ids": IDS, "label": 7},
    ],
)
@pytest.mark.parametrize("form", [np.savez, np.savez_compressed, list])
def test_untidy_samples_equal_clean_ones(contents, form, tmp_path):
    if form is list:
        data = {name: np.asarray(array).tolist() for name, array in contents.items()}
    else:
        form(data := tmp_path / "sample.npz", **contents)
    (sample,) = trial(TWO, TABLE, data=data).samples
    (feed,) = sample.steps()
    assert not sample.generated and feed.keys() == {"x", "ids"}
    np.testing.assert_array_equal(feed["x"], X, strict=True)
    np.testing.assert_array_equal(feed["ids"], IDS, strict=True)


@pytest.mark.parametrize("shape", [(5, 1, 4, 3), (5, 4, 3)])
def test_stacked_samples_are_taken_one_by_one(shape):
    stack = normal(*shape)
    result = trial(TWO, TABLE, data={"x": stack, "ids": IDS})
    assert [sample.label for sample in result.samples] == [f"data[0][{i}]" for i in range(5)]
    np.testing.assert_array_equal(result.values("x"), stack.reshape(5, 1, 4, 3), strict=True)


def test_a_small_batch_stays_whole_and_a_data_set_is_cut_up():
    assert echo("float[batch,3] x", data={"x": normal(16, 3)}).shapes("x") == [(16, 3)]
    rows = normal(20, 3)
    parts = echo("float[batch,3] x", data={"x": rows}).values("x")
    assert list(map(len, parts)) == [8, 8, 4] and np.array_equal(np.concatenate(parts), rows)
    assert echo("float[points,3] x", data={"x": rows}).shapes("x") == [(20, 3)]


def test_inputs_left_out_agree_with_the_given_ones(tmp_path):
    np.save(tmp_path / "anything.npy", normal(7, 3))
    result = trial(TWO, TABLE, data=tmp_path / "anything.npy")
    assert result.shapes("ids") == [(1, 7)] and result.refused == 0


@pytest.mark.parametrize("extra", [{}, {"table": np.zeros((9, 3))}])
def test_an_initializer_that_is_an_input_may_be_given(extra):
    text = TWO.replace("ids)", "ids, float[9,3] table)", 1)
    result = trial(text, TABLE, data={"x": X, "ids": IDS, **extra})
    (steps,) = result.outputs.values()
    assert np.array_equal(steps[0]["y"], X) == bool(extra)


@pytest.mark.parametrize(
    ("data", "problem", "got"),
    [
        ({"x": normal(1, 3, 4)}, "another shape", "x: float32[1,3,4]"),
        ({"x": X.astype(float) * 1e300}, "float32 cannot hold", "x: float64[1,4,3]"),
        ({"x": X * 1j}, "complex", "x: complex64[1,4,3]"),
        ({"x": X.astype(str)}, "holds text", "[1,4,3]"),
        ({"x": X, "ids": IDS / 2}, "int64 cannot hold its value 0.5", "ids: float64[1,4]"),
        ({"X": X, "ids": IDS}, "no input called 'X'", "X: float32[1,4,3]"),
        ({"x": normal(2, 4, 3), "ids": np.ones((3, 4))}, "different numbers", "ids: float64[3,4]"),
        ({"x": None}, "not optional", "x: nothing"),
        ({}, "feeds no input", "none"),
    ],
)
def test_a_misfit_shows_what_is_expected_beside_what_came(data, problem, got):
    with pytest.raises(InputError) as caught:
        trial(TWO, TABLE, data=[data])
    headline, expects, has = str(caught.value).splitlines()
    assert problem in headline and got in has
    assert "x: float32[1,N,3]" in expects or "ids: int64[1,N]" in expects


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"arr_0": normal(1, 4)}, "which input each unnamed array is for"),
        ({"a": normal(5, 4), "b": normal(5, 4)}, "could also be one batch"),
        ({"a": [[1, 2], [3]]}, "is no array"),
    ],
)
def test_what_is_ambiguous_is_not_guessed(data, problem):
    with pytest.raises(InputError, match=problem):
        echo("float[1,4] a", "float[N,4] b", data=data)


def test_a_sample_that_the_source_refuses_is_named(tmp_path):
    np.savez(tmp_path / "far.npz", x=X, ids=IDS + 100)
    with pytest.raises(InputError, match=r"far\.npz.*Gather"):
        trial(TWO, TABLE, data=tmp_path)


def test_strings_sequences_and_empty_optionals_pass():
    data = {"a": np.array([b"caf\xc3\xa9"]), "b": [[1, 2], [3]], "c": None}
    result = echo("string[1] a", "seq(float[N]) b", "optional(float[1]) c", data=data)
    (feed,) = result.samples[0].steps()
    assert feed["a"].tolist() == ["café"] and feed["c"] is None
    assert [(item.dtype, len(item)) for item in feed["b"]] == [(np.float32, 2), (np.float32, 1)]


def test_bfloat16_survives_being_saved(tmp_path):
    np.save(tmp_path / "x.npy", original := X.astype(ml_dtypes.bfloat16))
    assert np.array_equal(convert(np.load(tmp_path / "x.npy"), DataType.BFLOAT16), original)


@given(
    arrays.arrays(arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(), 1),
    st.sampled_from(["INT8", "UINT8", "INT32", "UINT64", "INT64", "BOOL", "FLOAT16", "FLOAT"]),
)
def test_an_integer_is_converted_exactly_or_not_at_all(array, name):
    with np.errstate(over="ignore"):
        is_exact = array.astype(DataType[name].numpy()).item() == array.item()
    if is_exact:
        assert convert(array, DataType[name]).item() == array.item()
    else:
        with pytest.raises(LossError):
            convert(array, DataType[name])


@pytest.mark.parametrize("stacked", [False, True])
def test_samples_are_not_kept_in_memory(stacked, tmp_path):
    frames = np.ones((40, 1, 1 << 16), np.float32)
    for index, array in enumerate([frames] if stacked else frames):
        np.savez(tmp_path / f"{index}.npz", x=array)
    model = parse("(float[1,N] x) => (float[1,N] y) { y = Relu(x) }")
    tracemalloc.start()
    samples = gather_samples(model, Options(data=[tmp_path]), {}, lambda sample: sample.steps())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(samples) == 40 and peak < frames.nbytes / 5


@pytest.fixture
def picture(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path


@pytest.mark.parametrize(
    ("port", "image", "expected"),
    [
        ("float[N,3,H,W]", "range=0,1", PIXELS.transpose(2, 0, 1)[None] / 255),
        ("float[1,8,10,3]", "range=-1,1 bgr", PIXELS[None, ..., ::-1] / 127.5 - 1),
        ("uint8[H,W,3]", None, PIXELS),
        ("int8[2,H,W,3]", None, np.stack([PIXELS.astype(int) - 128] * 2)),
        ("int8[H,W,3]", "bgr", PIXELS[..., ::-1].astype(int) - 128),
    ],
)
def test_a_picture_takes_the_ports_layout_and_type(picture, port, image, expected):
    (value,) = echo(f"{port} x", data=picture, image=image).values("x")
    assert value.shape == expected.shape
    np.testing.assert_allclose(value, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("port", "sample_shape", "expected"),
    [
        ("float[1,3,20,20]", {}, (1, 3, 20, 20)),
        ("float[1,H,W,3]", {"H": 16}, (1, 16, 20, 3)),
        ("float[N,1,H,W]", {"x": [1, 1, 6, 7]}, (1, 1, 6, 7)),
        ("float[N,28,28]", {}, (1, 28, 28)),
    ],
)
def test_a_picture_takes_the_size_that_is_asked_for(picture, port, sample_shape, expected):
    result = echo(f"{port} x", data=picture, image="range=0,1", sample_shape=sample_shape)
    assert result.shapes("x") == [expected]


def test_normalised_pixels_are_quantised_for_a_quantised_port(picture):
    text = "(int8[1,H,W,3] x) => (float[1,H,W,3] y) { y = DequantizeLinear(x, scale, zero) }"
    weights = {"scale": np.float32(0.01), "zero": np.int8(5)}
    (steps,) = trial(text, weights, data=picture, image="range=-1,1").outputs.values()
    np.testing.assert_allclose(steps[0]["y"][0], PIXELS / 127.5 - 1, atol=0.0051)


def test_normalisation_is_never_guessed(picture):
    with pytest.raises(UsageError, match="--image range=0,1"):
        echo("float[1,3,8,8] x", data=picture)


@pytest.mark.parametrize("ports", [["float[1,80] a"], ["uint8[H,W,3] a", "uint8[H,W,3] b"]])
def test_a_picture_needs_exactly_one_input_that_takes_it(picture, ports):
    with pytest.raises(InputError, match=r"a\.png: it is an image.*expects a: "):
        echo(*ports, data=picture, image="imagenet")


def test_integers_for_a_port_that_was_quantised_are_its_steps():
    model = parse("(float[1,3] x) => (float[1,3] y) { y = Identity(x) }")
    changes = {"x": IoChange(quantization=(0.5, 10, DataType.UINT8))}
    data = [{"x": np.uint8([10, 11, 14])}, {"x": np.float32([0, 0.5, 2])}]
    samples = gather_samples(model, Options(data=data), {}, lambda sample: None, changes)
    assert [sample.steps()[0]["x"].tolist() for sample in samples] == [[[0, 0.5, 2]]] * 2
