"""SavedModels, frozen graphs and live functions: their ports, variables and control flow."""

import shutil

import numpy as np
import pytest

from onnxfit.errors import InputError, UnsupportedError, UsageError
from tests.support import normal, run

WEIGHTS = normal(3, 2)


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
def test_a_tensorflow_1_saved_model(tf, imported, old_graph, tmp_path, use_resource):
    v1 = tf.compat.v1
    with old_graph(), v1.Session() as session:
        x = v1.placeholder("float32", [None, 3])
        weights = v1.get_variable("w", initializer=WEIGHTS, use_resource=use_resource)
        y = v1.cond(v1.size(x) > 0, lambda: x @ weights, lambda: x[:, :2])
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
    imported(tmp_path / "saved").assert_gives(normal(4, 3) @ WEIGHTS, normal(4, 3))


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt", "GRAPH"])
def test_a_frozen_graphs_inputs_and_outputs_are_found(imported, frozen, name):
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


def test_zeros_in_a_state_input_mean_the_saved_value(tf, traced):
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


def test_inputs_and_outputs_that_are_unused_repeated_or_constant(tf, traced):
    result = traced(lambda x, _: [x, x, tf.constant([1.0])], [2], [None])
    result.assert_gives([normal(2), normal(2), np.float32([1])], normal(2), normal(3))


def test_a_random_output_stays_random(tf, traced):
    result = traced(lambda x: {"mean": x * 2, "sample": x + tf.random.normal(tf.shape(x))}, [None])
    assert 0.9 < result.run(np.zeros(5000, np.float32))[1].std() < 1.1


def test_infinity_is_not_made_finite(tf, traced):
    result = traced(lambda x: tf.where(x > 0, x, -np.inf), [2])
    assert result.run(np.float32([1, -1]))[0].tolist() == [1, -np.inf]


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("given", ["model.ckpt-7.meta", "model.ckpt-7", "model.ckpt-7.index", ""])
def test_a_checkpoint_with_its_graph(tf, imported, old_graph, tmp_path, given, use_resource):
    v1 = tf.compat.v1
    with old_graph(), v1.Session() as session:
        x = v1.placeholder("float32", [None, 3], name="x")
        weights = v1.get_variable("w", [3, 2], use_resource=use_resource)
        y = v1.identity(x @ weights, "y")
        loss = v1.reduce_sum((y - v1.placeholder("float32", [None, 2])) ** 2)
        v1.train.AdamOptimizer().minimize(loss)
        session.run(v1.global_variables_initializer())
        session.run(weights.assign(WEIGHTS))
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), 7)
    imported(tmp_path / given, outputs="y").assert_gives(normal(4, 3) @ WEIGHTS, normal(4, 3))
    (tmp_path / "model.ckpt-7.index").unlink()
    with pytest.raises(InputError, match="graph with no weights"):
        imported(tmp_path / "model.ckpt-7.meta", outputs="y")


def test_an_input_with_no_shape_takes_that_of_its_reshape(imported, frozen):
    def build(v1):
        v1.reshape(v1.placeholder("float32", name="x"), [-1, 3]) @ WEIGHTS

    result = imported(frozen(build))
    result.assert_gives(normal(4, 3) @ WEIGHTS, normal(4, 3))
    assert "declared N,3" in result.source.notes[0]


def test_a_variable_that_a_loop_changes_is_refused(tf, traced):
    total = tf.Variable(0.0)

    def count(x):
        tf.while_loop(lambda i: i < 3, lambda i: (i + 1 + 0 * tf.size(total.assign_add(x)),), [0])
        return total + x

    with pytest.raises(UnsupportedError, match="AssignAddVariableOp changes"):
        traced(count, [])


def test_a_program_from_jax(tf, traced):
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    text = """module @jit_f { func.func public @main(%a: tensor<3xf32>, %b: tensor<3xf32>)
        -> tensor<3xf32> { %0 = stablehlo.multiply %a, %b : tensor<3xf32>
        return %0 : tensor<3xf32> } }"""
    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version())
    settings = {"version": 9, "Tout": [tf.float32], "Sout": [(3,)], "platforms": ["CPU"]}

    def call(x):
        return xla.call_module([x + 1, WEIGHTS[:, 0]], module=module, **settings)[0]

    traced(call, [3], trust_code=True).assert_gives((normal(3) + 1) * WEIGHTS[:, 0], normal(3))


def test_a_function_needs_a_signature(tf, imported):
    function = tf.function(lambda x: x * 2)
    with pytest.raises(UsageError, match="input_signature"):
        imported(function)
    imported(function.get_concrete_function(tf.TensorSpec([2]))).assert_gives(
        normal(2) * 2, normal(2)
    )
