"""Importing TensorFlow models through TensorFlow's TFLite converter and then the TFLite importer.

One child process loads the source, converts it, and stays to run it as the reference.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.errors import InputError, RunnerError, UnsupportedError, UsageError
from onnxfit.importers.source import Source, Workspace
from onnxfit.importers.tensorflow import ops as ops  # Fills the registry.
from onnxfit.importers.tensorflow.runner import Converted, TensorFlow, TensorFlowReference
from onnxfit.importers.tensorflow.selection import Selection, choose_tensors
from onnxfit.importers.tensorflow.sources import Origin, describe, refuse_code
from onnxfit.importers.tflite.part import Part
from onnxfit.importers.tflite.schema.reader import read_model
from onnxfit.importers.tflite.translation import translate_part
from onnxfit.options import Options, listing
from onnxfit.verify.reference import TOLERANCES


def import_tensorflow(source: Path | object, workspace: Workspace) -> Source:
    """Import a SavedModel, a Keras file, a frozen graph, or a live Keras model or function."""
    origin = describe(source, workspace)
    tensorflow = workspace.cleanup.enter_context(TensorFlow(workspace))
    return import_with(tensorflow, origin, workspace)


def import_with(tensorflow: TensorFlow, origin: Origin, workspace: Workspace) -> Source:
    """Import a source through a runner that is already started."""
    options = workspace.options
    options.progress("loading the model in TensorFlow")
    loaded = _load(tensorflow, origin, options)
    ports = choose_tensors(loaded["signatures"], loaded["nodes"], options)
    ports = _select(tensorflow, origin, ports, options)
    options.progress("converting the TensorFlow graph")
    path = workspace.scratch / "tensorflow.tflite"
    converted = _convert(tensorflow, origin, path, options)
    if not options.verify:
        tensorflow.close()
    model, state = _translate(path, ports, converted.state)
    for port in model.graph.inputs:
        if port.name in converted.defaults:
            port.const_value = ir.Tensor(converted.defaults[port.name], name=port.name)
            model.graph.register_initializer(port)
    source = Source(model, origin.format, None, state, notes=converted.notes())
    if options.verify:
        source.hold_to(TensorFlowReference(tensorflow, loaded["versions"], converted))
        source.least_tolerance = max((TOLERANCES[name] for name in converted.narrow), default=0.0)
    return source


def _load(tensorflow: TensorFlow, origin: Origin, options: Options) -> Any:
    if origin.operators and not options.trust_code:
        refuse_code(origin.title, tensorflow.ask("unsafe", "starting", operators=origin.operators))
    try:
        return tensorflow.ask("load", "loading the model", **origin.arguments)
    except RunnerError as error:
        cause = str(error).partition("loading the model: ")[2].partition("Full object config")[0]
        raise InputError(
            f"cannot load {origin.title}: {cause[:600].rstrip('. ')}{origin.advice}"
        ) from None


def _select(
    tensorflow: TensorFlow, origin: Origin, ports: Selection, options: Options
) -> Selection:
    """Return the ports that are needed, unless something between them stands in the way."""
    found = tensorflow.ask(
        "select", "reading the graph", inputs=ports.inputs, outputs=ports.outputs, whole=ports.whole
    )
    if not options.trust_code:
        refuse_code(origin.title, found["unsafe"])
    if missing := found["unknown"] + found["foreign"]:
        raise UnsupportedError(
            f"the model needs operators that onnxfit lacks: {', '.join(missing)}."
            " --inputs and --outputs can take a part without them"
        )
    if found["unfed"]:
        names = {tensor.partition(":")[0]: name for name, tensor in ports.offered.items()}
        unfed = [names.get(node, node) for node in found["unfed"]]
        raise UsageError(f"the outputs also depend on {listing(unfed)}; add that to --inputs")
    inputs = {name: ports.inputs[name] for name in found["inputs"]}
    return replace(ports, inputs=inputs)


def _convert(tensorflow: TensorFlow, origin: Origin, path: Path, options: Options) -> Converted:
    shapes = {name: list(s) for name, s in options.shape.items() if not isinstance(s, int)}
    converted = tensorflow.ask("convert", "converting the model", path=str(path), shapes=shapes)
    if "refusal" in converted:
        raise UnsupportedError(f"cannot convert {origin.title}: {converted['refusal']}")
    if "damage" in converted:
        raise InputError(
            f"{origin.title} is damaged or cut short: {converted['damage']}. Copy the whole folder"
            " again"
        )
    if unranked := converted.get("unranked"):
        raise UsageError(
            f"the source gives no shape for {listing(unranked)}; give one, as in"
            f" --shape {unranked[0]}=1,224,224,3"
        )
    return Converted(**converted)


def _translate(
    path: Path, ports: Selection, variables: Sequence[str]
) -> tuple[ir.Model, Mapping[str, str]]:
    """Translate the converter's result, whose ports are the chosen ones and then the state."""
    flatbuffer = read_model(path)
    main = flatbuffer.subgraphs[0]
    taken = {*ports.inputs, *ports.outputs}
    state = {_unused(f"{name}_out", taken): _unused(f"{name}_in", taken) for name in variables}
    inputs = dict(zip([*ports.inputs, *state.values()], main.inputs, strict=True))
    outputs = dict(zip([*ports.outputs, *state], main.outputs, strict=True))
    model = translate_part(flatbuffer, Part(0, inputs, outputs, main.operators)).model
    return model, state


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
