import numpy as np
import pytest

from tests.support import normal

FEATURES, UNITS = 3, 4


def build(keras, layer, shape=(None, FEATURES), masked=False, **input_settings):
    x = keras.Input(shape, name="x", **input_settings)
    return randomised(keras.Model(x, layer(keras.layers.Masking()(x) if masked else x)))


def randomised(model):
    """Keras starts biases at zero, which would hide a bias in the wrong place."""
    weights = model.get_weights()
    model.set_weights([normal(*w.shape, std=0.5, seed=i) for i, w in enumerate(weights)])
    return model


def assert_one_node(result, kind, count=1):
    assert (result.operators[kind], result.operators["Loop"]) == (count, 0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {}),
        ("LSTM", {"return_sequences": True, "return_state": True, "go_backwards": True}),
        ("LSTM", {"activation": "relu", "recurrent_activation": "hard_sigmoid"}),
        ("LSTM", {"dropout": 0.2, "recurrent_dropout": 0.2, "use_bias": False}),
        ("GRU", {"return_sequences": True, "return_state": True}),
        ("GRU", {"reset_after": False}),
        ("GRU", {"recurrent_dropout": 0.2}),
        ("SimpleRNN", {"return_sequences": True}),
    ],
)
def test_a_layer_is_one_node_at_any_batch_and_length(keras, imported, kind, settings):
    model = build(keras, getattr(keras.layers, kind)(UNITS, **settings))
    result = imported(model)
    assert_one_node(result, kind.removeprefix("Simple"))
    for x in (normal(1, 2, FEATURES), normal(3, 7, FEATURES)):
        result.assert_gives(model(x), x)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("sequences", [True, False])
def test_both_directions_share_one_node(keras, imported, kind, sequences):
    layer = getattr(keras.layers, kind)(UNITS, return_sequences=sequences, return_state=True)
    model = build(keras, keras.layers.Bidirectional(layer))
    result, x = imported(model), normal(3, 6, FEATURES)
    assert_one_node(result, kind)
    assert not (sequences and result.operators["Slice"])  # No reversal is left.
    result.assert_gives(model(x), x)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("kind", "sequences"), [("LSTM", True), ("GRU", False)])
def test_a_mask_may_have_any_pattern(keras, imported, kind, sequences, bidirectional):
    layer = getattr(keras.layers, kind)(UNITS, return_sequences=sequences, return_state=True)
    model = build(keras, keras.layers.Bidirectional(layer) if bidirectional else layer, masked=True)
    kept = np.float32([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0] * 5, [1] * 5])
    result, x = imported(model), normal(5, 5, FEATURES) * kept[..., None]
    assert_one_node(result, kind)
    result.assert_gives(model(x), x)


def test_a_decoder_starts_from_its_encoders_state(keras, imported):
    x = keras.Input((None, FEATURES), name="x")
    _, *state = keras.layers.LSTM(UNITS, return_state=True)(x)
    decoder = keras.layers.LSTM(UNITS, return_state=True, go_backwards=True)
    model = randomised(keras.Model(x, decoder(x, initial_state=state)))
    result, sample = imported(model), normal(2, 5, FEATURES)
    assert_one_node(result, "LSTM", 2)
    result.assert_gives(model(sample), sample)


def test_a_stateful_layer_gets_state_inputs(keras, imported):
    model = build(keras, keras.layers.LSTM(UNITS, stateful=True), (2, FEATURES), batch_size=1)
    result = imported(model)
    assert_one_node(result, "LSTM")
    assert result.source.state == dict(zip(result.outputs[1:], result.inputs[1:], strict=True))
    steps = [normal(1, 2, FEATURES, seed=step) for step in range(3)]
    state = [np.zeros((1, UNITS), np.float32)] * 2
    result.source.reference.run([{"x": steps[0]}])  # The next sample must start afresh.
    answers = result.source.reference.run([{"x": x} for x in steps]).steps
    for x, answer in zip(steps, answers, strict=True):
        (y, *state), wanted = result.run(x, *state), model(x)
        np.testing.assert_allclose(y, wanted, atol=1e-6)
        np.testing.assert_allclose(answer[result.outputs[0]], wanted, atol=1e-6)


def test_a_cell_that_onnx_lacks_stays_a_loop(keras, imported):
    model = build(keras, keras.layers.LSTM(UNITS, activation="swish", return_sequences=True))
    result, x = imported(model), normal(2, 5, FEATURES)
    assert (result.operators["LSTM"], result.operators["Loop"]) == (0, 1)
    result.assert_gives(model(x), x)


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "saved", "exported"])
def test_layers_are_found_in_every_file_format(tf, keras, imported, tmp_path, name):
    gru = keras.layers.GRU(UNITS, return_sequences=True)
    model = build(keras, keras.layers.Bidirectional(gru), (5, FEATURES))
    path = str(tmp_path / name)
    if name == "exported":
        model.export(path)
    elif name == "saved":
        tf.saved_model.save(model, path)
    else:
        model.save(path)
    result, x = imported(tmp_path / name), normal(2, 5, FEATURES)
    assert_one_node(result, "GRU")
    result.assert_gives(model(x), x)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_model_that_was_exported_on_a_gpu(tf, imported, tmp_path, monkeypatch, kind, masked):
    import keras

    layer = getattr(keras.layers, kind)(UNITS, return_sequences=True, return_state=True)
    model = build(keras, keras.layers.Bidirectional(layer), masked=masked)
    x = normal(3, 5, FEATURES) * (np.arange(5) < np.array([[5], [2], [4]]))[..., None]
    expected = model(x)
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    model.export(tmp_path, verbose=False)
    assert b"CudnnRNNV3" in (tmp_path / "saved_model.pb").read_bytes()
    result = imported(tmp_path)
    assert (result.operators[kind] > 0, result.operators["Loop"]) == (True, 0)
    result.assert_gives(expected, x)


def test_the_gpu_variant_that_keras_2_saves_is_not_used(tf, imported, tmp_path):
    keras = pytest.importorskip("tf_keras")
    build(keras, keras.layers.LSTM(UNITS)).save(tmp_path)
    assert not imported(tmp_path).source.notes
