import numpy as np
import pytest

from onnxfit.errors import UnsupportedError
from tests.support import normal

TEXTS = np.array(["The cat, the  HAT!", "", " Éclair\tand cat-nap "], object)


@pytest.mark.parametrize("form", ["live", "saved", "file"])
def test_lookup_tables(tf, imported, tmp_path, form):
    lookup, module = tf.lookup, tf.Module()
    (tmp_path / "words.txt").write_text("cat\nhat\n")
    words = lookup.KeyValueTensorInitializer(["cat", "hat"], np.int64([0, 1]))
    if form == "file":
        words = lookup.TextFileInitializer(str(tmp_path / "words.txt"), "string", -2, "int64", -1)
    module.ids = lookup.StaticHashTable(words, -1)
    module.names = lookup.StaticHashTable(lookup.KeyValueTensorInitializer([0, 1], ["a", "é"]), "?")
    module.weights = lookup.experimental.MutableHashTable("int64", "float64", 0.25)
    module.weights.insert(np.int64([1]), np.float64([1 / 3]))

    @tf.function(input_signature=[tf.TensorSpec([None], "string")], autograph=False)
    def look_up(x):
        ids = tf.cond(tf.size(x) > 0, lambda: module.ids[x], lambda: tf.zeros([0], "int64"))
        return [ids + module.names.size(), module.names[tf.cast(ids, "int32")], module.weights[ids]]

    tf.saved_model.save(module, str(tmp_path / "saved"), look_up)
    (tmp_path / "words.txt").unlink()
    x = np.array(["hat", "dog", "cat"], object)
    imported(look_up if form == "live" else tmp_path / "saved").assert_gives(look_up(x), x)
    if (
        form == "file"
    ):  # What a link points to is not the model's, and must not get into the result.
        (asset := tmp_path / "saved" / "assets" / "words.txt").rename(tmp_path / "other.txt")
        asset.symlink_to(tmp_path / "other.txt")
        with pytest.raises(UnsupportedError, match="not among a SavedModel's assets"):
            imported(tmp_path / "saved")


def test_a_frozen_graph_keeps_its_table_in_its_initialiser(imported, frozen):
    def build(v1):
        table = v1.lookup.StaticHashTable(v1.lookup.KeyValueTensorInitializer([4, 9], [1, 2]), 0)
        v1.identity(table.lookup(v1.placeholder("int32", [None])), "y")

    imported(frozen(build)).assert_gives(np.int32([2, 0, 1]), np.int32([9, 5, 4]))


def test_text(tf, same):
    def text(x):
        s = tf.strings
        lengths = s.split(x).row_lengths()
        return [
            *(s.lower(x), s.upper(x, "utf-8"), s.join([x, "!", x], "-"), x == ""),
            *(s.split(x), s.split(x, " "), s.split(x, "at", 1), tf.compat.v1.string_split(x, ",-")),
            *(s.regex_replace(x, "cat", "dog"), s.regex_replace(x, r"[!,\-]", "")),
            *(s.reduce_join(tf.stack([x, x]), 0, separator="+"), s.reduce_join(x)),
            *(s.to_number(s.as_string(lengths)), s.as_string(lengths > 0)),
        ]

    same(text, [TEXTS], [TEXTS[1:2]])


@pytest.mark.parametrize("name", ["", "model.keras", "exported"])
def test_keras_preprocessing_layers(tf, keras, imported, tmp_path, name):
    layers = keras.layers
    text, ids = (
        keras.Input((1,), dtype="string", name="a"),
        keras.Input((2,), dtype="int64", name="b"),
    )
    numbers, vectorise = (
        keras.Input((2,), name="c"),
        layers.TextVectorization(output_sequence_length=5),
    )
    vectorise.adapt(list(TEXTS))
    made = [
        vectorise(text),
        layers.StringLookup(vocabulary=["x", TEXTS[0]], output_mode="one_hot")(text),
        layers.IntegerLookup(vocabulary=[12, 36], output_mode="count")(ids),
        layers.CategoryEncoding(3, "multi_hot")(layers.IntegerLookup(vocabulary=[36, 7])(ids)),
        layers.Discretization([-0.5, 0.5])(layers.Normalization(mean=1.0, variance=2.0)(numbers)),
    ]
    model = keras.Model([text, ids, numbers], {f"y{i}": y for i, y in enumerate(made)})
    if name:
        (model.export if name == "exported" else model.save)(str(tmp_path / name))
    arrays = TEXTS[:, None], np.int64([[36, 36], [7, 12], [0, 5]]), normal(3, 2)
    expected = tf.nest.flatten(model([*map(tf.constant, arrays)]))
    imported(tmp_path / name if name else model).assert_gives(expected, *arrays)
