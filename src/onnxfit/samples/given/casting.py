"""Giving a user's array its input's element type, where that loses nothing."""

import re

import numpy as np
import onnx_ir as ir

from onnxfit.graph.tensors import Array

NOT_UTF8 = "its text is not UTF-8; save it as that"
UNDECODED = re.compile("[\ud800-\udfff]")


class LossError(Exception):
    """An array cannot take a type. The message says why, as a clause."""


def convert(array: Array, dtype: ir.DataType) -> Array:
    """Return a contiguous array of this type. Only a float's last digits may be rounded away."""
    is_text = array.dtype.kind in "SU" or (
        array.dtype.kind == "O" and all(isinstance(item, str | bytes) for item in array.flat)
    )
    if is_text != (dtype == ir.DataType.STRING) and array.size:
        raise LossError("it holds text" if is_text else "it holds no text")
    if dtype == ir.DataType.STRING:
        return _as_text(array)
    wanted = dtype.numpy()
    if array.dtype == np.dtype((np.void, wanted.itemsize)) and wanted.kind == "V":
        array = array.view(wanted)  # numpy.save keeps only the size of bfloat16 and its kin.
    if array.dtype == wanted:
        return np.asarray(array, order="C")
    if array.dtype.kind in "OMm" or array.dtype.type is np.void:
        raise LossError("it holds no plain numbers")
    if array.dtype.kind == "c" and wanted.kind != "c":
        raise LossError("it holds complex numbers")
    with np.errstate(all="ignore"):
        result = np.asarray(array.astype(wanted), order="C")
        if array.dtype.kind in "biu" or dtype.is_integer() or dtype == ir.DataType.BOOL:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
        else:
            lost = np.isfinite(array) & ~np.isfinite(result)
    if lost.any():
        raise LossError(f"{wanted.name} cannot hold its value {array[lost].flat[0]}")
    return result


def _as_text(array: Array) -> Array:
    words = [
        item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
        for item in array.flat
    ]
    if any(map(UNDECODED.search, words)):
        raise LossError(NOT_UTF8)
    return np.array(words, object).reshape(array.shape)
