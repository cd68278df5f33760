"""Each model here would make a harmless marker file if its code ran."""

import json
import zipfile

import numpy as np
import pytest

from onnxfit.errors import InputError
from tests.support import normal


def marking(marker):
    path = str(marker)

    def double(x):
        open(path, "w").close()  # noqa: PTH123 - stored code has no imports.
        return x * 2

    return double


def edit_config(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    change(config)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "config.json": json.dumps(config)}.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_lambda_layer_runs_only_when_trusted(keras, imported, tmp_path, name):
    marker = tmp_path / "marker"
    double = marking(marker)
    double.__name__ = "<lambda>"  # Keras stores the bytecode of these, and the name of others.
    layer = keras.layers.Lambda(double, output_shape=(2,), name="doubler")
    keras.Sequential([keras.Input((2,)), layer]).save(tmp_path / name)
    marker.unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"Lambda layer doubler.*--trust-code"):
        imported(tmp_path / name)
    assert not marker.exists()
    imported(tmp_path / name, trust_code=True).assert_gives(normal(1, 2) * 2, normal(1, 2))
    assert marker.exists()


def test_a_module_that_a_config_names_is_not_imported(keras, imported, tmp_path):
    path = tmp_path / "model.keras"
    keras.Sequential([keras.Input((2,)), keras.layers.ReLU()]).save(path)
    edit_config(path, lambda config: config["config"]["layers"][-1].update(module="my_layers"))
    with pytest.raises(InputError, match=r"my_layers\.ReLU.*--trust-code"):
        imported(path)


def test_pickled_weights_are_refused(keras, imported, tmp_path):
    path = tmp_path / "model.keras"
    keras.Sequential([keras.Input((2,)), keras.layers.ReLU()]).save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model.weights.npz", b"")
    with pytest.raises(InputError, match=r"a pickle in model\.weights\.npz"):
        imported(path)


def test_keras_2_may_call_arithmetic_but_no_other_function(tf, imported, tmp_path):
    import h5py
    import tf_keras

    x, path = tf_keras.Input((3,)), tmp_path / "model.h5"
    model = tf_keras.Model(x, tf.concat([tf.nn.relu(x[:, 1:] + 1), tf.reduce_sum(x, 1, True)], 1))
    model.save(path)
    imported(path).assert_gives(model(normal(2, 3)), normal(2, 3))
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            '"nn.relu"', '"io.read_file"'
        )
    with pytest.raises(InputError, match=r"a call of tf\.io\.read_file"):
        imported(path)


@pytest.mark.parametrize("operator", ["WriteFile", "PrintV2", "SaveV2", "ReadFile", "EagerPyFunc"])
def test_a_graph_may_only_compute(tf, imported, tmp_path, operator):
    marker = tmp_path / "marker"
    effects = {
        "WriteFile": lambda x: tf.io.write_file(str(marker), ""),
        "PrintV2": lambda x: tf.print(x, output_stream=f"file://{marker}"),
        "SaveV2": lambda x: tf.raw_ops.SaveV2(
            prefix=str(marker), tensor_names=["x"], shape_and_slices=[""], tensors=[x]
        ),
        "ReadFile": lambda x: tf.print(tf.io.read_file(str(marker))),
        "EagerPyFunc": lambda x: tf.py_function(marking(marker), [x], tf.float32),
    }

    @tf.function(input_signature=[tf.TensorSpec([2])], autograph=False)
    def serve(x):
        tf.cond(x[0] > 0, lambda: (effects[operator](x), x)[1], lambda: x)
        return x * 2

    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), serve)
    with pytest.raises(InputError, match=rf"{operator}.*--trust-code"):
        imported(tmp_path / "saved")
    assert not list(tmp_path.glob("marker*"))
    if operator == "WriteFile":
        x = np.float32([1, 2])
        imported(tmp_path / "saved", trust_code=True).assert_gives(x * 2, x)
        assert marker.exists()


def test_a_saved_models_set_up_is_never_run(tf, imported, tmp_path):
    v1, marker = tf.compat.v1, tmp_path / "marker"
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", [2])
        set_up = tf.io.write_file(str(marker), "")
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": -x}, set_up)
    imported(tmp_path / "saved").assert_gives(-normal(2), normal(2))
    assert not marker.exists()


def test_assertions_and_prints_are_harmless(tf, traced):
    def checked(x):
        tf.debugging.assert_less(x, 100.0)
        tf.print(x)
        return tf.debugging.check_numerics(x * 2, "doubled")

    traced(checked, [2]).assert_gives(normal(2) * 2, normal(2))


def as_function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


def with_last_layer(folder, layer, argument, **others):
    """Write a Keras 2 file whose last layer is called on constants, and so runs as it loads."""
    import tf_keras

    x, path = tf_keras.Input((2,)), folder / "model.keras"
    tf_keras.Model(x, tf_keras.layers.ReLU(name="last")(x)).save(path)
    calls = [[["_CONSTANT_VALUE", -1, argument, others]]]
    entry = {"module": "keras.layers", "registered_name": None, **layer}
    last = {**entry, "name": "last", "inbound_nodes": calls}
    edit_config(path, lambda config: config["config"]["layers"].__setitem__(-1, last))
    return path


def test_a_name_is_judged_by_what_it_resolves_to(tf, imported, tmp_path):
    """The module is Keras's own, and has imported numpy."""
    marker = tmp_path / "marker.npy"
    save = as_function("keras.src.engine.base_layer", "np.save") | {"registered_name": "LayerScale"}
    with pytest.raises(InputError) as refusal:
        imported(with_last_layer(tmp_path, save, str(marker), arr=1))
    assert not marker.exists()
    refusal.match(r"a call of numpy\.save.*--trust-code")


def test_keras_3_may_not_call_its_utilities_as_activations(tf, imported, tmp_path):
    import keras

    path, function = tmp_path / "model.keras", as_function("keras", "utils.normalize")
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save(path)
    edit_config(path, lambda c: c["config"]["layers"][-1]["config"].update(activation=function))
    with pytest.raises(InputError, match=r"a call of keras\..*normalize.*--trust-code"):
        imported(path)


@pytest.mark.parametrize("name", ["utils.normalize", "layers.StringLookup"])
def test_keras_2_may_not_call_its_utilities_or_constructors(tf, imported, tmp_path, name):
    function = as_function("keras", name) | {"registered_name": "LayerScale"}
    with pytest.raises(InputError, match=rf"a call of .*{name.split('.')[1]}.*--trust-code"):
        imported(with_last_layer(tmp_path, function, 1))


@pytest.mark.parametrize(
    "names",
    [
        {"class_name": "LayerScale", "registered_name": "TFOpLambda"},
        {"class_name": "function", "registered_name": "TFOpLambda"},
    ],
    ids=["registered", "function"],
)
def test_an_alias_does_not_hide_a_layer(tf, imported, tmp_path, names):
    marker = tmp_path / "marker"
    layer = {"module": "keras.src.layers.core.tf_op_layer", "config": {"function": "io.write_file"}}
    with pytest.raises(InputError) as refusal:
        imported(with_last_layer(tmp_path, layer | names, str(marker), contents=""))
    assert not marker.exists()
    refusal.match(r"a call of tf\.io\.write_file.*--trust-code")


@pytest.mark.parametrize("encoded", [False, True])
def test_a_layer_of_one_operator_may_not_name_a_file(tf, imported, tmp_path, encoded):
    from google.protobuf.json_format import MessageToDict

    node = tf.compat.v1.NodeDef(name="p", op="PrintV2", input=["x"])
    node.attr["output_stream"].s = f"file://{tmp_path / 'marker'}".encode()
    given = node.SerializeToString().decode("latin-1") if encoded else MessageToDict(node)
    layer = {"class_name": "TensorFlowOpLayer", "config": {"name": "last", "node_def": given}}
    with pytest.raises(InputError, match=r"(PrintV2|encoded operator).*--trust-code"):
        imported(with_last_layer(tmp_path, layer, ["text"]))


def test_a_compiled_model_inside_another_still_loads(keras, imported, tmp_path):
    dense = keras.layers.Dense(
        2, keras.activations.gelu, kernel_regularizer="l2", kernel_constraint="non_neg"
    )
    inner = keras.Sequential([keras.Input((2,)), dense])
    rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    inner.compile(keras.optimizers.Adam(rate), keras.losses.huber, metrics=[keras.metrics.AUC()])
    model = keras.Model(x := keras.Input((2,)), inner(x) * 2)
    model.save(tmp_path / "model.keras")
    imported(tmp_path / "model.keras").assert_gives(model(normal(3, 2)), normal(3, 2))


@pytest.mark.parametrize("operator", ["DecodeProtoV2", "EncodeProto"])
def test_an_attribute_may_not_name_a_file(tf, imported, tmp_path, operator):
    place = {"message_type": "M", "field_names": ["f"], "descriptor_source": str(tmp_path / "set")}
    effects = {
        "DecodeProtoV2": lambda: tf.io.decode_proto([""], output_types=[tf.int32], **place).sizes,
        "EncodeProto": lambda: tf.strings.length(tf.io.encode_proto([[1]], [[[1]]], **place)),
    }

    @tf.function(input_signature=[tf.TensorSpec([2])], autograph=False)
    def serve(x):
        return x + tf.cast(effects[operator](), tf.float32)

    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), serve)
    with pytest.raises(InputError, match=rf"{operator}.*--trust-code"):
        imported(tmp_path / "saved")


def test_an_attribute_that_a_caller_fills_in_may_name_a_file(tf):
    from onnxfit.importers.tensorflow.worker.safety import is_unsafe

    node = tf.compat.v1.NodeDef(name="p", op="PrintV2")
    node.attr["output_stream"].s = b"log(info)"
    assert not is_unsafe(node)
    node.attr["output_stream"].placeholder = "stream"
    assert is_unsafe(node)
