import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxfit.errors import InputError
from tests.support import normal, relative_error, run


def test_inputs_and_outputs_are_named_after_layers_and_keys(keras, imported):
    layers = keras.layers
    first, second = keras.Input((3,), name="zebra"), keras.Input((3,), name="apple")
    total, gap = layers.Add(name="total")([first, second]), layers.Subtract()([first, second])
    x, y = normal(2, 3), normal(2, 3, seed=1)
    listed = imported(keras.Model([first, second], [total, layers.ReLU(name="excess")(gap)]))
    assert (listed.inputs, listed.outputs) == (["zebra", "apple"], ["total", "excess"])
    listed.assert_gives([x + y, np.maximum(x - y, 0)], x, y)
    keyed = imported(keras.Model({"zebra": first, "apple": second}, {"gap": gap}))
    assert (keyed.inputs, keyed.outputs) == (["apple", "zebra"], ["gap"])
    keyed.assert_gives(x - y, y, x)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_file_loads_under_any_name(keras, imported, tmp_path, name):
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((None, None, 2)), layers.Conv2D(3, 3), layers.Dropout(0.5), layers.Dense(2)]
    )
    model.compile("adam", "mse")
    model.save(tmp_path / name)
    result = imported((tmp_path / name).rename(tmp_path / "Modèle 1.BIN"))
    result.assert_gives(model(normal(2, 5, 6, 2)), normal(2, 5, 6, 2))
    assert {
        "tensorflow",
        keras.__name__.replace("_", "-"),
    } <= result.source.reference.versions().keys()


def test_an_attention_block_with_gelu(keras, imported):
    layers, x = keras.layers, keras.Input((None, 8))
    attended = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    hidden = layers.Dense(16, activation="gelu")(layers.LayerNormalization()(x + attended))
    model = keras.Model(x, layers.Dense(8)(hidden))
    result = imported(model)
    for sample in (normal(1, 3, 8), normal(2, 6, 8)):
        result.assert_gives(model(sample), sample)


def test_a_mixed_precision_model_is_imported_as_float32(keras, imported):
    layers, half = keras.layers, {"dtype": "mixed_float16"}
    x = keras.Input((None, 4), dtype="float16")
    model = keras.Model(x, layers.LSTM(5, **half)(layers.Conv1D(6, 2, **half)(x)))
    result, sample = imported(model), normal(2, 5, 4).astype("float16")
    assert (result.operators["LSTM"], result.operators["Loop"]) == (1, 0)
    result.assert_gives(model(sample), sample, tolerance=1e-2)
    assert result.source.notes == ["What the source computes in float16 is imported as float32."]


def test_a_subclassed_model_that_has_been_called(keras, imported):
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x) * 3

    model = Scaled()
    model(normal(1, 3))
    imported(model).assert_gives(model(normal(4, 3)), normal(4, 3))


def test_a_layer_of_the_users_own_is_named(keras, imported, tmp_path):
    class Doubled(keras.layers.Layer):
        def call(self, x):
            return x * 2

    model = keras.Sequential([keras.Input((2,)), Doubled()])
    for name in ("model.keras", "model.h5"):
        model.save(tmp_path / name)
        with pytest.raises(InputError, match=r"(?s)Doubled.*pass it to onnxfit\.convert"):
            imported(tmp_path / name)


def test_the_command_converts_quietly_and_loads_tensorflow_only_in_its_child(tf, tmp_path):
    import keras

    layers = keras.layers
    model = keras.Sequential([keras.Input((None, 4), name="x"), layers.GRU(8), layers.Dense(3)])
    model.save(tmp_path / "model.keras")
    script = (
        "import sys; from onnxfit.cli import main;"
        " status = main(['convert', 'model.keras', '--precision', 'fp16', '-o', 'out.onnx']);"
        " sys.exit(status or 'tensorflow' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    (y,) = run(onnx.load(tmp_path / "out.onnx"), {"x": normal(2, 9, 4)})
    assert relative_error(y, model(normal(2, 9, 4))) < 1e-2
