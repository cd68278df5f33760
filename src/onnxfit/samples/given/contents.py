"""Telling what a sample file is, and reading it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.graph.names import name_of
from onnxfit.samples.given.array_files import (
    NPY_MAGIC,
    read_npy,
    read_npz,
    read_proto,
    read_safetensors,
)
from onnxfit.samples.given.casting import NOT_UTF8
from onnxfit.samples.given.images import image_suffixes, is_image
from onnxfit.samples.given.records import Arrays, Contents, Json, Picture, Sound, Text

FORMATS = (
    ".npz, .npy, safetensors, CSV, JSON, text, sound and image files, ONNX test_data_set_* folders"
    " and what onnxfit record writes"
)
TEST_INPUT = re.compile(r"input_(\d+)\.pb")
MOST_TEXT_BYTES = 1 << 26

_KINDS = {
    **{f".{kind}": kind for kind in ("npz", "npy", "safetensors")},
    ".txt": "text",
    ".json": "json",
    **dict.fromkeys([".csv", ".tsv"], "table"),
    **dict.fromkeys([".jsonl", ".ndjson"], "json lines"),
    **dict.fromkeys([".wav", ".flac", ".ogg", ".mp3"], "sound"),
}
_MAGIC = {
    "npy": re.escape(NPY_MAGIC),
    "npz": rb"PK[\3\5]",
    "image": rb"\xff\xd8\xff|\x89PNG",
    "sound": rb"RIFF....WAVE|fLaC\0",
    "safetensors": rb'....\0\0\0\0\{"',
}
_NOT_SAMPLES = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "it is a web page or XML; download the file itself",
    rb"\x80[\2-\5]": "it is a pickle, which can run code and is never loaded; use numpy.savez",
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read the sample {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read the sample {path}: {error.strerror or error}") from None


def apparent_kind(path: Path) -> str | None:
    """Return what a file in a folder seems to be, by its suffix if it has one."""
    if not (suffix := path.suffix.lower()):
        return _by_magic(_head(path)) if path.is_file() else None
    return _KINDS.get(suffix) or ("image" if suffix in image_suffixes() else None)


def read_contents(path: Path, inputs: Sequence[ir.Value]) -> Contents:
    """Read a file as what its first bytes say, or else as what its name says."""
    if path.is_dir():
        return _read_test_data(path, inputs)
    with reading(path):
        if not (evident := _by_magic(head := _head(path))):
            _refuse_impostor(head)
        match evident or apparent_kind(path):
            case "npz" if head.startswith(b"PK"):
                return read_npz(path)
            case "npy" if head.startswith(NPY_MAGIC):
                return {"arr_0": read_npy(path)}
            case "safetensors":
                return read_safetensors(path)
            case "image":
                return Picture(path)
            case "sound":
                return Sound(path)
            case "table" | "text" as kind:
                return Text(_read_text(path), may_be_prose=kind == "text")
            case "json" | "json lines" as kind:
                return _read_json(path, by_line=kind == "json lines")
        if path.suffix.lower() == ".pb":
            name, array = read_proto(path, None)
            return {name or "arr_0": array}
        if is_image(path):
            return Picture(path)
        raise InputError(f"it is in no known format; --data takes {FORMATS}")


def natural_order(path: Path) -> tuple[str, str]:
    """Put ``2.png`` before ``10.png``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()), path.name


def _head(path: Path) -> bytes:
    """Return a file's first bytes. A pipe is never opened, since that would wait for ever."""
    if path.exists() and not path.is_file():
        raise InputError("it is not an ordinary file")
    with path.open("rb") as file:
        return file.read(64)


def _by_magic(head: bytes) -> str | None:
    return next((kind for kind, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def _refuse_impostor(head: bytes) -> None:
    for start, problem in _NOT_SAMPLES.items():
        if re.match(start, head):
            raise InputError(problem)


def _read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are kept, and refused only if they are used: seldom in a header."""
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise InputError(
            f"it is past the limit of {MOST_TEXT_BYTES >> 20} MiB for text; give a part of it,"
            " or save arrays with numpy.savez"
        )
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError:
        raise InputError(NOT_UTF8) from None


def _read_json(path: Path, *, by_line: bool) -> Json:
    text, values = _read_text(path), []
    for skipped, part in enumerate(text.split("\n") if by_line else [text]):
        try:
            values += [json.loads(part)] if part.strip() or not by_line else []
        except json.JSONDecodeError as error:
            raise InputError(f"line {skipped + error.lineno} is not JSON: {error.msg}") from None
        except RecursionError, ValueError:
            raise InputError("it is nested too deeply, or has a number too long") from None
    return Json(values if by_line else values[0])


def _read_test_data(folder: Path, inputs: Sequence[ir.Value]) -> Arrays:
    names = list(map(name_of, inputs))
    arrays: dict[str, Any] = {}
    for path in sorted(folder.glob("input_*.pb"), key=natural_order):
        if match := TEST_INPUT.fullmatch(path.name):
            index = int(match[1])
            with reading(path):
                _refuse_impostor(_head(path))
                name, value = read_proto(path, inputs[index].type if index < len(inputs) else None)
            arrays[name if name in names or index >= len(names) else names[index]] = value
    return arrays
