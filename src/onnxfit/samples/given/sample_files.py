"""Finding the samples that ``--data`` names, and telling what each file is."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.errors import InputError, UsageError
from onnxfit.graph.names import name_of
from onnxfit.options import Data
from onnxfit.samples.given.array_files import NPY_MAGIC, read_npy, read_npz, read_proto

_FORMATS = ".npz, .npy, JPEG and PNG files and ONNX test_data_set_* folders"
_SUFFIXES = (".npz", ".npy", ".jpg", ".jpeg", ".png")
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
_ZIP_MAGIC = b"PK"
_TEST_INPUT = re.compile(r"input_(\d+)\.pb")
_NOT_SAMPLES = {
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull`",
    b"<": "it is a web page or XML; download the file itself, not its page",
    b"\x80": "it is a pickle, which can run code and is never loaded; use numpy.savez",
}


@dataclass(frozen=True)
class Picture:
    """An image file, which is decoded once the input that it is for is known."""

    path: Path


@dataclass(frozen=True)
class Record:
    """One file, folder or dict of the user's. Arrays with no name are ``arr_0``, ``arr_1``, ..."""

    label: str
    load: Callable[[], Mapping[str, Any] | Picture]


def find_records(data: Sequence[Data], inputs: Sequence[ir.Value]) -> list[Record]:
    """List the samples in order, without reading them. ``inputs`` are those that need a value."""
    records: list[Record] = []
    paths: list[Path] = []
    for index, item in enumerate(data):
        if isinstance(item, Mapping) or hasattr(item, "__array__"):
            arrays = item if isinstance(item, Mapping) else {"arr_0": item}
            records += [*_group(paths, inputs), Record(f"data[{index}]", partial(dict, arrays))]
            paths = []
        elif isinstance(item, str | os.PathLike):
            paths += _expand(Path(item))
        else:
            raise UsageError(
                f"data takes paths, and dicts from input names to arrays, not {type(item).__name__}"
            )
    return records + _group(paths, inputs)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read the sample {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read the sample {path}: {error.strerror or error}") from None


def _expand(path: Path) -> list[Path]:
    with _reading(path):
        if not path.exists() and glob.escape(str(path)) != str(path):  # Windows leaves it to us.
            if matches := sorted(glob.glob(str(path))):  # noqa: PTH207
                return [each for match in matches for each in _expand(Path(match))]
            raise UsageError(f"--data {str(path)!r} matches nothing")
        if not path.is_dir():
            return [path]
        if found := list(_walk(path, set())):
            return found
        raise InputError(f"the folder holds none; --data takes {_FORMATS}")


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield sample files and test data folders, with ``2.png`` before ``10.png``."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    if any(_TEST_INPUT.fullmatch(path.name) for path in entries):
        yield folder
        return
    for path in sorted(entries, key=_natural_order):
        if path.is_dir():
            yield from _walk(path, visited)
        elif path.suffix.lower() in _SUFFIXES or _is_bare_sample(path):
            yield path


def _is_bare_sample(path: Path) -> bool:
    magic = (NPY_MAGIC, _ZIP_MAGIC, *_IMAGE_MAGIC)
    return not path.suffix and path.is_file() and _head(path).startswith(magic)


def _natural_order(path: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()), path.name


def _group(paths: Sequence[Path], inputs: Sequence[ir.Value]) -> list[Record]:
    """Make records of files. Neighbouring ``.npy`` files named after inputs are one sample."""
    names = set(map(name_of, inputs))
    groups: list[dict[str | None, Path]] = []
    for path in paths:
        name = path.stem if path.suffix.lower() == ".npy" and path.stem in names else None
        last = groups[-1] if groups else {}
        if name and last and not last.keys() & {name, None}:
            last[name] = path
        else:
            groups.append({name: path})
    return [
        Record(" and ".join(map(str, group.values())), partial(_load_group, group, inputs))
        for group in groups
    ]


def _load_group(
    group: Mapping[str | None, Path], inputs: Sequence[ir.Value]
) -> Mapping[str, Any] | Picture:
    arrays: dict[str, Any] = {}
    for name, path in group.items():
        if path.is_dir():
            return _load_test_data(path, inputs)
        with _reading(path):
            head = _head(path)
            _refuse_impostor(head)
            if head.startswith(_IMAGE_MAGIC):
                return Picture(path)
            if head.startswith(_ZIP_MAGIC):
                arrays |= read_npz(path)
            elif head.startswith(NPY_MAGIC):
                arrays[name or "arr_0"] = read_npy(path)
            elif path.suffix.lower() == ".pb":
                found, array = read_proto(path, None)
                arrays[found or "arr_0"] = array
            else:
                raise InputError(f"it is in no known format; --data takes {_FORMATS}")
    return arrays


def _head(path: Path) -> bytes:
    """Return a file's first bytes. A pipe is never opened, since that would wait for ever."""
    if path.exists() and not path.is_file():
        raise InputError("it is not an ordinary file")
    with path.open("rb") as file:
        return file.read(64)


def _refuse_impostor(head: bytes) -> None:
    if not head:
        raise InputError("it is empty")
    for start, problem in _NOT_SAMPLES.items():
        if head.lstrip().startswith(start):
            raise InputError(problem)


def _load_test_data(folder: Path, inputs: Sequence[ir.Value]) -> dict[str, Any]:
    names = list(map(name_of, inputs))
    arrays = {}
    for path in sorted(folder.glob("input_*.pb"), key=_natural_order):
        if match := _TEST_INPUT.fullmatch(path.name):
            index = int(match[1])
            with _reading(path):
                _refuse_impostor(_head(path))
                name, value = read_proto(path, inputs[index].type if index < len(inputs) else None)
            arrays[name if name in names or index >= len(names) else names[index]] = value
    return arrays
