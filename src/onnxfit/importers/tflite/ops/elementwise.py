"""Arithmetic, comparisons and logic, element by element. Both formats broadcast as numpy does."""

import math
from functools import reduce

import numpy as np

from onnxfit.importers.tflite.context import FLOAT, Context, Value
from onnxfit.importers.tflite.registry import builtin, renames

renames(
    {
        "ABS": "Abs",
        "ADD": "Add",
        "CEIL": "Ceil",
        "COS": "Cos",
        "DIV": "Div",
        "EQUAL": "Equal",
        "EXP": "Exp",
        "FLOOR": "Floor",
        "GREATER": "Greater",
        "GREATER_EQUAL": "GreaterOrEqual",
        "LESS": "Less",
        "LESS_EQUAL": "LessOrEqual",
        "LOG": "Log",
        "LOGICAL_AND": "And",
        "LOGICAL_NOT": "Not",
        "LOGICAL_OR": "Or",
        "MUL": "Mul",
        "NEG": "Neg",
        "POW": "Pow",
        "ROUND": "Round",
        "SIGN": "Sign",
        "SIN": "Sin",
        "SQRT": "Sqrt",
        "SUB": "Sub",
    }
)


@builtin("ADD_N")
def add_n(b: Context, *terms: Value) -> Value:
    return reduce(b.Add, terms)


@builtin("MAXIMUM", stored=True)
def maximum(b: Context, x: Value, y: Value) -> Value:
    """LiteRT compares stored integers, which the converter gives one scale."""
    return b.Max(b.widened(x), b.widened(y))


@builtin("MINIMUM", stored=True)
def minimum(b: Context, x: Value, y: Value) -> Value:
    return b.Min(b.widened(x), b.widened(y))


@builtin("NOT_EQUAL")
def not_equal(b: Context, x: Value, y: Value) -> Value:
    return b.Not(b.Equal(x, y))


@builtin("RSQRT")
def rsqrt(b: Context, x: Value) -> Value:
    return b.Reciprocal(b.Sqrt(x))


@builtin("SQUARE")
def square(b: Context, x: Value) -> Value:
    return b.Mul(x, x)


@builtin("SQUARED_DIFFERENCE")
def squared_difference(b: Context, x: Value, y: Value) -> Value:
    return square(b, b.Sub(x, y))


@builtin("FLOOR_DIV")
def floor_div(b: Context, x: Value, y: Value) -> Value:
    """Integer Div rounds towards zero, so take off the remainder first."""
    return b.Div(b.Sub(x, b.Mod(x, y)), y) if _is_integer(x) else b.Floor(b.Div(x, y))


@builtin("FLOOR_MOD")
def floor_mod(b: Context, x: Value, y: Value) -> Value:
    """The result has the divisor's sign, and a float Mod gives it the dividend's."""
    if _is_integer(x):
        return b.Mod(x, y)
    rest = b.Mod(x, y, fmod=1)
    return b.Where(b.Less(b.Mul(b.Sign(rest), y), 0), b.Add(rest, y), rest)


@builtin("ATAN2")
def atan2(b: Context, y: Value, x: Value) -> Value:
    y, x = b.cast(y, FLOAT), b.cast(x, FLOAT)

    def is_negative(value: Value) -> Value:  # True of -0 as well, whose reciprocal is -inf.
        return b.Less(b.Add(value, b.Reciprocal(value)), 0)

    slope = b.Where(b.Equal(y, 0), 0.0, b.Div(y, x))  # Not 0 / 0.
    half_turn = b.Where(is_negative(y), np.float32(-math.pi), np.float32(math.pi))
    return b.Add(b.Atan(slope), b.Where(is_negative(x), half_turn, 0.0))


@builtin("SELECT_V2", stored=True)
def select_v2(b: Context, condition: Value, x: Value, y: Value) -> Value:
    return b.Where(condition, b.widened(x), b.widened(y))


@builtin("SELECT", stored=True)
def select(b: Context, condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions picks whole rows."""
    if b.rank(condition) == 1 and b.rank(x) > 1:
        condition = b.Unsqueeze(condition, list(range(1, b.rank(x))))
    return select_v2(b, condition, x, y)


def _is_integer(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
