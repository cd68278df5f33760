"""Moving a model to another opset, up or down, with its meaning kept."""

from collections.abc import Mapping
from functools import partial

import onnx
import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph.constants import attribute
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.names import name_of
from onnxfit.graph.schemas import Schema, find_schema
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import rank, static_shape
from onnxfit.passes.legalize.fitting import Fitter
from onnxfit.passes.legalize.misfit import Misfit, refusal, spell_types
from onnxfit.passes.opset.change import CannotMove
from onnxfit.passes.opset.versions import counterpart, restate
from onnxfit.targets import load_profile
from onnxfit.targets.profile import NEWEST_OPSET, OLDEST_OPSET


def move_to_opset(model: ir.Model, opset: int) -> None:
    """Restate every node for an opset. One error lists all that cannot be."""
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UsageError(f"--opset is from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    source = model.opset_imports.setdefault("", opset)
    if source == opset:
        return
    # Lowering comes first, while each node can still be read by the schema that it was written for.
    causes = _lower_what_is_absent(model, source, opset)
    model.opset_imports[""] = opset
    for node in all_nodes(model.graph):
        try:
            if node not in causes:
                restate(model, node, source)
        except CannotMove as error:
            causes[node] = str(error)
    if causes:
        stuck = [
            Misfit(name_of(node), f"{node.op_type}: {cause}") for node, cause in causes.items()
        ]
        raise refusal(f"the model cannot move from opset {source} to {opset}", stuck)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed, 4)  # From 4, a constant need not be an input.
    remove_unused(model)


def _lower_what_is_absent(model: ir.Model, source: int, opset: int) -> dict[ir.Node, str]:
    fitter, causes = Fitter(model, partial(_exists, source, opset)), {}
    runnable = Fitter(model, partial(_runs, source, opset))
    for node in all_nodes(model.graph):
        if fitter.fits(node) or runnable.replace(node) or fitter.replace(node):
            continue
        if counterpart(node.op_type, opset):
            causes[node] = f"it does not take these inputs there ({spell_types(model, node)})"
        else:
            causes[node] = "it does not exist there, and has no exact lowering"
    return causes


def _runs(source: int, opset: int, node: ir.Node, types: Mapping[str, str]) -> bool:
    """Prefer what ONNX Runtime has kernels for, as an opset allows many integer types in vain."""
    if not _exists(source, opset, node, types):
        return False
    on_integers = all("int" in kind or "bool" in kind for kind in types.values())
    return not on_integers or load_profile("cpu").accepts(node.domain, node.op_type, opset, types)


def _exists(source: int, opset: int, node: ir.Node, types: Mapping[str, str]) -> bool:
    """Say whether the other opset has the operator, for these types."""
    if node.domain or not onnx.defs.has(node.op_type):
        return True
    old, found = find_schema("", node.op_type, source), counterpart(node.op_type, opset)
    if old is None or found is None:  # It is a vendor's early version, or deprecated.
        return opset > source
    if found[1].since == old.since:
        return True
    needed = _opset_needed(node)
    return not opset < needed <= source and _takes(old, found[1], node, types)


def _opset_needed(node: ir.Node) -> int:
    """Return the opset below which a node needs a lowering, for using its operator as it does."""
    match node.op_type:
        case "QuantizeLinear" | "DequantizeLinear" if static_shape(node.inputs[1]) not in (
            (),
            (1,),
        ):
            return 13
        case "GRU" | "LSTM" | "RNN" if attribute(node, "layout"):
            return 14
        case "Gemm" if rank(node.inputs[0]) not in (2, None):
            return 29
        case "MeanVarianceNormalization":
            return 29
    return OLDEST_OPSET


def _takes(old: Schema, new: Schema, node: ir.Node, types: Mapping[str, str]) -> bool:
    bound: dict[str, str] = {}
    sides = [(old.input, new.inputs, node.inputs), (old.output, new.outputs, node.outputs)]
    for old_slot, new_slots, values in sides:
        for index, value in enumerate(values):
            before = old_slot(index)
            same = [slot for slot in new_slots if slot.name == before.name]
            if value is None or before.parameter not in types or not (same or index == 0):
                continue
            after, kind = (same or new_slots)[0], types[before.parameter]
            if node.op_type == "Dropout" and index:
                continue  # Its mask changes type, which its adapter sees to.
            if kind not in after.allowed or bound.setdefault(after.parameter, kind) != kind:
                return False
    return True
