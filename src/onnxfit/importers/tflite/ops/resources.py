"""Resource variables and hash tables, and the subgraph that fills them once."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxfit.graph.shapes import static_shape
from onnxfit.importers.tflite.context import BOOL, FLOAT, INT32, INT64, Context, Value
from onnxfit.importers.tflite.ops.control_flow import choose
from onnxfit.importers.tflite.registry import builtin, complex_builtin
from onnxfit.importers.tflite.variables import Handle, Variables

_STARTED = "started"
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2


@builtin("VAR_HANDLE")
def var_handle(b: Context) -> Handle:
    return Handle.made_by(b.operator)


@builtin("READ_VARIABLE", stored=True)
@complex_builtin("READ_VARIABLE")
def read_variable(b: Context, handle: Handle) -> Value:
    variables = Variables.of(b)
    if handle in variables.initial and (
        variables.is_initialising or handle not in variables.changing
    ):
        return variables.initial[handle]
    held, tensor = variables.slot(b, handle), variables.changing[handle]
    return b.quantize(held, tensor) if tensor.is_quantized else held


@builtin("ASSIGN_VARIABLE", stored=True)
@complex_builtin("ASSIGN_VARIABLE")
def assign_variable(b: Context, handle: Handle, value: Value) -> None:
    """LiteRT copies stored bytes, so one scale has to serve every read and write of a slot."""
    variables = Variables.of(b)
    if variables.is_initialising:
        variables.initial[handle] = value
    else:
        variables.slot(b, handle)
        b.state.current[handle] = b.real(value, variables.changing[handle])


@builtin("CALL_ONCE")
def call_once(b: Context, *, init_subgraph_index: int) -> None:
    """A variable that does not start at zero takes its first value while ``started`` is 0."""
    if b.graph is not b.model.graph:
        raise b.unsupported("inside a branch or a loop")
    variables = Variables.of(b)
    earlier = set(variables.initial)
    variables.is_initialising = True
    b.call(init_subgraph_index, [])
    variables.is_initialising = False
    has_started = None
    for handle, stored in variables.initial.items():
        if handle in earlier or handle not in variables.changing:
            continue
        first, held = b.real(stored, variables.changing[handle]), variables.slot(b, handle)
        known, fits = b.array(first), static_shape(first) == static_shape(held) is not None
        if fits and known is not None and not known.any():
            continue
        has_started = has_started or _has_started(b)
        if fits and held.dtype in (FLOAT, INT32, INT64):
            b.state.current[handle] = b.Where(has_started, held, first)
        else:
            b.state.current[handle] = choose(b, has_started, held, first)


def _has_started(b: Context) -> Value:
    b.state.read(_STARTED, _STARTED, FLOAT, [1])
    b.state.current[_STARTED] = b.const([1.0])
    return b.cast(b.reshape(b.state.inputs[_STARTED], []), BOOL)


@builtin("HASHTABLE")
def hashtable(b: Context, *, table_id: int) -> dict[Any, Any]:
    """The handle is the table itself, since its contents are known before the model runs."""
    table: dict[Any, Any] = b.translator.memory.setdefault(("hashtable", table_id), {})
    return table


@builtin("HASHTABLE_IMPORT")
def hashtable_import(b: Context, table: dict[Any, Any], keys: Value, values: Value) -> None:
    """Only the first import counts, and the first of equal keys."""
    if not table:
        for key, value in zip(b.static(keys, "keys"), b.static(values, "values"), strict=True):
            table.setdefault(key, value)


@builtin("HASHTABLE_SIZE")
def hashtable_size(b: Context, table: dict[Any, Any]) -> Value:
    return b.const([len(table)], INT64)


@builtin("HASHTABLE_FIND")
def hashtable_find(b: Context, table: dict[Any, Any], keys: Value, default: Value) -> Value:
    if not table:
        raise b.unsupported("in a table that is filled by another signature, or never")
    return look_up(b, table, keys, default)


def look_up(b: Context, table: Mapping[Any, Any], keys: Value, default: Value) -> Value:
    """The LabelEncoder that runtimes have knows text, int64 and float32."""
    b.model.opset_imports.setdefault(_ML_DOMAIN, _ML_OPSET)
    fallback = np.ravel(np.array(b.static(default, "a default"), object))[0]
    entries: dict[str, Any] = {}
    for side, labels in (
        ("keys", [*table]),
        ("values", [*table.values()]),
        ("default", [fallback]),
    ):
        kind = {bytes: "string", float: "float"}.get(type(labels[0]), "int64")
        try:
            labels = [label.decode() for label in labels] if kind == "string" else labels
        except UnicodeDecodeError:
            raise b.unsupported("in a table of bytes that are not UTF-8") from None
        entries |= (
            {f"default_{kind}": labels[0]} if side == "default" else {f"{side}_{kind}s": labels}
        )
    keys = b.int64(keys) if keys.dtype == INT32 else keys
    return b.op("LabelEncoder", keys, domain=_ML_DOMAIN, **entries)
