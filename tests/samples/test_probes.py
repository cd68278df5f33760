import numpy as np
import pytest

from tests.samples.trial import i64, trial
from tests.support import normal

IMAGE = "(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Relu(x) }"
TEXT = """(int64[B,L] ids, int64[B,L] mask) => (float[B,L,4] y) {
    words = Gather(table, ids)
    length = Shape<start=1>(ids)
    places = Slice(positions, zero, length)
    y = Add(words, places)
}"""
TEXT_WEIGHTS = {"table": normal(500, 4), "positions": normal(80, 4), "zero": i64(0)}


def test_generated_pixels_are_probed_at_full_scale():
    ((label, feed),) = trial(IMAGE).probes().items()
    assert label == "pixels up to 255"
    assert feed["x"].max() == pytest.approx(255) and feed["x"].min() >= 0


def test_generated_audio_is_probed_at_full_scale():
    text = "(float[1,1,800] x) => (float[1,2,792] y) { y = Conv(x, w) }"
    feed = trial(text, {"w": normal(2, 1, 9)}).probes()["audio up to 32768"]
    assert np.abs(feed["x"]).max() == pytest.approx(32768)


def test_the_users_own_scale_is_believed():
    assert not trial(IMAGE, data={"x": normal(1, 3, 32, 32)}).probes()


def test_a_longer_text_repeats_the_users_and_stays_within_the_table_of_positions():
    data = {"ids": [[1, 2, 3], [4, 5, 0]], "mask": [[1, 1, 0], [1, 1, 0]]}
    feed = trial(TEXT, TEXT_WEIGHTS, data=data).probes()["length 80"]
    assert feed["ids"].tolist() == [([1, 2, 3] * 27)[:80]]
    assert feed["mask"].tolist() == [[1] * 80]


def test_a_fixed_length_is_not_probed():
    assert not trial(TEXT, TEXT_WEIGHTS, sample_shape={"L": 9}).probes()


def test_positions_with_no_table_are_probed_far_out():
    text = "(int64[1,4] position_ids) => (float[1,4] y) { y = Cast<to=1>(position_ids) }"
    feed = trial(text).probes()["positions up to 8192"]
    assert feed["position_ids"].tolist() == [[8189, 8190, 8191, 8192]]
