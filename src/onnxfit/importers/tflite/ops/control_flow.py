"""Operators that call subgraphs. State that a subgraph changes is carried through the node."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfit.graph.constants import constant_tensor, scalar
from onnxfit.graph.edit import remove_node
from onnxfit.graph.names import name_of
from onnxfit.graph.shapes import dims, rank
from onnxfit.graph.shapes.sizes import elements, is_size
from onnxfit.importers.tflite.context import BOOL, FLOAT, INT64, Context, Value
from onnxfit.importers.tflite.recurrent.counted_loop import (
    CountedLoop,
    with_item_axes,
    with_unset_items,
)
from onnxfit.importers.tflite.registry import builtin, complex_builtin
from onnxfit.importers.tflite.schema.model import Tensor
from onnxfit.importers.tflite.variables import Variables

Sizes = list[int | None] | None


class _Round(NamedTuple):
    """A loop's body, and what one round of it gives."""

    body: Context
    goes_on: Value
    carried: dict[int, Value]
    items: list[Value]


@builtin("STABLEHLO_COMPOSITE", stored=True)
def composite(b: Context, *inputs: Any, decomposition_subgraph_index: int) -> list[Any]:
    _reset_variable_tensors(b)
    return b.call(decomposition_subgraph_index, inputs)


@builtin("IF", stored=True)
def branch(
    b: Context, condition: Value, *inputs: Any, then_subgraph_index: int, else_subgraph_index: int
) -> list[Any]:
    _reset_variable_tensors(b)
    if (known := scalar(condition)) is not None:
        return b.call(then_subgraph_index if known else else_subgraph_index, inputs)
    slots, before = _changed_slots(b, inputs), dict(b.state.current)
    bodies, endings = [b.nested("then"), b.nested("else")], []
    for body, index in zip(bodies, (then_subgraph_index, else_subgraph_index), strict=True):
        endings.append([*body.call(index, inputs), *(b.state.current[key] for key in slots)])
        b.state.current = dict(before)
    results = endings[0]
    differing = [i for i, (one, two) in enumerate(zip(*endings, strict=True)) if one != two]
    if differing:
        for i in (i for i in differing if _is_list(b.operator.outputs, i)):
            for body, ending, other in zip(bodies, endings, endings[::-1], strict=True):
                ending[i] = with_item_axes(body, ending[i], rank(other[i]))
        outputs = [[_carriable(b, ending[i]) for i in differing] for ending in endings]
        for position, value in zip(
            differing, _if(b, b.cast(condition, BOOL), bodies, outputs), strict=True
        ):
            results[position] = value
    else:
        for body in bodies:
            _discard(body)
    return _keep_state(b, slots, results)


def choose(b: Context, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Pick one of two values, which unlike Where's may have any shapes and any type."""
    return _if(b, condition, [b.nested("then"), b.nested("else")], [[if_true], [if_false]])[0]


@builtin("WHILE", stored=True)
def loop(b: Context, *inputs: Any, cond_subgraph_index: int, body_subgraph_index: int) -> list[Any]:
    slots = [*_changed_slots(b, inputs), *_reset_variable_tensors(b)]
    subgraphs = b.translator.source.subgraphs
    counted = CountedLoop(subgraphs[body_subgraph_index], subgraphs[cond_subgraph_index], inputs)
    rounds, lists = counted.rounds(b), counted.lists()
    goes_on = b.reshape(b.call(cond_subgraph_index, inputs)[0], []) if rounds is None else None
    values, before = [*inputs, *(b.state.current[key] for key in slots)], dict(b.state.current)

    def translate_body(carried: dict[int, Sizes]) -> _Round:
        body = b.nested("body")
        body.parameter(ir.TensorType(INT64), [])
        again, given = body.parameter(ir.TensorType(BOOL), []), list(values)
        for position, sizes in carried.items():
            given[position] = body.parameter(values[position].type, sizes)
        arguments, wanted = _keep_state(b, slots, given), [*counted.body.outputs, *lists.values()]
        made = b.translator.call(body.graph, body_subgraph_index, arguments, wanted)
        results = made[: len(inputs)]
        if goes_on:
            again = body.reshape(body.call(cond_subgraph_index, results)[0], [])
        results += [b.state.current[key] for key in slots]
        b.state.current = dict(before)
        for old, new in zip(values, results, strict=True):
            if not isinstance(old, Value) and old != new:
                raise b.unsupported("that changes which resource a tensor refers to")
        items = [
            item if counted.body.inputs[position].type == "VARIANT" else body.Squeeze(item, [0])
            for position, item in zip(lists, made[len(inputs) :], strict=True)
        ]
        return _Round(body, again, {position: results[position] for position in carried}, items)

    # What the body hands on unchanged is captured, not carried, so that constants stay constant.
    fixed = {
        position for position, given in enumerate(counted.body.inputs) if given in counted.fixed
    }
    starts = {
        position: value
        for position, value in enumerate(values)
        if isinstance(value, Value) and position not in fixed and position not in lists
    }
    if unshaped := [
        at for at in starts if _is_list(counted.body.inputs, at) and rank(starts[at]) == 1
    ]:
        trial = translate_body({at: dims(value) for at, value in starts.items()})
        for at in unshaped:
            starts[at] = values[at] = with_item_axes(b, starts[at], rank(trial.carried[at]))
        _discard(trial.body)
    carried, (body, again, results, items) = _settle_sizes(translate_body, starts)
    graph, most = _close(body, [again, *results.values(), *items]), rounds and b.reshape(rounds, [])
    node = b.node(
        "Loop", most, goes_on, *starts.values(), body=graph, outputs=len(starts) + len(items)
    )
    for (position, sizes), value in zip(carried.items(), node.outputs, strict=False):
        values[position] = _described(value, values[position].type, sizes)
    (count,) = elements(rounds) or [None]
    for position, item, value in zip(lists, items, node.outputs[len(carried) :], strict=True):
        value.type = item.type
        if item.shape is not None:
            value.shape = ir.Shape([count if is_size(count) else None, *b.dims(item)])
        values[position] = with_unset_items(b, value, values[position], rounds)
    return _keep_state(b, slots, values)


def _settle_sizes(
    translate_body: Callable[[dict[int, Sizes]], _Round], starts: dict[int, Value]
) -> tuple[dict[int, Sizes], _Round]:
    """Find the sizes that carried values keep, which files do not state.

    Assume that none changes, and translate again with weaker assumptions until they hold.
    """
    assumed = {position: dims(value) for position, value in starts.items()}
    while True:
        attempt = translate_body(assumed)
        kept = {at: _common(sizes, dims(attempt.carried[at])) for at, sizes in assumed.items()}
        if kept == assumed:
            return assumed, attempt
        _discard(attempt.body)
        assumed = kept


complex_builtin("STABLEHLO_COMPOSITE")(composite)
complex_builtin("IF")(branch)
complex_builtin("WHILE")(loop)


def _if(
    b: Context, condition: Value, bodies: Sequence[Context], outputs: Sequence[Sequence[Value]]
) -> list[Value]:
    one, two = (_close(body, values) for body, values in zip(bodies, outputs, strict=True))
    node = b.node("If", condition, then_branch=one, else_branch=two, outputs=len(outputs[0]))
    return [
        _described(value, first.type, _common(dims(first), dims(second)))
        for value, first, second in zip(node.outputs, *outputs, strict=True)
    ]


def _close(body: Context, results: Sequence[Value]) -> ir.Graph:
    """Finish a body, with its quantised weights as its own.

    ONNX Runtime fails to load a body that dequantises an outer graph's weights for a MatMul.
    """
    own: dict[Value, Value] = {}
    for node in body.graph:
        if node.op_type == "DequantizeLinear" and constant_tensor(node.inputs[0]) is not None:
            for index, value in enumerate(node.inputs):
                if value and (tensor := constant_tensor(value)) is not None:
                    own[value] = own.get(value) or body.const(tensor, name=name_of(value))
                    node.replace_input_with(index, own[value])
    return body.close(results)


def _changed_slots(b: Context, arguments: Sequence[Any]) -> list[Hashable]:
    """Declare the resource variables that this operator's subgraphs assign, and return them."""
    variables, slots = Variables.of(b), list[Hashable]()
    for index in b.operator.subgraphs:
        for handle in variables.written(index, arguments):
            if variables.is_initialising:
                raise b.unsupported("that gives a variable its first value")
            variables.slot(b, handle)
            slots.append(handle)
    return list(dict.fromkeys(slots))


def _reset_variable_tensors(b: Context) -> list[Tensor]:
    """LiteRT zeroes the variable tensors of a subgraph each time that its caller starts."""
    subgraphs = (b.translator.source.subgraphs[index] for index in b.operator.subgraphs)
    tensors = [
        tensor for subgraph in subgraphs for tensor in subgraph.tensors if tensor.is_variable
    ]
    for tensor in tensors:
        zero = b.const(0, FLOAT if tensor.is_quantized else tensor.dtype)
        b.state.current[tensor] = b.Expand(zero, b.vector(tensor.shape))
    return tensors


def _keep_state(b: Context, slots: Sequence[Hashable], values: list[Any]) -> list[Any]:
    """Put the last values into their slots, and return the others."""
    count = len(values) - len(slots)
    b.state.current.update(zip(slots, values[count:], strict=True))
    return values[:count]


def _is_list(tensors: Sequence[Tensor], position: int) -> bool:
    return position < len(tensors) and tensors[position].type == "VARIANT"


def _carriable(b: Context, result: Any) -> Value:
    if not isinstance(result, Value):
        raise b.unsupported("that chooses between resources")
    return result


def _common(one: Sizes, other: Sizes) -> Sizes:
    if one is None or other is None or len(one) != len(other):
        return None
    return [size if size == another else None for size, another in zip(one, other, strict=True)]


def _described(value: Value, kind: ir.TypeProtocol | None, sizes: Sizes) -> Value:
    value.type, value.shape = kind, None if sizes is None else ir.Shape(sizes)
    return value


def _discard(body: Context) -> None:
    """Let go of the outer values that an abandoned graph reads."""
    for node in reversed(body.graph):
        remove_node(node)
