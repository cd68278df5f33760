"""What an ONNX file must satisfy before any work is spent on it."""

import math
import os
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxfit.errors import GraphError, InputError, InternalError, OnnxfitError
from onnxfit.files.formats import HEAD_BYTES, detect_format, text_form
from onnxfit.files.limits import MOST_NESTING, MOST_NODES, MOST_SPARSE_BYTES, MOST_TENSOR_BYTES
from onnxfit.graph.tensors import SparseTensor

Scope = onnx.GraphProto | onnx.FunctionProto

_MOST_RANK = 64


def scopes(proto: onnx.ModelProto) -> Iterator[Scope]:
    """Yield the main graph, the functions, and every graph nested in them."""
    pending: list[Scope] = [*proto.functions, proto.graph]
    while pending:
        yield (scope := pending.pop())
        for node in scope.node:
            pending.extend(_bodies(node))


def check_structure(proto: onnx.ModelProto) -> None:
    """Refuse a model with no graph, with values that nothing defines, or past a limit."""
    if not proto.graph.output:
        raise InputError("it has no graph with outputs")
    if not proto.opset_import and proto.ir_version >= 3:
        raise InputError("it names no opset, as happens when a file is cut short")
    _require_text(entry.domain for entry in proto.opset_import)
    _check_size(proto)
    tops: list[Scope] = [proto.graph, *proto.functions]
    if missing := sorted({name for top in tops for name in _undefined(top, [])}, key=repr):
        _require_text(missing)
        raise GraphError({name: f"it reads {name!r}, which nothing defines" for name in missing})
    for info in proto.graph.input:
        declared = info.type.tensor_type
        if not info.type.WhichOneof("value") or (
            info.type.HasField("tensor_type") and not declared.elem_type
        ):
            raise InputError(f"its input {info.name!r} has no type")
        if math.prod(max(dim.dim_value, 1) for dim in declared.shape.dim) > MOST_TENSOR_BYTES:
            raise InputError(_too_large(info.name))


def declared_bytes(tensor: onnx.TensorProto) -> int:
    """Return the bytes that a tensor's type and shape call for."""
    if not 0 < tensor.data_type <= max(ir.DataType):
        raise InputError(f"{tensor.name!r} has the unknown element type {tensor.data_type}")
    if len(tensor.dims) > _MOST_RANK or min(tensor.dims, default=0) < 0:
        raise InputError(f"{tensor.name!r} has an impossible shape")
    dtype = ir.DataType(tensor.data_type)
    bits = 8 if dtype == ir.DataType.STRING else dtype.bitwidth
    if math.prod(max(size, 1) for size in tensor.dims) * bits // 8 > MOST_TENSOR_BYTES:
        raise InputError(_too_large(tensor.name))
    return (math.prod(tensor.dims) * bits + 7) // 8


def check_inline(tensor: onnx.TensorProto, needed: int) -> None:
    """Refuse a tensor that holds other than what it declares."""
    if tensor.HasField("raw_data") and tensor.data_type != onnx.TensorProto.STRING:
        sound = len(tensor.raw_data) == needed
    else:
        dtype = ir.DataType(tensor.data_type)
        held = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        packed = dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4)
        parts = 2 if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128) else 1
        sound = held == (needed if packed else math.prod(tensor.dims) * parts)
    if not sound:
        raise InputError(f"the data of {tensor.name!r} does not fill its shape {list(tensor.dims)}")


def checked(tensor: SparseTensor) -> SparseTensor:
    """Refuse a sparse tensor that is too large once dense, or whose indices do not fit it."""
    if tensor.nbytes > MOST_SPARSE_BYTES:
        raise InputError(
            f"sparse {tensor.name!r} is past the limit of {MOST_SPARSE_BYTES >> 30} GiB"
        )
    indices, count = tensor.indices.numpy(), tensor.values.size
    bounds = {(count,): [tensor.size], (count, len(tensor.shape)): tensor.shape.numpy()}
    if indices.shape not in bounds or ((indices < 0) | (indices >= bounds[indices.shape])).any():
        raise InputError(f"the indices of sparse {tensor.name!r} do not fit its shape")
    return tensor


def explain_failure(source: object, error: Exception) -> OnnxfitError:
    """Blame an unforeseen failure on the model if it is invalid ONNX, and on onnxfit if not.

    The passes take a valid model for granted, since the full checker has to load every weight.
    """
    if isinstance(error, UnicodeError) or isinstance(error.__cause__, UnicodeError):
        return InputError("the model, or its path, holds text that is not UTF-8")
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, onnx.ModelProto) or (is_path and _is_binary_onnx(Path(str(source)))):
        try:
            model = source if isinstance(source, onnx.ModelProto) else str(source)
            onnx.checker.check_model(model, full_check=True)
        except (
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
            ValueError,
        ) as fault:
            return GraphError({"": " ".join(str(fault).split())[:400]})
    place = traceback.extract_tb(error.__traceback__)[-1]
    notes = "".join(f", {note}" for note in getattr(error, "__notes__", ()))
    return InternalError(
        f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}{notes}:"
        f" {str(error)[:400]}\nThis is a fault in onnxfit, and nothing was written."
    )


def _is_binary_onnx(path: Path) -> bool:
    if detect_format(path) != "onnx":
        return False
    with path.open("rb") as file:
        return text_form(file.read(HEAD_BYTES)) is None


def _too_large(name: str) -> str:
    return f"{name!r} declares a size past the limit of {MOST_TENSOR_BYTES >> 30} GiB"


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _check_size(proto: onnx.ModelProto) -> None:
    """Count nodes as they will be once functions are inlined, which can multiply them."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(scope: Scope, depth: int) -> int:
        if depth > MOST_NESTING:
            raise InputError(f"its graphs or functions are nested more than {MOST_NESTING} deep")
        total = len(scope.node)
        for node in scope.node:
            total += sum(count(body, depth + 1) for body in _bodies(node))
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in counts:
                    counts[key] = count(functions[key], depth + 1)
                total += counts[key]
        return total

    if count(proto.graph, 0) > MOST_NODES:
        raise InputError(f"it is past the limit of {MOST_NODES:,} nodes")


def _undefined(scope: Scope, outer: list[set[str]]) -> Iterator[str]:
    if isinstance(scope, onnx.GraphProto):
        defined = {item.name for items in (scope.input, scope.initializer) for item in items}
        defined.update(sparse.values.name for sparse in scope.sparse_initializer)
        results = [info.name for info in scope.output]
        if "" in defined or "" in results:
            raise InputError("one of its inputs, outputs or initializers has no name")
    else:
        defined, results = set(scope.input), list(scope.output)
    read, words = set(results), set[str]()
    for node in scope.node:
        defined.update(node.output)
        read.update(node.input)
        words.update((node.name, node.op_type, node.domain))
    _require_text([*defined, *words])
    yield from read.difference(defined, *outer, [""])
    for node in scope.node:
        for body in _bodies(node):
            yield from _undefined(body, [*outer, defined])


def _require_text(names: Iterable[str | bytes]) -> None:
    if any(isinstance(name, bytes) for name in names):  # How protobuf gives invalid UTF-8.
        raise InputError("it is damaged: one of its names is not text")
