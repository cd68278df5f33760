"""Telling what a source is, and what to do about a wrong one, without starting TensorFlow."""

import json
import mmap
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxfit.errors import InputError, UsageError
from onnxfit.files.formats import detect_format
from onnxfit.files.protobuf import MalformedError, fields
from onnxfit.importers.source import Workspace
from onnxfit.importers.tensorflow.runner import require_package
from onnxfit.importers.tensorflow.worker.loading.keras_config import inspect_config
from onnxfit.options import listing

_REBUILD = (
    "Build the model in Python and load the weights into it; then pass it to onnxfit.convert, or"
    ' save it with model.save("model.keras") or tf.saved_model.save'
)
_CUSTOM_LAYERS = (
    ". If it has layers of its own, load it in Python with them; then pass it to onnxfit.convert,"
    " or write a SavedModel with model.export"
)
_WEIGHTS = "model.weights.h5"
_MODEL_SUFFIXES = (".onnx", ".tflite", ".keras", ".h5", ".pb")
_MOST_CONFIG_BYTES = 256 << 20


@dataclass(frozen=True)
class Origin:
    title: str
    """How messages name it."""
    format: str
    arguments: Mapping[str, Any]
    """What the runner loads it from."""
    operators: Sequence[str] = ()
    """The TensorFlow operators that merely loading it may run."""
    advice: str = ""
    """What to add to the message if it does not load."""


def describe(source: Path | object, workspace: Workspace) -> Origin:
    if not isinstance(source, Path):
        return _live(source)
    try:
        origin = _folder(source, workspace) if source.is_dir() else _file(source, workspace)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror or error}") from None
    require_package("tensorflow", f"converting {source}")
    return origin


def refuse_code(title: str, found: Sequence[str]) -> None:
    if found:
        raise InputError(
            f"{title} holds code that could do more than compute, so it was not run:"
            f" {listing(found)}. If you trust whoever made it, pass --trust-code"
        )


def _live(model: object) -> Origin:
    name = type(model).__name__
    if "tensorflow" not in sys.modules:
        raise UsageError(
            f"cannot convert a {name}; pass a path, an onnx.ModelProto, a tf.function, or a Keras"
            " model on the TensorFlow backend"
        )
    from onnxfit.importers.tensorflow.worker.loading.tracing import trace

    try:
        return Origin(f"the {name}", "tensorflow", {"kind": "trace", **trace(model)})
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"cannot convert the {name}: {error}") from error


def _folder(path: Path, workspace: Workspace) -> Origin:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (path / name).is_file():
            return _protobuf(path / name)
    if (path / "config.json").is_file() and (path / _WEIGHTS).is_file():
        metadata = path / "metadata.json"
        versions = _json(path, metadata.read_bytes()) if metadata.is_file() else {}
        config = _json(path, (path / "config.json").read_bytes())
        return _keras(path, "", config, versions.get("keras_version"), workspace)
    entries = sorted(path.iterdir())
    models = [
        entry.name
        for entry in entries
        if entry.suffix.lower() in _MODEL_SUFFIXES or (entry / "saved_model.pb").is_file()
    ]
    if models:
        raise InputError(
            f"{path} is a folder, not a SavedModel; name one of {listing(models)} in it"
        )
    if any(map(_is_checkpoint, entries)):
        return _checkpoint(path)
    raise InputError(f"{path} is a folder that holds no model: a SavedModel has a saved_model.pb")


def _is_checkpoint(path: Path) -> bool:
    is_part = path.suffix.lower() in (".index", ".meta", ".ckpt") or ".data-0" in path.name
    return is_part or path.name == "checkpoint" or path.with_name(f"{path.name}.index").exists()


def _checkpoint(path: Path) -> Origin:
    """TensorFlow 1 keeps the graph beside the weights, in a ``.meta`` file."""
    for folder in path.absolute().parents[:2]:
        if (folder / "saved_model.pb").is_file():
            raise InputError(f"{path} is only the weights of a SavedModel; convert {folder}")
    if path.is_dir() or path.name == "checkpoint":
        graphs = sorted((path if path.is_dir() else path.parent).glob("*.meta"))
    else:
        prefix = re.sub(r"\.(meta|index|data-\d+-of-\d+)$", "", path.name)
        graphs = [each for each in [path.with_name(f"{prefix}.meta")] if each.is_file()]
    if len(graphs) > 1:
        raise InputError(
            f"there are several checkpoints; name one of {listing([str(g) for g in graphs])}"
        )
    if not graphs:
        raise InputError(
            f"{path} is a TensorFlow checkpoint, which holds weights but no model. {_REBUILD}"
        )
    weights = graphs[0].with_suffix("")
    if not (weights.is_file() or graphs[0].with_suffix(".index").is_file()):
        raise InputError(f"{graphs[0]} is a graph with no weights; put {weights.name}.* beside it")
    origin = _protobuf(graphs[0])
    return replace(
        origin, format="checkpoint", arguments={**origin.arguments, "kind": "checkpoint"}
    )


def _file(path: Path, workspace: Workspace) -> Origin:
    head = b""
    if path.exists():
        with path.open("rb") as file:
            head = file.read(4)
    if head == b"\x89HDF":
        return _hdf5(path, workspace)
    if head == b"PK\x03\x04":
        return _archive(path, workspace)
    if _is_checkpoint(path):
        return _checkpoint(path)
    if path.name in ("keras_metadata.pb", "fingerprint.pb"):
        raise InputError(f"{path} only describes a SavedModel; convert {path.absolute().parent}")
    return _protobuf(path)


def _protobuf(path: Path) -> Origin:
    detect_format(path)  # In a folder, nothing has yet asked whether it is a Git LFS pointer.
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    text = path.suffix.lower() == ".pbtxt"
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        saved = (
            content[:64].lstrip().startswith((b"\x08\x01", b"saved_model_schema", b"meta_graphs"))
        )
        try:
            for _ in () if text else fields(content, 0, len(content)):
                pass
        except MalformedError as error:
            raise InputError(f"cannot load {path}: {error}. Download or export it again") from None
    arguments = {"kind": "saved" if saved else "frozen", "path": str(path.absolute()), "text": text}
    return Origin(str(path), "savedmodel" if saved else "graphdef", arguments)


def _archive(path: Path, workspace: Workspace) -> Origin:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "metadata.json" not in names:
                raise InputError(f"{path} is a zip archive, not a Keras model; unpack it")
            parts = [archive.getinfo(name) for name in ("config.json", "metadata.json")]
            if any(part.file_size > _MOST_CONFIG_BYTES for part in parts):
                raise InputError(f"{path} has a config of over {_MOST_CONFIG_BYTES >> 20} MB")
            config, metadata = (_json(path, archive.read(part)) for part in parts)
            if _WEIGHTS in names and _is_legacy(metadata.get("keras_version")):
                _read_hdf5(Path(archive.extract(_WEIGHTS, workspace.scratch)))  # As Keras 3 does.
    except zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError:
        raise InputError(f"{path} is a Keras file that is damaged or cut short") from None
    if not workspace.options.trust_code:
        pickles = [name for name in names if name.endswith((".npz", ".pkl", ".pickle"))]
        refuse_code(str(path), [f"a pickle in {name}" for name in pickles])
    return _keras(path, ".keras", config, metadata.get("keras_version"), workspace)


def _read_hdf5(path: Path) -> tuple[dict[str, Any], set[str]]:
    """Return a file's attributes and groups. Its weights may not be parts of other files."""
    require_package("h5py", f"reading {path}")
    import h5py

    def outside(name: str, link: object) -> str | None:
        if isinstance(link, h5py.ExternalLink):
            return name
        item = file[name] if isinstance(link, h5py.HardLink) else None
        return (
            name if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual) else None
        )

    try:
        with h5py.File(path, "r", locking=False) as file:
            attributes, groups = dict(file.attrs), set(file)
            linked = file.visititems_links(outside)
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"{path} is an HDF5 file that is damaged or cut short: {error}") from None
    if linked:
        raise InputError(f"{path} takes {linked} from another file, which a Keras model never does")
    return attributes, groups


def _hdf5(path: Path, workspace: Workspace) -> Origin:
    attributes, groups = _read_hdf5(path)
    if "model_config" in attributes:
        config = _json(path, attributes["model_config"])
        return _keras(path, ".h5", config, attributes.get("keras_version"), workspace)
    if "layer_names" in attributes or groups & {"vars", "layers", "model_weights"}:
        raise InputError(
            f"{path} holds only the weights of a Keras model, not its layers. {_REBUILD}"
        )
    raise InputError(f"{path} is an HDF5 file that holds no Keras model")


def _json(path: Path, content: str | bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError, TypeError, RecursionError:
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(f"{path} is damaged: its Keras config cannot be read")
    return parsed


def _keras(
    path: Path, suffix: str, config: Mapping[str, Any], version: object, workspace: Workspace
) -> Origin:
    trust_code = workspace.options.trust_code
    contents = inspect_config(config)
    if not trust_code:
        if contents.own_classes and not contents.code:
            raise InputError(
                f"{path} needs {listing(contents.own_classes)}, which Keras does not have. Load it"
                " in Python and pass it to onnxfit.convert, or write a SavedModel with"
                " model.export. --trust-code imports the modules that the file names"
            )
        refuse_code(str(path), contents.code)
    if legacy := _is_legacy(version):
        require_package("tf_keras", f"the Keras 2 model {path}")
    readable = path.absolute()
    if suffix and path.suffix != suffix:  # Keras goes by the name.
        readable = Path(shutil.copyfile(path, workspace.scratch / f"source{suffix}"))
    arguments = {"kind": "keras", "path": str(readable), "legacy": legacy, "trust_code": trust_code}
    return Origin(str(path), "keras", arguments, contents.operators, _CUSTOM_LAYERS)


def _is_legacy(version: object) -> bool:
    return not (version.decode() if isinstance(version, bytes) else str(version)).startswith("3")
