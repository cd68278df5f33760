import numpy as np
import pytest

import onnxfit
from tests.support import normal, relative_error, run, run_in_numpy, save


@pytest.mark.parametrize("axis", [1, -1])
def test_with_no_float32_a_norm_over_any_axis_keeps_its_squares_in_range(tmp_path, axis):
    text = f"""(float[N,16,L,16] x) => (float[N,16,L,16] y) {{
        h = MatMul(x, w)
        squares = Mul(h, h)
        energy = ReduceMean<axes=[{axis}]>(squares)
        guarded = Add(energy, epsilon)
        level = Sqrt(guarded)
        y = Div(h, level)
    }}"""
    weights = {"w": normal(16, 16, std=200), "epsilon": np.float32(1e5)}
    source = save(tmp_path, text, weights, opset=17)
    (profile := tmp_path / "half.toml").write_text(
        'format = 2\nname = "half"\nrounds_float32 = true'
    )
    result = onnxfit.convert(source, target=profile, data={"x": normal(1, 16, 2, 16)})
    assert {node.dtype for node in result.nodes} == {"float16"}
    for std in (0.2, 2):  # The epsilon matters to the first.
        feed = {"x": normal(3, 16, 9, 16, std=std)}
        assert relative_error(run_in_numpy(result.path, feed)[0], run(source, feed)[0]) < 0.005
