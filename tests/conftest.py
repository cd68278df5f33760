import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["DOTNET_CLI_TELEMETRY_OPTOUT"] = "1"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # So that channels first runs on any processor.

import pytest
from hypothesis import HealthCheck, settings

from onnxfit.installation import onnxruntime_release

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LOCKED_ONNXRUNTIME = (1, 32)
WHAT_OLDER_RELEASES_LACK = {
    "test_bitcast": "opset 26",
    "test_depth_and_space": "int8 kernels",
    "test_top_k": "8-bit kernels",
    "test_reverse_sequence": "sequences of length 0",
    "test_settings_follow_their_operator": "a ReduceSum over no axes",
    "test_a_mean_over_the_image_is_a_pool": "negative axes on an empty input",
    "test_argmax_over_planes_breaks_ties_the_same_way": "negative axes on an empty input",
    "test_a_residual_network_stays_in_the_blocked_layout": "a blocked Mul",
    "test_a_rotary_embedding_keeps_its_fusion": "that fusion",
    "test_a_product_after_a_batch_first_transpose_loads": "a fused MatMul with a vector",
    "test_a_lowering_passes_its_operator_s_cases": "the opsets of ONNX's own cases",
    "test_onnx_s_own_cases_keep_their_answers_down_and_up_again": "the opsets of ONNX's own cases",
    "test_every_float32_operator_case_converts": "a right Attention",
}
"""These ask ONNX Runtime itself for what its oldest supported release does not have."""


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run each test's first case only")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        firsts = {}
        for item in items:
            firsts.setdefault((item.path, item.originalname), item)
        kept = set(firsts.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = firsts.values()
    if onnxruntime_release() < LOCKED_ONNXRUNTIME:
        for item in items:
            if lacking := WHAT_OLDER_RELEASES_LACK.get(item.originalname):
                item.add_marker(pytest.mark.skip(f"this ONNX Runtime may lack {lacking}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    """CI installs every runtime, so a skip there means that something went untested."""
    if report.skipped and os.environ.get("ONNXFIT_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report
