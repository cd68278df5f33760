import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.recording.selection import MOST_CALLS, Selection


@given(st.lists(st.tuples(st.integers(1, 200), st.floats(0, 1e6)), min_size=1, max_size=60))
def test_a_few_calls_reach_close_to_every_extreme(calls):
    selection = Selection()
    for size, peak in calls:
        selection.offer({"x": np.full(size, -peak), "large": np.array([1e9])})
    assert 0 in selection.kept and len(selection.kept) <= MOST_CALLS
    for every, kept in zip(np.array(calls).T, np.array(calls)[[*selection.kept]].T, strict=True):
        assert every.max() - kept.max() <= np.ptp(every) / 8
        assert kept.min() - every.min() <= np.ptp(every) / 8


def test_a_long_decoding_keeps_early_and_late_steps_and_writes_seldom():
    selection, fixed = Selection(), np.ones(50_000, np.float32)
    written = sum(
        selection.offer({f"past.{n}.key": np.ones(step) for n in range(9)} | {"encoded": fixed})
        for step in range(2000)
    )
    assert {0, 1} <= selection.kept and max(selection.kept) > 1700 and written < 100
