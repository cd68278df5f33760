"""Wrong sources are explained without TensorFlow."""

import sys
import zipfile

import pytest

from onnxfit.errors import InputError, MissingRuntimeError
from onnxfit.importers.tensorflow.sources import describe


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"\x08\x01")


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ([], "", "a folder that holds no model"),
        (["checkpoint", "ckpt-1.index"], "", "checkpoint, which holds weights but no model"),
        (["ckpt-1.index"], "ckpt-1", "checkpoint, which holds weights but no model"),
        (["a.data-00000-of-00001"], "a.data-00000-of-00001", "is a TensorFlow checkpoint"),
        (["1/saved_model.pb", "a.keras"], "", r"name one of 1, a\.keras"),
        (["saved_model.pb", "variables/variables.index"], "variables", "weights of a SavedModel"),
        (["keras_metadata.pb"], "keras_metadata.pb", "only describes a SavedModel"),
    ],
)
def test_what_is_not_a_model(workspace, tmp_path, files, given, message):
    touch(tmp_path, *files)
    with pytest.raises(InputError, match=message):
        describe(tmp_path / given, workspace())


def test_a_weights_file(keras, workspace, tmp_path):
    path = tmp_path / "model.weights.h5"
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save_weights(path)
    with pytest.raises(InputError, match=r"only the weights.*Build the model in Python"):
        describe(path, workspace())


def test_other_hdf5_files(workspace, tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file["samples"] = [1.0, 2.0]
    with pytest.raises(InputError, match="holds no Keras model"):
        describe(path, workspace())
    with h5py.File(path, "a") as file:
        file["model_weights/kernel"] = h5py.ExternalLink("other.h5", "samples")
    with pytest.raises(InputError, match="model_weights/kernel from another file"):
        describe(path, workspace())
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="damaged or cut short"):
        describe(path, workspace())


def test_damaged_files(workspace, tmp_path):
    (tmp_path / "graph.pb").write_bytes(b"\n\x40\n\x01x\x12\x05Const")
    with pytest.raises(InputError, match="cut short"):
        describe(tmp_path / "graph.pb", workspace())
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
        archive.writestr("config.json", '{"class_name": ')
    with pytest.raises(InputError, match="config cannot be read"):
        describe(tmp_path / "model.keras", workspace())


def test_a_missing_extra(workspace, tmp_path, monkeypatch):
    touch(tmp_path, "saved_model.pb")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(MissingRuntimeError, match=r"pip install .*\[tensorflow\]"):
        describe(tmp_path, workspace())
