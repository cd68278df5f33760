"""Operators grouped by what they do to numbers."""

import onnx_ir as ir

CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})

PRODUCTS = CONVOLUTIONS | {"MatMul", "Gemm"}
"""Linear in each of their first two inputs."""

MULTIPLIERS = PRODUCTS | {
    *("LSTM", "GRU", "RNN", "Einsum", "DeformConv", "Attention"),
    *("FusedMatMul", "FusedGemm", "FusedConv", "MatMulNBits"),
    *("MultiHeadAttention", "GroupQueryAttention"),
}
"""Where a model's multiplying is done, and where 16 bits pay."""

INTEGER_PRODUCTS = frozenset(
    {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "QGemm"}
    | {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM", "QAttention"}
)
"""They multiply in integers, whatever the types around them."""

VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
"""The same elements in the same order."""

REARRANGERS = VIEWS | {"Transpose", "DepthToSpace", "SpaceToDepth"}
"""The same elements in any order."""

MOVERS = REARRANGERS | {
    *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND"),
    *("Expand", "Tile", "Where", "Compress", "ReverseSequence"),
}
"""They copy elements and compute none."""

MEASURERS = frozenset({"Shape", "Size"})
"""They read no element."""

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)

ROUNDERS = frozenset({"Floor", "Ceil", "Round"})

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})

USUAL_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
"""What a recurrent operator applies unless its attributes say otherwise."""


def is_random(node: ir.Node) -> bool:
    """Say whether a node may draw random numbers, as Dropout does when given a training mode."""
    return node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.inputs) > 2)
