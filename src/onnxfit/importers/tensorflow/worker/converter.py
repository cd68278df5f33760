"""Running TensorFlow's own TFLite converter on a frozen graph, with nothing lossy switched on."""

from __future__ import annotations

import re
from functools import cache
from types import SimpleNamespace

import tensorflow as tf
from tensorflow.lite.python import convert

from .freeze import Unconvertible
from .scopes import SHAPES, Scope, definition, results

# The converter takes these for TFLite's builtins, which always pad their results and suppress
# otherwise. Under a name that it does not know, they pass through it.
_MISTAKEN = tuple(f"NonMaxSuppressionV{version}" for version in (3, 4, 5))
_MOST_BYTES = 2**31 - 2**24  # Of one protobuf message, less room for what is not a node.


@cache
def register(op_definition: str) -> None:
    """Teach TensorFlow an operator with no kernel, from the text of its ``OpDef``."""
    convert.register_custom_opdefs([op_definition])


def _disguise(scope: Scope) -> None:
    for node in scope.nodes.values():
        if node.op in _MISTAKEN:
            shapes = [[] if "valid" in name else [None] for name, _ in results(node, {})]
            node.attr.pop(SHAPES, None)
            node.attr[SHAPES].list.shape.extend(tf.TensorShape(s).as_proto() for s in shapes)
            register(str(definition(node.op)).replace(node.op, f"Onnxfit{node.op}", 1))
            node.op = f"Onnxfit{node.op}"


def to_flatbuffer(scope: Scope, version: int) -> bytes:
    """Return a model whose ports are those of the scope, in the same order.

    ``version`` is that of the source's format, which says what old operators it may hold.
    """
    size = sum(node.ByteSize() for inner in scope.nested() for node in inner.nodes.values())
    if size > _MOST_BYTES:
        raise Unconvertible(
            f"its weights take {size / 1e9:.1f} GB, and TensorFlow's converter reads at most 2 GB."
            " --inputs and --outputs can take a part of it"
        )
    for inner in scope.nested():
        _disguise(inner)
    # The converter names ports after nodes, so each output needs a node of its own.
    scope.outputs = [
        scope.add("Identity", f"result_{index}", [tensor], T=tf.as_dtype(scope.dtype(tensor)))
        for index, tensor in enumerate(scope.outputs)
    ]
    inputs = [
        SimpleNamespace(name=name, dtype=tf.as_dtype(scope.dtype(name)), shape=scope.shape(name))
        for name in scope.inputs
    ]
    # The public classes would also run Grappler and repack the result, which takes longer.
    try:
        return bytes(
            convert.convert_graphdef(
                scope.to_graph(version),
                inputs,
                [SimpleNamespace(name=name) for name in scope.outputs],
                target_ops={tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS},
                allow_all_select_tf_ops=True,  # The importer then lists all that it lacks.
                allow_custom_ops=True,
                lower_tensor_list_ops=False,  # That lowering needs a static batch.
                canonicalizing_inf_as_min_max_float=False,
            )
        )
    except convert.ConverterError as error:
        causes = re.findall(r"error: (.*)", str(error)) or [str(error)]
        raise Unconvertible(f"TensorFlow's converter refuses it: {causes[0][:500]}") from None
