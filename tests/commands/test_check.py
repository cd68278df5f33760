import numpy as np
import onnx
import pytest

import onnxfit
from onnxfit.cli import main
from tests.precision import traps
from tests.support import assert_valid, dense_model, normal, proto, relative_error, run

F16 = np.float16
OVERFLOW = """(float[4,8] x) => (float[4,8] y) {
    h = Cast<to=10>(x)
    [square] s = Mul(h, h)
    [divide] d = Div(s, h)
    y = Cast<to=1>(d)
}"""
LOUD = {"x": np.full((4, 8), 1000, np.float32)}


def causes(result):
    return "\n".join(f"{problem.node}: {problem.cause}" for problem in result.problems)


def test_overflow_that_a_cpu_hides_is_found_at_its_node():
    result = onnxfit.check(proto(OVERFLOW), data=LOUD)
    assert "square: Mul overflows" in causes(result)
    assert "divide: Div overflows" not in causes(result)
    assert all(problem.fix for problem in result.problems)
    assert onnxfit.check(proto(OVERFLOW), data={"x": normal(4, 8)}).ok


def broken_model():
    text = """(float16[1,1,4,4] x) => (float16[1,1,8,8] y) {
        [up] big = Resize<mode="nearest">(square, "", scales)
        [square] square = Mul(x, x)
        y = Sqrt(big)
    }"""
    return proto(text, {"scales": F16([1, 1, 2, 2])})


def test_every_problem_is_listed_at_once():
    found = causes(onnxfit.check(broken_model(), data={"x": np.full((1, 1, 4, 4), 300, F16)}))
    for words in ("up: ", "order", "x: it is float16", "square: Mul overflows"):
        assert words in found


def test_convert_repairs_it_and_says_what_the_reference_was():
    feed = {"x": normal(1, 1, 4, 4)}
    result = onnxfit.convert(broken_model(), io="float32", data=feed)
    assert_valid(result.model)
    assert any("repaired float32 copy" in note for note in result.notes)
    expected = np.abs(feed["x"]).repeat(2, 2).repeat(2, 3)
    assert relative_error(run(result.model, feed)[0], expected) < 2e-3
    assert onnxfit.check(result.model, data=feed).ok


def test_against_finds_the_first_value_that_diverges(tmp_path):
    source = dense_model(tmp_path)
    wrong = onnx.load(onnxfit.convert(source, precision="fp16").path)
    next(node for node in wrong.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    assert onnxfit.check(wrong).ok
    assert "active: the first value that diverges is 'a'" in causes(onnxfit.check(wrong, source))


def test_a_mean_overflows_only_where_sums_are_narrow():
    model = proto("(float16[8192] x) => (float16[1] y) { [mean] y = ReduceMean(x) }")
    options = {"data": {"x": np.full(8192, 100, F16)}, "io": "narrow"}
    assert "mean: ReduceMean overflows" in causes(onnxfit.check(model, **options))
    assert onnxfit.check(model, target="cuda", **options).ok


def test_a_missing_kernel_is_named_and_the_status_is_1(tmp_path, capsys):
    text = "(int32[4] a, int32[4] b) => (bool[4] y) { [compare] y = Greater(a, b) }"
    onnx.save(proto(text, opset=13), path := tmp_path / "model.onnx")
    assert main(["check", str(path), "--target", "myriad"]) == 1
    assert "compare: myriad lacks Greater" in capsys.readouterr().out
    assert main(["check", str(path)]) == 0


@pytest.mark.parametrize(
    "name",
    [
        "attention_fully_padded",
        "residual_overflow",
        "non_max_suppression",
        "random_times_zero",
        "loop_carried",
    ],
)
def test_our_own_results_pass(tmp_path, name):
    source, feed = traps.save(name, tmp_path)
    result = onnxfit.check(
        onnxfit.convert(source, precision="fp16", data=feed).path, source, data=feed
    )
    assert (result.ok, result.evidence) == (True, "simulated")


def small(body):
    return proto(f"(float[4] x) => (float[4] y) {{ {body} }}")


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("a = Add(x, y) y = Relu(a)", ["cycle"]),
        ("a = Add(x, p) y = Add(a, q)", ["'p', which nothing", "'q', which nothing"]),
        ("a = Neg(x) a = Abs(x) y = Relu(a)", ["'a' is declared twice"]),
        ("y = Relu<slope=1>(x)", ["slope"]),
    ],
)
def test_an_unsound_graph_is_listed_by_check_and_refused_by_convert(body, found):
    result = onnxfit.check(small(body))
    assert (result.ok, len(result.problems)) == (False, len(found))
    assert all(words in causes(result) for words in found)
    with pytest.raises(onnxfit.GraphError, match=found[0]):
        onnxfit.convert(small(body))


@pytest.mark.parametrize(
    "body",
    [
        "a = Neg(x) a = Abs(a) y = Neg(a)",
        "y = Neg(a) a = Abs(x) a = Abs(x)",
        "y = Abs(x) y = Neg(y)",
    ],
)
def test_a_name_declared_twice_is_repaired_where_its_meaning_is_clear(body):
    assert "declared twice" in causes(onnxfit.check(small(body)))
    repaired = onnxfit.convert(small(body)).model
    assert_valid(repaired)
    assert np.array_equal(run(repaired, {"x": normal(4)})[0], -abs(normal(4)))


def test_a_clamped_epsilon_is_a_problem_until_samples_show_it_harmless():
    text = "(float[4] x) => (float[4] y) { a = Abs(x) b = Add(a, eps) y = Log(b) }"
    source, clamped = (proto(text, {"eps": np.float32(eps)}) for eps in (1e-12, 1e-7))
    assert "'eps' is 1e-07, and 1e-12" in causes(onnxfit.check(clamped, source))
    assert onnxfit.check(clamped, source, data={"x": np.float32([2, 3, 4, 5])}).ok


def test_against_follows_the_shape_that_was_fixed(tmp_path):
    source = dense_model(tmp_path)
    assert onnxfit.check(onnxfit.convert(source, shape={"N": 5}).path, source).ok


def test_check_leads_with_the_first_divergence_and_groups_the_rest(tmp_path, capsys):
    caches = [f"present_{layer}" for layer in range(40)]
    ports = ", ".join(f"float[4,8] {name}" for name in (*caches, "logits"))
    pasts = ", ".join(f"float[4,8] past_{layer}" for layer in range(40))
    layers = " ".join(f"{name} = Add(a, past_{layer})" for layer, name in enumerate(caches))
    text = f"(float[4,8] x, {pasts}) => ({ports}) {{ h = MatMul(x, w) [act] a = Tanh(h) {layers}"
    onnx.save(proto(text + " logits = MatMul(a, w) }", {"w": normal(8, 8)}), tmp_path / "m.onnx")
    wrong = onnx.load(path := onnxfit.convert(tmp_path / "m.onnx", precision="fp16").path)
    next(node for node in wrong.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    onnx.save(wrong, path)
    assert main(["check", str(path), "--against", str(tmp_path / "m.onnx")]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 12
    assert "act: the first value that diverges" in lines[1]
    assert next(line for line in lines if line.startswith("  output")).split()[1] == "logits:"
    assert not any("convert --precision fp16" in line for line in lines)
