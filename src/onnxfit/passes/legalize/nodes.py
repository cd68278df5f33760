"""The one legaliser: every node is made one that the target's profile accepts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.kinds import MEASURERS
from onnxfit.graph.names import name_of
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import all_nodes, fed_inputs
from onnxfit.graph.shapes import dims, static_shape
from onnxfit.passes.legalize.fitting import Fitter, in_one
from onnxfit.passes.legalize.misfit import Misfit, refusal, spell_types
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.legalize.retyping import skip_exact_casts
from onnxfit.passes.legalize.workarounds import workarounds_of
from onnxfit.targets import Profile, load_profile
from onnxfit.targets.profile import open_slots

_PLANNED = ("tensor(float)", "tensor(float16)", "tensor(bfloat16)")
_ON_CPU = "left to the CPU provider"


def legalize(model: ir.Model, profile: Profile, *, planned: bool = True) -> list[str]:
    """Make a model fit a target, and say what changed. One error lists all that cannot fit.

    If ``planned``, a node is left alone when the target has it in float32 or in 16 bits, since the
    precision planner will choose among those. Otherwise it has to fit in its present types.
    """
    changes, stuck = [], _dynamic_inputs(model, profile)
    if (opset := _nearest_opset(model, profile)) is not None:
        changes.append(f"Moved from opset {model.opset_imports['']} to {opset} for {profile.name}.")
        move_to_opset(model, opset)
    changes += _cure(model, profile, is_late=False)
    takes_all = profile.accepts_unlisted and not (
        profile.operators or profile.max_rank or profile.refused
    )
    nodes = [] if takes_all else all_nodes(model.graph)
    target, done = _Target(model, profile, planned), Counter[tuple[str, str]]()
    for node in nodes:
        if not target.lacks(node):
            target.keep_in_floats(node)
            continue
        title = _title(model, node)
        if (how := target.fit(node, keep=True)) is None:
            stuck.append(_hopeless(model, node, profile))
        else:
            done[title, how] += 1
    if stuck:
        said = "".join(
            f" ({words.rstrip('.')})" for words in dict.fromkeys(profile.refused.values())
        )
        raise refusal(f"the model cannot fit the target {profile.name}{said}", stuck)
    for title in dict.fromkeys(title for title, how in done if how != _ON_CPU):
        ways = {how: n for (each, how), n in done.items() if each == title and how != _ON_CPU}
        count = sum(ways.values())
        changes.append(f"{title}, {count} node{'s' if count > 1 else ''}: {in_one(ways)}.")
    if on_cpu := [title for title, how in done if how == _ON_CPU]:
        changes.append(f"{profile.name} leaves to the CPU: {'; '.join(on_cpu)}.")
    changes += _cure(model, profile, is_late=True)
    if changes:
        skip_exact_casts(model)
        remove_unused(model)
    return changes


def _cure(model: ir.Model, profile: Profile, *, is_late: bool) -> list[str]:
    due = (each for each in workarounds_of(profile) if each.is_late == is_late)
    return [f"{profile.name} {w.cause}; the result {w.fix}." for w in due if w.apply(model)]


def misfits(model: ir.Model, profile: Profile) -> list[Misfit]:
    """List all that the target does not take in the model as it is. The model is not changed."""
    convert = f"onnxfit convert --target {profile.name}"
    found = _dynamic_inputs(model, profile)
    if (opset := _nearest_opset(model, profile)) is not None:
        cause = (
            f"the model has opset {model.opset_imports['']}, and {profile.name} reads"
            f" {profile.min_opset} to {profile.max_opset}"
        )
        found.append(Misfit("", cause, f"{convert} moves it to opset {opset}"))
    if model.ir_version > profile.max_ir_version > 0:
        cause = f"the file has IR version {model.ir_version}, and {profile.name} reads up to"
        found.append(Misfit("", f"{cause} {profile.max_ir_version}", f"{convert} lowers it"))
    target, planner = _Target(model, profile, planned=False), _Target(model, profile, planned=True)
    for node in filter(target.lacks, all_nodes(model.graph)):
        how, cause = target.fit(node, keep=False), f"{profile.name} lacks {_title(model, node)}"
        if target.runs_on_cpu(node):
            cause += ", so it runs on the CPU"
        if is_float_matter := not planner.lacks(node):
            fix = f"{convert} with --precision runs it in a float type that the target has"
        elif how == _ON_CPU:
            fix = "none: it has no exact lowering"
        elif how is not None:
            fix = f"with {convert} it is {how}"
        else:
            fix = _hopeless(model, node, profile).fix
        found.append(Misfit(name_of(node), cause, fix, how == _ON_CPU and not is_float_matter))
    for workaround in workarounds_of(profile):
        cause, fix = f"{profile.name} {workaround.cause}", f"{convert} {workaround.fix}"
        found += [Misfit(name_of(each), cause, fix) for each in workaround.find(model)]
    return found


class _Target:
    """A profile, as it bears on the nodes of one model."""

    def __init__(self, model: ir.Model, profile: Profile, planned: bool) -> None:
        self._model, self._profile, self._planned = model, profile, planned
        self._device = Fitter(
            model, partial(self._accepts, profile), rounds_float32=profile.rounds_float32
        )
        self._cpu = Fitter(model, partial(self._accepts, load_profile("cpu")))
        self._on_shapes = _shape_arithmetic(model) if profile.falls_back else set()

    def lacks(self, node: ir.Node) -> bool:
        if self._device.fits(node):
            return False
        if self._profile.expands_functions and not self.runs_on_cpu(node):
            return not self._device.body_fits(node)
        # ONNX Runtime keeps shape arithmetic on the CPU on purpose, and folds constants there.
        return not (node in self._on_shapes and self.runs_on_cpu(node))

    def keep_in_floats(self, node: ir.Node) -> None:
        self._device.keep_in_floats(node)

    def runs_on_cpu(self, node: ir.Node) -> bool:
        return self._profile.falls_back and self._cpu.fits(node)

    def fit(self, node: ir.Node, keep: bool) -> str | None:
        """Say how a node that the device lacks is made to run, or return None."""
        how = self._device.replace(node, keep=keep)
        if how is not None or not self._profile.falls_back:
            return how
        if self._cpu.fits(node):
            return _ON_CPU
        return self._cpu.replace(node, keep=keep)

    def _accepts(self, profile: Profile, node: ir.Node, types: Mapping[str, str]) -> bool:
        if profile.takes(self._model, node, types):
            return True
        schema = schema_of(self._model, node)
        if schema is None:
            return profile.custom_operators and node.domain not in ("", "com.microsoft")
        stand_ins: Mapping[str, Sequence[str]]
        if self._planned:
            stand_ins = dict.fromkeys(_PLANNED, _PLANNED)
        elif profile.widens_float16 and _reads_float16(node):
            stand_ins = {"tensor(float16)": ("tensor(float)",)}
        else:
            return False
        free = [name for name in open_slots(schema) if types.get(name) in stand_ins]
        return any(
            profile.takes(self._model, node, {**types, **dict.fromkeys(free, kind)})
            for kind in (stand_ins[types[free[0]]] if free else ())
        )


def _reads_float16(node: ir.Node) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for value in node.inputs if value)


def _shape_arithmetic(model: ir.Model) -> set[ir.Node | None]:
    """Return the nodes that compute from shapes and constants alone."""
    found: set[ir.Node | None] = set()
    for node in all_nodes(model.graph):
        if node.op_type in MEASURERS or all(
            value is None or constant_tensor(value) is not None or value.producer() in found
            for value in node.inputs
        ):
            found.add(node)
    return found


def _nearest_opset(model: ir.Model, profile: Profile) -> int | None:
    """Return the opset to move to, or None if the target reads the model's."""
    present = model.opset_imports.get("", profile.max_opset)
    nearest = min(max(present, profile.min_opset), profile.max_opset)
    return None if nearest == present else nearest


def _dynamic_inputs(model: ir.Model, profile: Profile) -> list[Misfit]:
    return [
        Misfit(
            name_of(value),
            f"its shape is {value.shape or 'unknown'}, and {profile.name} needs static shapes",
            f"fix it with --shape {value.name}={_shape_to_fill(value)}",
        )
        for value in fed_inputs(model.graph)
        if profile.static_shapes and static_shape(value) is None
    ]


def _shape_to_fill(value: ir.Value) -> str:
    return ",".join("SIZE" if size is None else str(size) for size in dims(value) or [None])


def _title(model: ir.Model, node: ir.Node) -> str:
    name, types = f"{node.domain}.{node.op_type}".lstrip("."), spell_types(model, node)
    return f"{name} on {types}" if types else name


def _hopeless(model: ir.Model, node: ir.Node, profile: Profile) -> Misfit:
    opset = model.opset_imports.get(node.domain, 1)
    kernels = profile.operators.get((node.domain, node.op_type), ())
    types = types_of(node, schema_of(model, node))
    is_listed = any(kernel.covers(opset) for kernel in kernels)
    lacks = f"{profile.name} lacks {_title(model, node)}"
    if profile.is_refused(node, types):
        cause = f"the runtime refuses this {_title(model, node)}, and no lowering helps"
    elif profile.accepts(node.domain, node.op_type, opset, types):
        cause = f"{lacks} at this rank or with these settings, and it has no exact lowering"
    elif is_listed:
        cause = f"{lacks}, and no type that it has is proven to hold the values"
    else:
        cause = f"{lacks}, and it has no exact lowering"
    fix = "take the part of the model without it with --inputs or --outputs, or another --target"
    is_dynamic = any(static_shape(value) is None for value in node.inputs if value)
    needs_sizes = node.op_type in MEASURERS or (is_dynamic and profile.is_refused(node, types))
    if needs_sizes and None in map(static_shape, fed_inputs(model.graph)):
        fix = "fix the inputs' sizes with --shape"
    elif kernels and not is_listed:
        newest = max(kernel.until or kernel.since for kernel in kernels)
        fix = f"the target has it at other opsets, such as --opset {newest}"
    return Misfit(name_of(node), cause, fix)
