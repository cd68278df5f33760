"""Reading an ONNX model while its weights stay in the file."""

import json
import logging
import mmap
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from onnxfit.errors import GraphError, InputError
from onnxfit.files import protobuf, soundness
from onnxfit.files.external import data_file, named_file
from onnxfit.files.formats import HEAD_BYTES, text_form
from onnxfit.files.limits import MOST_TEXT_BYTES
from onnxfit.files.redeclared import repair_redeclared
from onnxfit.files.skeleton import ANNOTATED, Skeleton, local_name, refer
from onnxfit.graph.scopes import all_graphs
from onnxfit.graph.tensors import INLINE_BYTES, InlineTensor, MappedTensor, SparseTensor

_OWN_FILE = "\0"
_FLOAT_DATA, _RAW_DATA = 4, 9  # Packed floats are laid out as raw ones are.

# Without a handler its warnings, with names from the model in them, would reach the terminal.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class OnnxFile:
    """A model as it was stored, before any pass."""

    model: ir.Model
    skeleton: Skeleton
    paths: frozenset[Path]
    """The real paths of the model's file and of its data files."""
    redeclared: Sequence[str]
    """The names that the file declares more than once, and ``model`` does not."""


def read_onnx(path: Path) -> OnnxFile:
    """Read a model, or raise an ``InputError`` that says what is wrong with the file."""
    path = path.absolute()
    try:
        proto = _parse_without_weights(path)
        soundness.check_structure(proto)
        root, paths = Path(path.resolve().anchor), _locate_tensors(proto, path)
        redeclared = repair_redeclared(proto)
        return OnnxFile(_to_ir(proto, root), Skeleton(proto, root), paths, redeclared)
    except GraphError:
        raise
    except InputError as error:
        raise InputError(f"cannot read {path.name} as ONNX: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None


def data_files(path: Path) -> set[Path]:
    """Return the data files that a model names, without opening them."""
    locations = {
        local_name(entry.value)
        for tensor in _tensors(_parse_without_weights(path))
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return {named_file(path, location) for location in locations - {_OWN_FILE}}


def _parse_without_weights(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        if form := text_form(view[:HEAD_BYTES]):
            return _parse_text(view, form)

        def lift(start: int, end: int) -> list[protobuf.Piece]:
            fields = protobuf.fields(view, start, end)
            data = next((f for f in fields if f.number in (_FLOAT_DATA, _RAW_DATA)), None)
            # Data in several fields, or unpacked, is left to the protobuf library.
            if data is None or data.end - data.payload <= max(INLINE_BYTES, (end - start) // 2):
                return [view[start:end]]
            reference = onnx.TensorProto()
            refer(reference, _OWN_FILE, data.payload, data.end - data.payload)
            return [view[start : data.start], view[data.end : end], reference.SerializeToString()]

        pieces = protobuf.rewrite_tensors(view, lambda start, end: end - start > INLINE_BYTES, lift)
    try:
        return onnx.ModelProto.FromString(b"".join(p for p in pieces if isinstance(p, bytes)))
    except DecodeError:
        raise InputError("it is damaged, or nested too deeply to parse") from None


def _parse_text(view: mmap.mmap, form: str) -> onnx.ModelProto:
    if len(view) > MOST_TEXT_BYTES:
        raise InputError(f"as text it is past the limit of {MOST_TEXT_BYTES >> 30} GiB")
    try:
        with warnings.catch_warnings(action="ignore"):  # That ONNX's own syntax is experimental.
            return onnx.load_model_from_string(str(view, json.detect_encoding(view[:4])), form)
    except (text_format.Error, json_format.Error, onnx.parser.ParseError, ValueError) as error:
        raise InputError(f"its text is malformed: {' '.join(str(error).split())[:300]}") from None
    except RecursionError, DecodeError:
        raise InputError("it is nested too deeply to parse") from None


def _locate_tensors(proto: onnx.ModelProto, path: Path) -> frozenset[Path]:
    """Check each tensor against its bytes, and point external ones at real paths."""
    files = {_OWN_FILE: path.resolve()}
    sizes: dict[Path, int] = {}
    for tensor in _tensors(proto):
        needed = soundness.declared_bytes(tensor)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            soundness.check_inline(tensor, needed)
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = local_name(entries.get("location", ""))
        offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
        if not (_is_count(offset) and _is_count(length)):
            raise InputError(f"the external data of {tensor.name!r} has no valid place")
        if location not in files:
            files[location] = data_file(path, location)
        file = files[location]
        if file not in sizes:
            sizes[file] = file.stat().st_size
        if int(length) < needed or tensor.data_type == onnx.TensorProto.STRING:
            raise InputError(f"{tensor.name!r} declares {needed:,} bytes and has {int(length):,}")
        if int(offset) + needed > sizes[file]:
            raise InputError(
                f"{file.name} is cut short: it has {sizes[file]:,} bytes, and {tensor.name!r}"
                f" ends at {int(offset) + needed:,}"
            )
        if needed > INLINE_BYTES:
            refer(tensor, file.relative_to(file.anchor).as_posix(), int(offset), needed)
        else:
            with file.open("rb") as stream:
                stream.seek(int(offset))
                tensor.raw_data = stream.read(needed)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return frozenset(files.values())


def _is_count(text: str | bytes) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for scope in soundness.scopes(proto):
        if isinstance(scope, onnx.GraphProto):
            yield from scope.initializer
            for sparse in scope.sparse_initializer:
                yield from (sparse.values, sparse.indices)
        for node in scope.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def _to_ir(proto: onnx.ModelProto, root: Path) -> ir.Model:
    """Build the graph, around what onnx_ir cannot hold: sparse tensors, and ends that are maps."""
    plain = onnx.ModelProto()
    plain.CopyFrom(proto)
    sparse: list[onnx.SparseTensorProto] = []
    for scope in soundness.scopes(plain):
        _set_sparse_aside(scope, sparse)
    maps = _set_maps_aside(plain.graph)
    try:
        model = ir.serde.deserialize_model(plain)
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(str(cause)[:300]) from None

    def mapped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            return InlineTensor(tensor)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        offset = tensor.offset or 0
        if tensor.location == _OWN_FILE:
            stored = sparse[offset]
            values, indices = map(ir.serde.deserialize_tensor, (stored.values, stored.indices))
            return soundness.checked(SparseTensor(mapped(values), mapped(indices), stored.dims))
        file = root / local_name(os.fspath(tensor.location))
        return MappedTensor(file, offset, tensor.dtype, tensor.shape.numpy())

    bodies = [function.graph for function in model.functions.values()]
    for graph in (graph for top in (model.graph, *bodies) for graph in all_graphs(top)):
        for value in graph.initializers.values():
            assert value.const_value is not None
            value.const_value = mapped(value.const_value)
        for node in graph:
            for name, given in list(node.attributes.data.items()):
                if given.type is ir.AttributeType.TENSOR and not given.is_ref():
                    node.attributes[name] = ir.AttrTensor(
                        name, mapped(given.value), given.doc_string
                    )
        graph.meta[ANNOTATED] = {v.name for node in graph for v in node.outputs if v.type}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.name in maps:
            value.meta["type_proto"] = maps[value.name]
    return model


def _set_sparse_aside(
    scope: onnx.GraphProto | onnx.FunctionProto, aside: list[onnx.SparseTensorProto]
) -> None:
    def refer_to(dense: onnx.TensorProto, sparse: onnx.SparseTensorProto) -> None:
        dense.name, dense.data_type = sparse.values.name, sparse.values.data_type
        dense.dims.extend(sparse.dims)
        refer(dense, _OWN_FILE, len(aside), soundness.declared_bytes(dense))
        aside.append(onnx.SparseTensorProto())
        aside[-1].CopyFrom(sparse)

    if isinstance(scope, onnx.GraphProto):
        for sparse in scope.sparse_initializer:
            refer_to(scope.initializer.add(), sparse)
    for node in scope.node:
        if (
            node.op_type == "Constant"
            and node.attribute
            and node.attribute[0].name == "sparse_value"
        ):
            given = node.attribute[0]
            refer_to(given.t, given.sparse_tensor)
            given.name, given.type = "value", onnx.AttributeProto.TENSOR


def _set_maps_aside(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    maps = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            maps[info.name] = onnx.TypeProto.FromString(info.type.SerializeToString())
            info.ClearField("type")
    return maps
