import json
import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxfit
from onnxfit import cli
from onnxfit.precision.weights import packing
from onnxfit.report.terminal import summarise_conversion
from tests import pipeline
from tests.precision.weights.models import branches, every_reader, formats
from tests.support import normal, relative_error, run, run_in_numpy, save

UNSEEN = {"x": normal(300, 128, seed=9)}


def loss(path, source):
    return relative_error(run(path, UNSEEN, True)[0], run(source, UNSEEN, True)[0])


def test_only_the_weight_that_matters_gets_more_bits(tmp_path):
    source = branches(tmp_path)
    result = onnxfit.convert(source, weights="int4", tolerance=0.05, report=tmp_path / "r.html")
    assert formats(result) == {"faint": "int4", "strong": "int8", "fainter": "int4"}
    assert [record.rule for record in result.weights if record.name == "strong"] == [
        "weight-accuracy"
    ]
    assert loss(result.path, source) < 0.05
    assert result.path.name == "model_int4.onnx"
    assert "weight-accuracy" in (tmp_path / "r.html").read_text("utf-8")


def test_a_larger_budget_buys_accuracy_and_the_summary_leads_with_the_loss(tmp_path):
    source, losses = branches(tmp_path), []
    for budget in (36_000, 44_000, 100_000):
        result = onnxfit.convert(source, weights="int4", max_size=budget)
        assert result.path.stat().st_size <= budget
        losses.append(loss(result.path, source))
        stated = re.match(r"  loss +y: error (\S+),", summarise_conversion(result).split("\n")[1])
        assert float(stated[1]) == pytest.approx(losses[-1], rel=0.5)
    assert losses[0] > 5 * losses[1] > 10 * losses[2]


@pytest.mark.parametrize("budget", ["1kB", "31kB"])
def test_the_least_size_is_named_and_can_be_had(tmp_path, capsys, budget):
    command = ["convert", str(source := branches(tmp_path)), "--weights", "int4", "--max-size"]
    assert cli.main([*command, budget])
    least = re.search(r"least size is about ([\d.]+) kB", capsys.readouterr().err)[1]
    assert list(tmp_path.iterdir()) == [source]
    assert cli.main([*command, f"{least}kB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["result_bytes"] > 900 * float(least)


def test_a_budget_replaces_the_default_tolerance_but_not_the_user_s(tmp_path):
    text = """(float[N,128] x) => (float[N,128] y) {
        a = MatMul(x, w)
        b = MatMul(x, nearly)
        ta = Tanh(a)
        tb = Tanh(b)
        y = Sub(ta, tb)
    }"""
    w = normal(128, 128, std=0.05)
    source = save(tmp_path, text, {"w": w, "nearly": w + normal(128, 128, std=0.005, seed=1)})
    assert loss(onnxfit.convert(source, weights="int4").path, source) < 0.3
    assert loss(onnxfit.convert(source, weights="int4", max_size=24_000).path, source) > 0.5
    with pytest.raises(onnxfit.VerificationError, match="'y' is out of tolerance"):
        onnxfit.convert(source, weights="int4", max_size=24_000, tolerance=0.3)
    with pytest.raises(onnxfit.VerificationError, match="only by storing no weight in int8"):
        onnxfit.convert(source, weights="int8", tolerance=1e-4)


@pytest.mark.parametrize("precision", ["keep", "fp16"])
@pytest.mark.parametrize("budget", [None, 40_000])
def test_a_fault_far_below_the_loss_is_not_written(tmp_path, monkeypatch, precision, budget):
    scales = packing._Store._scales

    def too_large(self, b, scale, **keywords):
        return b.Mul(scales(self, b, scale, **keywords), 1.04)

    monkeypatch.setattr(packing._Store, "_scales", too_large)
    with pytest.raises(onnxfit.VerificationError, match="against the rounded weights"):
        onnxfit.convert(branches(tmp_path), weights="int4", precision=precision, max_size=budget)


def test_float16_does_not_overflow_beside_int4(tmp_path):
    text = """(float[N,64] x) => (float[N,64] y) {
        n = LayerNormalization(x, gain)
        h = MatMul(n, w)
        a = Relu(h)
        huge = MatMul(a, w2)
        y = LayerNormalization(huge, gain)
    }"""
    weights = {"w": normal(64, 64, std=30), "w2": normal(64, 64, std=90, seed=1)}
    source = save(tmp_path, text, weights | {"gain": np.ones(64, np.float32)})
    result = onnxfit.convert(source, weights="int4", precision="fp16", tolerance=0.5)
    assert (result.narrow_share, result.proved_share) == (1, 1)
    given = {"x": np.concatenate([weights["w"].T, normal(50, 64, std=1e3)])}
    assert relative_error(run_in_numpy(result.path, given)[0], run(source, given)[0]) < 0.2


def test_a_quantised_source_is_left_so(tmp_path):
    first = onnxfit.convert(branches(tmp_path), weights="int8").path
    quantize_dynamic(
        tmp_path / "model.onnx", dynamic := tmp_path / "dynamic.onnx", reduce_range=True
    )
    for source in (first, dynamic):
        result = onnxfit.convert(source, tmp_path / "again.onnx", weights="int4")
        assert "quantised already" in " ".join(result.notes)
        assert loss(result.path, source) < 1e-6
    with pytest.raises(onnxfit.UnsupportedError, match="nothing fits"):
        onnxfit.convert(first, weights="int4", max_size=40_000)


def test_keep_fp32_and_no_verify(tmp_path):
    result = onnxfit.convert(branches(tmp_path), weights="int4", keep_fp32="first", verify=False)
    assert formats(result) == {"faint": "float", "strong": "int4", "fainter": "int4"}
    assert "not measured" in summarise_conversion(result)
    with pytest.raises(onnxfit.UsageError, match="--max-size goes with --weights"):
        onnxfit.convert(branches(tmp_path), max_size=10**6)


@pytest.mark.parametrize("tool", ["dynamic", "int8", "int4"])
def test_check_gives_a_quantised_file_a_tolerance_that_still_finds_faults(tmp_path, tool):
    source, path = branches(tmp_path), tmp_path / "quantised.onnx"
    if tool == "dynamic":
        quantize_dynamic(source, path)
    else:
        onnxfit.convert(source, path, weights=tool, target="cpu", verify=False)
    assert onnxfit.check(path, against=source, target="cpu").ok
    model = onnx.load(path)
    codes = max(
        (t for t in model.graph.initializer if "strong" in t.name), key=onnx.TensorProto.ByteSize
    )
    codes.raw_data = codes.raw_data[::-1]
    assert not onnxfit.check(model, against=source, target="cpu").ok


def test_a_folder_shares_its_budget_and_takes_the_names_of_transformers_js(tmp_path):
    (models := tmp_path / "repository" / "onnx").mkdir(parents=True)
    (models.parent / "config.json").write_text("{}")
    every_reader(models)
    branches(models, "small.onnx")
    options = {"weights": "int4", "precision": "fp16"}
    result = onnxfit.convert(models.parent, tmp_path / "out", max_size=170_000, **options)
    assert [file.name for file in result.files] == ["model_q4f16.onnx", "small_q4f16.onnx"]
    assert 140_000 < sum(file.stat().st_size for file in result.files) <= 170_000
    with pytest.raises(onnxfit.UnsupportedError, match="least size is about 1"):
        onnxfit.convert(models.parent, tmp_path / "none", max_size=100_000, **options)


def test_a_decoder_is_judged_by_its_next_token_on_text_of_its_own(tmp_path):
    result = onnxfit.convert(pipeline.save_model(tmp_path, pipeline.LANGUAGE_MODEL), weights="int8")
    logits = next(record for record in result.outputs if record.name == "logits")
    assert "its own text" in result.inputs.samples[-1]
    assert (logits.measure, logits.tokens >= 256) == ("divergence", True)
