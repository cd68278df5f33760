"""Telling a model's format from its first bytes, whatever its name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from onnxfit.errors import InputError

Format = Literal["onnx", "tflite", "tensorflow", "archive"]

_ARCHIVES = re.compile(rb"\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|.{257}ustar", re.S)
_COMMENTS = r"(\s|#.*\n)*+"
_TEXT_FORMS = {
    "textproto": re.compile(_COMMENTS + r"(ir_version|producer_name|opset_import|graph) *[:{<]"),
    "json": re.compile(r'\s*\{\s*"(ir_?[vV]ersion|producer_?[nN]ame|opset_?[iI]mport|graph)"'),
    "onnxtxt": re.compile(_COMMENTS + r"<\s*(ir_version|opset_import|producer_name|domain)\s*:"),
}
_SUFFIXES = {
    *(".onnx", ".onnxtxt", ".onnxtext", ".onnxjson", ".textproto", ".txtpb"),
    *(".tflite", ".lite", ".keras", ".h5", ".hdf5", ".pb"),
}
HEAD_BYTES = 4096

_EXPORT_IT = "export it with torch.onnx.export first"
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model; run `git lfs pull`",
    b"<!doctype html": "a web page, not a model; download the file itself, not its page",
    b"<html": "a web page, not a model; download the file itself, not its page",
    b"<?xml": "XML, such as OpenVINO IR or a server's error, and not a model that onnxfit reads",
    b"<": "a web page or XML, not a model",
    b"{": "JSON, not a model",
    b"\x80": f"a pickle, such as a PyTorch checkpoint; {_EXPORT_IT}",
    b"gguf": "a GGUF model; onnxfit reads ONNX, TFLite and TensorFlow",
    b"\x93numpy": "a numpy array, not a model; samples go after --data",
}


def detect_format(path: Path) -> Format:
    """Return which importer reads a path, or raise an error that says what it is instead."""
    if path.is_dir():
        return "tensorflow"
    if not path.exists() and path.with_name(f"{path.name}.index").exists():
        return "tensorflow"  # A checkpoint goes by its prefix; that importer explains it.
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not an ordinary file")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if _ARCHIVES.match(head):
        return "archive"
    if text_form(head):
        return "onnx"
    if head.startswith(b"\x89HDF") or _is_tensorflow(path, head):
        return "tensorflow"
    if what := _recognise(head):
        raise InputError(f"{path} is {what}")
    return "onnx"


def text_form(head: bytes) -> str | None:
    """Return onnx's name for the text format that a file opens in, if it does in one."""
    text = head[:HEAD_BYTES].decode(json.detect_encoding(head), "replace")
    return next((name for name, opening in _TEXT_FORMS.items() if opening.match(text)), None)


def models_in(folder: Path) -> Iterator[Path]:
    """Yield the models at any depth of a folder. Some are folders themselves."""
    is_keras = (folder / "config.json").is_file() and (folder / "model.weights.h5").is_file()
    if is_keras or any(folder.glob("saved_model.pb*")):
        yield folder
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from models_in(path)
        # The ONNX model zoo keeps its samples as .pb files too.
        elif path.suffix.lower() in _SUFFIXES and (path.suffix != ".pb" or _is_graph(path)):
            yield path


def _is_graph(path: Path) -> bool:
    with path.open("rb") as file:
        return _is_tensorflow(path, file.read(HEAD_BYTES))


def _recognise(head: bytes) -> str | None:
    if not head:
        return "empty"
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's own format; use the .onnx file that it was made from"
    if head[8:10] == b'{"':
        return f"a safetensors file, which holds weights and no graph; {_EXPORT_IT}"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((what for start, what in _NOT_MODELS.items() if text.startswith(start)), None)


def _is_tensorflow(path: Path, head: bytes) -> bool:
    if path.name == "checkpoint" or path.suffix.lower() in (".index", ".meta", ".ckpt", ".pbtxt"):
        return True
    if ".data-0" in path.name:
        return True
    # ONNX opens with its IR version. A GraphDef opens with a node, which opens with its name, and
    # a SavedModel with schema version 1 and then a graph where ONNX has a producer's name.
    is_graph = head[:1] == b"\n" and b"\n" in head[2:7] and b"\x12" in head
    return is_graph or (head.startswith(b"\x08\x01\x12") and b"\n" in head[4:9])


def _zip_format(path: Path) -> Format:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise InputError(f"{path} is a zip archive that is damaged or cut short") from None
    if {"config.json", "metadata.json"} <= {*names}:
        return "tensorflow"
    if any(name.endswith("data.pkl") for name in names):
        raise InputError(f"{path} is a PyTorch checkpoint; {_EXPORT_IT}")
    if names and all(name.endswith(".npy") for name in names):
        raise InputError(f"{path} holds numpy arrays, not a model; samples go after --data")
    return "archive"
