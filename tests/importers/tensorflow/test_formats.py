"""One model in each of TensorFlow's formats. `.ci/windows` runs this file."""

import pytest

import onnxfit
from tests.support import normal, relative_error, run

X, WEIGHTS = normal(2, 8), normal(8, 4, seed=1)
FOLDER = "mes modèles"


def test_a_saved_model_is_converted(tf, tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(WEIGHTS)
    project = tf.function(lambda x: x @ module.weights, autograph=False)
    signature = project.get_concrete_function(tf.TensorSpec([None, 8], name="x"))
    # On Windows, TensorFlow saves only under a name in ASCII.
    tf.saved_model.save(module, str(tmp_path / "plain"), signature)

    result = onnxfit.convert((tmp_path / "plain").rename(tmp_path / FOLDER), precision="fp16")

    assert 0 < relative_error(run(result.path, {"x": X})[0], X @ WEIGHTS) < 1e-2


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file(keras, imported, tmp_path, name):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, use_bias=False)])
    model.set_weights([WEIGHTS])
    (folder := tmp_path / "plain").mkdir()
    model.save(folder / name)

    imported(folder.rename(tmp_path / FOLDER) / name).assert_gives(X @ WEIGHTS, X)


def test_a_frozen_graph(imported, frozen, tmp_path):
    path = frozen(lambda v1: v1.matmul(v1.placeholder("float32", [None, 8], "x"), WEIGHTS))

    imported(path.rename(tmp_path / "modèle.pb")).assert_gives(X @ WEIGHTS, X)
