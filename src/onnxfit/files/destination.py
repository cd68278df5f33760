"""Where a result goes, and how a model that onnxfit wrote is known."""

import mmap
import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfit.errors import UsageError
from onnxfit.files import protobuf
from onnxfit.files.formats import detect_format
from onnxfit.files.onnx_writer import ExternalData, first_data_file
from onnxfit.graph.clone import with_graph
from onnxfit.graph.ir_version import lowest_ir_version
from onnxfit.options import PathLike
from onnxfit.version import __version__

MARK = "onnxfit_version"
"""The key in a result's metadata."""


def choose_output(source: Path | None, output: PathLike | None, label: str | None) -> Path | None:
    """Return the model's path, or None for a result that stays in memory.

    ``label`` is the precision or target that a default name mentions.
    """
    if output is not None:
        path = Path(output)
        if path.suffix.lower() not in (".onnx", ".xml") and not path.is_dir():
            raise UsageError(f"-o names a .onnx file, or .xml for OpenVINO IR, not {path.name}")
        return path
    return None if source is None else _default(source, label)


def choose_folder(source: Path, output: PathLike | None, label: str | None) -> Path:
    """Return the folder for the models of a folder or a bundle."""
    if output is None:
        return _default(source, label or "fit").with_suffix("")
    path = Path(output)
    if not path.is_dir() and (path.exists() or path.suffix.lower() in (".onnx", ".xml")):
        raise UsageError(
            f"{source} is a folder or a bundle, so -o names a folder, not the file {path};"
            " to convert one model, name that model's file"
        )
    return path


def certain_side_files(path: Path, external_data: ExternalData) -> list[Path]:
    """Return the side files that the options alone call for."""
    if path.suffix.lower() == ".xml":
        return [path.with_suffix(".bin")]
    return [] if isinstance(external_data, str) else [first_data_file(path)]


def _default(source: Path, label: str | None) -> Path:
    if not label and detect_format(source) == "onnx":
        label = "fit"
    if source.name in ("", ".."):
        source = source.resolve()
    stem = source.name if source.is_dir() else source.stem
    if source.suffix.lower() != ".task" and detect_format(source) == "archive":
        stem, label = re.sub(r"\.(tar|onnx|tflite|pb)$", "", stem), label or "fit"
    folder = source.parent if os.access(source.parent, os.W_OK) else Path()
    path = folder / (f"{stem}_{label}.onnx" if label else f"{stem}.onnx")
    return path.with_stem(f"{stem}_fit") if path.name.lower() == source.name.lower() else path


def is_ours(path: Path) -> bool:
    """Say whether a file is a model with the mark in its own metadata."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        try:
            return any(
                onnx.StringStringEntryProto.FromString(view[field.payload : field.end]).key == MARK
                for field in protobuf.fields(view, 0, len(view))
                if field.number == onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER
            )
        except protobuf.MalformedError, DecodeError:
            return False


def marked(model: ir.Model) -> ir.Model:
    """Return the same graph under the header that it is written with."""
    result = with_graph(model, model.graph)
    result.ir_version = lowest_ir_version(model)
    result.metadata_props[MARK] = __version__
    return result
