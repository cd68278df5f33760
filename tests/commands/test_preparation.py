import logging
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest

import onnxfit
from onnxfit.cli import main
from onnxfit.passes import manager
from onnxfit.passes.simplify.fuse.padding import absorb_pad
from tests.support import dense_model, normal, op_counts, proto, relative_error, run, save

PADDED = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    padded = Pad(x, pads)
    c = Conv(padded, w)
    y = Mul(c, gain)
}"""
WEIGHTS = {"pads": [0, 0, 2, 2, 0, 0, 0, 0], "w": normal(4, 4, 3, 3), "gain": normal(4, 1, 1)}


def test_a_pass_that_moves_the_last_bit_of_a_chaotic_model_is_left_out():
    text = """(float[4,8] x) => (float[4,8] y) {
        same = Identity(x)
        h = MatMul(same, w)
        phase = Mul(h, huge)
        y = Sin(phase)
    }"""
    model = proto(text, {"w": normal(8, 8), "huge": normal(8, std=3e5)})
    result = onnxfit.convert(model, data={"x": normal(4, 8)})
    assert any("pass fold-affine was left out" in note for note in result.notes)
    assert [node.op_type for node in result.model.graph.node] == ["MatMul", "Mul", "Sin"]


@pytest.mark.parametrize("precision", ["keep", "fp16"])
def test_a_faulty_pass_is_named_and_the_others_still_run(monkeypatch, precision):
    right = manager.apply_rules

    def pads_the_other_side(model, rules, **keywords):
        changed = right(model, rules, **keywords)
        if changed and absorb_pad in rules.values():
            conv = next(node for node in model.graph if node.op_type == "Conv")
            conv.attributes["pads"] = ir.AttrInt64s("pads", [0, 0, 2, 2])
        return changed

    monkeypatch.setattr(manager, "apply_rules", pads_the_other_side)
    source, feed = proto(PADDED, WEIGHTS), {"x": normal(1, 4, 8, 8)}
    result = onnxfit.convert(source, precision=precision)
    assert any("pass absorb-pads was left out" in note for note in result.notes)
    assert (op_counts(result.model)["Pad"], op_counts(result.model)["Mul"]) == (1, 0)
    assert relative_error(run(result.model, feed)[0], run(source, feed)[0]) < 2e-3


def test_each_pass_is_logged_and_dumped(tmp_path, capsys, caplog):
    source, folder = save(tmp_path, PADDED, WEIGHTS), tmp_path / "passes"
    for _ in range(2):  # A dump replaces its own files.
        assert main(["convert", str(source), "--verbose", "--dump", str(folder)]) == 0
    logged = {line.split()[0]: line for line in capsys.readouterr().err.splitlines()}
    assert logged["absorb-pads"].endswith(" 2 nodes")
    assert logged["fuse-norms"].endswith("unchanged")
    sizes = {path.name: len(onnx.load(path).graph.node) for path in sorted(folder.iterdir())}
    assert sizes["00-read.onnx"] == 3
    assert list(sizes.items())[-1] == ("04-fold-affine.onnx", 1)
    caplog.clear()
    with caplog.at_level(logging.INFO, "onnxfit"):
        onnxfit.convert(source)
    assert "absorb-pads" in caplog.text
    assert not capsys.readouterr().err


def test_a_dump_replaces_no_file_of_the_users(tmp_path):
    theirs = dense_model(tmp_path, name="00-read.onnx")
    before = theirs.read_bytes()
    with pytest.raises(onnxfit.UsageError, match="--dump"):
        onnxfit.convert(dense_model(tmp_path), dump=tmp_path)
    assert theirs.read_bytes() == before


def test_a_library_user_gets_the_real_sympy(tmp_path):
    script = (
        "import sys, onnxfit; onnxfit.convert(sys.argv[1]); import onnx_ir, sympy;"
        " assert onnx_ir._core.sympy is sympy"
    )
    subprocess.run([sys.executable, "-c", script, dense_model(tmp_path)], check=True)
