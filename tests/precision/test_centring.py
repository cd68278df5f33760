import numpy as np
import pytest

import onnxfit
from tests.support import normal, relative_error, run, run_in_numpy, save


def offset_layers(folder, settings=""):
    """Each layer adds a large offset, which the next one's bias takes out again."""
    weights = {"offset": 30 + normal(16, 1, 1), "w0": normal(16, 16, 1, 1, std=0.3)}
    lines = ["s = Tanh(x) c0 = Conv(s, w0) t0 = Tanh(c0)"]
    for n in (1, 2, 3):
        w = weights[f"w{n}"] = normal(16, 8, 3, 1, std=0.2, seed=n)
        halves = weights["offset"].reshape(2, 8)
        weights[f"b{n}"] = -np.einsum("goik,gi->go", w.reshape(2, 8, 8, 3), halves).ravel()
        weights[f"b{n}"] += normal(16, std=0.5, seed=n)
        lines += [
            f"a{n} = Add(t{n - 1}, offset)",
            f"r{n} = Abs(a{n})",
            f"c{n} = Conv<group=2{settings}>(r{n}, w{n}, b{n})",
            f"t{n} = Tanh(c{n})",
        ]
    text = f"(float[N,16,H,W] x) => (float[N,16,A,B] t3) {{ {' '.join(lines)} }}"
    return save(folder, text, weights)


def test_layers_with_large_offsets_are_centred_and_stay_right_at_other_sizes(tmp_path):
    source = offset_layers(tmp_path)
    sample = {"x": normal(2, 16, 20, 8)}
    result = onnxfit.convert(source, precision="fp16", data=sample, report=tmp_path / "r.html")
    assert (result.narrow_share, "centred" in " ".join(result.notes)) == (1, True)
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "model.onnx",
        "model_fp16.onnx",
        "r.html",
    ]
    for x in (normal(1, 16, 7, 1, std=5), normal(3, 16, 9, 5, std=0.5) + 1):
        wanted = run(source, {"x": x})[0]
        assert relative_error(run_in_numpy(result.path, {"x": x})[0], wanted) < 0.005


@pytest.mark.parametrize("settings", [", pads=[1,0,1,0]", ', auto_pad="SAME_UPPER"', ""])
def test_padding_and_generated_samples_give_no_centre(tmp_path, settings):
    data = {"x": normal(2, 16, 20, 8)} if settings else None
    source = offset_layers(tmp_path, settings)
    result = onnxfit.convert(source, precision="fp16", data=data, io="narrow")
    assert result.narrow_share < 0.7
    assert "centred" not in " ".join(result.notes)
