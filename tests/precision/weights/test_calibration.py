import numpy as np
import pytest

import onnxfit
from onnxfit.precision.weights import calibration, candidates
from tests.support import normal, run, save


@pytest.fixture
def seen(monkeypatch):
    """The moments that each weight was rounded by."""
    found, stream = {}, calibration.stream_moments

    def watched(*arguments):
        for batch in stream(*arguments):
            found.update({w.value.name: next(iter(each.values())) for w, each in batch.items()})
            found["batches"] = found.get("batches", 0) + 1
            yield batch

    monkeypatch.setattr(candidates, "stream_moments", watched)
    return found


def test_layers_run_a_few_at_a_time_on_the_whole_model_s_values(tmp_path, seen):
    layers = "\n".join(
        f"h{n} = MatMul(x{n}, w{n})\n t{n} = Tanh(h{n})\n x{n + 1} = Sum(x{n}, t{n}, x0)"
        for n in range(40)
    )
    weights = {f"w{n}": normal(32, 32, std=0.02, seed=n) for n in range(40)}
    text = f"(float[N,32] x0) => (float[N,32] x39, float[N,32] x40) {{ {layers} }}"
    source, x = save(tmp_path, text, weights), normal(70, 32)
    onnxfit.convert(source, weights="int8", data={"x0": x})
    rows = run(source, {"x0": x})[0]
    assert seen["batches"] == 3
    np.testing.assert_allclose(seen["w39"]._sums[0], rows.T @ rows, rtol=1e-3, atol=1.0)


def test_a_convolution_is_measured_on_its_patches(tmp_path, seen):
    text = """(float[1,4,H,W] x) => (float[1,32,H,W] y) {
        y = Conv<pads=[2,1,2,1], dilations=[2,1]>(x, w) }"""
    kernel, x = normal(32, 4, 3, 3), normal(1, 4, 9, 11).cumsum(-1)
    source = save(tmp_path, text, {"w": kernel})
    onnxfit.convert(source, weights="int8", data={"x": x})
    flat, y = kernel.reshape(32, -1), run(source, {"x": x})[0].reshape(32, -1)
    np.testing.assert_allclose(flat @ seen["w"]._sums[0] @ flat.T, y @ y.T, rtol=1e-3, atol=1.0)
