"""What a job leaves on the disk. Windows neither removes nor renames a file that is still open."""

import ctypes
import os
import stat
import subprocess
import sys
import tempfile

import pytest

import onnxfit
from onnxfit.files.atomic import draft_folder
from tests.importers.tflite.flatbuffer import Net
from tests.support import dense_model, normal

WIDTH = 600  # Weights of this size are mapped.


def tflite_model(folder):
    net = Net()
    net.returns(net.op("ADD", [net.input(normal(WIDTH, WIDTH)), net.const(normal(WIDTH, WIDTH))]))
    net.save(folder / "model.tflite")
    return folder / "model.tflite"


def onnx_model(folder):
    return dense_model(folder, WIDTH)


@pytest.mark.parametrize("make", [onnx_model, tflite_model])
def test_only_the_result_stays(tmp_path, make):
    (scratch := tmp_path / "scratch").mkdir()
    (folder := tmp_path / "my modèls").mkdir()
    source, options = make(folder), "--precision fp16 --target cpu --external-data 9MB"
    command = [sys.executable, "-m", "onnxfit", "convert", source, "-o", folder / "out.onnx"]
    for _ in ("new", "replaced"):
        subprocess.run(
            [*command, *options.split(), "--report", folder / "out.html"],
            env={**os.environ, "TMPDIR": str(scratch)},
            check=True,
        )
    results = set(folder.iterdir()) - {source}
    assert {path.name for path in results} == {"out.onnx", "out.onnx_data", "out.html"}
    assert {path.stat().st_mode for path in results} == {source.stat().st_mode}
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("make", [onnx_model, tflite_model])
def test_a_job_lets_go_of_its_files(tmp_path, make):
    result = onnxfit.convert(make(tmp_path), precision="fp16")
    for path in tmp_path.iterdir():
        path.unlink()
    assert result.ok


@pytest.mark.parametrize("external_data", ["auto", 10**6])
def test_a_read_only_output_is_replaced_and_stays_so(tmp_path, external_data):
    source, options = dense_model(tmp_path), {"verify": False, "external_data": external_data}
    for path in (files := onnxfit.convert(source, tmp_path / "out.onnx", **options).files):
        path.chmod(stat.S_IREAD)
    onnxfit.convert(source, tmp_path / "out.onnx", **options)
    assert set(tmp_path.iterdir()) == {source, *files}
    assert not any(path.stat().st_mode & stat.S_IWRITE for path in files)


def access(path):
    if os.name != "nt":
        return os.stat(path).st_mode  # noqa: PTH116
    access_list, found, size = 4, ctypes.create_string_buffer(4096), ctypes.c_ulong()
    read = ctypes.windll.advapi32.GetFileSecurityW
    assert read(str(path), access_list, found, len(found), ctypes.byref(size))
    return found.raw[: size.value]


def test_a_drafts_folder_is_private_unless_files_would_keep_that(tmp_path):
    (plain := tmp_path / "plain").mkdir()
    private = tempfile.mkdtemp(dir=tmp_path)
    assert access(plain) != access(private)
    with draft_folder(tmp_path / "out.onnx") as folder:
        assert access(folder) == access(plain if os.name == "nt" else private)
