import numpy as np
import pytest

import onnxfit
from tests.support import normal, proto, relative_error, run

TEXT = """(int64[B,L] ids) => (float[B,L,2000] logits) {
    words = Gather(table, ids) h = LayerNormalization(words, gain) logits = MatMul(h, head)
}"""


def decoder(change=0.0):
    table = normal(2000, 64)
    head = table.T.copy()
    head[-1, -1] += change
    return proto(TEXT, {"table": table, "head": head, "gain": np.ones(64, np.float32)})


@pytest.mark.parametrize(("precision", "share"), [("keep", 0.51), ("fp16", 0.26)])
def test_a_tied_embedding_is_stored_once(precision, share):
    source, feed = decoder(), {"ids": np.arange(1991, 2000).reshape(3, 3)}
    result = onnxfit.convert(source, precision=precision)
    assert result.model.ByteSize() < share * source.ByteSize()
    assert relative_error(run(result.model, feed), run(source, feed)) < 2e-3
    assert result.proved_share in (None, 1)


def test_one_weight_that_differs_keeps_both():
    source = decoder(change=1e-6)
    assert onnxfit.convert(source).model.ByteSize() > 0.99 * source.ByteSize()
