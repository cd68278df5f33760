"""What every child process relies on, and Windows does differently."""

import os
import subprocess
import sys
from pathlib import Path

from onnxfit.options import Limits
from onnxfit.runtimes.child import Child

TOUCHES_ITS_INPUT = """
import os, time, wire
def touch():
    time.sleep(0.2)  # Until the runner waits for its next call.
    return os.read(os.dup(0), 1)
wire.serve(touch)
"""


def test_a_runtime_may_touch_standard_input(tmp_path):
    (tmp_path / "touching.py").write_text(TOUCHES_ITS_INPUT)
    with Child(tmp_path / "touching", "the runtime", Limits(seconds=60)) as child:
        assert child.call("touch", "loading") == b""


def test_record_runs_the_python_that_is_first_on_the_path(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "app"], check=True)
    programs = tmp_path / "app" / ("Scripts" if os.name == "nt" else "bin")
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    program = ["python", "-c", "import sys; print(sys.prefix)"]
    command = [sys.executable, "-m", "onnxfit", "record", "-o", tmp_path / "s", "--", *program]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert Path(printed.strip()).samefile(tmp_path / "app")
