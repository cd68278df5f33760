"""A model's inputs, each with the meaning of its values and of its dynamic axes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from numbers import Integral

import onnx_ir as ir

from onnxfit.errors import UsageError, VerificationError
from onnxfit.graph.constants import attribute
from onnxfit.graph.names import name_of
from onnxfit.graph.shapes import dims, rank
from onnxfit.options import Options, Shapes, by_name
from onnxfit.samples.generated.roles import Kind, Role, channel_axis, read_role
from onnxfit.samples.generated.scales import implied_scale
from onnxfit.samples.generated.uses import Use, find_uses
from onnxfit.samples.hints import Hint
from onnxfit.samples.io_change import IoChange


class Extent(Enum):
    """What an axis measures. Dynamic axes that measure the same get the same size."""

    BATCH = auto()
    LENGTH = auto()
    AUDIO = auto()
    HEIGHT = auto()
    WIDTH = auto()
    PAST = auto()
    """The tokens already in a key-value cache."""
    TOTAL = auto()
    """The past and the new tokens together."""


@dataclass(frozen=True)
class Axis:
    declared: int | None
    """The size that the model fixes."""
    name: str | None = None
    size: int | None = None
    """The size that generated inputs must have: also from a weight or ``--sample-shape``."""
    extent: Extent = Extent.LENGTH


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: ir.DataType
    axes: tuple[Axis, ...]
    role: Role
    uses: Sequence[Use]
    ranked: bool
    """Whether the number of axes is declared, not guessed."""
    is_sequence: bool
    is_optional: bool
    is_state: bool
    has_default: bool
    change: IoChange = field(default_factory=IoChange)

    def __str__(self) -> str:
        sizes = (a.name or "?" if a.declared is None else str(a.declared) for a in self.axes)
        tensor = self.dtype.numpy().name if self.dtype != ir.DataType.STRING else "string"
        tensor += f"[{','.join(sizes)}]" if self.ranked else " of any shape"
        return f"{self.name}: {'a sequence of ' if self.is_sequence else ''}{tensor}"

    @property
    def is_memory(self) -> bool:
        """Whether this is the state of a recurrent layer, fed back or not."""
        if self.is_state or any(use.slot.startswith("initial_") for use in self.uses):
            return True
        # Layers by batch by features: the way to the layer may be too winding to follow.
        return (
            len(self.axes) == 3
            and self.axes[0].declared in range(2, 9)
            and (self.axes[1].declared, self.axes[1].name) == (None, None)
        )

    def dynamic(self, *extents: Extent) -> list[int]:
        """Return the axes that measure one of these and whose size is free."""
        return [at for at, a in enumerate(self.axes) if a.size is None and a.extent in extents]


_RECURRENT = ("LSTM", "GRU", "RNN")
_BROADCASTING = frozenset(["Add", "Sub", "Mul", "Div", "Min", "Max", "PRelu"])


def read_inputs(model: ir.Model, options: Options, state: Mapping[str, str]) -> list[InputSpec]:
    """Describe every input, those with an initializer as their default too."""
    pins = _resolve_sample_shapes(model, options.sample_shape)
    fed_back = set(state.values())
    specs = [_read_input(model, value, pins, fed_back) for value in model.graph.inputs]
    return _mark_decoder(_share_by_name(_soften_embeddings(specs)))


def _axis_names(value: ir.Value) -> list[str | None]:
    return [None if isinstance(size, int) else size.value for size in value.shape or ()]


def _resolve_sample_shapes(model: ir.Model, shapes: Shapes) -> dict[str, list[int]]:
    """Return sizes by the name of an input or of a dimension."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    named = dict.fromkeys(name for value in inputs.values() for name in _axis_names(value) if name)
    pins = {}
    for name, given in by_name("--sample-shape", shapes, {**inputs, **named}).items():
        sizes = list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(size, Integral) and size >= 0 for size in sizes):
            raise UsageError(f"--sample-shape {name} takes whole numbers from 0, not {given}")
        if name in named and len(sizes) != 1:
            raise UsageError(f"--sample-shape {name} is a dimension, and takes one number")
        if name not in named and (declared := dims(inputs[name])) and not fits(declared, sizes):
            raise UsageError(
                f"--sample-shape gives {name} the shape {sizes}, and it is {inputs[name].shape}"
            )
        pins[name] = list(map(int, sizes))
    return pins


def fits(declared: Sequence[int | None], sizes: Sequence[int]) -> bool:
    """Say whether a shape is one of those that a declaration allows."""
    pairs = zip(declared, sizes, strict=False)
    return len(declared) == len(sizes) and all(want in (None, got) for want, got in pairs)


def _pinned_sizes(value: ir.Value, pins: Mapping[str, list[int]]) -> list[int | None] | None:
    names, declared = _axis_names(value), dims(value)
    if name_of(value) in pins and name_of(value) not in names:
        return list(pins[name_of(value)])
    if declared is None:
        return None
    return [pins.get(name or "", [size])[0] for name, size in zip(names, declared, strict=True)]


def _read_input(
    model: ir.Model, value: ir.Value, pins: Mapping[str, list[int]], state: Collection[str]
) -> InputSpec:
    name, kind = name_of(value), value.type
    if kind is None or value.dtype is None:
        raise VerificationError(
            f"the input {name!r} is no tensor, sequence or optional, so the model cannot be run "
            "here; pass --no-verify"
        )
    declared, sizes = dims(value), _pinned_sizes(value, pins)
    if sizes is None:
        sizes = [None] * _guess_rank(find_uses(model, value, 0))
    uses = [] if value.const_value is not None else find_uses(model, value, len(sizes))
    for use in uses:
        for axis, size in _required_sizes(use):
            if (origin := use.trail.origin(axis)) is not None and sizes[origin] is None:
                sizes[origin] = size
    role = read_role(name, value.dtype, sizes, uses)
    is_plain = role.kind is Kind.SIGNAL or (role.kind is Kind.BOUNDED and role.low == 1)
    if (
        (is_plain or (role.kind is Kind.IMAGE and role.high == 1))
        and uses
        and (scale := implied_scale(value))
        and scale.is_far
    ):
        role = Role(Kind.SIGNAL, scale=scale) if is_plain else Role(Kind.IMAGE, 0, 255)
    names = _axis_names(value) + [None] * len(sizes)
    axes = [
        Axis(declared[at] if declared else None, names[at], size) for at, size in enumerate(sizes)
    ]
    if isinstance(kind, ir.OptionalType):
        kind = kind.elem_type
    spec = InputSpec(
        name,
        value.dtype,
        tuple(axes),
        role,
        uses,
        ranked=declared is not None,
        is_sequence=isinstance(kind, ir.SequenceType),
        is_optional=isinstance(value.type, ir.OptionalType),
        is_state=name in state,
        has_default=value.const_value is not None,
    )
    axes = [replace(axis, extent=_extent(spec, at)) for at, axis in enumerate(axes)]
    return replace(spec, axes=tuple(axes))


def _guess_rank(uses: Sequence[Use]) -> int:
    for use in uses:
        if use.op_type in ("Conv", "ConvTranspose"):
            return rank(use.other) or 4
        if use.op_type in _RECURRENT:
            return 3
        if use.op_type in ("If", "Range") or use.slot in ("M", "cond"):
            return 0
    return 2


def _required_sizes(use: Use) -> Iterator[tuple[int, int | None]]:
    """Yield the sizes that a node demands of an operand, by axis counted from the end."""
    other = dims(use.other) or []
    match use.op_type, use.index:
        case "Conv", 0 if len(other) > 2 and other[1]:
            yield 1 - len(other), other[1] * attribute(use.node, "group", 1)
        case "ConvTranspose", 0 if other:
            yield 1 - len(other), other[0]
        case "MatMul", 0 if other:
            yield -1, other[-2:][0]
        case "MatMul", 1 if other:
            yield -2, other[-1]
        case "Gemm", 0 if len(other) == 2:
            yield -1 - attribute(use.node, "transA", 0), other[attribute(use.node, "transB", 0)]
        case (("LSTM" | "GRU" | "RNN" | "LayerNormalization"), 0) if other:
            yield -1, other[-1]
        case (("BatchNormalization" | "InstanceNormalization"), 0) if other:
            yield use.from_end(1), other[0]
        case op_type, _ if op_type in _BROADCASTING:
            yield from ((at - len(other), size) for at, size in enumerate(other) if size != 1)


def _extent(spec: InputSpec, at: int) -> Extent:
    axis, kind = spec.axes[at], spec.role.kind
    name = axis.name
    if Hint.BATCH_AXIS.fits(name):
        return Extent.BATCH
    if axis.declared is None and _is_cache_axis(spec, at):
        return Extent.PAST
    for use in spec.uses:
        if use.op_type in _RECURRENT and use.slot == "X" and at in use.trail.axes[-3:-1]:
            is_batch = at == use.trail.origin(-2 - attribute(use.node, "layout", 0))
            return Extent.BATCH if is_batch else Extent.LENGTH
    if kind is Kind.IMAGE:
        colours = channel_axis([each.size for each in spec.axes])
        plane = [other for other in range(len(spec.axes)) if other != colours][-2:]
        if at in plane:
            return Extent.WIDTH if at == plane[1] else Extent.HEIGHT
    if kind is Kind.WAVEFORM and (at or len(spec.axes) == 1):
        return Extent.AUDIO
    if at == 0:
        is_row = len(spec.axes) == 1 and kind not in (Kind.LENGTHS, Kind.LAST_POSITIONS)
        is_row &= kind in (Kind.SIGNAL, Kind.POSITIONS, Kind.MASK) or spec.role.high > 1000
        return Extent.LENGTH if is_row or Hint.LENGTH_AXIS.fits(name) else Extent.BATCH
    free = [other for other, each in enumerate(spec.axes) if other and each.size is None]
    if len(spec.axes) == 4 and len(free) == 2 and at in free and kind is Kind.SIGNAL:
        return Extent.WIDTH if at == free[1] else Extent.HEIGHT
    return Extent.BATCH if at == 1 and spec.axes[0].declared and spec.is_memory else Extent.LENGTH


def _is_cache_axis(spec: InputSpec, at: int) -> bool:
    """Say whether the model appends to this axis and hands the result back."""
    if len(spec.axes) < 3 or spec.role.kind is Kind.MASK:
        return False
    for use in spec.uses:
        if use.slot in ("past", "past_key", "past_value"):
            return use.trail.origin(-2) == at
        if (
            use.op_type == "Concat"
            and use.trail.origin(use.from_end(attribute(use.node, "axis"))) == at
        ):
            return (
                spec.is_state or use.node.outputs[0].is_graph_output() or Hint.PAST.fits(spec.name)
            )
    name = spec.axes[at].name or ""
    return Hint.PAST.fits(name) and not Hint.ENCODER.fits(name)


def _soften_embeddings(specs: list[InputSpec]) -> list[InputSpec]:
    """Floats beside tokens are embeddings, such as an encoder's or a speaker's, and so small."""
    if not any(spec.role.kind is Kind.TOKENS and spec.role.high > 64 for spec in specs):
        return specs
    soft = Role(Kind.SIGNAL, high=0.2)
    return [
        replace(spec, role=soft) if spec.role == Role(Kind.SIGNAL) and not spec.role.scale else spec
        for spec in specs
    ]


def _share_by_name(specs: list[InputSpec]) -> list[InputSpec]:
    """Make dimensions of one name agree."""
    sizes = {a.name: a.size for spec in specs for a in spec.axes if a.name and a.size is not None}
    extents: dict[str, Extent] = {}
    for spec in sorted(specs, key=lambda spec: -len(spec.axes)):
        for axis in spec.axes:
            if axis.name and axis.extent is not Extent.PAST:
                extents.setdefault(axis.name, axis.extent)

    def shared(spec: InputSpec, axis: Axis) -> Axis:
        # Exporters often give a cache's length the same name as that of the new tokens.
        if not axis.name or (
            axis.extent is Extent.PAST and (spec.is_state or Hint.PAST.fits(spec.name))
        ):
            return axis
        size = sizes.get(axis.name) if axis.size is None else axis.size
        return replace(axis, size=size, extent=extents.get(axis.name, axis.extent))

    return [replace(p, axes=tuple(shared(p, axis) for axis in p.axes)) for p in specs]


def _mark_decoder(specs: list[InputSpec]) -> list[InputSpec]:
    """Find the masks that cover a cache, and the flag that says whether to read it."""
    caches = [spec for spec in specs if any(axis.extent is Extent.PAST for axis in spec.axes)]
    if not caches:
        return specs
    readers = {use.node.graph for spec in caches for use in spec.uses}
    # A mask belongs to the encoder if it is as long as something that the encoder made.
    encoded = {
        axis.name
        for spec in specs
        if spec.role.kind is Kind.SIGNAL and not Hint.EMBEDDINGS.fits(spec.name)
        for axis in spec.axes
        if axis.name and axis.extent is Extent.LENGTH
    }

    def marked(spec: InputSpec) -> InputSpec:
        for node in (use.node for use in spec.uses if use.op_type == "If"):
            branches = (attribute(node, name) for name in ("then_branch", "else_branch"))
            if [branch in readers for branch in branches] == [True, False]:
                return replace(spec, role=Role(Kind.CACHE_SWITCH, values=(0, 1)))
        if spec.role.kind is not Kind.MASK or not spec.axes:
            return spec
        if Hint.ENCODER.fits(spec.name) or spec.axes[-1].name in encoded:
            return spec
        return replace(spec, axes=(*spec.axes[:-1], replace(spec.axes[-1], extent=Extent.TOTAL)))

    return list(map(marked, specs))
