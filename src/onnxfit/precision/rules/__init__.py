"""Rules that need no sample: what a value is, or is used for, can call for all of its digits."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfit.precision.analysis.ranges import FloatLimits
from onnxfit.precision.analysis.survey import Survey
from onnxfit.precision.rules.exact import exact_cones
from onnxfit.precision.rules.guards import guard_cones, saturated_scores
from onnxfit.precision.rules.reasons import Reasons, Rule
from onnxfit.precision.rules.sums import own_reason
from onnxfit.precision.rules.unscaled import unscaled_stretches

_KEEP_THEIR_WEIGHTS = (
    *(Rule.EXACT_VALUE, Rule.DECIDES_SIZE, Rule.FREQUENCY),
    *(Rule.UNSCALED_INPUT, Rule.POSITION, Rule.GUARD),
)


def apply_rules(
    survey: Survey, limits: FloatLimits, narrow_sums: bool, narrow_inputs: Collection[str]
) -> tuple[Reasons, set[ir.Value]]:
    """Return the nodes that stay float32 whatever the data, and the weights that stay with them."""
    own = {node: reason for node in survey.nodes if (reason := own_reason(node, narrow_sums))}
    exact, guards = exact_cones(survey), guard_cones(survey, limits)
    unscaled = unscaled_stretches(survey, limits, narrow_inputs)
    # Where several rules hold, the last is the one that is named.
    layers = (unscaled, saturated_scores(survey), own, guards, exact)
    keeping = (n for each in layers for n, why in each.items() if why.rule in _KEEP_THEIR_WEIGHTS)
    weights = {value for node in keeping for value in node.inputs if value is not None}
    return {node: reason for each in layers for node, reason in each.items()}, weights
