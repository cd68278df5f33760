"""Finding what a Keras config would run.

Keras's own safe mode does not cover Keras 2's HDF5 files, nor the modules and TensorFlow functions
that a config names. So this lists what is known to be harmless, and takes the rest as code. The
parent reads the config before Keras sees it, and the child judges what each name resolves to.
"""

import inspect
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
    "ClassMethod": "the Python method that is called by the layer",
    "InstanceMethod": "the Python method that is called by the layer",
    "InstanceProperty": "the Python attribute that is read by the layer",
}
_OWN_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|ops|activations|initializers|regularizers"
    r"|constraints|dtype_policies|mixed_precision|quantizers|optimizers|legacy\.layers"
    r"|losses|metrics|premade_models)(\.\w+)*)?"
)
_OWN_FUNCTIONS = re.compile(
    r"(tf_)?keras\.src\.(activations|ops|initializers|regularizers|constraints|losses|metrics)"
    r"(\.\w+)*\.(?!_|get$|(de)?serialize)\w+"
)
# The rest of keras.applications downloads weights.
_APPLICATION_LAYERS = re.compile(
    r"(tf_)?keras(\.src)?\.applications\.\w+\.(LayerScale|StochasticDepth|CustomScaleLayer)"
)
# What Keras 2 records when a TensorFlow function is called on a symbolic tensor.
_TENSOR_FUNCTIONS = re.compile(
    r"(?!.*fixed_unigram)"  # That sampler reads a file.
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|image|signal|bitwise|random|dtypes|quantization)"
    r"\.\w+|abs|add|argmax|argmin|argsort|batch_to_space(_nd)?|boolean_mask|broadcast_to|cast"
    r"|clip_by_(norm|value)|complex|concat|convert_to_tensor|cumsum|depth_to_space|einsum"
    r"|ensure_shape|expand_dims|eye|fill|gather(_nd)?|identity|linspace|matmul|meshgrid|norm"
    r"|one_hot|(ones|zeros)(_like)?|pad|range|rank|reduce_\w+|repeat|reshape|reverse(_sequence)?"
    r"|roll|scatter_nd|searchsorted|sequence_mask|shape|size|slice|sort|space_to_\w+|split|squeeze"
    r"|stack|stop_gradient|strided_slice|tensor_scatter_nd_\w+|tensordot|tile|transpose|unstack"
    r"|where)"
)
_FUNCTION_LAYERS = ("TFOpLambda", "SlicingOpLambda")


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
        kind, module = str(entry["class_name"]), entry.get("module")
        _inspect_object(kind, entry.get("config"), found)
        # Under "builtins" Keras only looks up a name in its own tables.
        is_name = module == "builtins" and kind == "function"
        if module and not is_name and not _OWN_MODULES.fullmatch(str(module)):
            path = f"{module}.{entry.get('config') if kind == 'function' else kind}"
            if not _APPLICATION_LAYERS.fullmatch(path):
                found.own_classes.append(path)
    found.own_classes = list(dict.fromkeys(found.own_classes))
    return found


def foreign_code(item: Any) -> list[str]:
    """Judge what a name came to mean by where that is defined, as a module has its imports too."""
    module = str(getattr(item, "__module__", type(item).__module__))
    path = f"{module}.{getattr(item, '__qualname__', type(item).__name__)}"
    if isinstance(item, type):
        is_own = _OWN_MODULES.fullmatch(module) or _APPLICATION_LAYERS.fullmatch(path)
        is_harmless = bool(is_own) and hasattr(item, "from_config")
    else:
        is_harmless = inspect.isfunction(item) and bool(_OWN_FUNCTIONS.fullmatch(path))
    return [] if is_harmless else [f"a call of {path}"]


def inspect_as(item: Any, config: Any) -> Contents:
    """Inspect settings as those of the class that they reach, which an alias can hide."""
    found = Contents()
    for base in getattr(item, "__mro__", ()):
        _inspect_object(base.__name__, config, found)
    return found


def _inspect_object(kind: str, config: Any, found: Contents) -> None:
    settings = config if isinstance(config, dict) else {}
    name = settings.get("name", "")
    if kind in _CODE_CLASSES:
        found.code.append(f"{_CODE_CLASSES[kind]} {name}".strip())
    elif kind in _FUNCTION_LAYERS:
        if not _TENSOR_FUNCTIONS.fullmatch(function := str(settings.get("function"))):
            found.code.append(f"a call of tf.{function}")
    elif kind == "TensorFlowOpLayer":
        if isinstance(node := settings.get("node_def"), dict):
            found.operators.append(str(node.get("op")))
        else:
            found.code.append(f"the encoded operator of the layer {name}")
    elif isinstance(settings.get("vocabulary"), str):
        found.code.append(f"the file that is read by the layer {name}")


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
