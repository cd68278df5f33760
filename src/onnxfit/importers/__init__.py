"""Read a source of any format into one ONNX graph."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import EncodeError
from onnx import ModelProto
from onnx.external_data_helper import uses_external_data

from onnxfit.errors import InputError, UsageError
from onnxfit.files.formats import detect_format, models_in
from onnxfit.importers.onnx import import_onnx
from onnxfit.importers.source import Source, Workspace
from onnxfit.options import listing

_TENSORFLOW_PACKAGES = {"keras", "tf_keras", "tensorflow"}


def read_source(source: object, workspace: Workspace) -> Source:
    """Import a path, a ``ModelProto``, a Keras model or a ``tf.function``."""
    # A job may read several sources, whose weights stay in the files that importing them makes.
    workspace = replace(workspace, scratch=Path(tempfile.mkdtemp(dir=workspace.scratch)))
    if isinstance(source, ModelProto):
        return import_onnx(_saved(source, workspace.scratch), workspace)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        if detect_format(source) == "archive":
            source = _only_model(source, workspace.scratch / "unpacked")
        match detect_format(source):
            case "onnx":
                return import_onnx(source, workspace)
            case "archive":
                raise InputError(f"the archive holds another, {source.name}; unpack the outer one")
            case "tflite":
                import onnxfit.importers.tensorflow.ops  # noqa: F401  # A file may hold these too.
                from onnxfit.importers.tflite import import_tflite

                return import_tflite(source, workspace)
    elif not any(k.__module__.split(".")[0] in _TENSORFLOW_PACKAGES for k in type(source).__mro__):
        raise UsageError(
            "the source is a path, a ModelProto, a Keras model or a tf.function,"
            f" not {type(source).__name__}"
        )
    from onnxfit.importers.tensorflow.importer import import_tensorflow

    return import_tensorflow(source, workspace)


def _only_model(archive: Path, folder: Path) -> Path:
    from onnxfit.files.archives import unpack

    folder.mkdir()
    unpack(archive, folder)
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    models = [*models_in(folder)] or [*folder.rglob("*.meta")] or files[: len(files) == 1]
    if len(models) == 1:
        return models[0]
    names = listing([path.relative_to(folder).as_posix() for path in models or files])
    if models:
        raise InputError(
            f"{archive} holds several models: {names}. Unpack it and name one, or name a folder"
            " with -o to convert them all"
        )
    raise InputError(f"{archive} holds no model" + (f", only {names}" if files else ""))


def _saved(proto: ModelProto, folder: Path) -> Path:
    if any(map(uses_external_data, proto.graph.initializer)):
        raise InputError("the ModelProto lacks its external data; pass the model's path instead")
    try:
        content = proto.SerializeToString()
    except EncodeError, ValueError:
        raise InputError("the ModelProto is past 2 GB; pass the model's path instead") from None
    if not content:
        raise InputError("the ModelProto is empty")
    (path := folder / "model.onnx").write_bytes(content)
    return path
