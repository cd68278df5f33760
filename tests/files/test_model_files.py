"""A source that is written to while a job reads it."""

import os

import onnx
import pytest

import onnxfit
from onnxfit.files.model_files import SourceFiles
from tests.importers.tflite.flatbuffer import Net
from tests.support import dense_model, normal


def flip_weights(path):
    """Change some signs in place, and put the time back, as ``rsync --inplace -t`` would."""
    status, content = path.stat(), bytearray(path.read_bytes())
    start = content.index(normal(64, 64, std=1 / 8).tobytes())
    content[start + 3 : start + 4096 : 4] = bytes(
        byte ^ 0x80 for byte in content[start + 3 : start + 4096 : 4]
    )
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    path.write_bytes(b"")


def in_one_file(folder):
    return (dense_model(folder),) * 2


def with_external_data(folder):
    path = dense_model(folder)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    return path, folder / "weights"


def as_tflite(folder):
    net, weights = Net(), normal(64, 64, std=1 / 8)
    net.returns(net.op("FULLY_CONNECTED", [net.input(normal(1, 64)), net.const(weights), None], {}))
    net.save(folder / "model.tflite")
    return (folder / "model.tflite",) * 2


def once_at(stage, change, path):
    pending = [path]
    return lambda now: now == stage and pending and change(pending.pop())


@pytest.mark.skipif(os.name == "nt", reason="there a mapped file cannot be written to")
@pytest.mark.parametrize("change", [flip_weights, cut_short, os.remove])
@pytest.mark.parametrize("stage", ["running the source", "writing"])
@pytest.mark.parametrize("make", [in_one_file, with_external_data, as_tflite])
def test_a_changed_source_is_named_and_nothing_is_written(tmp_path, make, stage, change):
    source, victim = make(tmp_path)
    with pytest.raises(onnxfit.InputError, match=f"{victim.name} changed while"):
        onnxfit.convert(source, tmp_path / "out/m.onnx", progress=once_at(stage, change, victim))
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(os.name == "nt", reason="there no time shows a change that sets its time back")
def test_check_notices_a_change_in_either_model(tmp_path):
    paths = [dense_model(tmp_path, name=name) for name in ("a.onnx", "b.onnx")]
    for victim in paths:
        with pytest.raises(onnxfit.InputError, match=f"{victim.name} changed while"):
            onnxfit.check(*paths, progress=once_at("running the source", flip_weights, victim))


def test_of_a_saved_models_folder_only_the_model_counts(tmp_path):
    (tmp_path / "variables").mkdir()
    for name in ("saved_model.pb", "variables/variables.data-00000-of-00001", "log.txt"):
        (tmp_path / name).write_text("old")
    for source in (tmp_path, tmp_path / "saved_model.pb"):
        with SourceFiles([source]).unchanged():
            (tmp_path / "log.txt").write_text(str(source))
        with pytest.raises(onnxfit.InputError, match="changed"), SourceFiles([source]).unchanged():
            (tmp_path / "variables/variables.data-00000-of-00001").write_text(str(source))
