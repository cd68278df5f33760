"""Profiles of earlier formats, which users have stored."""

from typing import Any

# Format 1 left these to the name of the provider or the runner.
_IMPLIED: dict[object, dict[str, Any]] = {
    "CPUExecutionProvider": {"passes": ["ort-cpu"], "widens_float16": True, "is_verifier": True},
    "CUDAExecutionProvider": {
        "uses_tf32": True,
        "provider_options": {"use_tf32": "0"},
    },
    "WebGpuExecutionProvider": {"plugin": "onnxruntime_ep_webgpu"},
}
_WEBGPU = {"runner": "onnxruntime", "runtime": "WebGPU", "provider": "WebGpuExecutionProvider"}
_FLAGS = {
    "negative-indices": ("negative_indices", False),
    "bool-outputs": ("compares_bool_outputs", True),
    "conv-channels": ("pads_conv_channels", True),
    "spelled-batch": ("splits_batch", True),
}
"""Each workaround's key in format 1, and the value that asked for it."""


def from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    new = {"custom_operators": "provider" in old, **old}
    new |= _WEBGPU if old.get("runner") == "webgpu" else {}
    flags = {name: pair for name, pair in _FLAGS.items() if type(old.get(pair[0])) is bool}
    wanted = [name for name, (key, value) in flags.items() if new.pop(key) == value]
    return {"workarounds": wanted, **_IMPLIED.get(str(new.get("provider")), {}), **new}
