"""What every child process relies on, and Windows does differently."""

import os
import subprocess
import sys
from pathlib import Path


def test_record_runs_the_python_that_is_first_on_the_path(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "app"], check=True)
    programs = tmp_path / "app" / ("Scripts" if os.name == "nt" else "bin")
    environment = {**os.environ, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    program = ["python", "-c", "import sys; print(sys.prefix)"]
    command = [sys.executable, "-m", "onnxfit", "record", "-o", tmp_path / "s", "--", *program]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert Path(printed.strip()).samefile(tmp_path / "app")
