"""Why a node is float32. A rule's name is stable, and its sentence may change."""

from enum import StrEnum
from typing import NamedTuple

import onnx_ir as ir


class Rule(StrEnum):
    NO_KERNEL = "no-kernel"
    KEEP_FP32 = "keep-fp32"
    RANGE = "range"
    LARGE_BOUND = "large-bound"
    LONG_SUM = "long-sum"
    UNDIVIDED_SUM = "undivided-sum"
    NORM_STATISTICS = "norm-statistics"
    GUARD = "guard"
    MASK = "mask"
    UNSCALED_INPUT = "unscaled-input"
    POSITION = "position"
    SATURATED_SCORES = "saturated-scores"
    EXACT_VALUE = "exact-value"
    DECIDES_SIZE = "decides-size"
    FREQUENCY = "frequency"
    SPECTRUM = "spectrum"
    QUANTIZED_GROUP = "quantized-group"
    FUSION = "fusion"
    RESCALED = "rescaled"
    ACCURACY = "accuracy"
    CAST_COST = "cast-cost"


class Reason(NamedTuple):
    rule: Rule
    sentence: str


Reasons = dict[ir.Node, Reason]
