"""Importing a TensorFlow model.

One child process loads the source, writes its graph out, and stays to run it as the reference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfit.errors import InputError, RunnerError, UnsupportedError, UsageError
from onnxfit.importers.source import Source, Workspace
from onnxfit.importers.tensorflow.ops.attributes import supported_operators
from onnxfit.importers.tensorflow.records import read_records
from onnxfit.importers.tensorflow.reference import NodeCheck, TensorFlowReference
from onnxfit.importers.tensorflow.runner import Facts, TensorFlow
from onnxfit.importers.tensorflow.selection import Selection, choose_tensors
from onnxfit.importers.tensorflow.sources import Origin, describe, refuse_code
from onnxfit.importers.tensorflow.translator import GraphTranslator
from onnxfit.importers.tflite.part import Part
from onnxfit.importers.tflite.registry import missing_operators
from onnxfit.importers.tflite.schema.model import Model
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
    chosen = choose_tensors(loaded["signatures"], loaded["nodes"], options)
    chosen = _select(tensorflow, origin, chosen, options)
    options.progress("converting the TensorFlow graph")
    records, facts = _export(tensorflow, origin, workspace)
    if not options.verify:
        tensorflow.close()
    model, state = _translate(records, chosen, facts.state)
    for value in model.graph.inputs:
        if value.name in facts.defaults:
            value.const_value = ir.Tensor(facts.defaults[value.name], name=value.name)
            model.graph.register_initializer(value)
    source = Source(model, origin.format, None, state, notes=facts.notes())
    if options.verify:
        source.least_tolerance = max((TOLERANCES[name] for name in facts.narrow), default=0.0)
        nodes = NodeCheck(model, records, state, workspace.runtime, source.least_tolerance)
        source.hold_to(TensorFlowReference(tensorflow, loaded["versions"], facts, nodes))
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
    tensorflow: TensorFlow, origin: Origin, chosen: Selection, options: Options
) -> Selection:
    """Drop the inputs that are not needed, and refuse what stands in the way."""
    found = tensorflow.ask(
        "select",
        "reading the graph",
        inputs=chosen.inputs,
        outputs=chosen.outputs,
        whole=chosen.whole,
    )
    if not options.trust_code:
        refuse_code(origin.title, found["unsafe"])
    if found["unknown"]:
        raise missing_operators(found["unknown"])
    if found["unfed"]:
        names = {tensor.partition(":")[0]: name for name, tensor in chosen.offered.items()}
        unfed = [names.get(node, node) for node in found["unfed"]]
        raise UsageError(f"the outputs also depend on {listing(unfed)}; add that to --inputs")
    inputs = {name: chosen.inputs[name] for name in found["inputs"]}
    return replace(chosen, inputs=inputs)


def _export(tensorflow: TensorFlow, origin: Origin, workspace: Workspace) -> tuple[Model, Facts]:
    shapes = {
        name: list(s) for name, s in workspace.options.shape.items() if not isinstance(s, int)
    }
    weights, supported = workspace.scratch / "tensorflow", supported_operators()
    converted = tensorflow.ask(
        "export", "reading the weights", weights=str(weights), shapes=shapes, supported=supported
    )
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
    return read_records(converted["graph"], weights), Facts(**converted["facts"])


def _translate(
    records: Model, chosen: Selection, variables: Sequence[str]
) -> tuple[ir.Model, Mapping[str, str]]:
    """Translate a graph whose inputs and outputs are the chosen ones and then the state."""
    main = records.subgraphs[0]
    taken = {*chosen.inputs, *chosen.outputs}
    state = {_unused(f"{name}_out", taken): _unused(f"{name}_in", taken) for name in variables}
    inputs = dict(zip([*chosen.inputs, *state.values()], main.inputs, strict=True))
    outputs = dict(zip([*chosen.outputs, *state], main.outputs, strict=True))
    part = Part(0, inputs, outputs, main.operators)
    return translate_part(records, part, GraphTranslator).model, state


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
