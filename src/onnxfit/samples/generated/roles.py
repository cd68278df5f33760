"""What an input's values mean, read from its uses. Its name is only the last hint."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, scalar
from onnxfit.graph.kinds import COMPARISONS
from onnxfit.graph.masks import PENALTY
from onnxfit.graph.shapes import dims
from onnxfit.samples.generated.scales import Scale
from onnxfit.samples.generated.settings import setting_for, size_along
from onnxfit.samples.generated.uses import Use
from onnxfit.samples.hints import Hint

Sizes = Sequence[int | None]


class Kind(Enum):
    SIGNAL = auto()
    """Normal values, with ``high`` as their deviation."""
    BOUNDED = auto()
    """Uniform values from ``low`` to ``high``."""
    IMAGE = auto()
    WAVEFORM = auto()
    TOKENS = auto()
    """Indices from ``low`` to ``high``."""
    SEGMENTS = auto()
    POSITIONS = auto()
    MASK = auto()
    """``high`` where there is content and ``low`` where there is padding."""
    LENGTHS = auto()
    """How much of each row is content, of ``high`` in all if that is finite."""
    LAST_POSITIONS = auto()
    """For fused attention: the index of each row's newest token."""
    TOTAL_LENGTH = auto()
    FLAG = auto()
    """One of ``values``, which between them take every branch."""
    CACHE_SWITCH = auto()
    """The flag of a merged decoder: whether there is a past."""
    SETTING = auto()
    """Exactly ``values``."""
    TEXT = auto()


@dataclass(frozen=True)
class Role:
    kind: Kind
    low: float = 0.0
    high: float = 1.0
    values: tuple[float, ...] = ()
    may_be_centred: bool = False
    """Whether the graph leaves it open that pixels run from ``-high``, and not from zero."""
    scale: Scale | None = field(default=None, compare=False)
    """Where a signal's features lie, if the graph's constants say so."""


_KNOB = Role(Kind.BOUNDED, 0.6, 1.0)
_MOST_SETTINGS = 16
_FLOAT32_INTEGERS, _FLOAT64_INTEGERS = 2**24, 2**53
_ADDITIVE_PADDING = -10000.0
_SAMPLE_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
_TABLE_OF_SLOT = {  # The operand that holds the table.
    "Gather.indices": 0,
    "GatherBlockQuantized.indices": 0,
    "GatherElements.indices": 0,
    "Scatter.indices": 0,
    "ScatterElements.indices": 0,
    "EmbedLayerNormalization.input_ids": 2,
    "EmbedLayerNormalization.position_ids": 3,
    "EmbedLayerNormalization.segment_ids": 4,
}
_DOMAINS = {
    **dict.fromkeys(["Log.input", "Sqrt.X", "Reciprocal.X", "Div.B", "Mod.B"], (0.5, 2.0)),
    **dict.fromkeys(["Pow.X", "ReduceLogSum.data", "var", "input_var"], (0.5, 2.0)),
    **dict.fromkeys(["Acos.input", "Asin.input", "Atanh.input", "GridSample.grid"], (-0.9, 0.9)),
    **dict.fromkeys(["Bernoulli.input", "NonMaxSuppression.scores"], (0.05, 0.95)),
    **dict.fromkeys(["x_scale", "y_scale", "w_scale", "a_scale", "b_scale"], (0.01, 0.05)),
    "Acosh.input": (1.5, 4.0),
}
_SLIDING = re.compile("Conv|Pool|Resize|Upsample|GridSample|SpaceToDepth|RoiAlign")


def read_role(name: str, dtype: ir.DataType, sizes: Sizes, uses: Sequence[Use]) -> Role:
    """Return what an input of this type and shape is for."""
    if dtype == ir.DataType.STRING:
        return Role(Kind.TEXT)
    count = math.prod(size or _MOST_SETTINGS + 1 for size in sizes)
    if role := _flag(dtype, uses) or _setting(uses, count):
        return role
    uses = [use for use in uses if use.trail.threshold is None]
    if dtype == ir.DataType.BOOL:
        padded = len(sizes) > 1 or Hint.MASK.fits(name)
        return _mask(name, uses) if padded else Role(Kind.BOUNDED)
    if dtype.is_integer():
        return _integer_role(name, dtype, sizes, uses)
    if dtype == ir.DataType.DOUBLE and (role := _timestamp(uses)):
        return role
    return _float_role(name, sizes, uses, count)


def _timestamp(uses: Sequence[Use]) -> Role | None:
    """Times and coordinates are float64 because they lie near an origin too large for float32."""
    for use in uses:
        origin = scalar(use.other) if use.op_type in ("Sub", "Min", "Max") else None
        if origin is not None and _FLOAT32_INTEGERS < abs(origin) < _FLOAT64_INTEGERS:
            return Role(Kind.BOUNDED, *use.trail.undo(origin - 10, origin + 10))
    return None


def _flag(dtype: ir.DataType, uses: Sequence[Use]) -> Role | None:
    tests = [use.trail.threshold for use in uses if use.op_type == "If"]
    if not tests:
        return None
    limits = list(dict.fromkeys(test for test in tests if test is not None and math.isfinite(test)))
    if dtype == ir.DataType.BOOL or not limits:
        return Role(Kind.FLAG, values=(0, 1))
    if limits[0] in _SAMPLE_RATES:
        others = [8000.0 if limits[0] == 16000 else 16000.0]
    elif any(use.op_type in COMPARISONS - {"Equal"} for use in uses):
        limits, others = [], [max(limits) + 1, *limits[1:], min(limits) - 1]
    else:
        others = [max(limits) + 1]
    return Role(Kind.FLAG, values=tuple(dict.fromkeys([*limits, *others])))


def _setting(uses: Sequence[Use], count: int) -> Role | None:
    if count > _MOST_SETTINGS:
        return None
    values = next(filter(None, (setting_for(use, count) for use in uses)), None)
    return Role(Kind.SETTING, values=values) if values else None


def _mask(name: str, uses: Sequence[Use]) -> Role:
    """Most masks mark the content, but some, as PyTorch's ``key_padding_mask``, the padding."""
    penalised = next((value for value in map(_penalised_value, uses) if value is not None), None)
    marks_padding = Hint.MASK_OF_PADDING.fits(name) if penalised is None else penalised == 1
    return Role(Kind.MASK, 1, 0) if marks_padding else Role(Kind.MASK)


def _penalised_value(use: Use) -> int | None:
    """Return which of 0 and 1 alone leads to a huge penalty, as 0 in ``(1 - mask) * -10000``."""
    results = [use.trail.offset, use.trail.gain + use.trail.offset]
    if use.op_type == "Where" and use.index == 0 and use.trail.threshold is None:
        results = [scalar(use.node.inputs[1 if result else 2]) or 0 for result in results]
    if min(results) <= PENALTY and max(results) == 0:
        return results.index(min(results))
    return None


def _is_penalised(use: Use) -> bool:
    return _penalised_value(use) is not None


def _integer_role(name: str, dtype: ir.DataType, sizes: Sizes, uses: Sequence[Use]) -> Role:
    if role := _indices(name, uses) or _lengths(name, sizes, uses):
        return role
    if Hint.MASK.fits(name) or any(map(_is_penalised, uses)):
        return _mask(name, uses)
    if dtype.bitwidth <= 16 and (role := _stored_signal(name, dtype, sizes, uses)):
        return role
    if Hint.POSITIONS.fits(name):
        return Role(Kind.POSITIONS, 0, math.inf)
    if Hint.SAMPLE_RATE.fits(name):
        return Role(Kind.SETTING, values=(16000,))
    if len(sizes) > 1 and any(_tests_for_zero(use) for use in uses):
        return Role(Kind.MASK)
    if len(sizes) <= 2 and Hint.SIZE.fits(name):
        return Role(Kind.SETTING, values=(64,))
    return Role(Kind.BOUNDED, 1, 7)  # Safe as a divisor, an exponent or a shift.


def _tests_for_zero(use: Use) -> bool:
    if use.op_type == "Cast":
        return use.node.outputs[0].dtype == ir.DataType.BOOL
    return use.op_type == "Equal" and scalar(use.other) in (0, 1)


def _indices(name: str, uses: Sequence[Use]) -> Role | None:
    spans = [use.trail.undo(0, rows - 1) for use in uses if (rows := _table_rows(use))]
    if not spans:
        return None
    high = math.floor(min(span[1] for span in spans))
    low = min(max(0, *(math.ceil(span[0]) for span in spans)), high)
    if Hint.POSITIONS.fits(name) or any(use.slot == "position_ids" for use in uses):
        return Role(Kind.POSITIONS, low, high)
    return Role(Kind.SEGMENTS if Hint.SEGMENTS.fits(name) else Kind.TOKENS, low, high)


def _table_rows(use: Use) -> int | None:
    """Return how many indices an operand may take, or None if it holds no indices."""
    node, key = use.node, f"{use.op_type}.{use.slot}"
    if key in _TABLE_OF_SLOT:
        return size_along(node, node.inputs[_TABLE_OF_SLOT[key]], 0) or 1
    sizes = [size or 1 for size in dims(node.inputs[0]) or [1]]
    match key:
        case "GatherND.indices" | "ScatterND.indices":
            depth = (dims(node.inputs[1]) or [None])[-1] or len(sizes)
            return min(sizes[: depth + node.attributes.get_int("batch_dims", 0)])
        case "NegativeLogLikelihoodLoss.target" | "SoftmaxCrossEntropyLoss.labels":
            return sizes[:2][-1]
        case "OneHot.indices":
            return int(scalar(node.inputs[1]) or 2)
        case "RotaryEmbedding.position_ids":
            return (dims(node.inputs[2]) or [1])[0] or 1
    return None


def _lengths(name: str, sizes: Sizes, uses: Sequence[Use]) -> Role | None:
    for use in uses:
        if use.slot == "seqlens_k":
            return Role(Kind.LAST_POSITIONS)
        if use.slot == "total_sequence_length":
            return Role(Kind.TOTAL_LENGTH)
        if use.slot == "sequence_lens":
            axis = use.node.attributes.get_int(
                "time_axis", use.node.attributes.get_int("layout", 0)
            )
            steps = (dims(use.node.inputs[0]) or [])[axis : axis + 1]
            return Role(Kind.LENGTHS, high=(steps and steps[0]) or math.inf)
    if any(size != 1 for size in sizes[1:]):
        return None
    for use in uses:
        if use.op_type in COMPARISONS - {"Equal"} and use.final:  # With a row of positions.
            positions = constant_tensor(use.other)
            return Role(Kind.LENGTHS, high=math.inf if positions is None else positions.size)
    return Role(Kind.LENGTHS, high=math.inf) if Hint.LENGTHS.fits(name) else None


def _stored_signal(name: str, dtype: ir.DataType, sizes: Sizes, uses: Sequence[Use]) -> Role | None:
    """Return the role of pixels, PCM audio or quantised values, which fill their type."""
    low, high = float(dtype.min), float(dtype.max)
    is_quantized = any(use.op_type.startswith(("Dequantize", "QLinear")) for use in uses)
    if is_quantized or _is_image(sizes, uses):
        return _filling(low, high, sizes, uses)
    if dtype == ir.DataType.INT16 and _is_waveform(name, sizes, uses):
        return Role(Kind.WAVEFORM, low, high)
    return None


def _filling(low: float, high: float, sizes: Sizes, uses: Sequence[Use]) -> Role:
    """An image takes all of a quantised range; other data seldom reaches its ends."""
    if _is_image(sizes, uses):
        return Role(Kind.IMAGE, low, high)
    quarter = (high - low) / 4
    return Role(Kind.BOUNDED, low + quarter, high - quarter)


def _quantized_floats(sizes: Sizes, uses: Sequence[Use]) -> Role | None:
    """Return the role of floats that are quantised at once, which shows their range."""
    for use in uses:
        stored = use.node.outputs[0].dtype
        if use.op_type == "QuantizeLinear" and use.quantization and stored and stored.is_integer():
            scale, zero_point = use.quantization
            ends = ((end - zero_point) * scale for end in (stored.min, stored.max))
            return _filling(*use.trail.undo(*ends), sizes, uses)
    return None


def _float_role(name: str, sizes: Sizes, uses: Sequence[Use], count: int) -> Role:
    if role := _indices(name, uses):
        return role
    if any(map(_is_penalised, uses)):
        return _mask(name, uses)
    if not Hint.MASK.fits(name) and (role := _quantized_floats(sizes, uses)):
        return role
    ends = [use for use in uses if use.final]
    image = _is_image(sizes, uses)
    if Hint.MASK.fits(name) and not any(_SLIDING.search(use.op_type) for use in uses):
        if ends and all(_is_added(use) for use in ends):
            return Role(Kind.MASK, _ADDITIVE_PADDING, 0)
        return Role(Kind.MASK)
    domain = None if image else _domain(uses)
    is_knob = len(sizes) <= 1 and count <= 4  # A speed, a temperature or a noise level.
    if is_knob and (domain is None or domain.low <= _KNOB.low < _KNOB.high <= domain.high):
        return _KNOB
    if domain:
        return domain
    # A graph that shrinks an input or shifts it far expects it at full scale.
    gain = max((abs(use.trail.gain) for use in ends), default=1.0)
    if image:
        shifted = any(use.trail.offset / use.trail.gain < -10 for use in ends)
        if gain < 0.05 or shifted:
            return Role(Kind.IMAGE, 0, 255)
        is_raw = all(use.op_type == "Conv" and use.trail.gain == 1 for use in ends)
        return Role(Kind.IMAGE, may_be_centred=is_raw)
    scale = 1 / gain if 1e-5 < gain < 0.01 else 1.0
    if _is_waveform(name, sizes, uses):
        return Role(Kind.WAVEFORM, -scale, scale)
    return Role(Kind.SIGNAL, high=1.0 if scale == 1 else scale / 4)


def _is_added(use: Use) -> bool:
    return use.trail.gain == 1 and (use.op_type == "Add" or use.slot.startswith("att"))


def _domain(uses: Sequence[Use]) -> Role | None:
    for use in uses:
        span = _DOMAINS.get(f"{use.op_type}.{use.slot}", _DOMAINS.get(use.slot))
        if span and not (use.op_type == "Pow" and scalar(use.other) in (2, 3)):
            return Role(Kind.BOUNDED, *use.trail.undo(*span))
    return None


def channel_axis(sizes: Sizes) -> int | None:
    """Return where the colours are, if a shape could be that of an image or a batch of them."""
    if len(sizes) in (3, 4):
        first = len(sizes) - 3
        for axis in sorted((first, first + 2), key=lambda axis: sizes[axis] != 3):
            plane = [size for at, size in enumerate(sizes) if at >= first and at != axis]
            if sizes[axis] in (1, 3, 4) and all(size is None or size > 4 for size in plane):
                return axis
    return None


def _is_image(sizes: Sizes, uses: Sequence[Use]) -> bool:
    if (axis := channel_axis(sizes)) is None:
        return False
    if len(sizes) == 3:
        return sizes[axis] == 3 and all(size in (None, 3) or size >= 16 for size in sizes if size)
    # A key-value cache with few heads has such a shape too, with one dynamic axis.
    is_cache_like = axis == 1 and sizes[1:].count(None) == 1
    return not is_cache_like or any(_SLIDING.search(use.op_type) for use in uses)


def _is_waveform(name: str, sizes: Sizes, uses: Sequence[Use]) -> bool:
    long_axes = [size for size in sizes[len(sizes) > 1 :] if size is None or size > 2]
    if len(long_axes) != 1 or (long_axes[0] or math.inf) < 128:
        return False
    for use in uses:
        if use.op_type in ("STFT", "DFT"):
            return True
        if use.op_type == "Conv" and (dims(use.other) or [])[1:2] == [1]:
            return True
    return Hint.AUDIO.fits(name)
