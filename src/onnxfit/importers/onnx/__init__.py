"""ONNX as a source."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir

from onnxfit.errors import UnsupportedError, UsageError
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.names import name_of
from onnxfit.graph.normalize import arrange
from onnxfit.graph.scopes import defined_values, fed_inputs
from onnxfit.graph.shapes import infer_shapes
from onnxfit.importers.onnx.legacy import raise_legacy_opset
from onnxfit.importers.onnx.reference import OnnxReference
from onnxfit.importers.onnx.repair import repair
from onnxfit.importers.source import Repair, Source, Workspace
from onnxfit.options import Options, listing, matching
from onnxfit.targets.profile import NEWEST_OPSET, OLDEST_OPSET

_CAST_OPSET = 13
"""For a model of other domains alone, which may still come to need a Cast."""


def import_onnx(path: Path, workspace: Workspace) -> Source:
    """Read a model and repair what other tools broke in it."""
    options = workspace.options
    if options.signature:
        raise UsageError(
            "an ONNX model has no signatures; choose a part with --inputs and --outputs"
        )
    file = read_onnx(path)
    model = file.model
    repeated = [
        name for name, n in Counter(node.name for node in model.graph).items() if name and n > 1
    ]
    repairs = [Repair(name or "", "another node has this name", "renamed it") for name in repeated]
    for name in file.redeclared:
        repairs.append(Repair(name, f"{name!r} is declared twice", "gave each value one name"))
    if arrange(model):
        repairs.append(
            Repair("", "the nodes are not in the order in which they run", "sorted them")
        )
    notes = _settle_opset(model)
    repairs += repair(model)
    model.opset_imports.setdefault("", _CAST_OPSET)
    infer_shapes(model)
    is_part = bool(options.inputs or options.outputs)
    if is_part:
        _take_part(model, options)
    source = Source(model, "onnx", None, notes=notes, paths=file.paths, repairs=repairs)
    if options.verify:
        reference = OnnxReference(workspace.runtime, model, None if is_part else file.skeleton)
        source.hold_to(reference)
        source.unrunnable = reference.unrunnable
        source.notes += reference.notes
        source.refusal = reference.refusal
    return source


def _settle_opset(model: ir.Model) -> list[str]:
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if opset > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model has opset {opset}, and the installed onnx package knows those up to"
            f" {NEWEST_OPSET}; upgrade that, or export the model at an older opset"
        )
    if opset >= OLDEST_OPSET:
        return []
    raise_legacy_opset(model)
    return [f"Moved from opset {opset} to {OLDEST_OPSET}, the oldest that runtimes still read."]


def _take_part(model: ir.Model, options: Options) -> None:
    graph = model.graph
    values = {name_of(value): value for value in defined_values(graph)}
    outputs = [values[n] for glob in options.outputs for n in matching("--outputs", glob, values)]
    if outputs:
        graph.outputs.clear()
        graph.outputs.extend(dict.fromkeys(outputs))
    inputs = []
    for name in dict.fromkeys(n for g in options.inputs for n in matching("--inputs", g, values)):
        inputs.append(_as_input(graph, values[name]))
    for each in (*inputs, *graph.outputs):
        if each.type is None or each.shape is None:
            raise UsageError(
                f"the type or rank of {each.name!r} is unknown, so the model cannot be cut there"
            )
    remove_unused(model)
    needed = [each for each in graph.inputs if each.uses() or each.is_graph_output()]
    if inputs and (
        left := [name_of(p) for p in fed_inputs(graph) if p in needed and p not in inputs]
    ):
        raise UsageError(f"the outputs also depend on {listing(left)}; add that to --inputs")
    kept = list(dict.fromkeys([*inputs, *needed]))
    graph.inputs.clear()
    graph.inputs.extend(kept)
    remove_unused(model)


def _as_input(graph: ir.Graph, value: ir.Value) -> ir.Value:
    if value.is_graph_input():
        return value
    name = name_of(value)
    value.name = f"{name}/replaced"
    fed = ir.Value(name=name, type=value.type, shape=value.shape)
    graph.inputs.append(fed)
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    return fed
