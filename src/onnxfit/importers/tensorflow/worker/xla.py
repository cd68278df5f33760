"""XLA's operators and embedded programs, as JAX exports them, by way of TensorFlow's converter.

It alone reads them. It gets one node at a time, since its optimiser miscompiles some graphs.
"""

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from .scopes import Node, Unconvertible, copy_node, make_constant, make_node, results


def to_flatbuffer(node: Node, arrays: Sequence[Any], specs: Sequence[Any]) -> bytes:
    """Return a TFLite model of one node. Its inputs are those that have no array."""
    from tensorflow.lite.python import convert

    graph, inputs, node = tf.compat.v1.GraphDef(), [], copy_node(node)
    graph.versions.producer = tf.version.GRAPH_DEF_VERSION
    for index, (array, spec) in enumerate(zip(arrays, specs, strict=True)):
        node.input[index] = name = f"argument_{index}"
        if array is None:
            graph.node.append(make_node("Placeholder", name, dtype=spec.dtype, shape=spec.shape))
            inputs.append(SimpleNamespace(name=name, dtype=spec.dtype, shape=spec.shape))
        else:
            graph.node.append(make_constant(name, array))
    ends = [
        make_node("Identity", f"result_{index}", [f"{node.name}:{index}"], T=tf.as_dtype(dtype))
        for index, (_, dtype) in enumerate(results(node, {}))
    ]
    graph.node.extend([node, *ends])
    try:
        return bytes(
            convert.convert_graphdef(
                graph,
                inputs,
                ends,
                target_ops={tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS},
                allow_all_select_tf_ops=True,  # The importer then lists all that it lacks.
                allow_custom_ops=True,
                canonicalizing_inf_as_min_max_float=False,
            )
        )
    except convert.ConverterError as error:
        causes = re.findall(r"error: (.*)", str(error)) or [str(error)]
        raise Unconvertible(f"TensorFlow cannot lower {node.op}: {causes[0][:500]}") from None
