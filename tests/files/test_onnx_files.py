import os
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import onnxfit
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.tensors import MappedTensor
from tests.precision import traps
from tests.support import assert_valid, dense_model, normal, proto, relative_error, run

DTYPES = [
    ir.DataType[name]
    for name in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT64", "UINT8", "BOOL", "INT4")
]


@st.composite
def tensors(draw, name):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.sampled_from([(), (0,), (3,), (33, 65), (9001,)]))
    values = (
        np.random.default_rng(draw(st.integers(0, 9))).integers(0, 7, shape).astype(dtype.numpy())
    )
    if draw(st.booleans()):
        return numpy_helper.from_array(np.asarray(values), name)
    return helper.make_tensor(name, int(dtype), shape, np.ravel(values))


def contents(model):
    arrays = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    branch = model.graph.node[-1].attribute[0].g
    arrays |= {t.name: numpy_helper.to_array(t) for t in branch.initializer}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@given(tensors("a"), tensors("b"), tensors("inner"), st.booleans(), st.sampled_from(["auto", 5000]))
def test_reading_and_writing_equal_onnx_load(tmp_path_factory, a, b, inner, external, chunk):
    folder = tmp_path_factory.mktemp("round")
    model = proto(
        """(bool flag) => (bool y) { y = If(flag) <
            then_branch = t() => (bool p) { p = Not(flag) },
            else_branch = e() => (bool q) { q = Identity(flag) }> }"""
    )
    model.graph.initializer.extend([a, b])
    model.graph.node[0].attribute[0].g.initializer.append(inner)
    expected = contents(model)
    onnx.save(
        model,
        folder / "a.onnx",
        save_as_external_data=external,
        location="a.data",
        size_threshold=1,
    )
    mapped = read_onnx(folder / "a.onnx").model
    assert contents(ir.to_proto(mapped)) == expected
    write_onnx(mapped, folder / "b.onnx", chunk)
    assert contents(onnx.load(folder / "b.onnx")) == expected


def test_large_weights_stay_in_the_file(tmp_path):
    weights = read_onnx(dense_model(tmp_path)).model.graph.initializers.values()
    assert all(isinstance(value.const_value, MappedTensor) for value in weights)


def test_metadata_names_and_dynamic_dimensions_survive(tmp_path):
    model = onnx.load(dense_model(tmp_path))
    model.doc_string, model.producer_name, model.model_version = "About.", "trainer", 7
    model.graph.output[0].doc_string = "Scores."
    helper.set_model_props(model, {"labels": "cat,dog"})
    result = onnxfit.convert(model, precision="fp16").model
    assert (result.doc_string, result.producer_name, result.model_version) == (
        "About.",
        "trainer",
        7,
    )
    assert {entry.key: entry.value for entry in result.metadata_props}["labels"] == "cat,dog"
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


def test_sparse_initializers_stay_sparse():
    model = proto("(float[4,64] x) => (float[4,64] y) { y = MatMul(x, w) }")
    values, indices = (
        numpy_helper.from_array(normal(200), "w"),
        numpy_helper.from_array(np.arange(200) * 20),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [64, 64]))
    result, feed = onnxfit.convert(model, precision="fp16").model, {"x": normal(4, 64)}
    (sparse,) = result.graph.sparse_initializer
    assert (sparse.values.data_type, list(sparse.values.dims)) == (10, [200])
    assert relative_error(run(result, feed)[0], run(model, feed)[0]) < 2e-3


def test_a_port_of_maps_survives():
    text = """(float[N,4] x) => (float[N,2] p) {
        h = MatMul(x, w)
        p = Softmax(h)
        named = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 5]>(p)
    }"""
    model = proto(text, {"w": normal(4, 2)}, domains={"ai.onnx.ml": 1})
    entry = helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, None))
    model.graph.output.append(
        helper.make_value_info("named", helper.make_sequence_type_proto(entry))
    )
    result = onnxfit.convert(model, precision="fp16").model
    assert_valid(result)
    assert result.graph.output == model.graph.output
    assert list(run(result, {"x": normal(1, 4)})[1][0]) == [3, 5]


def test_external_data_is_split_into_chunks(tmp_path):
    result = onnxfit.convert(
        dense_model(tmp_path), tmp_path / "X.onnx", precision="fp16", external_data=9000
    )
    assert [file.name for file in result.files] == ["X.onnx", "X.onnx_data", "X.onnx_data_1"]
    onnx.checker.check_model(result.path, full_check=True)


def test_past_protobufs_limit_the_weights_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxfit.files.onnx_writer.PROTOBUF_BYTES", 10_000)
    source = dense_model(tmp_path)
    assert len(onnxfit.convert(source, precision="fp16").files) == 2
    with pytest.raises(onnxfit.OutputError, match="--external-data never"):
        onnxfit.convert(source, precision="fp16", external_data="never")


def with_external_data(folder, location="weights.bin"):
    model = onnx.load(dense_model(folder))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_a_model_in_the_hugging_face_cache_converts(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    with_external_data(blobs)
    for name, blob in (("model.onnx", "1f"), ("weights.bin", "2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert (
        onnxfit.convert(snapshot / "model.onnx", precision="fp16").path
        == snapshot / "model_fp16.onnx"
    )
    assert onnxfit.check(snapshot / "model.onnx").ok


@pytest.mark.parametrize("name", ["MODEL.ONNX", "no extension", "modèle d'été.onnx", "a.tflite"])
def test_the_format_comes_from_the_contents(tmp_path, name):
    source = dense_model(tmp_path).rename(tmp_path / name)
    assert onnxfit.convert(source, precision="fp16", verify=False).path.exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b"PK\x03\x04broken", "zip archive"),
        (b"just some words", "cannot read model.onnx as ONNX"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(onnxfit.InputError, match=cause):
        onnxfit.convert(tmp_path / "model.onnx", precision="fp16")


def test_a_file_that_is_cut_short_says_so(tmp_path):
    source = dense_model(tmp_path)
    source.write_bytes(source.read_bytes()[:20_000])
    with pytest.raises(onnxfit.InputError, match="cut short"):
        onnxfit.convert(source)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("gone.bin", "is missing"),
        ("../secret", "outside"),
        ("..\\secret", "outside"),
        ("/secret", "outside"),
    ],
)
def test_external_data_has_to_be_in_the_models_folder(tmp_path, location, cause):
    (tmp_path / "secret").write_bytes(bytes(100_000))
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(onnxfit.InputError, match=cause):
        onnxfit.convert(with_external_data(folder, location))


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_a_link_out_of_the_folder_is_refused(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(100_000))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(onnxfit.InputError, match="link out of"):
        onnxfit.convert(with_external_data(folder, "link"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (float[2] y) { a = Add(x, y) y = Relu(a) }", "cycle"),
        ("(float[2] x) => (float[2] y) { y = Add(x, nowhere) }", "nothing defines"),
        ("(float[9999999,9999999] x) => (float[1,1] y) { y = ReduceMax(x) }", "past the limit"),
    ],
)
def test_an_unsound_graph_is_refused(text, cause):
    with pytest.raises(onnxfit.InputError, match=cause):
        onnxfit.convert(proto(text))


def test_a_tensor_that_declares_more_than_it_holds_is_refused():
    model = proto("(float[2] x) => (float[2] y) { y = Add(x, w) }", {"w": normal(2)})
    model.graph.initializer[0].dims[0] = 1 << 30
    with pytest.raises(onnxfit.InputError, match="does not fill its shape"):
        onnxfit.convert(model)


@pytest.mark.parametrize(("levels", "cause"), [(22, "1,000,000 nodes"), (40, "nested more than")])
def test_functions_that_multiply_are_refused_before_they_are_inlined(levels, cause):
    header = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    functions = [
        f"{header} F{n} (a) => (c) {{ b = f.F{n + 1}(a) c = f.F{n + 1}(b) }}" for n in range(levels)
    ]
    last = f"{header} F{levels} (a) => (c) {{ c = Relu(a) }}"
    text = " ".join(["(float[2] x) => (float[2] y) { y = f.F0(x) }", *functions, last])
    with pytest.raises(onnxfit.InputError, match=cause):
        onnxfit.convert(proto(text, domains={"f": 1}))


@pytest.mark.parametrize(
    "name", ["loop_carried", "local_function", "lstm_gru", "batch_norm_opset9", "external_data"]
)
def test_damaged_files_convert_or_give_our_own_error(tmp_path, name):
    source, _ = traps.save(name, tmp_path)
    content, rng, refused = source.read_bytes(), random.Random(name), 0
    for _ in range(150):
        damaged = bytearray(content)
        for _ in range(
            rng.randint(1, 3)
        ):  # The structure lies at the two ends, around the weights.
            damaged[rng.randrange(-200, min(900, len(content)))] = rng.randrange(256)
        source.write_bytes(damaged)
        try:
            onnxfit.convert(source, tmp_path / "out.onnx", precision="fp16", verify=False)
        except onnxfit.InputError, onnxfit.UnsupportedError:
            refused += 1
    assert 20 < refused < 150
