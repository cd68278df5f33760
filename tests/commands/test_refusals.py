"""A profile that claims too much is corrected by the runtime itself."""

import numpy as np
import pytest

import onnxfit
from tests.runtimes import installed
from tests.support import normal, op_counts, relative_error, run, save

CHAIN = """(float[2, 4] x) => (float[2, 4] y) {{
    a = MatMul(x, w)  b = Tanh(a)  [first] c = {0}(b)  d = MatMul(c, w)
    [second] e = {0}(d)  f = Sigmoid(e)  y = {1}(f) }}"""


@pytest.fixture
def boastful(tmp_path):
    path = tmp_path / "boastful.toml"
    path.write_text('format = 2\nname = "all"\nrunner = "myriad"\nmax_opset = 13')
    return {"target": path, "target_python": installed.myriad_python()}


def chain(folder, *op_types):
    return save(folder, CHAIN.format(*op_types), {"w": normal(4, 4)}, opset=13)


def test_each_refused_kind_of_node_is_found_and_lowered(boastful, tmp_path):
    source, feed = chain(tmp_path, "Abs", "HardSigmoid"), {"x": normal(2, 4, seed=1)}

    result = onnxfit.convert(source, **boastful)

    assert result.evidence == "compiled"
    assert not {"Abs", "HardSigmoid"} & set(op_counts(result.path))
    assert relative_error(run(result.path, feed)[0], run(source, feed)[0]) < 1e-6


def test_a_node_with_no_lowering_is_named_with_the_runtime_s_words(boastful, tmp_path):
    source = chain(tmp_path, "Atan", "Neg")

    with pytest.raises(
        onnxfit.UnsupportedError, match=r"(?s)MYRIAD.*Atan.*first, second: the runtime"
    ):
        onnxfit.convert(source, **boastful)
    assert "first" in [problem.node for problem in onnxfit.check(source, **boastful).problems]


def test_a_node_that_is_refused_only_in_16_bits_stays_float32(tmp_path):
    (profile := tmp_path / "all.toml").write_text('format = 2\nname = "all"\nrunner = "tensorrt"')
    text = """(float[1, 16, 16, 16] x) => (float[1, 16, 16, 16] y) {
        a = Conv(x, w)  [sample] b = GridSample(a, g)  y = Conv(b, w) }"""
    source = save(tmp_path, text, {"w": normal(16, 16, 1, 1), "g": np.tanh(normal(1, 16, 16, 2))})
    feed = {"x": normal(1, 16, 16, 16)}

    result = onnxfit.convert(
        source,
        target=profile,
        target_python=installed.python("tensorrt"),
        precision="fp16",
        data=feed,
    )

    assert result.narrow_share == 1
    assert "has no float16 kernel" in next(n.reason for n in result.nodes if n.name == "sample")
