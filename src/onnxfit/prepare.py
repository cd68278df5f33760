"""Steps 2 to 4: from the graph as it was read to the float32 one that types are planned on."""

from __future__ import annotations

from typing import Literal

import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph.floats import FLOAT, NARROW, narrow_compute_type, tensor_type, widen
from onnxfit.graph.scopes import all_nodes
from onnxfit.importers.source import Source
from onnxfit.job import PRECISIONS, adapt_ports
from onnxfit.legalize import legalize, misfits
from onnxfit.legalize.opsets import move_to_opset
from onnxfit.legalize.ports import fix_shapes, port_types, weights_out_of_ports
from onnxfit.legalize.tuning import tune
from onnxfit.options import Options
from onnxfit.precision.slots import Slots, narrow_slots
from onnxfit.simplify import simplify
from onnxfit.simplify.resize import opset_for_resizes
from onnxfit.targets import Profile, load_profile

Rewrites = Literal["all", "unfolded", "none"]
"""How far to simplify. ``unfolded`` leaves the weights as the source has them."""

_BFLOAT16_OPSETS = (13, 14, 16, 22)
"""Where operators gained bfloat16: most at 13, and the convolutions and recurrent ones at 22."""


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


def prepare(
    source: Source,
    options: Options,
    profile: Profile,
    dtype: ir.DataType | None,
    rewrites: Rewrites,
) -> dict[str, ir.DataType]:
    """Edit the source's graph in place, and return the type that each float port is to have."""
    model, notes = source.model, source.notes
    notes += dict.fromkeys(f"Mended: {mend.cause} ({mend.done})." for mend in source.mends[:8])
    if (dtype in NARROW or model.ir_version < 4) and weights_out_of_ports(model):
        notes.append("The weights were also listed as inputs, and are now constants.")
    adapt_ports(source, options)
    fix_shapes(model, options.shape, [name for name, c in source.changes.items() if c.transposed])
    narrow = dtype if dtype in NARROW else narrow_compute_type(model)
    ports = port_types(model, options, narrow, source.state)
    if dtype == FLOAT or (dtype and not _has_narrow_sequence_port(model)):
        widen(model)
    if options.opset is not None:
        _refuse_unreadable_opset(options.opset, profile, options.verify)
        move_to_opset(model, options.opset)
    elif source.refusal and model.opset_imports[""] > (newest := load_profile("cpu").max_opset):
        notes.append(f"Moved to opset {newest}, the newest that ONNX Runtime reads.")
        move_to_opset(model, newest)
    elif dtype == ir.DataType.BFLOAT16:
        notes += _raise_opset_for_bfloat16(model, profile)
    if rewrites == "none":
        notes.append("The graph is not simplified, since that moved its outputs too far.")
        notes += legalize(model, profile, planned=dtype in NARROW)
        return ports
    options.progress("simplifying")
    fold_affine = rewrites == "all"
    simplify(model, fold_affine=fold_affine)
    present, wanted = model.opset_imports[""], opset_for_resizes(model)
    if options.opset is None and present < wanted <= profile.max_opset:
        notes.append(f"Moved from opset {present} to {wanted}, where each Resize is one node.")
        move_to_opset(model, wanted)
        simplify(model, fold_affine=fold_affine)
    if lowered := legalize(model, profile, planned=dtype in NARROW):
        notes += lowered
        simplify(model, fuse=False, fold_affine=fold_affine)
    notes += tune(model, profile)  # Last, since simplifying would undo some of it.
    return ports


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


def _has_narrow_sequence_port(model: ir.Model) -> bool:
    """A sequence cannot be cast back, so the graph behind such a port has to keep its types."""
    ports = (*model.graph.inputs, *model.graph.outputs)
    return any(port.dtype in NARROW and tensor_type(port) is None for port in ports)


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
