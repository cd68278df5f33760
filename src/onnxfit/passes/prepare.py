"""From the graph as it was read to the float32 one that types are planned on."""

from collections import Counter
from dataclasses import replace
from pkgutil import resolve_name

import onnx_ir as ir

from onnxfit.errors import UnsupportedError, UsageError
from onnxfit.graph.clone import clone
from onnxfit.graph.floats import FLOAT, NARROW, PRECISIONS, narrow_compute_type, tensor_type, widen
from onnxfit.graph.ir_version import trim_imports
from onnxfit.graph.schemas import find_schema
from onnxfit.graph.scopes import all_nodes
from onnxfit.options import Options
from onnxfit.passes.legalize import legalize, misfits
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.legalize.slots import Slots, narrow_slots
from onnxfit.passes.manager import Context, Pass, PassList, edit, run_passes
from onnxfit.passes.simplify.passes import SIMPLIFY, SIMPLIFY_LOWERED
from onnxfit.passes.simplify.resize import opset_for_resizes
from onnxfit.targets import Profile, load_profile

_TARGET_PASSES = {
    "ort-cpu": "onnxfit.passes.ort_cpu.passes:TUNE_FOR_CPU",
    "uint8-products": "onnxfit.passes.ort_cpu.integer.saturation:AVOID_SATURATION",
}
"""What a profile may list. Each is imported only for a target that does."""
_BFLOAT16_OPSETS = (13, 14, 16, 22)
"""Where operators gained bfloat16: most at 13, and the convolutions and recurrent ones at 22."""


def prepare(model: ir.Model, context: Context) -> None:
    """Run every pass on a model, in place."""
    fit = Pass("legalize", _legalize, is_optional=False)
    steps: list[Pass | PassList] = [
        Pass("widen", _widen, is_optional=False),
        Pass("choose-opset", _choose_opset, is_optional=False),
        SIMPLIFY,
        Pass("opset-for-resizes", _raise_opset_for_resizes, then=SIMPLIFY),
        Pass("opset-for-device", _choose_opset_for_device, then=SIMPLIFY_LOWERED),
        Pass("trim-imports", edit(trim_imports)),
        # Twice, since simplifying may bring back what the target lacks.
        replace(fit, then=PassList([*SIMPLIFY_LOWERED.steps, fit])),
        # Last, since simplifying would undo some of it.
        *(resolve_name(_TARGET_PASSES[name]) for name in context.profile.passes),
    ]
    run_passes(steps, model, context)


def choose_type(model: ir.Model, options: Options, profile: Profile) -> ir.DataType | None:
    """Return the float type to plan for, or None to leave every type as it is."""
    if profile.rounds_float32:
        if options.precision in ("bf16", "fp32"):
            raise UsageError(f"{profile.name} computes in float16 only; use --precision fp16")
        return ir.DataType.FLOAT16
    if options.precision in PRECISIONS:
        return PRECISIONS[options.precision]
    present = narrow_compute_type(model)
    # A 16-bit model that the target lacks kernels for is planned again, around those.
    profiles = [profile, load_profile("cpu")] if present == ir.DataType.FLOAT16 else [profile]
    lacking = (misfit for each in profiles for misfit in misfits(model, each))
    return present if present and any(not misfit.harmless for misfit in lacking) else None


def _widen(model: ir.Model, context: Context) -> bool:
    # A sequence cannot be cast back, so the graph behind a 16-bit one has to keep its types.
    ends = (*model.graph.inputs, *model.graph.outputs)
    is_fixed = any(value.dtype in NARROW and tensor_type(value) is None for value in ends)
    return (context.dtype == FLOAT or bool(context.dtype and not is_fixed)) and widen(model)


def _choose_opset(model: ir.Model, context: Context) -> bool:
    options, present = context.options, model.opset_imports.get("")
    if options.opset is not None:
        _refuse_unreadable_opset(options.opset, context.profile, options.verify)
        move_to_opset(model, options.opset)
    elif options.verify and (present or 0) > (newest := load_profile("cpu").max_opset):
        context.notes.append(f"Moved to opset {newest}, the newest that ONNX Runtime reads.")
        move_to_opset(model, newest)
    elif context.dtype == ir.DataType.BFLOAT16:
        context.notes += _raise_opset_for_bfloat16(model, context.profile)
    elif (present or 0) < (best := context.profile.best_opset) and _can_move(model, best):
        context.notes.append(f"Moved to opset {best}, which suits {context.profile.name} best.")
        move_to_opset(model, best)
    return model.opset_imports.get("") != present


def _can_move(model: ir.Model, opset: int) -> bool:
    try:
        move_to_opset(clone(model), opset)
    except UnsupportedError:
        return False
    return True


def _raise_opset_for_resizes(model: ir.Model, context: Context) -> bool:
    present, wanted = model.opset_imports[""], opset_for_resizes(model)
    if context.options.opset is not None or not present < wanted <= context.profile.max_opset:
        return False
    context.notes.append(f"Moved from opset {present} to {wanted}, where each Resize is one node.")
    move_to_opset(model, wanted)
    return True


def _choose_opset_for_device(model: ir.Model, context: Context) -> bool:
    """A provider's kernels lag behind ONNX, and a node of a newer version falls to the CPU."""
    profile, present = context.profile, model.opset_imports[""]
    if context.options.opset is not None or not profile.falls_back:
        return False
    counts = Counter(node.op_type for node in all_nodes(model.graph) if not node.domain)

    def on_device(opset: int) -> int:
        existing = (op_type for op_type in counts if find_schema("", op_type, opset))
        return sum(counts[op] for op in existing if profile.accepts("", op, opset, {}))

    opsets = range(profile.min_opset, profile.max_opset + 1)
    nearest_first = sorted(opsets, key=lambda opset: abs(opset - present))
    for opset in sorted(nearest_first, key=on_device, reverse=True):
        if on_device(opset) <= on_device(nearest_first[0]):
            break
        if not _can_move(model, opset):
            continue
        move_to_opset(model, opset)
        why = f"where {profile.name} has kernels for more of its nodes"
        context.notes.append(f"Moved from opset {present} to {opset}, {why}.")
        return True
    return False


def _legalize(model: ir.Model, context: Context) -> bool:
    changes = legalize(model, context.profile, planned=context.dtype in NARROW)
    context.notes += [change for change in changes if change not in context.notes]
    return bool(changes)


def _refuse_unreadable_opset(opset: int, profile: Profile, verify: bool) -> None:
    if not profile.min_opset <= opset <= profile.max_opset:
        raise UsageError(
            f"{profile.name} reads opsets {profile.min_opset} to {profile.max_opset},"
            f" not --opset {opset}"
        )
    if verify and opset > (newest := load_profile("cpu").max_opset):
        raise UsageError(
            f"ONNX Runtime verifies the result, and reads no opset past {newest}; use"
            f" --opset {newest}, or add --no-verify to write opset {opset} unchecked"
        )


def _raise_opset_for_bfloat16(model: ir.Model, profile: Profile) -> list[str]:
    """Move to the lowest opset at which as many of the model's operators have bfloat16 as can."""
    present = model.opset_imports.setdefault("", _BFLOAT16_OPSETS[0])
    kinds = list({node.op_type: node for node in all_nodes(model.graph)}.values())

    def gain(opset: int) -> tuple[int, int]:
        model.opset_imports[""] = opset
        found = [narrow_slots(model, node, ir.DataType.BFLOAT16, profile) for node in kinds]
        model.opset_imports[""] = present
        # A target may lack an operator's newer version, which is worse than leaving it float32.
        accepted = sum(profile.accepts("", n.op_type, opset, {}) for n in kinds if not n.domain)
        return accepted, sum(isinstance(slots, Slots) for slots in found)

    opsets = sorted(
        {max(present, opset) for opset in _BFLOAT16_OPSETS if opset <= profile.max_opset}
    )
    if (best := max(opsets, key=gain, default=present)) == present:
        return []
    move_to_opset(model, best)
    return [f"Moved from opset {present} to {best}, where its operators have bfloat16."]
