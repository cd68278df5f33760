import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxfit
from tests.precision import graphs
from tests.precision.rounding import run_rounded
from tests.support import normal, relative_error, run

UNSEEN = [(1, 1, 1), (3, 37, 1), (1, 1500, 1), (2, 9, 300), (2, 9, 1e5), (2, 9, 1e-4)]
"""Batch, length and scale."""


@settings(max_examples=25)
@given(
    st.sampled_from(["layer norm", "rms norm"]), graphs.steps(graphs.LAYERS, 2), st.integers(0, 99)
)
def test_a_result_is_right_at_sizes_and_scales_that_it_never_saw(norm, steps, seed):
    source = graphs.build([(norm, 0), ("dense", 0), *((k, min(b, 1)) for k, b in steps)], seed)
    result = onnxfit.convert(source, precision="fp16", data={"v0": normal(2, 6, graphs.WIDTH)})
    assert result.narrow_share > 0.2
    for batch, length, scale in UNSEEN:
        feed = {"v0": normal(batch, length, graphs.WIDTH, std=scale, seed=seed)}
        (got,), (wanted,) = run_rounded(result.model, feed), run(source, feed)
        assert np.isfinite(got).all()
        assert relative_error(got, wanted) < 1e-2, (batch, length, scale)
