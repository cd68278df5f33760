import numpy as np
import pytest

from tests.importers.tflite.flatbuffer import Net, run_steps, schema
from tests.support import assert_valid

SEEDED = schema.RandomOptionsT(3, 4)


def both_draws(net, y):
    net.returns(y)
    model = net.translate().model
    assert_valid(model)
    [[ours]], [[again]] = (run_steps(model, [net.feed]) for _ in range(2))
    [[theirs]] = net.litert()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_array_equal(ours, again)
    return ours, theirs


@pytest.mark.parametrize("name", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_the_distribution_is_litert_s(name, is_fed):
    net = Net()
    shape = net.input([100, 200]) if is_fed else [100, 200]
    draws = both_draws(net, net.op(name, [shape], SEEDED, np.float32))
    deciles = [np.quantile(draw, np.arange(1, 10) / 10) for draw in draws]
    np.testing.assert_allclose(*deciles, atol=0.06 * draws[1].std())


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_multinomial(dtype):
    net = Net()
    logits = net.input([[0.0, 1.0, 2.0], [3.0, -np.inf, 3.0]])
    draws = both_draws(net, net.op("MULTINOMIAL", [logits, np.int32(9000)], SEEDED, dtype))
    shares = [(draw[..., None] == np.arange(3)).mean(axis=1) for draw in draws]
    np.testing.assert_allclose(*shares, atol=0.03)
