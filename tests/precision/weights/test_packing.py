import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxfit
from tests.precision.weights.models import every_reader, feed, formats, stored_types
from tests.runtimes import installed
from tests.support import assert_valid, normal, op_counts, proto, relative_error, run, save

LOSS = {"int8": 0.03, "int4": 0.3}


def assert_near(result, source, weights):
    for each in (feed(1, 1, 1, 1), feed(3, 77, 5, 19)):
        for got, wanted in zip(run(result.path, each, True), run(source, each), strict=True):
            assert 0 < relative_error(got, wanted) < LOSS[weights]


@pytest.mark.parametrize("target", ["generic", "cpu", "cuda"])
@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("weights", LOSS)
def test_every_kind_of_weight_is_read_back_at_other_sizes(tmp_path, weights, precision, target):
    source = every_reader(tmp_path)
    options = {"precision": precision, "target": target, "tolerance": 3.0}
    result = onnxfit.convert(source, weights=weights, **options)
    assert_valid(result.path)
    assert_near(result, source, weights)
    assert stored_types(result.path) <= {"INT8", "UINT8", "UINT4", "FLOAT16", "FLOAT"}
    assert result.result_bytes < (0.3 if weights == "int8" else 0.22) * result.source_bytes
    chosen, counts = formats(result), op_counts(result.path)
    assert chosen.pop("table") == ("int8" if target == "generic" else weights)
    assert set(chosen.values()) == {weights}
    assert counts["MatMulNBits"] == (0 if target == "generic" else 3)
    assert counts["GatherBlockQuantized"] == (0 if target == "generic" else 2)


@pytest.mark.parametrize("weights", LOSS)
@pytest.mark.parametrize("target", ["generic", "webgpu"])
def test_results_run_on_webgpu(tmp_path, weights, target):
    installed.require("webgpu")
    source = every_reader(tmp_path)
    result = onnxfit.convert(source, weights=weights, precision="fp16", target=target, tolerance=3)
    checked = onnxfit.check(result.path, against=source, target="webgpu", tolerance=LOSS[weights])
    assert (checked.evidence, [record for record in checked.outputs if not record.ok]) == (
        "ran",
        [],
    )


@pytest.mark.parametrize("target", ["openvino", "tensorrt", "cpu@1.16"])
def test_other_runtimes_read_int8(tmp_path, target):
    installed.require(target)
    python = installed.python(target) if target in installed.PYTHONS else None
    source = every_reader(tmp_path)
    shape = {"input_ids": (1, 9), "pixels": (1, 32, 4, 4)}
    result = onnxfit.convert(
        source, weights="int8", target=target, target_python=python, shape=shape
    )
    assert result.evidence in ("ran", "compiled")
    assert set(formats(result).values()) == {"int8"}


def fused(path, folder):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(folder / "fused.onnx")
    ort.InferenceSession(path, options)
    return op_counts(folder / "fused.onnx")


@pytest.mark.skipif(ort.__version__ < "1.32", reason="older releases fuse fewer formats")
@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("target", ["generic", "cpu", "cuda"])
def test_products_fuse_though_their_weight_is_tied_or_read_in_two_branches(
    tmp_path, precision, target
):
    text = """(int64[1,N] ids, bool flag) => (float[1,N,320] y) {
        x = Gather(table, ids)
        h = If(flag) <
            then_branch = a () => (float[1,N,64] p) { m = MatMul(x, w) p = Tanh(m) },
            else_branch = b () => (float[1,N,64] q) { q = MatMul(x, w) }>
        y = MatMul(h, head)
    }"""
    table = normal(320, 64)
    source = save(tmp_path, text, {"table": table, "head": table.T, "w": normal(64, 64, std=0.1)})
    result = onnxfit.convert(source, weights="int8", precision=precision, target=target)
    for flag in (False, True):
        given = {"ids": np.array([[3, 300, 7]]), "flag": np.array(flag)}
        assert relative_error(run(result.path, given, True)[0], run(source, given)[0]) < 0.03
    assert result.result_bytes < 1.3 * (320 + 64) * 64
    counts = fused(result.path, tmp_path)
    assert (counts["MatMulNBits"], counts["DequantizeLinear"]) == (3, 0)


def test_bfloat16_reads_them_too(tmp_path):
    result = onnxfit.convert(every_reader(tmp_path), weights="int8", precision="bf16")
    assert result.narrow_share > 0.9
    assert set(formats(result).values()) == {"int8"}


def test_a_float16_source_is_quantised_and_stays_float16(tmp_path):
    source = every_reader(tmp_path)
    result = onnxfit.convert(onnxfit.convert(source, precision="fp16").path, weights="int8")
    assert (result.precision, set(formats(result).values())) == ("fp16", {"int8"})
    assert_near(result, source, "int8")


@pytest.mark.parametrize(
    ("target", "weights"), [("myriad", "int4"), ("cpu@1.16", "int4"), ("opencv@4", "int4")]
)
def test_a_target_that_cannot_read_a_format_says_so_first(tmp_path, target, weights):
    (tmp_path / "model.onnx").write_bytes(b"never read")
    with pytest.raises(onnxfit.UnsupportedError, match=f"cannot read {weights} weights"):
        onnxfit.convert(tmp_path / "model.onnx", weights=weights, target=target)


def test_an_opset_that_is_too_low_is_named(tmp_path):
    with pytest.raises(onnxfit.UsageError, match="needs opset 21, not --opset 17"):
        onnxfit.convert(every_reader(tmp_path), weights="int4", opset=17)


def test_masks_and_tables_of_other_widths_stay_exact(tmp_path):
    text = """(float[96,96] x) => (float[96,96] y, float[80,80] z) {
        h = MatMul(x, w)
        masked = Add(h, mask)
        y = Softmax(masked)
        corner = Slice(h, starts, ends)
        z = Add(corner, anchors)
    }"""
    mask = np.triu(np.full((96, 96), -1e4, np.float32), 1)
    constants = {"w": normal(96, 96, std=0.1), "mask": mask, "anchors": normal(80, 80)}
    source = save(tmp_path, text, constants | {"starts": [0, 0], "ends": [80, 80]})
    result = onnxfit.convert(source, weights="int8")
    assert formats(result) == {"w": "int8", "mask": "float", "anchors": "float"}
    assert {"mask", "anchors"} <= {t.name for t in onnx.load(result.path).graph.initializer}


READERS = {
    "MatMul": ("(float[A,B,{k}] x) => (float[A,B,{n}] y) {{ y = MatMul(x, w) }}", "kn"),
    "vector": ("(float[{k}] x) => (float[{n}] y) {{ y = MatMul(x, w) }}", "kn"),
    "Gemm": ("(float[A,{k}] x) => (float[A,{n}] y) {{ y = Gemm<transB=1>(x, w) }}", "nk"),
    "Conv": ("(float[A,{k},B] x) => (float[A,{n},B] y) {{ y = Conv(x, w) }}", "nk1"),
    "Gather": ("(int32[A,B] x) => (float[A,B,{k}] y) {{ y = Gather(w, x) }}", "nk"),
    "one row": ("(int64 x) => (float[{k}] y) {{ y = Gather(w, x) }}", "nk"),
}


@settings(max_examples=40)
@given(
    st.sampled_from(list(READERS)),
    st.sampled_from([17, 32, 33, 64, 96, 130]),
    st.sampled_from([61, 64, 101]),
    st.sampled_from(list(LOSS)),
    st.sampled_from(["keep", "fp16"]),
    st.sampled_from(["generic", "cpu"]),
)
def test_weights_of_any_shape_are_read_back(reader, k, n, weights, precision, target):
    text, axes = READERS[reader]
    w = normal(*({"k": k, "n": n, "1": 1}[axis] for axis in axes), std=0.1)
    source = proto(text.format(k=k, n=n), {"w": w})
    options = {"weights": weights, "precision": precision, "target": target, "verify": False}
    result = onnxfit.convert(source, **options)
    assert_valid(result.model)
    assert set(formats(result).values()) <= {weights, "int8"}
    declared = source.graph.input[0].type.tensor_type
    x = normal(*(size.dim_value or 5 for size in declared.shape.dim))
    if "Gather" in text:
        x = np.asarray(x * 10).astype(onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    (got,), (wanted,) = run(result.model, {"x": x}, True), run(source, {"x": x})
    assert 0 < relative_error(got, wanted) < LOSS[weights] / 2


@pytest.mark.parametrize(("weights", "products"), [("int8", 0), ("int4", 2)])
def test_an_older_release_gets_only_the_kernels_that_it_has(tmp_path, weights, products):
    result = onnxfit.convert(
        every_reader(tmp_path), weights=weights, target="cpu@1.22", verify=False
    )
    counts = op_counts(result.path)
    assert (counts["MatMulNBits"], counts["GatherBlockQuantized"]) == (products, 0)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("target", ["generic", "webgpu"])
def test_four_bits_may_be_read_twice_and_in_branches(tmp_path, precision, target):
    text = """(float[N,64] x, bool flag) => (float[N,64] y) {
        h = If(flag) <
            then_branch = a () => (float[N,64] p) { m = MatMul(x, w) p = MatMul(m, once) },
            else_branch = b () => (float[N,64] q) { q = MatMul(x, w) }>
        first = MatMul(h, twice)
        y = MatMul(first, twice)
    }"""
    weights = {k: normal(64, 64, std=0.12, seed=n) for n, k in enumerate(("w", "once", "twice"))}
    source = save(tmp_path, text, weights)
    result = onnxfit.convert(
        source, weights="int4", precision=precision, target=target, tolerance=1
    )
    assert set(formats(result).values()) == {"int4"}
    for flag in (False, True):
        given = {"x": normal(9, 64), "flag": np.array(flag)}
        assert relative_error(run(result.path, given, True)[0], run(source, given)[0]) < 0.25
