"""Writing down a Keras model or a ``tf.function`` as plain data.

This also runs in the caller's process, for a model that exists only there.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from ..control_flow import unfold
from ..scopes import Node, Scope, make_constant, make_node, node_name, operands, origin

SIGNATURE = "serving_default"


def trace(model: Any) -> dict[str, Any]:
    """Return the arguments of ``programs.from_trace``. Raises ValueError for what has no graph."""
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return _record(model)
    if isinstance(model, tf.types.experimental.PolymorphicFunction):
        parameters = inspect.signature(model.python_function).parameters
        if model.input_signature is None and parameters:
            raise ValueError(
                "the tf.function has no input_signature; give it one, or pass"
                " function.get_concrete_function(tf.TensorSpec(...))"
            )
        return _record(model.get_concrete_function())
    if not hasattr(model, "layers"):
        raise ValueError(
            f"a {type(model).__name__} is neither a Keras model nor a tf.function; pass one of"
            " its tf.function methods"
        )
    return _trace_keras(model)


def _trace_keras(model: Any) -> dict[str, Any]:
    structure, names = _keras_inputs(model)
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in tf.nest.flatten(structure)]

    def infer(*tensors: Any) -> Any:
        return model(tf.nest.pack_sequence_as(structure, tensors), training=False)

    function = tf.function(infer).get_concrete_function(*specs)
    return _record(function, names, getattr(model, "output_names", None) or _last_layer(model))


def _last_layer(model: Any) -> list[str]:
    return [model.layers[-1].name] if type(model).__name__ == "Sequential" else []


def _keras_inputs(model: Any) -> tuple[Any, list[str]]:
    """Return a model's argument, as a structure of shapes and types, and a name for each."""
    declared = getattr(model, "inputs", None)
    if declared:
        structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", declared))
        if structure is declared and len(declared) == 1:  # A Sequential takes no list.
            structure = structure[0]
        layers = [each._keras_history[0].name for each in tf.nest.flatten(structure)]
        return structure, _names(structure, layers, "input")
    structure = _called_with(model)
    if structure is None:
        raise ValueError(
            f"the Keras model {model.name!r} does not say what its inputs are; call it once on one"
            " argument, or pass a tf.function with an input_signature"
        )
    return structure, _names(structure, [], "input")


def _called_with(model: Any) -> Any:
    """Return the one argument that a subclassed model was first called on, with any batch."""
    if hasattr(model, "save_spec"):  # Keras 2.
        arguments = (model.save_spec() or [[]])[0]
    else:
        shapes = getattr(model, "_build_shapes_dict", None) or {}
        arguments = [_specs(shape, model.input_dtype) for shape in shapes.values()]
    return arguments[0] if len(arguments) == 1 else None


def _specs(shapes: Any, dtype: str) -> Any:
    if isinstance(shapes, Mapping):
        return {key: _specs(shape, dtype) for key, shape in shapes.items()}
    if all(size is None or isinstance(size, int) for size in shapes):
        return tf.TensorSpec([None, *shapes[1:]], dtype)
    return [_specs(shape, dtype) for shape in shapes]


def _names(structure: Any, offered: list[str], kind: str) -> list[str]:
    count = len(tf.nest.flatten(structure))
    if isinstance(structure, Mapping) and len(structure) == count:
        return [str(key) for key in sorted(structure)]  # The order of tf.nest.
    if len(set(offered)) == len(offered) == count:
        return offered
    return [f"{kind}_{index}" for index in range(count)]


def _read_tables(graph: Any, handles: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return each table's keys and values, and give its node their types.

    Only a lookup says what those are, and TensorFlow aborts if it is asked for others.
    """
    roots = [f"^{node.name}" for node in graph.node]
    scope, found = Scope.from_graph(graph.node, [], roots), {}
    unfold(scope, {function.signature.name: function for function in graph.library.function})
    for node in (node for node in graph.node if node.name in handles):
        handle, lookup = handles[node.name], _lookup(scope, f"{node.name}:0")
        if lookup is None:
            keys = values = tf.range(tf.raw_ops.LookupTableSizeV2(table_handle=handle))
        else:
            types = {"Tkeys": lookup.attr["Tin"].type, "Tvalues": lookup.attr["Tout"].type}
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, **types)
        settings = {"key_dtype": keys.dtype, "value_dtype": values.dtype, "shared_name": node.name}
        node.CopyFrom(make_node("HashTableV2", node.name, **settings))
        found[node.name] = keys.numpy(), values.numpy()
    return found


def _lookup(scope: Scope, handle: str) -> Node | None:
    for node in scope.nodes.values():
        given = [origin(scope, tensor) for tensor in operands(node)]
        if handle in given and node.op == "LookupTableFindV2":
            return node
        for body in scope.bodies.get(node.name, ()) if handle in given else ():
            if found := _lookup(body, body.inputs[given.index(handle) - len(given)]):
                return found
    return None


def _record(
    function: Any, input_names: list[str] | None = None, output_names: list[str] | None = None
) -> dict[str, Any]:
    graph = function.graph.as_graph_def(add_shapes=True)
    nodes = {node.name: node for node in graph.node}
    fed = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    variables = {id(variable.handle): variable for variable in function.variables}
    values, tables = {}, {}
    for outer, inner in zip(function.captured_inputs, function.inputs[len(fed) :], strict=False):
        name = node_name(inner.name)
        if outer.dtype != tf.resource:
            nodes[name].CopyFrom(make_constant(name, outer.numpy()))
        elif (variable := variables.get(id(outer))) is not None:
            settings = {"dtype": variable.dtype, "shape": variable.shape, "shared_name": name}
            nodes[name].CopyFrom(make_node("VarHandleOp", name, **settings))
            values[name] = variable.numpy()
        else:
            tables[name] = outer
    try:
        values.update(_read_tables(graph, tables) if tables else {})
    except tf.errors.OpError:
        raise ValueError("it holds a resource that is no variable and no lookup table") from None
    # The marker of what must run at the end, such as the writes of a stateful layer.
    effects = [operation.name for operation in function.graph.control_outputs]
    present = [each is not None for each in tf.nest.flatten(function.structured_outputs)]
    names = _names(function.structured_outputs, output_names or [], "output")
    names = [name for name, given in zip(names, present, strict=False) if given]
    return {
        "graph": graph.SerializeToString(),
        "inputs": dict(
            zip(input_names or [t.op.name for t in fed], [t.name for t in fed], strict=False)
        ),
        "outputs": dict(zip(names, [tensor.name for tensor in function.outputs], strict=False)),
        "effects": effects,
        "values": values,
    }
