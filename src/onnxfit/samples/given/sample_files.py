"""Finding the samples that ``--data`` names."""

import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnxfit.errors import InputError, UsageError
from onnxfit.graph.names import name_of
from onnxfit.options import Data
from onnxfit.recording.layout import FORMAT, MANIFEST, fingerprint
from onnxfit.samples.given.contents import (
    FORMATS,
    TEST_INPUT,
    apparent_kind,
    natural_order,
    read_contents,
    reading,
)
from onnxfit.samples.given.records import Arrays, Ledger, Record

_NO_INPUT = re.compile(
    r"(.*[\W_])?(labels?|targets?|y|classes|expected|outputs?|ground_?truth|readme|licen[cs]e)"
    r"([\W_\d].*)?",
    re.IGNORECASE,
)
_ONLY_SAMPLES = ("npz", "test data")
"""The kinds that lie in a folder for no other purpose."""
_MAY_HOLD_LABELS = ("npy", "table", "text", "json", "json lines")


class _File(NamedTuple):
    path: Path
    kind: str = ""
    """Empty for a file that the user named."""
    is_recorded: bool = False


def find_records(
    data: Sequence[Data],
    inputs: Sequence[ir.Value],
    ledger: Ledger | None = None,
    models: Sequence[Path] = (),
) -> list[Record]:
    """List the samples in order, without reading them. ``inputs`` are those that need a value.

    Of a recording, those are taken that were fed to one of the files ``models``.
    """
    finder = _Finder(inputs, ledger or Ledger(), models)
    records: list[Record] = []
    files: list[_File] = []
    for index, item in enumerate(data):
        if isinstance(item, Mapping) or hasattr(item, "__array__"):
            arrays = item if isinstance(item, Mapping) else {"arr_0": item}
            records += [*finder.group(files), Record((f"data[{index}]",), partial(dict, arrays))]
            files = []
        elif isinstance(item, str | os.PathLike):
            files += finder.expand(Path(item))
        else:
            raise UsageError(
                f"data takes paths, and dicts from input names to arrays, not {type(item).__name__}"
            )
    return records + finder.group(files)


@dataclass
class _Finder:
    inputs: Sequence[ir.Value]
    ledger: Ledger
    models: Sequence[Path]

    @cached_property
    def _names(self) -> set[str]:
        return set(map(name_of, self.inputs))

    @cached_property
    def _fingerprints(self) -> set[str | None]:
        return {None, *(fingerprint(model) for model in self.models if model.is_file())}

    def expand(self, path: Path) -> list[_File]:
        with reading(path):
            if not path.exists() and glob.escape(str(path)) != str(path):  # Windows leaves it.
                if matches := sorted(glob.glob(str(path))):  # noqa: PTH207
                    return [each for match in matches for each in self.expand(Path(match))]
                raise UsageError(f"--data {str(path)!r} matches nothing")
            if not path.is_dir():
                return [_File(path)]
            skipped: dict[Path, str] = {}
            found = list(self._walk(path, set(), skipped))
            if not found and not skipped:
                raise InputError(f"the folder holds none; --data takes {FORMATS}")
        if not all(map(self._is_no_input, found)):
            skipped |= {f.path: "by its name, no input" for f in found if self._is_no_input(f)}
        for each in skipped.items():
            self.ledger.skip(*each)
        return [file for file in found if file.path not in skipped]

    def _is_no_input(self, file: _File) -> bool:
        stem = file.path.stem
        return (
            file.kind in _MAY_HOLD_LABELS
            and stem not in self._names
            and bool(_NO_INPUT.fullmatch(stem))
        )

    def _walk(self, folder: Path, visited: set[Path], skipped: dict[Path, str]) -> Iterator[_File]:
        if (real := folder.resolve()) in visited:
            return
        is_named = not visited
        visited.add(real)
        entries = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
        if any(TEST_INPUT.fullmatch(path.name) for path in entries):
            yield _File(folder, "test data")
            return
        if is_recorded := folder / MANIFEST in entries:
            entries.remove(folder / MANIFEST)
            if _recorded_model(folder / MANIFEST) not in self._fingerprints and not is_named:
                skipped[folder] = "recorded for another model; name it to use it all the same"
                return
        for path in sorted(entries, key=natural_order):
            if path.is_dir():
                yield from self._walk(path, visited, skipped)
            elif kind := apparent_kind(path):
                yield _File(path, kind, is_recorded)
            else:
                skipped[path] = "in no format that --data takes"

    def group(self, files: Sequence[_File]) -> list[Record]:
        """Make records of files. Successive ``.npy`` files named after inputs are one sample."""
        groups: list[_File | dict[str, Path]] = []
        named: dict[str, Path] = {}
        for file in files:
            name = file.path.stem
            if file.path.suffix.lower() != ".npy" or name not in self._names:
                groups.append(file)
                continue
            if not named or name in named:
                groups.append(named := {})
            named[name] = file.path
        return list(map(self._record, groups))

    def _record(self, group: _File | dict[str, Path]) -> Record:
        if isinstance(group, dict):
            return Record(tuple(map(str, group.values())), partial(_read_named, group))
        kind = "" if group.kind in _ONLY_SAMPLES else group.kind
        load = partial(read_contents, group.path, self.inputs)
        return Record((str(group.path),), load, kind, group.is_recorded)


def _read_named(files: Mapping[str, Path]) -> Arrays:
    arrays: dict[str, object] = {}
    for name, path in files.items():
        if not isinstance(contents := read_contents(path, ()), Mapping):
            raise InputError(f"the sample {path} is named as an array, and holds none")
        arrays |= {name if key == "arr_0" else key: array for key, array in contents.items()}
    return arrays


def _recorded_model(manifest: Path) -> str | None:
    """Return the fingerprint of the model that a folder was recorded for, if that was known."""
    try:
        fields = json.loads(manifest.read_bytes())
        version, found = fields["format"], fields.get("fingerprint")
    except ValueError, TypeError, KeyError, RecursionError:
        raise InputError(f"{manifest} is damaged; record again, or remove that file") from None
    if version != FORMAT:
        raise InputError(
            f"{manifest} has the format {version!r}, and this onnxfit reads {FORMAT}; upgrade it"
        )
    return found and str(found)
