"""Einsum, the parts of a matrix, and linear algebra on small ones."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfit.importers.tensorflow.ops.attributes import flex, is_read, op_name
from onnxfit.importers.tflite.context import BOOL, FLOAT, INT64, Context, Value

DOUBLE = ir.DataType.DOUBLE
_SWEEPS = 10  # Each squares the error.
_MOST_ROWS = 64
"""Elimination is spelled out, a few nodes for each row."""


@flex("Einsum", "XlaEinsum")
def einsum(b: Context, *operands: Value, equation: str) -> Value:
    """A product of two is a MatMul, which runtimes do faster and can quantise."""
    left, _, right = equation.partition("->")
    terms = [_labels(text, b.rank(x)) for text, x in zip(left.split(","), operands, strict=True)]
    spanned = sorted({k for term in terms for k in term if k.isdigit()}, key=int, reverse=True)
    wanted = _labels(right, len(right.replace("...", "")) + len(spanned) * ("..." in right))
    every = [label for term in (*terms, wanted) for label in term]
    is_plain = all(len({*term}) == len(term) for term in terms) and len(terms) == 2
    if not is_plain or any(every.count(label) == 1 for label in every):
        return b.Einsum(*operands, equation=equation)
    (x, y), (first, second) = operands, terms
    batch, inner = ([k for k in first if k in second and (k in wanted) == kept] for kept in (1, 0))
    rows, columns = [k for k in first if k not in second], [k for k in second if k not in first]

    def sizes(value: Value, labels: list[str], group: Sequence[str]) -> list[Value]:
        return [b.sizes(value, at := labels.index(label), at + 1) for label in group]

    def arranged(value: Value, labels: list[str], kept: list[str], *merged: list[str]) -> Value:
        moved = b.transpose(value, [labels.index(k) for group in (kept, *merged) for k in group])
        if all(len(group) == 1 for group in merged):
            return moved
        products = [b.ReduceProd(b.vector(1, *sizes(value, labels, group))) for group in merged]
        return b.Reshape(moved, b.vector([0] * len(kept), *products))

    if batch or not rows:
        left_side = arranged(x, first, batch, rows, inner)
    else:  # MatMul takes any leading axes over one matrix.
        left_side = arranged(x, first, rows, inner)
    product = b.MatMul(left_side, arranged(y, second, batch, inner, columns))
    if len(columns) != 1 or not rows or (batch and len(rows) > 1):
        kept = sizes(x, first, rows) if batch else [0] * len(rows)
        product = b.Reshape(product, b.vector([0] * len(batch), *kept, *sizes(y, second, columns)))
    return b.transpose(product, [[*batch, *rows, *columns].index(label) for label in wanted])


def _labels(text: str, count: int) -> list[str]:
    before, _, after = text.partition("...")
    return [*before, *map(str, range(count - len(before) - len(after), 0, -1)), *after]


@flex("MatrixBandPart")
def band_part(b: Context, x: Value, below: Value, above: Value) -> Value:
    """A negative count keeps the whole triangle."""
    x = b.int64(x) if x.dtype and x.dtype.is_integer() else x
    for count, upper in ((b.int64(below), 1), (b.int64(above), 0)):
        if (known := b.array(count)) is None or known >= 0:
            diagonals = b.Where(b.Less(count, 0), np.int64(2**31), count)
            x = b.Trilu(x, b.Neg(diagonals) if upper else diagonals, upper=upper)
    return x


def _band(b: Context, k: Value | None) -> tuple[int, int]:
    """Return the lowest and the highest diagonal. Several are stacked, the highest first."""
    given = [0] if k is None else np.ravel(b.static(k, "diagonals")).tolist()
    return given[0], given[-1]


def _indents(
    b: Context, sizes: tuple[Value, Value], offsets: Value, longest: Value, align: str
) -> tuple[Value, Value]:
    """Return where some diagonals start within their stacked rows, and their lengths."""
    lengths = b.Min(b.Add(sizes[0], b.Min(offsets, 0)), b.Sub(sizes[1], b.Max(offsets, 0)))
    above, below = (int(side == "RIGHT") for side in align.split("_"))
    is_right = b.Where(b.Less(offsets, 0), b.vector(below), b.vector(above))
    # The main diagonal is never shorter than the longest.
    return b.Mul(b.Sub(longest, lengths), is_right), lengths


@flex("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
def diagonals_of(
    b: Context,
    x: Value,
    k: Value | None = None,
    fill: Value | None = None,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    (low, high), sizes = _band(b, k), (b.size(x, -2), b.size(x, -1))
    offsets = b.const(np.arange(high, low - 1, -1, dtype=np.int64)[:, None])
    longest = b.Min(b.Add(sizes[0], min(high, 0)), b.Sub(sizes[1], max(low, 0)))
    indents, lengths = _indents(b, sizes, offsets, longest, align)
    steps = b.Sub(b.Range(0, longest, 1), indents)
    rows, columns = b.Sub(steps, b.Min(offsets, 0)), b.Add(steps, b.Max(offsets, 0))
    places, flat = b.Add(b.Mul(rows, sizes[1]), columns), b.Reshape(x, [0] * (b.rank(x) - 2) + [-1])
    if low == high:
        return b.Gather(flat, b.Squeeze(places, [0]), axis=-1)
    is_inside = b.And(b.GreaterOrEqual(steps, 0), b.Less(steps, lengths))
    return b.Where(
        is_inside,
        b.widened(b.Gather(flat, b.Where(is_inside, places, 0), axis=-1)),
        b.widened(fill) if fill else 0,
    )


@flex("MatrixSetDiagV2", "MatrixSetDiagV3")
def with_diagonals(
    b: Context, x: Value, diagonals: Value, k: Value, *, align: str = "LEFT_LEFT"
) -> Value:
    return _placed(b, diagonals, _band(b, k), (b.size(x, -2), b.size(x, -1)), x, align)


@flex("MatrixDiagV2", "MatrixDiagV3")
def from_diagonals(
    b: Context,
    diagonals: Value,
    k: Value,
    height: Value,
    width: Value,
    fill: Value,
    *,
    align: str = "LEFT_LEFT",
) -> Value:
    """A size of -1 is the least that fits, or makes the matrix square if both are."""
    (low, high), longest = _band(b, k), b.size(diagonals, -1)
    least = b.Sub(longest, min(high, 0)), b.Add(longest, max(low, 0))
    given = b.int64(height), b.int64(width)
    is_free = b.Less(b.Max(*given), 0)
    rows, columns = (
        b.Where(is_free, b.Max(*least), b.Max(g, n)) for g, n in zip(given, least, strict=True)
    )
    return _placed(b, diagonals, (low, high), (rows, columns), fill, align)


def _placed(
    b: Context,
    diagonals: Value,
    band: tuple[int, int],
    sizes: tuple[Value, Value],
    rest: Value,
    align: str,
) -> Value:
    (low, high), longest = band, b.size(diagonals, -1)
    rows, columns = b.Unsqueeze(b.Range(0, sizes[0], 1), [1]), b.Range(0, sizes[1], 1)
    offsets, steps = b.Sub(columns, rows), b.Min(rows, columns)
    is_inside = b.And(b.GreaterOrEqual(offsets, low), b.LessOrEqual(offsets, high))
    if low != high:
        diagonals = b.Reshape(diagonals, [0] * (b.rank(diagonals) - 2) + [-1])
        indents, _ = _indents(b, sizes, offsets, longest, align)
        steps = b.Add(b.Add(steps, indents), b.Mul(b.Sub(high, offsets), longest))
    entries = b.Gather(diagonals, b.Where(is_inside, steps, 0), axis=-1)
    return b.Where(is_inside, b.widened(entries), b.widened(rest))


@flex("Diag")
def outer_diagonal(b: Context, x: Value) -> Value:
    flat = b.Reshape(x, [-1])
    square = _placed(b, flat, (0, 0), (b.size(flat, 0),) * 2, b.const(0, x.dtype), "")
    return b.Reshape(square, b.vector(b.sizes(x), b.sizes(x)))


@flex("DiagPart")
def inner_diagonal(b: Context, x: Value) -> Value:
    half = b.sizes(x, 0, b.rank(x) // 2)
    square = b.Reshape(x, b.vector(b.ReduceProd(half), b.ReduceProd(half)))
    return b.Reshape(diagonals_of(b, square), half)


@flex("MatrixDeterminant")
def determinant(b: Context, x: Value) -> Value:
    return b.Det(b.cast(x, FLOAT))


def _order(b: Context, x: Value) -> int:
    if b.output.is_complex:
        raise b.unsupported("on complex numbers")
    count = next(filter(None, b.dims(x)[-2:]), None)
    if count is None or count > _MOST_ROWS:
        raise b.unsupported(f"of a size that is dynamic, or over {_MOST_ROWS}")
    return count


def _turned(b: Context, x: Value) -> Value:
    *batch, rows, columns = range(b.rank(x))
    return b.transpose(x, [*batch, columns, rows])


def _eliminate(b: Context, matrix: Value, right: Value) -> tuple[Value, list[Value]]:
    """Solve by Gauss-Jordan elimination. Also return the pivots, negated at each swap of rows."""
    count = _order(b, matrix)
    right = b.Add(b.Mul(b.Slice(matrix, [0], [1], [-1]), 0), right)  # Gives it the batch's axes.
    matrix = b.Add(b.Mul(b.Slice(right, [0], [1], [-1]), 0), matrix)
    both, rows, pivots = (
        b.Concat(matrix, right, axis=-1),
        b.const(np.arange(count, dtype=np.int64)[:, None]),
        [],
    )
    for step in range(count):
        sizes = b.Abs(b.Slice(both, [step, step], [count, step + 1], [-2, -1]))
        best = b.Add(b.ArgMax(sizes, axis=b.rank(both) - 2), step)
        order = b.Where(b.Equal(rows, step), best, b.Where(b.Equal(rows, best), step, rows))
        both = b.GatherElements(both, b.Expand(order, b.sizes(both)), axis=-2)
        row, column = (b.Slice(both, [step], [step + 1], [axis]) for axis in (-2, -1))
        pivot = b.Slice(row, [step], [step + 1], [-1])
        row = b.Div(row, pivot)
        both = b.Where(b.Equal(rows, step), row, b.Sub(both, b.Mul(column, row)))
        pivots.append(b.Where(b.Equal(best, step), pivot, b.Neg(pivot)))
    return b.Slice(both, [count], [np.iinfo(np.int64).max], [-1]), pivots


def _identity(b: Context, x: Value) -> Value:
    return b.const(np.eye(_order(b, x)), x.dtype)


@flex("MatrixInverse")
def inverse(b: Context, x: Value, *, adjoint: bool = False) -> Value:
    return _eliminate(b, _turned(b, x) if adjoint else x, _identity(b, x))[0]


@flex("MatrixSolve", "MatrixTriangularSolve")
def solve(
    b: Context, x: Value, right: Value, *, adjoint: bool = False, lower: bool = True
) -> Value:
    x = b.Trilu(x, upper=not lower) if op_name(b) == "MatrixTriangularSolve" else x
    return _eliminate(b, _turned(b, x) if adjoint else x, right)[0]


@flex("LogMatrixDeterminant")
def log_determinant(b: Context, x: Value) -> list[Value]:
    pivots = b.Concat(*_eliminate(b, x, _identity(b, x))[1], axis=-1)
    sign = b.ReduceProd(b.Sign(pivots), [-2, -1], keepdims=0)
    return [sign, b.ReduceSum(b.Log(b.Abs(pivots)), [-2, -1], keepdims=0)]


@flex("Cholesky")
def cholesky(b: Context, x: Value) -> Value:
    """Each round takes one column, and its share out of the rest. Only the lower half is read."""
    count, columns = _order(b, x), []
    for step in range(count):
        column = b.Where(np.arange(count)[:, None] >= step, b.Slice(x, [step], [step + 1], [-1]), 0)
        columns.append(b.Div(column, b.Sqrt(b.Slice(column, [step], [step + 1], [-2]))))
        x = b.Sub(x, b.Mul(columns[-1], _turned(b, columns[-1])))
    return b.Concat(*columns, axis=-1)


@flex("SelfAdjointEigV2", "Svd")
def spectrum(b: Context, x: Value) -> list[Value]:
    """Eigenvalues rise, and singular values fall. Of a symmetric matrix the lower half counts."""
    if any(is_read(b, tensor) for tensor in b.operator.outputs[1:]):
        raise b.unsupported("with its vectors, whose signs no two runtimes agree on,")
    if b.input(0).is_complex:
        raise b.unsupported("on complex numbers")
    x, (rows, columns), is_svd = b.cast(x, DOUBLE), b.fixed_dims(x, -2), op_name(b) == "Svd"
    if is_svd:
        x = b.MatMul(x, _turned(b, x)) if rows < columns else b.MatMul(_turned(b, x), x)
    else:
        x = b.Add(b.Trilu(x, upper=0), _turned(b, b.Trilu(x, np.int64(-1), upper=0)))
    values = diagonals_of(b, _diagonalised(b, x))
    values = b.node("TopK", values, [_order(b, x)], largest=is_svd, outputs=2).outputs[0]
    return [b.Sqrt(b.Max(values, 0)) if is_svd else values] * len(b.operator.outputs)


def _diagonalised(b: Context, x: Value) -> Value:
    """Jacobi's method: each round turns one pair of axes so that their shared entry is 0."""
    count, body = _order(b, x), b.nested("turn")
    pairs = np.stack(np.triu_indices(count, 1), 1).astype(np.int64)
    if not len(pairs):
        return x
    index, goes_on = (body.parameter(ir.TensorType(dtype), []) for dtype in (INT64, BOOL))
    matrix = body.parameter(x.type, b.dims(x))
    pair = body.Gather(_identity(b, x), body.Gather(pairs, body.Mod(index, len(pairs))))
    block = body.MatMul(body.MatMul(pair, matrix), _turned(body, pair))
    first, shared, second = (
        body.Slice(block, [i, j], [i + 1, j + 1], [-2, -1]) for i, j in ((0, 0), (0, 1), (1, 1))
    )
    gap, twice = body.Sub(second, first), body.Mul(shared, 2)
    root = body.Sqrt(body.Max(body.Add(body.Mul(gap, gap), body.Mul(twice, twice)), 1e-300))
    tangent = body.Div(twice, body.Add(gap, body.Where(body.Less(gap, 0), body.Neg(root), root)))
    secant = body.Sqrt(body.Add(body.Mul(tangent, tangent), 1))
    turn = body.Div(body.Add(np.eye(2), body.Mul(tangent, np.array([[0.0, 1], [-1, 0]]))), secant)
    change = body.MatMul(body.MatMul(_turned(body, pair), body.Sub(turn, np.eye(2))), pair)
    whole = body.Add(_identity(b, x), change)
    turned = body.MatMul(body.MatMul(_turned(body, whole), matrix), whole)
    y = b.Loop(np.int64(_SWEEPS * len(pairs)), None, x, body=body.close([goes_on, turned]))
    y.shape = x.shape
    return y
