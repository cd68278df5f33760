import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxfit
from onnxfit.errors import InputError
from onnxfit.recording.layout import MANIFEST, fingerprint
from onnxfit.recording.selection import MOST_CALLS
from tests.importers.tflite.flatbuffer import Net
from tests.pipeline import PROGRAM, save_pipeline
from tests.support import dense_model, normal, save

STORED = Path(__file__).parents[1] / "recording" / "data" / "format-1"
OPEN = "import numpy as np, onnxruntime as ort, os, sys; s = ort.InferenceSession('model.onnx')\n"
RUN = "s.run(None, {'x': np.full((1, 64), 2, np.float32)})\n"


def record(folder, code, *arguments, start=subprocess.run, **keywords):
    (folder / "app.py").write_text(code)
    command = ["-P", "-m", "onnxfit", "record", "-o", "samples", "--", sys.executable, "app.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return start([sys.executable, *command, *arguments], cwd=folder, **pipes, **keywords)


def calls(folder):
    return [dict(np.load(path)) for path in sorted(folder.glob("*/*.npz"))]


def test_a_pipeline_from_recording_to_result(tmp_path):
    save_pipeline(tmp_path / "source")
    recorded = record(tmp_path, PROGRAM, "source")
    assert recorded.returncode == 0 and "your data" in recorded.stderr
    kept = [call for call in calls(tmp_path / "samples") if "encoder_hidden_states" in call]
    steps = {call["past_key_values.0.key"].shape[2] for call in kept}
    assert {0, 1} <= steps and max(steps) > 24 and len(kept) <= MOST_CALLS
    (moved := tmp_path / "moved").mkdir()
    for name, new in {"encoder_model": "b", "decoder_model_merged": "a"}.items():
        shutil.copy(tmp_path / "source" / f"{name}.onnx", moved / f"{new}.onnx")
    for folder in (moved, tmp_path / "source"):
        result = onnxfit.convert(folder, precision="fp16", data=tmp_path / "samples")
        assert [len(model.inputs.samples) for model in result.models] == [len(kept), 2]
        assert result.result_bytes < 0.6 * result.source_bytes and not result.notes
    again = subprocess.check_output([sys.executable, tmp_path / "app.py", result.path], text=True)
    assert again == recorded.stdout and again.startswith("[5, 6, 7,")


def test_the_program_behaves_as_usual_and_needs_no_onnxfit(tmp_path):
    dense_model(tmp_path)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['onnxfit'] = None; own = 1")
    launch = "import subprocess, sys, os; os.environ['PYTHONPATH'] += os.pathsep + 'site'\n"
    code = f"""{OPEN}{RUN}import sitecustomize
print(sitecustomize.own, input(), sys.argv[1:], 'OPENBLAS_NUM_THREADS' in os.environ)
try: s.run(None, {{'x': np.ones(3, np.float32)}})
except Exception: sys.exit(7)"""
    (tmp_path / "inner.py").write_text(code)
    launch += "sys.exit(subprocess.call([sys.executable, 'inner.py', *sys.argv[1:]]))"
    environment = {k: v for k, v in os.environ.items() if k != "OPENBLAS_NUM_THREADS"}
    done = record(tmp_path, launch, "--json", "-o", input="typed\n", env=environment)
    assert (done.returncode, done.stdout) == (7, "1 typed ['--json', '-o'] False\n")
    assert [call["x"].shape for call in calls(tmp_path / "samples")] == [(1, 64)]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_a_stopped_server_leaves_its_samples(tmp_path):
    dense_model(tmp_path)
    code = f"{OPEN}{RUN}print(flush=True); import time; time.sleep(60)"
    with record(tmp_path, code, start=subprocess.Popen) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    (folder,) = (tmp_path / "samples").iterdir()
    assert len(calls(tmp_path / "samples")) == 1 and folder.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_many_processes_keep_a_bounded_set_and_earlier_runs_stay(tmp_path):
    dense_model(tmp_path)
    record(tmp_path, OPEN + RUN)
    (earlier,) = tmp_path.glob("samples/*/*.npz")
    code = f"""{OPEN}for n in range(1, 30):
    if not os.fork(): s.run(None, {{'x': np.ones((n, 64), np.float32)}}); os._exit(0)
    os.wait()"""
    assert record(tmp_path, code).returncode == 0
    rows = [len(call["x"]) for call in calls(tmp_path / "samples")]
    assert earlier.exists() and len(rows) <= MOST_CALLS + 1 and max(rows) > 25


def test_a_program_without_models_is_told_so(tmp_path):
    done = record(tmp_path, "print('hello')")
    assert (done.returncode, done.stdout) == (
        0,
        "hello\n",
    ) and "nothing was recorded" in done.stderr
    assert not (tmp_path / "samples").exists()


def test_every_way_to_run_a_session_is_seen_within_the_block_only(tmp_path):
    session = ort.InferenceSession(dense_model(tmp_path).read_bytes())
    xs, unwatched = [normal(rows, 64) for rows in range(1, 6)], ort.InferenceSession.run
    value = ort.OrtValue.ortvalue_from_numpy
    with onnxfit.record(tmp_path / "samples"):
        session.run(None, input_feed={"x": xs[0]})
        session.run_with_ort_values(None, {"x": value(xs[1])})
        for bind in (
            lambda binding: binding.bind_cpu_input("x", xs[2]),
            lambda binding: binding.bind_ortvalue_input("x", value(xs[3])),
            lambda binding: binding.bind_input(
                "x", "cpu", 0, np.float32, (5, 64), xs[4].ctypes.data
            ),
        ):
            bind(binding := session.io_binding())
            binding.bind_output("y")
            session.run_with_iobinding(binding)
    session.run(None, {"x": normal(99, 64)})
    assert [call["x"].tolist() for call in calls(tmp_path / "samples")] == [x.tolist() for x in xs]
    assert ort.InferenceSession.run is unwatched


def test_strings_and_awkward_names_come_back(tmp_path):
    text = '(string[N] file, float[N] "a/b:0") => (float[N] y) { y = Neg("a/b:0") }'
    model = save(tmp_path, text)
    with onnxfit.record(tmp_path / "samples"):
        feed = {"file": np.array(["ä", "b"], object), "a/b:0": normal(2)}
        ort.InferenceSession(model).run(None, feed)
    assert calls(tmp_path / "samples")[0]["file"].tolist() == ["ä", "b"]
    assert onnxfit.convert(model, data=tmp_path / "samples").inputs.origin == "user"


def test_a_failure_to_write_does_not_reach_the_program(tmp_path, capsys):
    session = ort.InferenceSession(dense_model(tmp_path))
    with onnxfit.record(tmp_path / "samples"):
        (tmp_path / "samples").write_text("in the way")
        for _ in range(2):
            assert session.run(None, {"x": normal(1, 64)})[0].shape == (1, 64)
    assert capsys.readouterr().err.count("not recorded") == 1


@pytest.mark.parametrize("is_opened_before", [False, True])
def test_a_litert_interpreter_is_recorded(is_opened_before, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    net = Net()
    a, b = net.input(normal(1, 8), name="a"), net.input(normal(1, 8), name="b")
    net.returns(net.op("SUB", [a, b]))
    net.save(model := tmp_path / "model.tflite")
    interpreter = litert.Interpreter(str(model))
    with onnxfit.record(tmp_path / "samples"):
        interpreter = interpreter if is_opened_before else litert.Interpreter(str(model))
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, normal(1, 8))
        interpreter.tensor(1)()[:] = 3
        interpreter.invoke()
    (call,) = calls(tmp_path / "samples")
    assert np.array_equal(call["a"], normal(1, 8)) and (call["b"] == 3).all()
    assert onnxfit.convert(model, data=tmp_path / "samples").inputs.origin == "user"


def test_a_stored_recording_of_format_1_is_read(tmp_path):
    result = onnxfit.convert(STORED / "model.onnx", tmp_path / "a.onnx", data=STORED / "samples")
    assert (result.inputs.origin, len(result.inputs.samples)) == ("user", 2)


def test_the_fingerprint_is_the_documented_one():
    content = np.random.default_rng(0).bytes(5_000_000)
    starts = [block * (5_000_000 - 65536) // 63 for block in range(64)]
    hashed = (5_000_000).to_bytes(8, "little") + b"".join(content[s : s + 65536] for s in starts)
    assert fingerprint(content) == hashlib.sha256(hashed).hexdigest()


def test_another_models_recording_is_used_only_if_named(tmp_path):
    samples = shutil.copytree(STORED / "samples", tmp_path / "samples")
    (folder,) = samples.iterdir()
    other = save(tmp_path, "(float[N,2] x) => (float[N,2] y) { y = Abs(x) }")
    with pytest.raises(InputError, match="recorded for another model"):
        onnxfit.convert(other, data=samples)
    assert onnxfit.convert(other, data=folder).inputs.origin == "user"
    (folder / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match=r"format 2.*upgrade"):
        onnxfit.convert(other, data=samples)
