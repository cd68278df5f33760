import json
import os
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxfit.cli import main
from tests.support import dense_model, normal, save


def command(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_the_summary_says_what_was_gained_and_how_it_is_known(tmp_path, capsys):
    status, out, err = command(capsys, "convert", dense_model(tmp_path), "--precision", "fp16")
    assert (status, err) == (0, "")
    for words in (
        "model_fp16.onnx",
        "(51%)",
        "100% of MACs",
        "y: error",
        "generated",
        "simulated",
    ):
        assert words in out


def test_json_has_the_evidence_and_the_command_that_repeats_it(tmp_path, capsys):
    source = dense_model(tmp_path, name="my model.onnx")
    np.savez(tmp_path / "a.npz", x=normal(2, 64))
    flags = "--precision fp16 --io x=narrow --shape N=2 --tolerance 0.02 --keep-fp32 Tan* --json"
    status, out, _ = command(
        capsys, "convert", source, *flags.split(), "--data", tmp_path / "a.npz"
    )
    report = json.loads(out)
    assert (status, report["ok"], report["schema_version"], report["evidence"]) == (
        0,
        True,
        1,
        "simulated",
    )
    assert report["inputs"]["origin"] == "user"
    assert {"onnxfit", "onnx", "onnxruntime"} <= report["versions"].keys()
    written = tmp_path / "my model_fp16.onnx"
    assert report["files"] == [str(written)]
    first = written.read_bytes()
    written.unlink()
    assert command(capsys, *shlex.split(report["command"])[1:])[0] == 0
    assert written.read_bytes() == first


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--precision fp8", 2, "invalid choice"),
        ("--shape batch=2", 2, "matches nothing"),
        ("--shape x=2,3", 2, "the shape [2, 3]"),
        ("--shape x", 2, "NAME=VALUE"),
        ("--io half", 2, "--io is one of"),
        ("--io narrow", 2, "needs a 16-bit model"),
        ("--tolerance nothing=0.1", 2, "matches nothing"),
        ("--tolerance 0", 2, "positive"),
        ("--target tpu", 2, "tpu"),
        ("-o out.txt", 2, ".onnx"),
        ("-o out.xml", 2, "--target openvino"),
        ("--report out.onnx", 2, ".html"),
        ("--no-verify --require ran", 2, "runs nothing"),
        ("--data missing.npz", 1, "missing.npz"),
        ("--precision fp16 --require ran", 3, "--require"),
        ("--precision fp16 --tolerance 1e-7", 3, "diverges"),
    ],
)
def test_a_failure_has_its_status_and_writes_nothing(
    tmp_path, capsys, monkeypatch, flags, status, cause
):
    monkeypatch.chdir(tmp_path)
    found, out, err = command(capsys, "convert", dense_model(tmp_path), "--json", *flags.split())
    assert found == status
    assert cause in err
    assert json.loads(out)["ok"] is False
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    model = onnx.load(dense_model(tmp_path))
    model.graph.output[0].name = model.graph.node[-1].output[0] = "y\x1b[2J\u202e"
    onnx.save(model, tmp_path / "model.onnx")
    for flags in ([], ["--tolerance", "z=1"]):
        _, out, err = command(capsys, "convert", tmp_path / "model.onnx", *flags)
        assert "y\\x1b[2J\\u202e" in out + err
        assert "\x1b" not in out + err


@pytest.mark.parametrize(
    ("flag", "stage"), [("--timeout=1", "time"), ("--max-memory=300MB", "memory")]
)
def test_a_limit_names_the_stage_the_memory_and_the_flag(tmp_path, capsys, flag, stage):
    text = """(float[1,12000] x) => (float[1,1] y) {
        t = Transpose(x)
        outer = Add(x, t)
        square = MatMul(outer, outer)
        y = ReduceMax(square)
    }"""
    status, _, err = command(capsys, "convert", save(tmp_path, text), flag)
    assert status == 1
    assert f"ran out of {stage} while " in err
    assert "about 1.2 GB" in err
    assert "--shape" in err


def test_targets_are_listed_and_a_shown_profile_is_a_target(tmp_path, capsys):
    listed = command(capsys, "targets")[1]
    assert all(
        name in listed for name in ("generic", "cpu", "cuda", "webgpu", "openvino", "myriad")
    )
    (tmp_path / "mine.toml").write_text(command(capsys, "targets", "show", "cuda")[1])
    flags = ["--precision", "fp16", "--target", tmp_path / "mine.toml"]
    assert command(capsys, "convert", dense_model(tmp_path), *flags)[0] == 0


def test_help_imports_no_runtime():
    command = [sys.executable, "-X", "importtime", "-m", "onnxfit", "convert", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--precision" in done.stdout
    assert "onnxfit.cli" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "ai_edge_litert", "tensorflow"}


def test_a_closed_pipe_changes_nothing(tmp_path):
    arguments = [sys.executable, "-m", "onnxfit", "convert", dense_model(tmp_path), "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_value_too_large_to_compute_is_refused_before_it_is_tried(tmp_path, capsys):
    text = "(float[1] x) => (float[1,1] y) { c = Expand(x, sizes) y = ReduceSum(c) }"
    source = save(tmp_path, text, {"sizes": np.array([10**6, 10**7])})
    status, _, err = command(capsys, "convert", source)
    assert (status, "'c' alone takes" in err) == (1, True)


@pytest.mark.parametrize(
    "flags",
    [
        ["--data", "none*.npz"],
        ["--no-verify", "--tolerance", "z=1"],
        ["--no-verify", "--state", "z=x"],
    ],
)
def test_a_glob_that_matches_nothing_is_wrong_usage(tmp_path, capsys, flags):
    assert command(capsys, "convert", dense_model(tmp_path), *flags)[0] == 2


def test_data_takes_a_glob(tmp_path, capsys):
    for seed in range(3):
        np.save(tmp_path / f"{seed}.npy", normal(1, 64, seed=seed))
    _, out, _ = command(
        capsys, "convert", dense_model(tmp_path), "--data", tmp_path / "*.npy", "--json"
    )
    assert len(json.loads(out)["inputs"]["samples"]) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only there do names follow the locale")
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_names_need_not_fit_the_locale(tmp_path, encoding):
    (folder := tmp_path / os.fsdecode("é".encode(encoding))).mkdir()
    source = dense_model(tmp_path).rename(folder / "é.onnx")
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ["--precision", "fp16", "--external-data", "1MB", "--report", folder / "r.html"]
    subprocess.run(
        [sys.executable, "-m", "onnxfit", "convert", source, *flags], env=plain, check=True
    )
    assert (folder / "é_fp16.onnx_data").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("streams", [">/dev/full", ">&-", ">/dev/full 2>/dev/full", "2>&-"])
def test_the_status_says_whether_a_model_was_written_even_if_nothing_can_be_printed(
    tmp_path, streams
):
    def status(*arguments):
        shell = ["sh", "-c", f'"$@" {streams}', "sh", sys.executable, "-m", "onnxfit"]
        done = subprocess.run([*shell, *arguments], capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode

    source, output = dense_model(tmp_path), tmp_path / "model_fit.onnx"
    assert (status("convert", source, "--json", "--opset", "3"), output.exists()) == (2, False)
    assert (status("convert", source), output.exists()) == (0, True)
    assert status("targets", "show", "generic") == ("full" in streams)


@pytest.mark.parametrize("action", ["show cuda", "probe cpu", ""])
def test_a_profile_replaces_no_model(tmp_path, capsys, action):
    before = (model := dense_model(tmp_path)).read_bytes()
    status, _, err = command(capsys, "targets", *action.split(), "-o", model)
    assert (status, ".toml" in err, model.read_bytes()) == (2, True, before)


def test_a_profile_is_written_to_a_toml_file(tmp_path, capsys):
    assert command(capsys, "targets", "show", "myriad", "-o", tmp_path / "a/mine.toml")[0] == 0
    assert (tmp_path / "a/mine.toml").read_text() == command(capsys, "targets", "show", "myriad")[1]
