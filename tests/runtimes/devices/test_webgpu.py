import numpy as np

RUNNER = "webgpu"


def test_float16_overflows_for_real(device, saved):
    path = saved("(float16[4] x) => (float16[4] y) { square = Mul(x, x)  y = Div(square, x) }")

    with device.load(path) as loaded:
        y = loaded.run({"x": np.array([2, 3, 1000, -1000], np.float16)})["y"]

    np.testing.assert_array_equal(y, [2, 3, np.inf, -np.inf])
    assert list(loaded.fallback_nodes) == []
    assert list(device.versions()) == ["onnxruntime", "onnxruntime-ep-webgpu"]


def test_sums_are_float16_too(device, saved):
    path = saved(
        "(float16[1, 8192] x, float16[8192, 1] w) => (float16[1, 1] y) { y = MatMul(x, w) }"
    )
    ones = np.ones((1, 8192), np.float16)

    with device.load(path) as loaded:
        assert loaded.run({"x": ones, "w": ones.reshape(-1, 1)})["y"] == 2048


def test_names_the_nodes_that_fall_back_to_the_cpu(device, saved):
    path = saved("(float[2, 2] x) => (float y) { [first] r = Relu(x)  [second] y = Det(r) }")

    with device.load(path) as loaded:
        assert list(loaded.fallback_nodes) == ["second"]
        assert loaded.run({"x": np.array([[2, -1], [0, 3]], np.float32)})["y"] == 6
