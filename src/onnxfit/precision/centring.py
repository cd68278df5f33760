"""Taking each channel's usual value out of a convolution, so that 16 bits go to what varies.

    Conv(x, w, bias)  ->  Conv(x - centre, w) + (bias + w . centre)

That holds for any centre. Where layers carry large offsets that cancel, it makes the rounding of
the input, the weights and the result several times less harmful.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone
from onnxfit.graph.constants import attribute, constant, constant_tensor, operand
from onnxfit.graph.edit import interpose, remove_unused
from onnxfit.graph.names import name_of
from onnxfit.graph.tensors import Array
from onnxfit.passes.rewrite import first, kind
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.plan import Plan
from onnxfit.precision.rules.reasons import Rule
from onnxfit.verify.harness import Harness
from onnxfit.verify.instrument import expose

_WORTH_TWO_NODES, _WORTH_A_SEARCH = 0.005, 0.3
"""Shares of the MACs: of one convolution, and of those that a plan has widened for accuracy."""
_MOST_SAMPLES, _MOST_POSITIONS = 4, 509


def centred(harness: Harness, survey: Survey, plan: Plan) -> ir.Model | None:
    """Return a copy of the planned model to plan again, or None if too little could be won."""
    if all(sample.generated for sample in harness.samples):
        return None  # Centres that suit only those would flatter the error on them.
    layers = [n for n in survey.model.graph if survey.share(n) > _WORTH_TWO_NODES and _is_plain(n)]
    widened = (n for n in layers if plan.reasons.get(name_of(n), ("",))[0] == Rule.ACCURACY)
    if sum(map(survey.share, widened)) < _WORTH_A_SEARCH:
        return None
    centres, model = _medians(harness, survey.model, layers), clone(survey.model)
    for node in [node for node in model.graph if node.name in centres]:
        _centre(model, node, centres[name_of(node)])
    remove_unused(model)
    return model


def _is_plain(node: ir.Node) -> bool:
    """Padding would stand for the centre, and no longer for zero."""
    if kind(node) != "Conv" or any(v and constant_tensor(v) is None for v in node.inputs[1:]):
        return False
    is_pointwise = all(size == 1 for size in _weights(node).shape[2:])
    is_same = attribute(node, "auto_pad", "").startswith("SAME") and not is_pointwise
    return not (is_same or any(attribute(node, "pads", ())))


def _weights(node: ir.Node) -> Array:
    weights = constant(node.inputs[1])
    assert weights is not None
    return weights


def _medians(harness: Harness, model: ir.Model, layers: Sequence[ir.Node]) -> dict[str, Array]:
    """A median turns a plain background to zeros, whose errors would all be in step."""
    subject, names = harness.on_cpu(model), {node.name for node in layers}
    copy = harness.copy_of(subject)
    copy.graph.outputs.clear()
    taps = {
        name_of(node): name_of(expose(copy, first(node), f"{node.name} (input)"))
        for node in list(copy.graph)
        if node.name in names
    }
    remove_unused(copy)
    seen: dict[str, list[Array]] = {name: [] for name in taps}
    with harness.open(subject, copy) as player:
        for sample in harness.samples[:_MOST_SAMPLES]:
            outputs = next(player.play(sample.steps()))
            for name, tap in taps.items():
                rows = np.moveaxis(outputs[tap], 1, 0).reshape(outputs[tap].shape[1], -1)
                seen[name].append(rows[:, :: 1 + rows.shape[1] // _MOST_POSITIONS].copy())
    found = {name: np.concatenate(parts, 1) for name, parts in seen.items()}
    return {k: np.median(v, 1) for k, v in found.items() if v.size and np.isfinite(v).all()}


def _centre(model: ir.Model, node: ir.Node, centre: Array) -> None:
    weights, groups = _weights(node), attribute(node, "group", 1)
    gains = weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size).sum(-1, np.float64)
    offset = np.einsum("goi,gi->go", gains, centre.reshape(groups, -1)).ravel()
    if (bias := constant(operand(node, 2))) is not None:
        offset += bias
    shape = [-1, *[1] * (weights.ndim - 2)]
    node.replace_input_with(0, Builder(model, before=node).Sub(first(node), centre.reshape(shape)))
    node.resize_inputs(2)
    after = Builder(model, after=node)
    interpose(node.outputs[0], lambda y: after.Add(y, offset.astype(np.float32).reshape(shape)))
