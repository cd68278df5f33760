"""ONNX Runtime: several sessions, each under a key."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

SESSIONS: dict[int, Any] = {}
BFLOAT16 = 16
CPU, CUDA, WEBGPU = "CPUExecutionProvider", "CUDAExecutionProvider", "WebGpuExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
PROVIDER_OPTIONS = {
    CUDA: {"use_tf32": "0"},  # TF32 would round the nodes that were kept wide as float16 does.
    WEBGPU: {"preserveDevice": "1"},  # Later sessions reuse the adapter and its compiled shaders.
}


def version() -> str:
    return str(ort.__version__)


def load(key: int, model: bytes, root: str, optimise: bool) -> dict[str, str]:
    options = _quiet_options()
    options.add_session_config_entry(DATA_FOLDER, root)
    if not optimise:
        # Weights stay mapped, and the file's order casts each one only as it is needed.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_mem_pattern = False
    SESSIONS[key] = ort.InferenceSession(model, options, providers=[CPU])
    return {port.name: port.type for port in SESSIONS[key].get_outputs()}


def try_fusions(model: bytes, root: str) -> None:
    options = _quiet_options()
    options.add_session_config_entry(DATA_FOLDER, root)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(model, options, [CPU], disabled_optimizers=["ConstantFolding"])


def start(provider: str, trial: bytes) -> dict[str, Any]:
    """Show that a provider works, by running a model of one float16 input, ``x``, on it."""
    try:
        _session_on(provider, trial).run(None, {"x": np.ones(1, np.float16)})
    except ort.capi.onnxruntime_pybind11_state.EPFail as error:
        if "Failed to get a WebGPU adapter" in str(error):
            raise wire.MissingRuntime("there is no adapter that it can use") from None
        raise
    versions, notes = {"onnxruntime": version()}, []
    if provider == CUDA:
        notes.append("Set the provider option use_tf32=0 to reproduce the checked result.")
    if (device := _plugin_device(provider)) is not None:
        versions["onnxruntime-ep-webgpu"] = device.ep_metadata.get("version", "unknown")
        if device.device.type == ort.OrtHardwareDeviceType.CPU:
            notes.append("ONNX Runtime found no GPU, so WebGPU ran on a software adapter.")
    return {"versions": versions, "notes": notes}


def compile_model(key: int, path: str, provider: str) -> dict[str, Any]:
    """Load a file on a provider as an application would, with every optimisation on."""
    session = SESSIONS[key] = _session_on(provider, path)
    return {
        "placement": [
            (node.name or node.op_type, node.op_type, part.ep_name == provider)
            for part in session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
            if not node.op_type.startswith("Memcpy")
        ],
        "output_shapes": {
            port.name: tuple(size if isinstance(size, int) else None for size in port.shape)
            for port in session.get_outputs()
            if port.shape  # A scalar and an unknown rank look the same.
        },
    }


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    session = SESSIONS[key]
    names = [port.name for port in session.get_outputs()]
    ports = (*session.get_inputs(), *session.get_outputs())
    narrow = {port.name for port in ports if port.type == "tensor(bfloat16)"}
    if not narrow:
        return dict(zip(names, session.run(None, feed)))
    fed = {name: _to_value(array, name in narrow) for name, array in feed.items()}
    return dict(zip(names, map(_to_array, session.run_with_ort_values(None, fed))))


def unload(key: int) -> None:
    SESSIONS.pop(key, None)


def _quiet_options() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _session_on(provider: str, model: bytes | str) -> Any:
    options, providers = _quiet_options(), None
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = PROVIDER_OPTIONS.get(provider, {})
    if (device := _plugin_device(provider)) is not None:
        options.add_provider_for_devices([device], settings)
    elif provider in (available := ort.get_available_providers()):
        providers = [(provider, settings)]
    else:
        raise wire.MissingRuntime(f"this build has only {', '.join(available)}")
    if provider == CUDA:
        ort.preload_dlls()  # Finds the CUDA libraries that pip installed.
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    if provider not in session.get_providers():  # ONNX Runtime only warns, and takes the CPU.
        raise wire.MissingRuntime("its libraries or its device did not load")
    return session


@functools.cache
def _plugin_device(provider: str) -> Any:
    """Register the WebGPU plugin and return its device, or None for a built-in provider."""
    if provider != WEBGPU or provider in ort.get_available_providers():
        return None
    import onnxruntime_ep_webgpu

    # This takes effect only on a machine with no GPU.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == provider:
            return device
    raise wire.MissingRuntime("there is no adapter")


def _to_value(array: Any, wants_bfloat16: bool) -> Any:
    if wants_bfloat16 and array.dtype.name in ("bfloat16", "uint16"):
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Any:
    if value.element_type() != BFLOAT16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return wire.widen_bfloat16(np.frombuffer(raw, np.uint16).reshape(value.shape()))


if __name__ == "__main__":
    wire.serve(version, load, try_fusions, start, compile_model, run, unload)
