"""SavedModels, frozen graphs and live functions: their ports, variables and control flow."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from onnxfit.errors import InputError, UnsupportedError, UsageError
from tests.support import normal, run

WEIGHTS = normal(3, 2)


@contextmanager
def old_graph(tf):
    """Build loops and branches from Switch and Merge nodes, as TensorFlow 1 did."""
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        tf.compat.v1.enable_control_flow_v2()


@pytest.fixture
def frozen(tf, tmp_path):
    def write(build, name="graph.pb"):
        with old_graph(tf) as graph:
            build(tf.compat.v1)
        tf.io.write_graph(graph, str(tmp_path), name, as_text=name.endswith("txt"))
        return tmp_path / name

    return write


def two_heads(v1):
    x = v1.placeholder("float32", [None, 3], name="x")
    hidden = v1.matmul(x, WEIGHTS, name="hidden")
    v1.nn.relu(hidden, name="positive")
    v1.add(hidden, v1.placeholder("float32", [2], name="offset"), name="shifted")
    v1.constant(1.0, name="unrelated")


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    module, spec = tf.Module(), tf.TensorSpec([None, None, 3], name="points")
    module.weights = tf.Variable(WEIGHTS)

    def project(points):
        return {"projected": points @ module.weights, "total": tf.reduce_max(points)}

    def negate(points):
        return {"points": -points}

    signatures = {f.__name__: tf.function(f).get_concrete_function(spec) for f in (project, negate)}
    path = tmp_path_factory.mktemp("modèle enregistré")
    tf.saved_model.save(module, str(path), signatures)
    return path


def test_a_signature_keeps_its_names_and_dynamic_sizes(imported, saved):
    result = imported(saved, signature="project")
    assert (result.inputs, result.outputs) == (["points"], ["projected", "total"])
    for x in (normal(1, 2, 3), normal(4, 5, 3)):
        result.assert_gives([x @ WEIGHTS, x.max()], x)


def test_an_ambiguous_signature_lists_the_candidates(imported, saved):
    with pytest.raises(UsageError, match="--signature: negate, project"):
        imported(saved)
    with pytest.raises(UsageError, match="matches nothing; the model has negate, project"):
        imported(saved, signature="serve")


def test_outputs_choose_within_a_signature(imported, saved):
    assert imported(saved / "saved_model.pb", signature="project", outputs="t*").outputs == [
        "total"
    ]


def test_an_output_may_have_the_name_of_an_input(imported, saved):
    assert imported(saved, signature="negate").outputs == ["points_out"]


def test_a_saved_model_without_its_weights(imported, saved, tmp_path):
    (tmp_path / "saved_model.pb").write_bytes((saved / "saved_model.pb").read_bytes())
    with pytest.raises(InputError, match="weights are missing"):
        imported(tmp_path, signature="project")
    shutil.copytree(saved / "variables", tmp_path / "variables")
    next(tmp_path.glob("variables/*.data-*")).write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match="damaged or cut short: the weights of"):
        imported(tmp_path, signature="project")


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_tensorflow_1_saved_model(tf, imported, tmp_path, use_resource):
    v1 = tf.compat.v1
    with old_graph(tf), v1.Session() as session:
        x = v1.placeholder("float32", [None, 3])
        weights = v1.get_variable("w", initializer=WEIGHTS, use_resource=use_resource)
        y = v1.cond(v1.size(x) > 0, lambda: x @ weights, lambda: x[:, :2])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
    imported(tmp_path / "saved").assert_gives(normal(4, 3) @ WEIGHTS, normal(4, 3))


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt", "GRAPH"])
def test_a_frozen_graphs_ports_are_found(imported, frozen, name):
    result, x, offset = imported(frozen(two_heads, name)), normal(4, 3), normal(2)
    assert (result.inputs, result.outputs) == (["x", "offset"], ["positive", "shifted"])
    result.assert_gives([np.maximum(x @ WEIGHTS, 0), x @ WEIGHTS + offset], x, offset)


def test_a_frozen_graph_can_be_cut_anywhere(imported, frozen):
    path = frozen(two_heads)
    head = imported(path, outputs="hidden:0")
    assert (head.inputs, head.outputs) == (["x"], ["hidden"])
    tail = imported(path, inputs="hidden", outputs="positive")
    tail.assert_gives(np.maximum(normal(5, 2), 0), normal(5, 2))
    with pytest.raises(UsageError, match="also depend on offset"):
        imported(path, inputs="hidden")


def test_many_loose_ends_are_listed(imported, frozen):
    def build(v1):
        x = v1.placeholder("float32", [2], name="x")
        for index in range(10):
            v1.add(x, index, name=f"end{index}")

    with pytest.raises(UsageError, match="--outputs: end0, end1, end2"):
        imported(frozen(build))


def test_an_input_of_unknown_rank_needs_a_shape(imported, frozen):
    path = frozen(lambda v1: v1.matmul(v1.placeholder("float32", name="x"), WEIGHTS))
    with pytest.raises(UsageError, match="--shape x="):
        imported(path)
    imported(path, shape={"x": [4, 3]}).assert_gives(normal(4, 3) @ WEIGHTS, normal(4, 3))


def test_dropout_is_off_unless_its_input_is_fed(imported, frozen):
    def build(v1):
        x = v1.placeholder("float32", [64], name="x")
        v1.nn.dropout(x, keep_prob=v1.placeholder("float32", name="keep"))

    result, x = imported(frozen(build)), normal(64)
    result.assert_gives(x, x)
    (dropped,) = run(result.source.model, {"x": x, "keep": np.array(0.5, np.float32)})
    assert 0 < np.count_nonzero(dropped) < 64


def test_a_graph_that_is_not_frozen(imported, frozen):
    path = frozen(lambda v1: v1.placeholder("float32", [1, 3]) @ v1.Variable(WEIGHTS, name="w"))
    with pytest.raises(UnsupportedError, match="not frozen: the variable 'w'"):
        imported(path)


def test_tensorflow_1_loops_and_branches(imported, frozen):
    def build(v1):
        x = v1.placeholder("float32", [None, 3], name="x")
        training = v1.placeholder_with_default(False, [])
        totals = v1.scan(
            lambda total, row: total + row, v1.cond(training, lambda: -x, lambda: x * 2)
        )
        v1.identity(totals, name="totals")

    result = imported(frozen(build))
    assert (result.inputs, result.outputs) == (["x"], ["totals"])
    result.assert_gives(np.cumsum(normal(4, 3) * 2, 0), normal(4, 3))


def test_variables_inside_loops_and_branches(tf, traced):
    table, matrix = tf.Variable(normal(5, 3)), tf.Variable(WEIGHTS)

    def look_up(indices):
        def row(index):
            return tf.cond(index > 1, lambda: tf.gather(table, index), lambda: matrix[:, 0])

        return tf.map_fn(row, indices, fn_output_signature=tf.float32) @ matrix

    indices = np.int32([4, 0, 2])
    traced(look_up, ([None], "int32")).assert_gives(look_up(indices), indices)


def test_zeros_in_a_state_port_mean_the_saved_value(tf, traced):
    total = tf.Variable([10.0, 20.0])

    def accumulate(x):
        before = total.read_value()
        total.assign_add(x)
        return before * total

    result, x = traced(accumulate, [2]), np.float32([1, 2])
    first, state = result.run(x, np.zeros(2, np.float32))
    second, _ = result.run(x, state)
    answers = result.source.reference.run([{"x0": x}] * 2).steps
    assert [first.tolist(), second.tolist()] == [[110, 440], [132, 528]]
    assert [answer["output_0"].tolist() for answer in answers] == [[110, 440], [132, 528]]


def test_ports_that_are_unused_repeated_or_constant(tf, traced):
    result = traced(lambda x, _: [x, x, tf.constant([1.0])], [2], [None])
    result.assert_gives([normal(2), normal(2), np.float32([1])], normal(2), normal(3))


def test_a_random_output_stays_random(tf, traced):
    result = traced(lambda x: {"mean": x * 2, "sample": x + tf.random.normal(tf.shape(x))}, [None])
    assert 0.9 < result.run(np.zeros(5000, np.float32))[1].std() < 1.1


def test_infinity_is_not_made_finite(tf, traced):
    result = traced(lambda x: tf.where(x > 0, x, -np.inf), [2])
    assert result.run(np.float32([1, -1]))[0].tolist() == [1, -np.inf]


def test_a_lookup_table_is_refused(tf, imported, tmp_path):
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    look_up = tf.function(lambda x: module.table[x], [tf.TensorSpec([2], "int32")])
    tf.saved_model.save(module, str(tmp_path), look_up)
    with pytest.raises(UnsupportedError, match="lacks: HashTableV2, LookupTableFindV2"):
        imported(tmp_path)


def test_a_function_needs_a_signature(tf, imported):
    function = tf.function(lambda x: x * 2)
    with pytest.raises(UsageError, match="input_signature"):
        imported(function)
    imported(function.get_concrete_function(tf.TensorSpec([2]))).assert_gives(
        normal(2) * 2, normal(2)
    )
