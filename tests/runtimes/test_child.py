"""What a child process imports, and what may stand between it and onnxfit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import onnxfit
from onnxfit.errors import RunnerError
from onnxfit.options import Limits
from onnxfit.runtimes.background import in_background
from onnxfit.runtimes.child import Child
from onnxfit.targets.installed import ask_child
from tests.importers.tflite.reference.test_reference import counter
from tests.runtimes.installed import device
from tests.support import dense_model, normal, save

posix = pytest.mark.skipif(os.name == "nt", reason="its wrappers are shell scripts")
# What Python itself imports for -m, or before any script, is beyond a program's reach.
BEFORE_A_MODULE = ["types", "runpy", "sitecustomize"]
LATER = ["typing", "__future__", "json", "pickle", "pkgutil", "numpy", "onnxruntime", "wire"]


def plant(folder, names):
    """Write modules that leave a marker if they are imported."""
    for name in names:
        (folder / f"{name}.py").write_text(f"open({str(folder / name)!r} + '.ran', 'w').close()\n")


def ran(folder):
    return [marker.stem for marker in folder.glob("*.ran")]


def with_empty_entry():
    return f"{Path(onnxfit.__file__).parents[1]}{os.pathsep}"


def wrapper(folder, lines):
    (path := folder / "python").write_text(f"#!/bin/sh\n{lines.format(python=sys.executable)}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("has_empty_entry", [False, True])
def test_no_child_imports_from_the_current_folder(tmp_path, monkeypatch, has_empty_entry):
    source = dense_model(tmp_path)
    counter().save(tmp_path / "counter.tflite")
    plant(tmp_path, [*BEFORE_A_MODULE, *LATER, "ai_edge_litert"])
    monkeypatch.chdir(tmp_path)
    if has_empty_entry:
        monkeypatch.setenv("PYTHONPATH", with_empty_entry())
    onnxfit.convert(source, target="cpu", target_python=sys.executable)
    onnxfit.convert("counter.tflite")
    assert ask_child("CPUExecutionProvider", sys.executable)
    assert ran(tmp_path) == []


@pytest.mark.parametrize("has_empty_entry", [False, True])
@pytest.mark.parametrize("as_module", [False, True])
def test_nor_does_the_command(tmp_path, as_module, has_empty_entry):
    plant(tmp_path, LATER if as_module or has_empty_entry else [*LATER, *BEFORE_A_MODULE])
    script = shutil.which("onnxfit", path=Path(sys.executable).parent)
    command = [sys.executable, "-m", "onnxfit"] if as_module else [script]
    environment = {**os.environ, "PYTHONPATH": with_empty_entry()} if has_empty_entry else None
    arguments = [*command, "convert", dense_model(tmp_path)]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True)
    assert (ran(tmp_path), done.returncode) == ([], 0)


@posix
def test_nor_a_child_whose_wrapper_extends_an_empty_path(tmp_path, monkeypatch):
    python = wrapper(tmp_path, 'PYTHONPATH=$UNSET:/opt/runtime exec "{python}" "$@"')
    plant(tmp_path, ["types", "runpy", *LATER])
    monkeypatch.chdir(tmp_path)
    onnxfit.convert(dense_model(tmp_path), target="cpu", target_python=python)
    assert ran(tmp_path) == []


@posix
@pytest.mark.parametrize(
    "lines",
    [
        'echo "[setupvars.sh] environment initialized"; exec "{python}" "$@"',
        'printf "no end of line"; "{python}" "$@"; echo done',
        'head -c 300000 /dev/zero; exec "{python}" "$@"',
    ],
)
def test_a_wrapper_may_print(tmp_path, lines):
    python = wrapper(tmp_path, lines)
    result = onnxfit.convert(dense_model(tmp_path), target="cpu", target_python=python, timeout=60)
    assert result.evidence == "ran"


@posix
def test_the_python_behind_a_wrapper_is_under_the_limits(tmp_path):
    text = "(float[1] x) => (float[1] y) { many = Expand(x, size) y = ReduceMax(many) }"
    path = save(tmp_path, text, {"size": [150_000_000]})
    python = wrapper(tmp_path, '"{python}" "$@"; echo done')
    with (
        device("cpu", target_python=python, max_memory=300_000_000) as runtime,
        pytest.raises(onnxfit.LimitError, match="out of memory"),
    ):
        runtime.load(path).run({"x": normal(1)})


MEETING = """
import os, threading, wire
barrier = threading.Barrier(2)
def meet(word):
    barrier.wait()
    return word
def hang():
    threading.Event().wait()
wire.serve(meet, hang, os.abort, threads=2)
"""


def test_calls_from_two_threads_run_side_by_side(tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING)
    with Child(tmp_path / "meeting", "the runner", Limits(seconds=60)) as child:
        for _ in range(20):
            other = in_background(lambda: child.call("meet", "meeting", word="a" * 100_000))
            assert (child.call("meet", "meeting", word="b"), other()) == ("b", "a" * 100_000)


def test_a_crash_fails_every_call_in_flight_and_the_next_starts_afresh(tmp_path):
    (tmp_path / "meeting.py").write_text(MEETING.replace("def hang():", "def hang():\n    meet(0)"))
    with Child(tmp_path / "meeting", "the runner", Limits(seconds=60)) as child:
        hanging = in_background(lambda: child.call("hang", "hanging"))
        child.call("meet", "meeting", word="")
        for call in (lambda: child.call("abort", "aborting"), hanging):
            with pytest.raises(RunnerError, match="crashed"):
                call()
        other = in_background(lambda: child.call("meet", "meeting", word="a"))
        assert child.call("meet", "meeting", word="b") + other() == "ba"
