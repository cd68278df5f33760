"""The patterns that ONNX Runtime's optimiser makes one kernel of, and what keeps them so.

It matches nodes as exporters write them. A Cast inside a pattern breaks it, and so does folding.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.constants import scalar
from onnxfit.graph.floats import FLOAT, NARROW
from onnxfit.graph.masks import PENALTY, find_masks
from onnxfit.graph.scopes import all_nodes
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.manager import Context
from onnxfit.passes.patterns import Either, Op, matches, matches_shared
from onnxfit.passes.rewrite import PINNED, first, kind, made_by
from onnxfit.passes.simplify.fuse.activations import GELUS
from onnxfit.passes.simplify.fuse.norms import Norm, find_norms

_LAYER_NORM_OPSET = 17
_NARROW_PENALTY = -(2.0**15)
"""A score within the headroom can neither outweigh this nor overflow beside it."""
_HUGE_DIVISOR = 57344.0
"""The pattern needs its Div, and not every device has an infinity."""
_MASK_STEPS = ("Mul", "Where", "Sub", "Cast", "Expand", "Unsqueeze")
_SIZE_STEPS = ("Unsqueeze", "Cast", "Div", "Gather", "Shape")


def _heads() -> Op:
    return Op("Transpose", Op("Reshape", Op("Add", Op("MatMul", "x"))))


_ROOT = Op("Sqrt", "scale")
_SCALED_QUERIES = Op("MatMul", Op("Mul", _heads(), _ROOT), Op("Mul", _heads(), Op("Sqrt")))
_PRODUCT = Op("MatMul", _heads(), _heads())
_DIVIDED, _MULTIPLIED = Op("Div", _PRODUCT, "scale"), Op("Mul", _PRODUCT, "scale")
_SCORES = Either(_DIVIDED, _MULTIPLIED, _SCALED_QUERIES)
_MASKED = Op("Add", _SCORES, "mask")
_MIXED = Op("MatMul", Op("Softmax", Either(_MASKED, _SCORES)), _heads())
_ATTENTION = Op("Add", Op("Add", Op("MatMul", Op("Reshape", Op("Transpose", _MIXED)))), "x")

_HALVES = Op("Slice", "x"), Op("Slice", "x")
_ROTATED = Op("Concat", Op("Neg", _HALVES[1]), _HALVES[0])
_WAVES = Op("Unsqueeze", "cos"), Op("Unsqueeze", "sin")
_ROTARY = Op("Add", Op("Mul", "x", _WAVES[0]), Op("Mul", _ROTATED, _WAVES[1]))


@dataclass(frozen=True)
class Attention:
    """Self-attention as BERT has it, from its input up to the sum that the next norm reads."""

    nodes: list[ir.Node]
    scaling: ir.Node
    """The node that reads the scale of the scores."""
    scale: ir.Value
    masked: ir.Node | None
    mask: ir.Value | None

    @property
    def mask_nodes(self) -> list[ir.Node]:
        """Those that make the mask from integers."""
        found, pending = [], [self.mask]
        while pending:
            value = pending.pop()
            if value and value.dtype == FLOAT and (node := made_by(value, *_MASK_STEPS)):
                found.append(node)
                pending += node.inputs
        return list(dict.fromkeys(found))


def find_attention(model: ir.Model) -> list[Attention]:
    found = []
    for value in _results(model, "Add", needs="Softmax"):
        for match in matches_shared(_ATTENTION, value):
            scaling = match.node(_DIVIDED) or match.node(_MULTIPLIED) or match.node(_ROOT)
            assert scaling is not None
            scale, mask = match.values["scale"], match.values.get("mask")
            found.append(Attention(match.nodes(), scaling, scale, match.node(_MASKED), mask))
            break
    return found


def small_groups(model: ir.Model, norms: list[Norm]) -> Iterator[list[ir.Node]]:
    """Yield the nodes of each norm with its residual Add, of each Gelu, and of each rotation."""
    whole = [(first(n), [n]) for n in all_nodes(model.graph) if kind(n) == "LayerNormalization"]
    for x, nodes in (*whole, *((norm.match.values["x"], norm.match.nodes()) for norm in norms)):
        yield [*nodes, *filter(None, [made_by(x, "Add")])]
    for value in _results(model, "Mul", needs="Erf Tanh"):
        for match in matches(GELUS, value):
            yield match.nodes()
            break
    for nodes in _rotations(model):
        yield nodes
        # The one place where this pattern may have a Cast is after a wave has been scaled.
        for scaling in _wave_scalings(nodes):
            yield [scaling, *filter(None, [made_by(first(scaling), "Sin", "Cos")])]


def pin_fusable(model: ir.Model, context: Context) -> None:
    """Keep the rewrites off the nodes that they would fold out of a pattern."""
    if not (context.profile.provider or context.profile.is_any_runtime):
        return
    for nodes in _rotations(model):
        halves = [node for node in nodes if kind(node) == "Slice"]
        pending = [made_by(bound, *_SIZE_STEPS) for node in halves for bound in node.inputs[1:3]]
        pending += _wave_scalings(nodes)
        if not any(pending[:4]):  # Constant halves are not in the optimiser's pattern.
            continue
        for node in filter(None, pending):
            nodes.append(node)
            if kind(node) in _SIZE_STEPS[:-1]:
                pending.append(made_by(first(node), *_SIZE_STEPS))
        for node in nodes:
            node.meta[PINNED] = True
    for attention in find_attention(model):
        for node in attention.nodes:
            node.meta[PINNED] = kind(node) == "Sqrt"


def raise_opset_for_attention(model: ir.Model, context: Context) -> bool:
    """Attention is fused only in one type with its norms, and only a norm's operator is safe so."""
    present, profile = model.opset_imports.get("", 0), context.profile
    if present >= _LAYER_NORM_OPSET or context.options.opset or not _is_narrowed(context):
        return False
    has_it = profile.accepts("", "LayerNormalization", _LAYER_NORM_OPSET, {})
    if profile.max_opset < _LAYER_NORM_OPSET or not has_it:
        return False
    if not (find_attention(model) and find_norms(model)):
        return False
    context.notes.append(
        f"Moved from opset {present} to {_LAYER_NORM_OPSET}, to keep attention fusable."
    )
    move_to_opset(model, _LAYER_NORM_OPSET)
    return True


def bound_masks(model: ir.Model, context: Context) -> bool:
    """Let masks do their work within 16 bits, where they cannot stay float32.

    A penalty of -3e38 swamps any score, so a row that is all padding comes out uniform. One that
    fits 16 bits does not, so such a row has its scores taken away by other means.
    """
    if context.profile.rounds_float32:
        masks = find_masks(model.graph)
        masked = [n for n in all_nodes(model.graph) if kind(n) == "Softmax" and first(n) in masks]
        for node in masked:
            _put_on_a_floor(model, node)
        return bool(masked)
    swamping: dict[ir.Value, list[Attention]] = {}
    for attention in find_attention(model) if _is_narrowed(context) else ():
        if attention.mask is not None and _swamping_penalty(attention.mask) is not None:
            swamping.setdefault(attention.mask, []).append(attention)
    for mask, layers in list(swamping.items()):
        readers = {user for user in mask.consumers() if kind(user) != "Shape"}
        if readers != {each.masked for each in layers} or any(
            scalar(e.scale) is None for e in layers
        ):
            del swamping[mask]
        else:
            _scale_away_hidden_rows(model, mask, layers)
    return bool(swamping)


def _is_narrowed(context: Context) -> bool:
    profile = context.profile
    return context.dtype in NARROW and not (profile.prefers_float32 or profile.rounds_float32)


def _swamping_penalty(mask: ir.Value) -> int | None:
    node = made_by(mask, "Mul", "Where")
    numbers = [scalar(value) or 0.0 for value in (node.inputs if node else ())]
    return next((index for index, number in enumerate(numbers) if -3.5e38 < number < -1e30), None)


def _scale_away_hidden_rows(model: ir.Model, mask: ir.Value, layers: list[Attention]) -> None:
    maker, index = mask.producer(), _swamping_penalty(mask)
    assert maker is not None
    assert index is not None
    maker.replace_input_with(index, Builder(model, before=maker).const(_NARROW_PENALTY))
    if maker.graph is layers[0].scaling.graph and _is_after(maker, layers[0].scaling):
        layers[0].scaling.prepend(_with_sources(maker, layers[0].scaling))
    b = Builder(model, after=maker)
    sees_any = b.Greater(b.ReduceMax(mask, axes=[-1]), PENALTY)
    scales: dict[tuple[float, float], ir.Value] = {}
    for attention in layers:
        node = attention.scaling
        key = scalar(attention.scale) or 0.0, _HUGE_DIVISOR if kind(node) == "Div" else 0.0
        if key not in scales:
            scales[key] = b.Where(sees_any, *key)
        node.replace_input_with(list(node.inputs).index(attention.scale), scales[key])


def _is_after(node: ir.Node, other: ir.Node) -> bool:
    return next(each for each in node.graph or () if each in (node, other)) is other


def _with_sources(node: ir.Node, before: ir.Node) -> list[ir.Node]:
    """Return a node with those that it needs and that do not yet come before another, in order."""
    nodes = list(node.graph or ())
    needed, later = {node}, nodes[nodes.index(before) : nodes.index(node) + 1]
    for each in reversed(later):
        if each in needed:
            needed.update(filter(None, (value.producer() for value in each.inputs if value)))
    return [each for each in later if each in needed]


def _put_on_a_floor(model: ir.Model, softmax: ir.Node) -> None:
    b, scores, floor = Builder(model, before=softmax), first(softmax), _NARROW_PENALTY / 4
    softmax.replace_input_with(0, b.Max(scores, floor))
    # With a penalty of minus infinity such a row is NaN, and the graph looks for that.
    for user in softmax.outputs[0].consumers():
        if kind(user) == "IsNaN":
            is_hidden = b.Less(b.ReduceMax(scores, axes=[-1]), floor)
            user.outputs[0].replace_all_uses_with(is_hidden)


def _rotations(model: ir.Model) -> Iterator[list[ir.Node]]:
    for value in _results(model, "Add", needs="Neg"):
        for match in matches_shared(_ROTARY, value):
            yield [
                *match.nodes(),
                *filter(None, [made_by(match.values["x"], "Transpose", "Slice")]),
            ]
            break


def _wave_scalings(rotation: list[ir.Node]) -> Iterator[ir.Node]:
    for wave in (first(node) for node in rotation if kind(node) == "Unsqueeze"):
        if scaling := made_by(first(cast) if (cast := made_by(wave, "Cast")) else wave, "Mul"):
            yield scaling


def _results(model: ir.Model, op_type: str, needs: str) -> list[ir.Value]:
    """Return what one operator makes, in a model that has any of some others."""
    nodes = all_nodes(model.graph)
    if {node.op_type for node in nodes}.isdisjoint(needs.split()):
        return []
    return [node.outputs[0] for node in nodes if kind(node) == op_type]
