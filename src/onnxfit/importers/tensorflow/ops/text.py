"""Lookup tables, and as much of text as standard ONNX has."""

import re
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tensorflow.ops.attributes import flex, op_name
from onnxfit.importers.tensorflow.ops.sparse import from_rows
from onnxfit.importers.tflite.context import BOOL, INT64, Context, Value
from onnxfit.importers.tflite.ops.resources import look_up

STRING = ir.DataType.STRING
_OPSET = 20
_CHARACTERS = re.compile(r"\[(?!\^)((?:\\\W|[^\\\]])+)\]")


@flex("HashTableV2")
def table(b: Context, keys: Value | None = None, values: Value | None = None) -> dict[Any, Any]:
    """The worker hands over what the model's set-up would put in it."""
    if keys is None or values is None or b.rank(values) != 1:
        raise b.unsupported("that is filled elsewhere, or holds rows")
    return dict(zip(b.static(keys, "keys"), b.static(values, "values"), strict=True))


@flex("LookupTableFind", "LookupTableFindV2")
def find(b: Context, entries: dict[Any, Any], keys: Value, default: Value) -> Value:
    if not entries:
        return b.Expand(default, b.sizes(keys))
    if b.output.dtype != ir.DataType.DOUBLE and b.array(default) is not None:
        return look_up(b, entries, keys, default)
    rows = look_up(b, {key: row for row, key in enumerate(entries)}, keys, b.const(-1))
    return b.Where(b.Less(rows, 0), default, b.Gather(_constant(b, [*entries.values()]), rows))


@flex("LookupTableSize", "LookupTableSizeV2")
def table_size(b: Context, entries: dict[Any, Any]) -> Value:
    return b.const(len(entries), INT64)


def _constant(b: Context, contents: Any) -> Value:
    array = np.array(contents, object)
    if not isinstance(array.flat[0], bytes):
        return b.const(contents, b.output.dtype)
    return b.const(ir.StringTensor(array, shape=ir.Shape(array.shape)))


@flex("AsString")
def as_text(b: Context, x: Value, *, width: int = -1) -> Value:
    if x.dtype == BOOL and width < 0:
        return b.Where(x, _constant(b, b"true"), _constant(b, b"false"))
    if not x.dtype or width >= 0 or not (x.dtype == STRING or x.dtype.is_integer()):
        raise b.unsupported("of floats, or with a width")
    return b.cast(x, STRING)


@flex("StringToNumber")
def as_number(b: Context, x: Value) -> Value:
    return b.cast(x, b.output.dtype)


@flex("StringToHashBucketFast")
def one_bucket(b: Context, x: Value, *, num_buckets: int) -> Value:
    if num_buckets != 1:
        raise b.unsupported("into several buckets, for which ONNX has no hash,")
    return b.Expand(np.int64(0), b.sizes(x))


@flex("StringLower", "StringUpper")
def change_case(b: Context, x: Value, *, encoding: str = "") -> Value:
    """With no encoding, only ASCII letters change. ONNX has no empty vector of texts here."""
    flat = b.Concat(b.Reshape(x, [-1]), _constant(b, [b"x"]), axis=0)
    action, locale = op_name(b).removeprefix("String").upper(), "C.UTF-8" if encoding else "C"
    changed = b.StringNormalizer(
        flat, case_change_action=action, is_case_sensitive=1, locale=locale
    )
    return b.Reshape(b.Slice(changed, [0], [-1]), b.sizes(x), allowzero=1)


@flex("StringJoin", opset=_OPSET)
def join(b: Context, *parts: Value, separator: str = "") -> Value:
    between = [_constant(b, separator.encode())] * bool(separator)
    return reduce(
        b.StringConcat, [each for part in parts for each in (*between, part)][len(between) :]
    )


def _join_rows(b: Context, parts: Value, counts: Value, separator: bytes) -> Value:
    """Join the first ``counts`` texts of each row of a matrix."""
    body, blank = b.nested("join"), _constant(b, b"")
    index, goes_on = (body.parameter(ir.TensorType(dtype), []) for dtype in (INT64, BOOL))
    so_far = body.parameter(ir.TensorType(STRING), [None])
    part = body.Gather(parts, index, axis=1)
    if separator:
        part = body.StringConcat(
            body.Where(body.Greater(index, 0), _constant(b, separator), blank), part
        )
    longer = body.Where(body.Less(index, counts), body.StringConcat(so_far, part), so_far)
    start = b.Expand(blank, b.sizes(parts, 0, 1))
    return b.Loop(b.size(parts, 1), None, start, body=body.close([goes_on, longer]))


@flex("ReduceJoin", opset=_OPSET)
def join_along(
    b: Context, x: Value, axes: Value, *, keep_dims: bool = False, separator: str = ""
) -> Value:
    """The first of the axes varies fastest."""
    joined = [axis % b.rank(x) for axis in np.ravel(b.static(axes, "axes")).tolist()]
    others = [axis for axis in range(b.rank(x)) if axis not in joined]
    rows = b.Flatten(b.transpose(x, [*others, *joined[::-1]]), axis=len(others))
    texts = _join_rows(b, rows, b.size(rows, 1), separator.encode())
    texts = b.Reshape(texts, b.vector(*(b.size(x, axis) for axis in others)), allowzero=1)
    return b.Unsqueeze(texts, joined) if keep_dims else texts


def _replaced(b: Context, flat: Value, olds: list[str], new: bytes) -> Value:
    for old in olds:
        parts, counts = b.node("StringSplit", flat, delimiter=old, outputs=2).outputs
        flat = _join_rows(b, parts, counts, new)
    return flat


@flex("StaticRegexReplace", opset=_OPSET)
def replace(
    b: Context, x: Value, *, pattern: str, rewrite: str, replace_global: bool = True
) -> Value:
    """ONNX can only split and join, which does for plain text or a set of punctuation marks."""
    if (found := _CHARACTERS.fullmatch(pattern)) and not re.search(r"[^\W_]", found[1]):
        olds = [mark for mark in map(chr, range(1, 128)) if re.fullmatch(pattern, mark)]
        olds += [mark for mark in dict.fromkeys(found[1]) if not mark.isascii()]
    else:
        olds = [pattern] if pattern and not set(pattern) & set(r"\.^$*+?{}[]|()") else []
    is_clear = len(olds) == 1 or not any(old in rewrite for old in olds)
    if not (olds and replace_global and is_clear) or "\\" in rewrite:
        raise b.unsupported(f"with the pattern {pattern!r}")
    return b.Reshape(
        _replaced(b, b.Reshape(x, [-1]), olds, rewrite.encode()), b.sizes(x), allowzero=1
    )


@flex("StringSplit", "StringSplitV2", opset=_OPSET)
def split(
    b: Context, x: Value, separator: Value, *, maxsplit: int = -1, skip_empty: bool = True
) -> list[Value]:
    """The first version splits at each of some characters, and the second by default at spaces."""
    marks, is_first = (
        np.ravel(np.array(b.static(separator, "a separator"), object))[0].decode(),
        op_name(b) == "StringSplit",
    )
    if (is_first and not marks) or (maxsplit >= 0 and not marks):
        raise b.unsupported("into single bytes, or at a limited number of spaces")
    if is_first or not marks:
        marks, *others = list(marks or " \t\n\r\v\f")
        x = _replaced(b, x, others, marks.encode())
    else:
        skip_empty = False
    limit = maxsplit if maxsplit > 0 else None
    parts, counts = b.node("StringSplit", x, delimiter=marks, maxsplit=limit, outputs=2).outputs
    # ONNX finds no part in an empty text, and TensorFlow one.
    parts = b.Concat(parts, b.Expand(_constant(b, b""), b.vector(b.sizes(x), 1)), axis=1)
    if skip_empty:
        return from_rows(b, parts, b.Not(b.Equal(parts, _constant(b, b""))))
    counts = counts if is_first else b.Max(counts, 1)
    return from_rows(b, parts, b.Less(b.positions(parts, 1), b.Unsqueeze(counts, [1])))
