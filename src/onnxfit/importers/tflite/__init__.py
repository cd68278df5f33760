"""Importing TFLite models, with LiteRT as the reference."""

from pathlib import Path

from onnxfit.importers.source import Source, Workspace
from onnxfit.importers.tflite.metadata import read_metadata
from onnxfit.importers.tflite.part import Part, choose_part
from onnxfit.importers.tflite.reference import LiteRtReference
from onnxfit.importers.tflite.schema.model import Model
from onnxfit.importers.tflite.schema.reader import read_model
from onnxfit.importers.tflite.translation import Translation, translate_part
from onnxfit.options import Options
from onnxfit.runtimes.litert import LiteRt


def import_tflite(path: Path, workspace: Workspace) -> Source:
    """Translate a model, and set LiteRT up as its reference."""
    options = workspace.options
    if not options.verify:
        return translate_tflite(path, options)
    # LiteRT starts while the model is being translated.
    litert = workspace.cleanup.enter_context(LiteRt(path.absolute(), options.limits))
    source, model, part, translation = _translate(path, options)
    is_stateful = bool(translation.state)
    source.hold_to(LiteRtReference(litert, model, part, is_stateful, workspace, source.notes))
    return source


def translate_tflite(path: Path, options: Options | None = None) -> Source:
    """Translate a model, with no reference."""
    return _translate(path, options or Options())[0]


def _translate(path: Path, options: Options) -> tuple[Source, Model, Part, Translation]:
    model = read_model(path)
    part = choose_part(model, options)
    translation = translate_part(model, part)
    quantization = {
        name: (float(tensor.quantization.scale), int(tensor.quantization.zero_point))
        for name, tensor in {**part.inputs, **part.outputs}.items()
        if tensor.is_quantized and tensor.quantization and not tensor.quantization.scale.ndim
        if name in part.outputs or tensor.type != "INT32"  # Nothing quantises to that.
    }
    properties, notes = read_metadata(model, part)
    translation.model.metadata_props.update(properties)
    source = Source(translation.model, "tflite", None, translation.state, quantization, notes)
    return source, model, part, translation
