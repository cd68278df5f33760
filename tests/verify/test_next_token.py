import numpy as np
import pytest

import onnxfit
from onnxfit.report.terminal import summarise_check
from tests.support import normal, proto, run

TEXT = """(int64[B,L] input_ids) => (float[B,L,50] logits) {
    words = Gather(table, input_ids) logits = MatMul(words, head)
}"""


def test_a_decoder_is_reported_by_its_next_token():
    table, head = normal(50, 16), normal(16, 50)
    source, other = (
        proto(TEXT, {"table": table, "head": head + normal(16, 50, std=std, seed=1)})
        for std in (0, 0.3)
    )
    feed = {"input_ids": np.arange(40).reshape(2, 20)}
    (wanted,), (got,) = run(source, feed), run(other, feed)
    p, q = (np.exp(x) / np.exp(x).sum(-1, keepdims=True) for x in (wanted, got))
    result = onnxfit.check(other, source, data=feed)
    (record,) = result.outputs
    assert record.tokens == 40
    assert record.token_agreement == np.mean(wanted.argmax(-1) == got.argmax(-1)) < 1
    assert record.divergence == pytest.approx(np.sum(p * np.log(p / q), -1).mean(), rel=1e-3)
    assert "over 40 tokens" in summarise_check(result)
