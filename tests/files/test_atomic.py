import os
import signal
import subprocess
import sys

import psutil
import pytest

import onnxfit
from onnxfit.files.atomic import draft_folder
from tests.support import dense_model

posix = pytest.mark.skipif(os.name == "nt", reason="it needs POSIX limits and signals")


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_source_is_never_the_output(tmp_path):
    source = dense_model(tmp_path)
    with pytest.raises(onnxfit.UsageError, match="overwrite the source"):
        onnxfit.convert(source, tmp_path / "." / "model.onnx", precision="fp16")


def test_the_sources_data_is_never_overwritten(tmp_path):
    first = onnxfit.convert(dense_model(tmp_path), tmp_path / "a.onnx", external_data=10**6)
    source, before = first.path.rename(tmp_path / "b.onnx"), snapshot(tmp_path)
    with pytest.raises(onnxfit.UsageError, match="overwrite the source"):
        onnxfit.convert(source, tmp_path / "a.onnx", precision="fp16", external_data=10**6)
    assert snapshot(tmp_path) == before


def test_a_default_name_replaces_only_our_own_file(tmp_path):
    source = dense_model(tmp_path)
    for _ in range(2):
        assert (
            onnxfit.convert(source, precision="fp16", verify=False).path.name == "model_fp16.onnx"
        )
    dense_model(tmp_path, name="model_fp16.onnx")
    with pytest.raises(onnxfit.UsageError, match="not from onnxfit"):
        onnxfit.convert(source, precision="fp16")


def convert_in_a_process(folder, prelude, stage=None, action=""):
    """Convert over an earlier output with external data, doing something when a stage begins."""
    script = f"""
import os, resource, signal, sys, onnxfit.cli, psutil
for number in (signal.SIGINT, signal.SIGHUP):  # A job in the background inherits them ignored.
    signal.signal(number, signal.SIG_DFL)
{prelude}
def progress(stage):
    if stage == {stage!r}:
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        {action or "pass"}
sys.stderr.isatty = lambda: True
onnxfit.cli._show_progress = progress
command = "convert model.onnx -o out.onnx --precision fp16 --external-data 1MB"
sys.argv[1:] = command.split()
sys.exit(onnxfit.cli.program())
"""
    onnxfit.convert(
        dense_model(folder, 256), folder / "out.onnx", external_data=10**6, verify=False
    )
    before = snapshot(folder)
    environment = {**os.environ, "TMPDIR": str(folder.parent)}
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert snapshot(folder) == before
    assert "Traceback" not in done.stderr
    children = [
        psutil.Process(pid) for pid in map(int, done.stdout.split()) if psutil.pid_exists(pid)
    ]
    alive = psutil.wait_procs(children, timeout=3)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    return done


@posix
def test_a_full_disk_leaves_the_earlier_output(tmp_path):
    done = convert_in_a_process(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2)")
    assert (done.returncode, "nothing was written" in done.stderr) == (1, True)
    assert all(path.is_file() for path in tmp_path.iterdir())


@posix
def test_a_disk_too_full_for_the_report_gets_no_model_either(tmp_path):
    script = """
import resource, sys, onnxfit.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (2000,) * 2)
sys.exit(onnxfit.cli.program())
"""
    arguments = ["convert", dense_model(tmp_path, 4), "--no-verify", "--report", "new/r.html"]
    command = [sys.executable, "-B", "-c", script, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "cannot write new/r.html" in done.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_the_earlier_output_and_no_child(tmp_path, name):
    done = convert_in_a_process(tmp_path, "", "verifying", f"os.kill(os.getpid(), signal.{name})")
    assert done.stdout.strip()
    if name == "SIGKILL":
        assert done.returncode == -signal.SIGKILL
    else:
        assert done.returncode == 130
        assert all(path.is_file() for path in tmp_path.iterdir())


@posix
def test_the_next_job_clears_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    convert_in_a_process(tmp_path, "", "verifying", "os.kill(os.getpid(), signal.SIGKILL)")
    assert list(tmp_path.glob("*.partial"))
    with draft_folder(tmp_path / "other.onnx") as live:
        onnxfit.convert(tmp_path / "model.onnx", verify=False)
        assert list(tmp_path.glob("*.partial")) == [live]


@posix
def test_ctrl_c_is_too_late_once_the_files_take_their_names(tmp_path):
    script = """
import os, signal, sys, onnxfit.cli
sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.SIGINT))
sys.exit(onnxfit.cli.program())
"""
    subprocess.run(
        [sys.executable, "-B", "-c", script, "convert", dense_model(tmp_path)], check=True
    )
    assert (tmp_path / "model_fit.onnx").exists()
