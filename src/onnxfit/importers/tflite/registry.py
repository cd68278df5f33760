"""The table of operators. An operator is a function whose signature is its specification.

    @builtin("LEAKY_RELU")
    def leaky_relu(b: Context, x: Value, *, alpha: float) -> Value:
        return b.LeakyRelu(x, alpha=alpha)

Positional parameters are the inputs, and an omitted one is None. Keyword-only parameters pick
options by name: a builtin's from its options table, a custom operator's from its FlexBuffer map.
One named ``custom_options`` gets the raw bytes instead. The result is a value or a list of them.

Around the function, the translator dequantises quantised inputs, applies the fused activation
(unless the function takes ``fused_activation_function`` itself), and quantises or casts each
result to its tensor's type.
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxfit.errors import UnsupportedError
from onnxfit.importers.tflite.schema.model import Operator

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    """How to translate one operator."""

    function: Function
    stored: bool = False
    """Whether inputs come as they are stored, and not dequantised."""
    opset: int = 0
    """The lowest opset that it works at, where the importer's default is too low."""
    read_options: Callable[[bytes], Mapping[str, Any]] | None = None
    """Decodes custom options that are not a FlexBuffer map."""

    def options(self, operator: Operator) -> dict[str, Any]:
        """Return the options that the function asks for."""
        code = self.function.__code__
        wanted = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        if "custom_options" in wanted:
            return {"custom_options": operator.custom_options}
        given = operator.options
        if wanted and operator.custom_options:
            given = (self.read_options or flexbuffer_map)(operator.custom_options)
        return {name: given[name] for name in wanted if name in given}


BUILTINS: dict[str, Operation] = {}
CUSTOM: dict[str, Operation] = {}
COMPLEX: dict[str, Operation] = {}
"""Takes the place of ``BUILTINS`` for an operator with a complex input or output."""


def find_operation(operator: Operator) -> Operation | None:
    builtins = COMPLEX if operator.is_complex else BUILTINS
    return (CUSTOM if operator.is_custom else builtins).get(operator.name)


def missing_operators(names: Iterable[str]) -> UnsupportedError:
    return UnsupportedError(
        f"the model needs operators that onnxfit lacks: {', '.join(sorted(names))}."
        " --inputs and --outputs can take a part without them"
    )


def builtin[F: Function](*names: str, stored: bool = False, opset: int = 0) -> Callable[[F], F]:
    """Register a function for builtin operators."""
    return _register(BUILTINS, names, stored, opset)


def complex_builtin[F: Function](*names: str, opset: int = 0) -> Callable[[F], F]:
    """Register a function for builtin operators when they read or write complex tensors."""
    return _register(COMPLEX, names, False, opset)


def custom[F: Function](*names: str, stored: bool = False, opset: int = 0) -> Callable[[F], F]:
    """Register a function for custom operators. TensorFlow's own are named ``Flex...``."""
    return _register(CUSTOM, names, stored, opset)


def renames(table: Mapping[str, str]) -> None:
    """Register builtins that are an ONNX operator under another name."""

    def renamed(op_type: str) -> Operation:
        return Operation(lambda b, *inputs: b.op(op_type, *inputs))

    BUILTINS.update({name: renamed(op_type) for name, op_type in table.items()})


def register_package(name: str) -> None:
    """Import each module of a package, for the operators that it registers."""
    for module in pkgutil.iter_modules(sys.modules[name].__path__):
        importlib.import_module(f"{name}.{module.name}")


def flexbuffer_map(content: bytes) -> Mapping[str, Any]:
    from flatbuffers import flexbuffers

    return dict(flexbuffers.Loads(content))


def _register[F: Function](
    table: dict[str, Operation], names: tuple[str, ...], stored: bool, opset: int
) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names, Operation(function, stored, opset)))
        return function

    return register
