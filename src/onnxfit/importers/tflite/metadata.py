"""TFLite metadata, and the files zipped after a model, as ONNX metadata properties."""

import json
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from onnxfit.importers.tflite.part import Part
from onnxfit.importers.tflite.schema.model import Model, Tensor
from onnxfit.importers.tflite.schema.tables import Damage, Table

MOST_FILE_BYTES = 16 << 20
"""Of all the appended files together, unpacked."""

_MOST_ENTRIES = 256
_MODEL_FIELDS = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_FILE_KINDS = {2: "labels", 3: "labels", 4: "score_calibration", 5: "vocabulary"}
_COLOR_SPACES = {1: "RGB", 2: "GRAYSCALE"}
_NORMALIZATION, _IMAGE, _AUDIO = 1, 2, 4  # In the unions of process units and of content.
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def read_metadata(model: Model, part: Part) -> tuple[dict[str, str], list[str]]:
    """Return the properties, and a note for whatever had to be left out."""
    properties: dict[str, str] = {}
    files, notes = _appended_files(model.path)
    if content := model.metadata.get("TFLITE_METADATA"):
        try:
            properties = _described(Table.root(content), model, part, files)
        except Damage, struct.error:
            notes.append("The source's metadata is damaged, and was left out.")
    used = set(properties.values())
    unclaimed = {f"file.{name}": text for name, text in files.items() if text not in used}
    return properties | unclaimed, notes


def _appended_files(path: Path) -> tuple[dict[str, str], list[str]]:
    """Return the text files by name."""
    files, left_out, room = {}, [], MOST_FILE_BYTES
    try:
        if not zipfile.is_zipfile(path):
            return {}, []
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    content = file.read(room + 1) if entry.file_size <= room else None
                if content is None or not _is_text(content):
                    left_out.append(entry.filename)
                else:
                    files[entry.filename] = content.decode("utf-8-sig")
                room = max(room - len(content or b""), 0)
    except _BAD_ZIP:
        return {}, ["The files appended to the source are damaged, and were left out."]
    return files, [f"The appended file {name} is too large or not text." for name in left_out]


def _is_text(content: bytes) -> bool:
    return content.decode(errors="replace").encode() == content


def _described(root: Table, model: Model, part: Part, files: Mapping[str, str]) -> dict[str, str]:
    properties = {key: root.text(field) for key, field in _MODEL_FIELDS.items()}
    subgraph = model.subgraphs[part.subgraph]
    for table in root.tables(3, _MOST_ENTRIES)[part.subgraph :][:1]:
        for field, tensors, named in (
            (2, subgraph.inputs, part.inputs),
            (3, subgraph.outputs, part.outputs),
        ):
            described: dict[Tensor, Table] = dict(
                zip(tensors, table.tables(field, _MOST_ENTRIES), strict=False)
            )
            for name, tensor in named.items():
                if tensor in described:
                    found = _tensor_properties(described[tensor], files)
                    properties |= {f"{name}.{key}": text for key, text in found.items()}
    return {key: text for key, text in properties.items() if text}


def _tensor_properties(table: Table, files: Mapping[str, str]) -> dict[str, str]:
    found = {"name": table.text(0), "description": table.text(1)}
    if (content := table.table(3)) is not None and (details := content.table(1)) is not None:
        if content.number(0, "B") == _IMAGE:
            found["color_space"] = _COLOR_SPACES.get(details.number(0, "b"), "")
        elif content.number(0, "B") == _AUDIO:
            found["sample_rate"] = str(details.number(0, "I"))
    for unit in table.tables(4, _MOST_ENTRIES):
        if unit.number(0, "B") == _NORMALIZATION and (options := unit.table(1)) is not None:
            found["mean"], found["std"] = _floats(options, 0), _floats(options, 1)
    for file in table.tables(6, _MOST_ENTRIES):
        if (kind := _FILE_KINDS.get(file.number(2, "b"))) and file.text(0) in files:
            # The first is the default, and the others are its translations.
            key = f"{kind}.{file.text(3) or file.text(0)}" if kind in found else kind
            found[key] = files[file.text(0)]
    return found


def _floats(table: Table, field: int) -> str:
    """Spell float32 numbers in JSON, with no more digits than they have."""
    return json.dumps([float(str(value)) for value in table.array(field, "<f4")[:_MOST_ENTRIES]])
