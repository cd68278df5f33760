"""Arrays from ``.npy``, ``.npz``, safetensors and ONNX ``.pb`` files. Pickles are never loaded."""

import io
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfit.errors import InputError
from onnxfit.files import soundness
from onnxfit.graph.tensors import Array

NPY_MAGIC = b"\x93NUMPY"
MOST_INFLATED_BYTES = 1 << 32
"""What one compressed file may unpack to. Uncompressed ones are mapped, and have no limit."""

_MOST_HEADER_BYTES = 10_000
_MAPPED_BYTES = 1 << 22  # From this size on, an array stays in its file.
_ZIP_HEADER = struct.Struct("<26xHH")  # Up to the lengths of a member's name and extra field.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, struct.error)


def read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        return _read_array(file, path.stat().st_size, path, 0)


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            if any(name.endswith("data.pkl") for name in archive.namelist()):
                raise InputError("it was saved by PyTorch; save the tensors with numpy.savez")
            if not members:
                raise InputError("it holds no arrays")
            packed = [each for each in members if each.compress_type != zipfile.ZIP_STORED]
            if sum(each.file_size for each in packed) > MOST_INFLATED_BYTES:
                raise InputError(
                    f"it unpacks to more than the limit of {MOST_INFLATED_BYTES >> 30} GiB; "
                    "save it with numpy.savez, which does not compress"
                )
            return {m.filename[:-4]: _read_member(path, file, archive, m) for m in members}
    except (*_ZIP_ERRORS, ValueError):
        raise InputError("it is damaged or cut short") from None


def read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return dict(load_file(path))
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"it is damaged, or of a type that numpy lacks: {error}") from None


def _read_member(
    path: Path, file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> Array:
    if member.flag_bits & 1 or member.compress_type not in (
        zipfile.ZIP_STORED,
        zipfile.ZIP_DEFLATED,
    ):
        raise InputError("it is encrypted, or packed in a way that numpy does not write")
    with archive.open(member) as stream:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return _read_array(stream, member.file_size, None, 0)
        file.seek(member.header_offset)
        skipped = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        return _read_array(stream, member.file_size, path, member.header_offset + skipped)


def _read_array(stream: IO[bytes], size: int, mappable: Path | None, start: int) -> Array:
    """Read ``size`` bytes in numpy's format, which lie at ``start`` in a file if that is given."""
    shape, by_columns, dtype = _read_header(stream)
    needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if needed > held:
        raise InputError(f"it is cut short: the shape {list(shape)} needs more than {held} bytes")
    data: Any
    if mappable and needed >= _MAPPED_BYTES:
        data = np.memmap(mappable, np.uint8, "r", start + stream.tell(), needed)
    else:
        data = stream.read(needed)
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C")
    except ValueError:
        raise InputError(f"its data does not fill the shape {list(shape)}") from None


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    magic = stream.read(len(NPY_MAGIC) + 2)
    length = int.from_bytes(stream.read(2 if magic[-2:-1] == b"\x01" else 4), "little")
    if not magic.startswith(NPY_MAGIC) or length > _MOST_HEADER_BYTES:
        raise InputError("its header is damaged, or longer than any that numpy writes")
    header = io.BytesIO(length.to_bytes(4, "little") + stream.read(length))
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy remarks on files from Python 2.
            shape, by_columns, dtype = np.lib.format.read_array_header_2_0(header)
    except ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError:
        raise InputError("its header is damaged or cut short") from None
    if dtype.hasobject:
        raise InputError(
            "it holds pickled Python objects, which can run code and are never loaded; save "
            "plain arrays with numpy.savez(file, name=array)"
        )
    if min(shape, default=0) < 0:
        raise InputError(f"its shape {list(shape)} is impossible")
    return shape, by_columns, dtype


def read_proto(path: Path, kind: ir.TypeProtocol | None) -> tuple[str, Any]:
    """Return the name and contents of a value of ONNX test data, which does not say its kind."""
    content = path.read_bytes()
    try:
        if isinstance(kind, ir.OptionalType):
            optional = onnx.OptionalProto.FromString(content)
            if optional.HasField("sequence_value"):
                return optional.name, list(map(_to_array, optional.sequence_value.tensor_values))
            filled = optional.HasField("tensor_value")
            return optional.name, _to_array(optional.tensor_value) if filled else None
        if isinstance(kind, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(content)
            return sequence.name, list(map(_to_array, sequence.tensor_values))
        tensor = onnx.TensorProto.FromString(content)
        return tensor.name, _to_array(tensor)
    except DecodeError, ValueError:
        raise InputError("it is damaged or cut short") from None


def _to_array(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InputError("it points to data in another file")
    soundness.check_inline(tensor, soundness.declared_bytes(tensor))
    return onnx.numpy_helper.to_array(tensor)
