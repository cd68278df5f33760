import numpy as np
import pytest

from onnxfit.errors import UnsupportedError
from tests.support import normal


@pytest.mark.parametrize(
    "equation",
    ["abc,cde->abde", "aecd,abcd->acbe", "abcd,cde->abe", "...c,cd->...d", "a,b->ba", "ab,ab->a",
     "abc,c->ab", "a,abc->cb", "abcd,ade->aecb", "...ab,...bc->...ac", "ab,ab->"],
)  # fmt: skip
def test_an_einsum_of_two_is_a_matrix_product(tf, same, equation):
    def sample(first):
        sizes = dict(zip("abcde.", (first, 3, 4, 5, 2, 2), strict=True))
        terms = equation.partition("->")[0].split(",")
        return [normal(*(sizes[k] for k in term.replace("...", ".."))) for term in terms]

    result = same(lambda x, y: tf.einsum(equation, x, y), sample(2), sample(1), dynamic=range(4))
    assert (result.operators["MatMul"], result.operators["Einsum"]) == (1, 0)


@pytest.mark.parametrize("align", ["RIGHT_LEFT", "LEFT_RIGHT"])
def test_diagonals(tf, same, align):
    def diagonals(x):
        linalg, found = tf.linalg, []
        for k in (0, 1, -2, (-1, 2), (1, 2), (-2, -1)):
            part = tf.raw_ops.MatrixDiagPartV3(input=x, k=k, padding_value=7.0, align=align)
            part = tf.compat.v1.placeholder_with_default(part, None)  # Its inferred rank is wrong.
            found += [part, linalg.set_diag(x, -part, k=k, align=align)]
            found += [linalg.diag(part, k=k, padding_value=3, align=align)]
        return [found, linalg.tensor_diag_part(linalg.tensor_diag(x[0])), linalg.trace(x)]

    same(diagonals, [normal(2, 3, 4)], [normal(1, 5, 3)], dynamic=(0, 1, 2))


@pytest.mark.parametrize("order", [1, 3, 6])
def test_linear_algebra(tf, same, order):
    def algebra(x, right):
        linalg = tf.linalg
        factor = linalg.cholesky(tf.matmul(x, x, transpose_b=True) + tf.eye(order))
        return [
            *(linalg.inv(x), linalg.inv(x, adjoint=True), linalg.solve(x, right), factor),
            *(linalg.det(x), linalg.slogdet(x), linalg.cholesky_solve(factor, right)),
            *(linalg.eigvalsh(x), linalg.svd(x)[0], linalg.svd(right, compute_uv=False)),
        ]

    swapped = np.eye(order, dtype=np.float32)[None, ::-1]  # Its first pivot would be 0.
    samples = [normal(3, order, order), normal(3, order, 2)], [swapped, normal(1, order, 2)]
    same(algebra, *samples, tolerance=1e-4)


def test_an_inverse_needs_a_known_size(tf, traced):
    with pytest.raises(UnsupportedError, match="MatrixInverse of a size that is dynamic"):
        traced(tf.linalg.inv, [None, None])


def test_eigenvectors_are_refused(tf, traced):
    with pytest.raises(UnsupportedError, match="whose signs no two runtimes agree on"):
        traced(tf.linalg.eigh, [3, 3])
