import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import onnxfit
from onnxfit.installation import OLDEST_ONNXRUNTIME
from tests.support import dense_model


def test_a_release_that_is_too_old_is_refused_by_name(tmp_path):
    (package := tmp_path / "site" / "onnxruntime").mkdir(parents=True)
    (package / "__init__.py").write_text('__version__ = "1.9.0"\n')
    path = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "onnxfit", "convert", dense_model(tmp_path)]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 1 and "has 1.9." in done.stderr and "--target-python" in done.stderr


def test_a_missing_runtime_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnxfit.MissingRuntimeError, match=r"pip install .*onnxruntime"):
        onnxfit.convert(dense_model(tmp_path))


def test_the_oldest_release_is_the_one_that_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    declared = project["tool"]["hatch"]["metadata"]["hooks"]["custom"]["onnxruntime"]
    assert declared.split(".")[:2] == "onnxruntime>={}.{}".format(*OLDEST_ONNXRUNTIME).split(".")
