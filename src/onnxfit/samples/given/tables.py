"""The rows of a CSV file as the values of inputs."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.graph.tensors import Array
from onnxfit.options import listing
from onnxfit.samples.given.casting import NOT_UTF8, UNDECODED
from onnxfit.samples.given.records import Arrays
from onnxfit.samples.inputs import InputSpec

TEXT_COLUMNS = ("text", "sentence", "prompt")

_SEPARATORS = "\t;|,"
"""The comma is last, since it also stands inside numbers."""
_NUMBER = re.compile(r"[-+\u2212]?(([.,]?\d[\d.,]*)(e[-+]?\d+)?|inf(inity)?)|true|false", re.I)
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?"])
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_NO_FEATURE = re.compile(r"|unnamed: 0|index|id|labels?|target|class|y")
_WORDS = {"true": "1", "false": "0"}


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    names: Sequence[str]
    """Of the columns, in lower case. Empty if there is no header."""
    rows: Sequence[Row]

    def column(self, name: str) -> list[str]:
        at = self.names.index(name)
        return [row.cells[at] for row in self.rows]

    def arrays(self, specs: Sequence[InputSpec]) -> Arrays:
        """Give each input the column of its name, or else the only input all the features."""
        named = [spec for spec in specs if _key(spec.name) in self.names and _width(spec) == 1]
        needed = [spec for spec in specs if not (spec.has_default or spec.is_state)]
        if len(named) < len(needed) > 1 and any(map(UNDECODED.search, self.names)):
            raise InputError(NOT_UTF8)
        if named:
            return {p.name: self._values(p, [self.names.index(_key(p.name))]) for p in named}
        if len(needed) != 1:
            raise InputError(f"its header has to name the inputs {listing(list(map(str, needed)))}")
        return {needed[0].name: self._values(needed[0], self._features(needed[0]))}

    def _features(self, spec: InputSpec) -> list[int]:
        """Leave out an index, a label and columns of words, unless the model needs them."""
        columns, width = list(range(count := len(self.rows[0].cells))), _width(spec)
        if count != width and self.names:
            columns = [at for at in columns if not _NO_FEATURE.fullmatch(self.names[at])]
        if len(columns) != width and spec.dtype != ir.DataType.STRING:
            columns = [at for at in columns if any(_is_number(r.cells[at]) for r in self.rows)]
        if not columns or (width not in (None, len(columns)) and count != 1):
            raise InputError(
                f"it has {len(columns)} columns of features among {count}, and the model expects"
                f" {spec}; remove the others, or give them the header id or label"
            )
        return columns

    def _values(self, spec: InputSpec, columns: Sequence[int]) -> Array:
        if spec.dtype == ir.DataType.STRING:
            values = np.array([[row.cells[at] for at in columns] for row in self.rows], object)
        else:
            read = self._number
            values = np.array([[read(row.cells[at], row) for at in columns] for row in self.rows])
        sizes = [axis.declared for axis in spec.axes]
        if len(columns) == 1 and (len(sizes) < 2 or _width(spec) != 1):
            return values[:, 0]
        if len(sizes) > 2 and _width(spec) == len(columns):  # Such as the pixels of a digit.
            return values.reshape(-1, *(size or 1 for size in sizes[1:]))
        return values

    @cached_property
    def _grouping(self) -> str | None:
        """Return the mark between thousands, if some number shows what the decimal mark is."""
        numbers = [cell for row in self.rows for cell in row.cells if _is_number(cell)]
        for decimal, grouping in (".,", ",."):
            if any(decimal in cell and not _is_grouped(cell, decimal) for cell in numbers):
                return grouping
        return None

    def _number(self, cell: str, row: Row) -> float:
        text = cell.lower().replace("\u2212", "-")
        if text in _MISSING:
            return math.nan
        if (mark := self._grouping) and _is_grouped(text, mark):
            text = text.replace(mark, "")
        if mark == ".":
            text = text.replace(",", ".")
        try:
            is_whole = text.lstrip("-").isdecimal() and len(text) < 19
            return int(text) if is_whole else float(_WORDS.get(text, text))
        except ValueError:
            raise InputError(
                f"line {row.line} has {cell[:40]!r} where a number belongs; write numbers plainly,"
                " as in 1234.5"
            ) from None


def read_table(text: str, specs: Sequence[InputSpec]) -> Table:
    """Split text into a header and rows. Lines above those, such as a title, are passed over."""
    rows = _split(text)
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    known = {*TEXT_COLUMNS, *(_key(spec.name) for spec in specs)}
    full = [at for at, row in enumerate(rows) if len(row.cells) == width]
    numeric = next((at for at in full if any(map(_is_number, rows[at].cells))), None)
    start = full[0] if numeric is None else numeric
    for at in (at for at in full if at <= start):
        names = set(map(_key, rows[at].cells))
        is_pandas = rows[at].cells[:3] == ["", "0", "1"]
        if is_pandas or names & known or names & {"label", "target"}:
            start = at + 1
            break
    has_header = start > 0 and len(rows[start - 1].cells) == width
    header = list(map(_key, rows[start - 1].cells)) if has_header else []
    for row in rows[:start]:
        if len(row.cells) != width and all(map(_is_number, row.cells)):
            raise _uneven(row, width)
    if rows[-1].cells[0].lower() in ("total", "sum"):
        rows.pop()
    if not (rows := rows[start:]):
        raise InputError("it has no rows")
    for row in rows:
        if len(row.cells) != width:
            raise _uneven(row, width)
    used = [at for at in range(width) if (header and header[at]) or any(r.cells[at] for r in rows)]
    return Table(
        [header[at] for at in used if header],
        [Row(row.line, [row.cells[at] for at in used]) for row in rows],
    )


def is_all_numbers(text: str) -> bool:
    return all(_is_number(word) for word in re.findall(r"[^\s;|]+", text))


def _uneven(row: Row, width: int) -> InputError:
    return InputError(f"line {row.line} has {len(row.cells)} of the usual {width} columns")


def _split(text: str) -> list[Row]:
    lines = [line for line in re.sub(r'"[^"]*"', "_", text).splitlines() if line.strip()]
    separator = next((s for s in _SEPARATORS if 2 * sum(s in ln for ln in lines) > len(lines)), ",")
    if lines and len(lines[-1].split()) > 1 and not set(lines[-1]) & set(_SEPARATORS):
        separator = " " if is_all_numbers(lines[-1]) else separator
    text = re.sub(r"(?m)^# ", "", text) if text.startswith("# ") else text  # From numpy.savetxt.
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [
            Row(reader.line_num, [cell.strip() for cell in cells if cell or separator != " "])
            for cells in reader
        ]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV: {error}") from None
    if not (rows := [row for row in rows if any(row.cells)]):
        raise InputError("it has no rows")
    return rows


def _key(name: str) -> str:
    return " ".join(name.lower().split())


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_grouped(cell: str, mark: str) -> bool:
    return (match := _GROUPED.fullmatch(cell)) is not None and match[1] == mark


def _width(spec: InputSpec) -> int | None:
    """Return how many numbers make one row of an input, if that is fixed."""
    sizes = [axis.declared for axis in spec.axes]
    sizes = sizes if len(sizes) == 1 and sizes[0] else sizes[1:]
    return None if None in sizes else math.prod(size or 1 for size in sizes)
