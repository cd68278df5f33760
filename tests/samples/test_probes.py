import numpy as np
import pytest

from tests.samples.trial import trial
from tests.support import normal

IMAGE = "(float[1,3,32,32] x) => (float[1,3,32,32] y) { y = Relu(x) }"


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


def test_positions_with_no_table_are_probed_far_out():
    text = "(int64[1,4] position_ids) => (float[1,4] y) { y = Cast<to=1>(position_ids) }"
    feed = trial(text).probes()["positions up to 8192"]
    assert feed["position_ids"].tolist() == [[8189, 8190, 8191, 8192]]
