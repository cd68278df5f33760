"""Finding what a Keras config would run, before Keras sees it.

Keras's own safe mode does not cover Keras 2's HDF5 files, nor the modules and TensorFlow functions
that a config names. So this lists what is known to be harmless, and takes the rest as code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

_CODE_CLASSES = {
    "Lambda": "the Lambda layer",
    "__lambda__": "a Python function",
    "TorchModuleWrapper": "the pickled PyTorch layer",
    "TFSMLayer": "the SavedModel that is loaded by the layer",
    "JaxLayer": "the JAX layer",
    "FlaxLayer": "the Flax layer",
}
_OWN_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|ops|activations|initializers|regularizers"
    r"|constraints|dtype_policies|mixed_precision|quantizers|optimizers|legacy\.layers"
    r"|losses|metrics)(\.\w+)*)?"
)
# The rest of keras.applications downloads weights.
_APPLICATION_LAYERS = re.compile(
    r"(tf_)?keras(\.src)?\.applications\.\w+\.(LayerScale|StochasticDepth|CustomScaleLayer)"
)
# What Keras 2 records when a TensorFlow function is called on a symbolic tensor.
_TENSOR_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|image|signal|bitwise|random|dtypes|quantization)"
    r"\.\w+|abs|add|argmax|argmin|argsort|batch_to_space(_nd)?|boolean_mask|broadcast_to|cast"
    r"|clip_by_(norm|value)|complex|concat|convert_to_tensor|cumsum|depth_to_space|einsum"
    r"|ensure_shape|expand_dims|eye|fill|gather(_nd)?|identity|linspace|matmul|meshgrid|norm"
    r"|one_hot|(ones|zeros)(_like)?|pad|range|rank|reduce_\w+|repeat|reshape|reverse(_sequence)?"
    r"|roll|scatter_nd|searchsorted|sequence_mask|shape|size|slice|sort|space_to_\w+|split|squeeze"
    r"|stack|stop_gradient|strided_slice|tensor_scatter_nd_\w+|tensordot|tile|transpose|unstack"
    r"|where)"
)
_FUNCTION_KEYS = {
    "TFOpLambda": "function",
    "SlicingOpLambda": "function",
    "ClassMethod": "cls_symbol",
    "InstanceMethod": "attr_name",
}


@dataclass
class Contents:
    code: list[str] = field(default_factory=list)
    """A description of each piece of code."""
    own_classes: list[str] = field(default_factory=list)
    """What would be imported from outside Keras."""
    operators: list[str] = field(default_factory=list)
    """The operators of layers that are one TensorFlow node."""


def inspect_config(config: Mapping[str, Any]) -> Contents:
    found = Contents()
    for entry in _objects(config):
        kind = str(entry["class_name"])
        settings = entry["config"] if isinstance(entry.get("config"), dict) else {}
        name, module = settings.get("name", ""), entry.get("module")
        if kind in _CODE_CLASSES:
            found.code.append(f"{_CODE_CLASSES[kind]} {name}".strip())
        elif kind in _FUNCTION_KEYS:
            function = str(settings.get(_FUNCTION_KEYS[kind]))
            if not _TENSOR_FUNCTIONS.fullmatch(function):
                found.code.append(f"a call of tf.{function}")
        elif kind == "TensorFlowOpLayer":
            node = settings.get("node_def")
            found.operators.append(str(node.get("op") if isinstance(node, dict) else node))
        elif isinstance(settings.get("vocabulary"), str):
            found.code.append(f"the file that is read by the layer {name}")
        # Under "builtins" Keras only looks up a name in its own tables.
        is_name = module == "builtins" and kind == "function"
        if module and not is_name and not _OWN_MODULES.fullmatch(str(module)):
            path = f"{module}.{entry.get('config') if kind == 'function' else kind}"
            if not _APPLICATION_LAYERS.fullmatch(path):
                found.own_classes.append(path)
    found.own_classes = list(dict.fromkeys(found.own_classes))
    return found


def _objects(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield each serialised object, but for the optimiser and losses, which are never loaded."""
    pending: list[Any] = [{key: item for key, item in config.items() if key != "compile_config"}]
    for item in pending:
        if isinstance(item, dict):
            if "class_name" in item:
                yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item
