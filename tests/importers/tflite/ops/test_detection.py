import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfit
from tests.importers.tflite.flatbuffer import Net, assert_close, integers, run_steps
from tests.support import assert_valid, normal, op_counts, run

seeds = st.integers(0, 1000)


def boxes_and_scores(count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 1, (count, 4)).astype(np.float32)  # Some are flipped.
    return corners, rng.uniform(0, 1, count).astype(np.float32)


def suppression(boxes, scores, *settings, fed=False):
    net = Net()
    operands = [net.input(a) if fed else net.const(a) for a in settings]
    name, outputs = "NON_MAX_SUPPRESSION_V4", [np.int32, np.int32]
    if len(settings) == 4:
        name, outputs = "NON_MAX_SUPPRESSION_V5", [np.int32, np.float32, np.int32]
    return net.check(net.op(name, [net.input(boxes), net.input(scores), *operands], None, outputs))


@given(
    st.integers(1, 30),
    seeds,
    st.integers(1, 12),
    st.sampled_from([0.1, 0.5, 1.0]),
    st.sampled_from([-1.0, 0.3, 2.0]),
    st.sampled_from([(), (0.0,), (0.3,)]),
    st.booleans(),
)
def test_suppression(count, seed, most, overlap, least, sigma, fed):
    suppression(*boxes_and_scores(count, seed), most, overlap, least, *sigma, fed=fed)


@pytest.mark.parametrize("fed", [False, True])
def test_an_overlap_at_the_threshold_suppresses(fed):
    suppression([[0.0, 0, 1, 2], [0, 0, 1, 1]], [0.9, 0.8], 2, 0.5, 0.0, fed=fed)


def test_padding_to_a_count_that_is_fed_survives_simplification(tmp_path):
    net = Net()
    operands = [*map(net.input, (*boxes_and_scores(3, 0), 5)), 0.5, 0.0]
    net.returns(net.op("NON_MAX_SUPPRESSION_V4", operands, None, [np.int32] * 2))
    onnxfit.convert(net.save(tmp_path / "net.tflite"), tmp_path / "net.onnx", verify=False)
    feed = {f"t0_{index}": sample for index, sample in enumerate(net.feed)}
    assert_close(run(tmp_path / "net.onnx", feed)[0], net.litert()[0][0])


def test_a_threshold_of_zero_keeps_one_box():
    suppression([[0.0, 0, 1, 1], [2, 2, 3, 3]], [0.8, 0.9], 2, 0.0, 0.0)


def test_hard_suppression_needs_no_loop():
    counts = op_counts(suppression(*boxes_and_scores(9, 0), 4, 0.5, 0.1, 0.0))
    assert (counts["NonMaxSuppression"], counts["Loop"]) == (1, 0)


def check_detector(net, operands, **options):
    """LiteRT leaves the unused rows of fast suppression unwritten, and ours are zeros."""
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    net.returns(net.op("TFLite_Detection_PostProcess", operands, options, [np.float32] * 4))
    expected, model = net.litert()[0], net.translate().model
    assert_valid(model)
    actual, per_box = run_steps(model, [net.feed])[0], options["max_classes_per_detection"]
    rows = np.arange(options["max_detections"] * per_box)
    is_used = rows < expected[3]
    if not options["use_regular_nms"]:
        is_used = (rows // per_box < expected[3]) & (rows % per_box < options["num_classes"])
    for listed in expected[:3]:
        listed[:, ~is_used] = 0
    for got, wanted, port in zip(actual, expected, model.graph.outputs, strict=True):
        assert_close(got, wanted)
        assert port.shape == wanted.shape


@given(
    seeds,
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
    st.integers(1, 8),
    st.integers(1, 3),
    st.sampled_from([0.0, 0.7, 2.0]),
    st.sampled_from([4, 6]),
)
def test_detectors(seed, classes, background, regular, most, per_box, least, code_size):
    net, rng = Net(), np.random.default_rng(seed)
    operands = [
        net.input(normal(1, 20, code_size, seed=seed)),
        net.input(rng.uniform(0, 1, (1, 20, classes + background)).astype(np.float32)),
        rng.uniform(0.3, 0.7, (20, 4)).astype(np.float32),
    ]
    check_detector(
        net,
        operands,
        num_classes=classes,
        use_regular_nms=regular,
        max_detections=most,
        max_classes_per_detection=per_box,
        detections_per_class=per_box + 1,
        nms_score_threshold=least,
        nms_iou_threshold=0.4,
    )


@given(seeds, st.booleans(), st.sampled_from([0.0, 0.5]))
def test_quantised_detectors_break_ties_as_litert_does(seed, regular, least):
    net = Net()
    operands = [
        net.input(integers(1, 40, 4, dtype=np.uint8, seed=seed), quant=(0.03, 128)),
        net.input(integers(1, 40, 4, dtype=np.uint8, high=2, seed=seed), quant=(0.25, 0)),
        net.const(integers(40, 4, dtype=np.uint8, low=60, high=200), quant=(0.004, 0)),
    ]
    check_detector(
        net,
        operands,
        num_classes=3,
        use_regular_nms=regular,
        max_detections=30,
        max_classes_per_detection=1,
        nms_score_threshold=least,
        nms_iou_threshold=0.5,
    )


@pytest.mark.parametrize("quant", [None, (0.02, 128)])
def test_a_detector_that_finds_little_passes_verification(quant, tmp_path):
    net = Net()

    def head(*shape):
        sample = integers(*shape, dtype=np.uint8) if quant else normal(*shape)
        # The values on the way leave LiteRT's memory dirty for the detections.
        return net.op("RESHAPE", [net.op("TILE", [net.input(sample, quant), [1, 1, 1]]), shape])

    anchors = net.const(np.full((40, 4), 160, np.uint8) if quant else np.ones((40, 4), "f"), quant)
    options = dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 5.0)
    options |= {"num_classes": 2, "max_detections": 30, "max_classes_per_detection": 3}
    options |= {"nms_score_threshold": 1.0, "nms_iou_threshold": 0.5}
    operands = [head(1, 40, 4), head(1, 40, 2), anchors]
    net.returns(net.op("TFLite_Detection_PostProcess", operands, options, [np.float32] * 4))
    names = (net.graph.tensors[index].name for index in net.graph.inputs)
    data = [dict(zip(names, net.feed, strict=True))]
    onnxfit.convert(net.save(tmp_path / "net.tflite"), tmp_path / "net.onnx", data=data)
    assert 0 < run(tmp_path / "net.onnx", data[0])[3] < 30
