import onnxfit
from onnxfit.precision.ranking import Ranking
from tests.support import normal, relative_error, run, run_in_numpy, save


def test_alike_layers_are_narrowed_singly_where_one_price_would_move_them_all(
    tmp_path, monkeypatch
):
    layers = " ".join(f"h{n} = MatMul(t, w{n}) y{n} = Sin(h{n})" for n in range(8))
    total = ", ".join(f"y{n}" for n in range(8))
    text = f"(float[N,64] x) => (float[N,64] y) {{ t = Tanh(x) {layers} y = Sum({total}) }}"
    source = save(tmp_path, text, {f"w{n}": normal(64, 64, std=3, seed=n) for n in range(8)})
    sample, unseen = {"x": normal(300, 64)}, {"x": normal(77, 64, seed=1)}
    result = onnxfit.convert(source, precision="fp16", data=sample)
    assert relative_error(run_in_numpy(result.path, unseen)[0], run(source, unseen)[0]) < 0.006
    monkeypatch.setattr(Ranking, "pruned", lambda self, widened, most_blame: widened)
    assert result.narrow_share > onnxfit.convert(source, precision="fp16", data=sample).narrow_share
