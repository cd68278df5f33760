"""What is compared when a model's outputs prove nothing, and what is named when it is wrong."""

import pytest

import onnxfit
from onnxfit.errors import VerificationError
from onnxfit.importers.tflite import registry
from tests.support import normal

WEIGHTS = normal(3, 3)


@pytest.fixture
def wrong_tanh(monkeypatch):
    monkeypatch.setitem(registry.BUILTINS, "TANH", registry.BUILTINS["SIN"])


def silent(tf, x):
    scores = tf.tanh(x @ WEIGHTS, name="squash")
    return tf.boolean_mask(scores, scores > 2)


def sampled(tf, x):
    return tf.tanh(x @ WEIGHTS + tf.random.normal(tf.shape(x)), name="squash")


def sampled_in_a_loop(tf, x):
    return tf.map_fn(lambda row: tf.tanh(tf.nn.dropout(row, 0.3)), x, name="squash")


MODELS = pytest.mark.parametrize("model", [silent, sampled, sampled_in_a_loop])


@MODELS
def test_each_node_is_compared_on_tensorflows_own_values(tf, traced, model):
    assert traced(lambda x: model(tf, x), [None, 3]).check_nodes(normal(4, 3))


@MODELS
def test_the_first_wrong_node_is_named(tf, traced, model, wrong_tanh):
    result = traced(lambda x: tf.tanh(model(tf, x)), [None, 3])
    with pytest.raises(VerificationError, match="first at the node 'squash"):
        result.check_nodes(normal(4, 3))


def test_a_sum_that_cancels_is_no_fault(tf, traced):
    def centred(x):
        return tf.reduce_sum(x - tf.reduce_mean(x, 1, keepdims=True), 1)

    assert traced(centred, [None, 500]).check_nodes(normal(4, 500) * 50)


def test_state_is_followed_from_step_to_step(tf, traced, wrong_tanh):
    total = tf.Variable([0.0, 0.0])
    result = traced(lambda x: total.assign(tf.tanh(total) + x), [2])
    assert result.check_nodes(normal(2))  # The fault hides while the state is 0.
    with pytest.raises(VerificationError, match="TANH"):
        result.source.reference.check_layers([{"x0": normal(2)}] * 2)


def test_a_keras_model_that_samples_converts(tf, tmp_path):
    import keras

    class Sampling(keras.layers.Layer):
        def build(self, _):
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, mean):
            return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seeds)

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), Sampling()])
    result = onnxfit.convert(model, tmp_path / "model.onnx")
    assert (result.ok, result.evidence) == (True, "partial")


def test_a_graph_from_quantisation_aware_training_is_judged_as_quantised(tf, tmp_path):
    def network(x):
        for layer in range(12):
            x = tf.nn.relu6(x @ normal(64, 64, std=0.2, seed=layer))
            x = tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 6.0)
        return x

    function, data = tf.function(network, [tf.TensorSpec([None, 64])]), {"x": normal(8, 64)}
    result = onnxfit.convert(function, tmp_path / "model.onnx", precision="fp16", data=data)
    assert any("without the rounding" in output.run for output in result.outputs)


def test_a_wrong_import_is_refused_with_its_first_wrong_node(tf, tmp_path, wrong_tanh):
    function = tf.function(lambda x: tf.tanh(x, "squash") @ WEIGHTS, [tf.TensorSpec([None, 3])])
    with pytest.raises(VerificationError, match="first at the node 'squash:0'"):
        onnxfit.convert(function, tmp_path / "model.onnx")


def test_an_empty_batch_does_not_condemn_a_convolution(tf, tmp_path):
    function = tf.function(
        lambda x: tf.nn.conv2d(x, normal(3, 3, 2, 4), 1, "SAME"), [tf.TensorSpec([None, 5, 5, 2])]
    )
    assert onnxfit.convert(function, tmp_path / "model.onnx").evidence == "ran"
