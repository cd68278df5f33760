"""A model's inputs and outputs, as ``--shape``, ``--io`` and ``--layout`` ask for them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph.builder import Builder
from onnxfit.graph.edit import following, interpose
from onnxfit.graph.floats import FLOAT, FLOATS, NARROW, narrow_compute_type, tensor_type
from onnxfit.graph.kinds import MULTIPLIERS, PRODUCTS, QUANTIZERS, REARRANGERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import all_values, fed_inputs
from onnxfit.graph.shapes import dims, infer_shapes
from onnxfit.graph.tensors import Array
from onnxfit.options import IoType, Layout, Options, Shapes, matching
from onnxfit.passes.rewrite import made_by
from onnxfit.samples.inputs import fits
from onnxfit.samples.io_change import TO_NCHW, TO_NHWC, IoChange
from onnxfit.samples.state import cache_pairs, resolve_state

_MOST_IMAGE_CHANNELS = 4
_LARGEST_SETTING = 64
_WITH_PARAMETERS = {*MULTIPLIERS, *REARRANGERS, *QUANTIZERS, "PRelu", "Gather", "Pad", "Upsample"}


@dataclass(frozen=True)
class Interface:
    """How a result's inputs and outputs differ from the source's."""

    changes: Mapping[str, IoChange]
    """Of layout and quantisation, which the graph has taken."""
    types: Mapping[str, ir.DataType]
    """The type that each float is to have once the model is planned."""
    notes: Sequence[str]


def set_interface(
    model: ir.Model,
    options: Options,
    dtype: ir.DataType | None,
    quantization: Mapping[str, tuple[float, int]],
    state: Mapping[str, str],
) -> Interface:
    """Apply ``--shape``, ``--io`` and ``--layout``. ``dtype`` is what the model is planned for."""
    notes = []
    if (dtype in NARROW or model.ir_version < 4) and weights_out_of_inputs(model):
        notes.append("The weights were also listed as inputs, and are now constants.")
    changes = change_io(model, options, quantization, state)
    fix_shapes(model, options.shape, [name for name, each in changes.items() if each.transposed])
    narrow = dtype if dtype in NARROW else narrow_compute_type(model)
    return Interface(changes, io_types(model, options, narrow, state), notes)


def fix_shapes(model: ir.Model, shapes: Shapes, transposed: Collection[str] = ()) -> None:
    """Fix the sizes of inputs or named dimensions. ``transposed`` inputs also take NHWC sizes."""
    if not shapes:
        return
    inputs = {name_of(io_value): io_value for io_value in fed_inputs(model.graph)}
    named = {
        str(size): None
        for io_value in inputs.values()
        for size in io_value.shape or ()
        if _is_named(size)
    }
    sizes: dict[str, int] = {}
    for glob, wanted in shapes.items():
        for name in matching("--shape", glob, {**inputs, **named}):
            numbers = [wanted] if isinstance(wanted, int) else list(wanted)
            if not all(isinstance(n, int | np.integer) and 0 <= n < 2**62 for n in numbers):
                raise UsageError(f"--shape {name} takes whole numbers from 0, not {wanted}")
            if name in named and len(numbers) == 1:
                sizes[name] = int(numbers[0])
            elif name in inputs:
                if name in transposed and len(numbers) == 4 and not _allows(inputs[name], numbers):
                    numbers = [numbers[axis] for axis in TO_NCHW]
                _fix_input(inputs[name], [int(number) for number in numbers], sizes)
            else:
                raise UsageError(f"--shape {name} is a dimension, and takes one number")
    for value in all_values(model.graph):
        if value.shape is not None and any(_is_named(size) for size in value.shape):
            value.shape = ir.Shape([sizes.get(str(size), size) for size in value.shape])
    infer_shapes(model)


def take_fixed_sizes(source: ir.Model, result: ir.Model) -> None:
    """Fix those sizes of a source's inputs that are fixed in a result."""
    fixed = {name_of(value): dims(value) for value in fed_inputs(result.graph)}
    for value in fed_inputs(source.graph):
        sizes, shape = fixed.get(name_of(value)), value.shape
        if sizes and shape is not None and len(shape) == len(sizes):
            pairs = zip(shape, sizes, strict=True)
            value.shape = ir.Shape([a if isinstance(a, int) or b is None else b for a, b in pairs])
    infer_shapes(source)


def _allows(value: ir.Value, numbers: Sequence[int]) -> bool:
    return (declared := dims(value)) is None or fits(declared, numbers)


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return (
        isinstance(size, ir.SymbolicDim)
        and str(size.value or "?").isprintable()
        and size.value not in (None, "", "?")
    )


def _fix_input(value: ir.Value, numbers: list[int], sizes: dict[str, int]) -> None:
    if not _allows(value, numbers):
        raise UsageError(f"--shape gives {value.name} the shape {numbers}, and it is {value.shape}")
    for size, number in zip(value.shape or (), numbers, strict=False):
        if _is_named(size):
            sizes.setdefault(str(size), number)
    value.shape = ir.Shape(numbers)


def weights_out_of_inputs(model: ir.Model) -> bool:
    """Some exporters list every weight as an input. Make those constants, and say if there were.

    Before IR version 4 all had to be listed, and runtimes let nobody feed them.
    """
    graph = model.graph
    matrices = [value for value in graph.initializers.values() if len(value.shape or ()) > 1]
    is_habit = bool(matrices) and all(value.is_graph_input() for value in matrices)
    inputs = [
        value
        for value in graph.inputs
        if value.const_value is None
        or (model.ir_version >= 4 and not (is_habit and _is_weight(value)))
    ]
    if len(inputs) == len(graph.inputs):
        return False
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    return True


def _is_weight(value: ir.Value) -> bool:
    """Tell a layer's parameter from a setting that a caller may feed, such as a temperature."""
    size = math.prod(each or 1 for each in dims(value) or ())

    def is_parameter(node: ir.Node, index: int) -> bool:
        if node.op_type == "Add":
            return size > 1 and made_by(node.inputs[1 - index], *PRODUCTS) is not None
        if node.op_type in REARRANGERS and not index:
            return all(is_parameter(*use) for use in node.outputs[0].uses())
        return node.op_type in _WITH_PARAMETERS or node.op_type.endswith("Normalization")

    return size > _LARGEST_SETTING or all(is_parameter(*use) for use in value.uses())


def io_choices(model: ir.Model, options: Options, state: Mapping[str, str]) -> dict[str, IoType]:
    """Resolve ``--io`` to names. A glob that names one side of paired state names both.

    ``state`` is the importer's. An output that is fed back has to have its input's type.
    """
    pairs = {**cache_pairs(model), **state, **resolve_state(model, options.state)}
    partners = {**pairs, **{fed: output for output, fed in pairs.items()}}
    names = [name_of(value) for value in (*model.graph.inputs, *model.graph.outputs)]
    return {
        side: choice
        for glob, choice in options.io.items()
        for name in matching("--io", glob, names)
        for side in (name, partners.get(name, name))
    }


def change_io(
    model: ir.Model,
    options: Options,
    quantization: Mapping[str, tuple[float, int]],
    state: Mapping[str, str],
) -> dict[str, IoChange]:
    """Make quantised inputs and outputs floats, and images NCHW, where the options ask."""
    graph, changes = model.graph, {}
    wanted = io_choices(model, options, state)
    for value in [*fed_inputs(graph), *graph.outputs]:
        name, dtype = name_of(value), tensor_type(value)
        is_state = name in state or name in state.values()
        if dtype is None or is_state or (value.is_graph_input() and value.is_graph_output()):
            continue
        as_float = name in quantization and wanted.get(name, "source") != "source"
        change = IoChange(
            options.layout == "nchw" and _is_nhwc_image(value),
            (*quantization[name], dtype) if as_float else None,
        )
        if change != IoChange():
            changes[name] = change
    apply_io_changes(model, changes)
    return changes


def apply_io_changes(model: ir.Model, changes: Mapping[str, IoChange]) -> None:
    for value in [*fed_inputs(model.graph), *model.graph.outputs]:
        if change := changes.get(name_of(value)):
            (_change_input if value.is_graph_input() else _change_output)(model, value, change)


def io_options(result: ir.Model, source: ir.Model) -> Options:
    """Return the ``--io`` and ``--layout`` that a result was given, as far as they show."""
    ours = {name_of(value): value for value in (*result.graph.inputs, *result.graph.outputs)}
    io: dict[str, IoType] = {}
    layout: Layout = "source"
    for theirs in (*source.graph.inputs, *source.graph.outputs):
        if (value := ours.get(name_of(theirs))) is None:
            continue
        if value.dtype in FLOATS and theirs.dtype not in FLOATS:
            io[name_of(value)] = "float32"
        sizes, before = dims(value) or [], dims(theirs) or []
        if len(sizes) == len(before) == 4 and sizes[1] == before[3] != sizes[3]:
            layout = "nchw"
    return Options(io=io, layout=layout)


def io_types(
    model: ir.Model, options: Options, narrow: ir.DataType | None, state: Mapping[str, str]
) -> dict[str, ir.DataType]:
    """Return the float type that each float input and output is to have."""
    graph = model.graph
    wanted = io_choices(model, options, state)
    types = {}
    for value in (*graph.inputs, *graph.outputs):
        choice = wanted.get(name := name_of(value), "source")
        if choice == "narrow" and narrow is None:
            raise UsageError("--io narrow needs a 16-bit model; add --precision fp16 or bf16")
        if (dtype := tensor_type(value)) is None or dtype not in FLOATS:
            continue
        if choice == "float32" or (choice == "source" and options.precision == "fp32"):
            dtype = FLOAT
        types[name] = narrow if choice == "narrow" and narrow else dtype
    return types


def _is_nhwc_image(io_value: ir.Value) -> bool:
    """Say whether a 4-D input or output has its channels last, by the layers next to it."""
    sizes = dims(io_value)
    if sizes is None or len(sizes) != 4:
        return False
    is_input = io_value.is_graph_input()
    front, seen = [io_value], set[ir.Node]()
    while front:
        value = front.pop(0)
        for node in value.consumers() if is_input else filter(None, [value.producer()]):
            if node.op_type == "Transpose":
                return tuple(node.attributes.get_ints("perm", ())) == (
                    TO_NCHW if is_input else TO_NHWC
                )
            if node.op_type in ("Conv", "ConvTranspose") or node.op_type.endswith("Pool"):
                return False
            if node not in seen and node.op_type != "Reshape":
                seen.add(node)
                front += [
                    v
                    for v in (node.outputs if is_input else node.inputs)
                    if v and len(dims(v) or ()) == 4
                ]
    return (sizes[3] or 5) <= _MOST_IMAGE_CHANNELS < (sizes[1] or 5)


def _change_input(model: ir.Model, io_value: ir.Value, change: IoChange) -> None:
    b = following(model, io_value)
    if change.transposed and io_value.shape is not None:
        io_value.shape = ir.Shape([io_value.shape[axis] for axis in TO_NCHW])
    if change.quantization:
        io_value.type = ir.TensorType(FLOAT)

    def extend(value: ir.Value) -> ir.Value:
        if change.transposed:
            value = b.Transpose(value, perm=TO_NHWC)
        return b.QuantizeLinear(value, *_parameters(change)) if change.quantization else value

    interpose(io_value, extend)


def _change_output(model: ir.Model, value: ir.Value, change: IoChange) -> None:
    b = Builder(model, prefix=name_of(value))
    result = b.DequantizeLinear(value, *_parameters(change)) if change.quantization else value
    if change.transposed:
        result = b.Transpose(result, perm=TO_NCHW)
    value.name, result.name = result.name, value.name
    outputs = model.graph.outputs
    outputs[list(outputs).index(value)] = result


def _parameters(change: IoChange) -> tuple[Array, Array]:
    assert change.quantization is not None
    scale, zero_point, dtype = change.quantization
    return np.array(scale, np.float32), np.array(zero_point, dtype.numpy())
