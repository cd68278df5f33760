"""Where a result goes. A default never replaces a file that onnxfit did not write."""

from __future__ import annotations

import os
from pathlib import Path

import onnx

from onnxfit.errors import UsageError
from onnxfit.files.atomic import refuse_overwriting
from onnxfit.files.formats import detect_format
from onnxfit.options import PathLike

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
    elif source is None:
        return None
    else:
        path = _default(source, label)
        if path.is_file() and not _is_ours(path):
            raise UsageError(
                f"{path} exists and is not from onnxfit; name it with -o to replace it,"
                " or name another file"
            )
    refuse_overwriting(path, [source] if source else [])
    return path


def _default(source: Path, label: str | None) -> Path:
    if not label and detect_format(source) == "onnx":
        label = "fit"
    if source.name in ("", ".."):
        source = source.resolve()
    stem = source.name if source.is_dir() else source.stem
    folder = source.parent if os.access(source.parent, os.W_OK) else Path()
    path = folder / (f"{stem}_{label}.onnx" if label else f"{stem}.onnx")
    return path.with_stem(f"{stem}_fit") if path.name.lower() == source.name.lower() else path


def _is_ours(path: Path) -> bool:
    """Look for the mark, which lies near the end of the file, after the graph."""
    entry = onnx.StringStringEntryProto(key=MARK).SerializeToString()
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return entry in file.read()
