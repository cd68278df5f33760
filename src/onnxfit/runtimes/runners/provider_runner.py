"""An execution provider of ONNX Runtime, built in or a plugin, as an application uses it."""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import ort_runner, wire
else:
    import ort_runner
    import wire

# Later sessions reuse the adapter and its compiled shaders.
_QUICKER = {"WebGpuExecutionProvider": {"preserveDevice": "1"}}


def start(trial: bytes, provider: str, **setup: Any) -> dict[str, Any]:
    """Show that a provider works, by running a model of one float16 input, ``x``, on it."""
    ort.disable_telemetry_events()  # Older releases do not read the variable.
    plugin, settings = setup["plugin"], setup["settings"]
    try:
        _session(trial, provider, **setup).run(None, {"x": np.ones(1, np.float16)})
    except ort.capi.onnxruntime_pybind11_state.EPFail as error:
        if "Failed to get a WebGPU adapter" in str(error):
            raise wire.MissingRuntime("there is no adapter that it can use") from None
        raise
    versions, spelt = {"onnxruntime": ort.__version__}, ", ".join(map("=".join, settings.items()))
    notes = [f"Set the provider options {spelt} to reproduce the checked result."] if spelt else []
    if (device := _plugin_device(provider, plugin)) is not None:
        versions[plugin.replace("_", "-")] = device.ep_metadata.get("version", "unknown")
        if device.device.type == ort.OrtHardwareDeviceType.CPU:
            notes.append(f"{provider} found no device, so it ran on an emulator in software.")
    return {"versions": versions, "notes": notes}


def compile_model(key: int, path: str, provider: str, **setup: Any) -> dict[str, Any]:
    """Load a file with every optimisation on."""
    session = ort_runner.SESSIONS[key] = _session(path, provider, **setup)
    # Before 1.24 there is no telling which nodes the provider took.
    parts: Any = getattr(session, "get_provider_graph_assignment_info", list)()
    return {
        "placement": [
            (node.name or node.op_type, node.op_type, part.ep_name == provider)
            for part in parts
            for node in part.get_nodes()
            if not node.op_type.startswith("Memcpy")
        ],
        "output_shapes": {
            output.name: tuple(size if isinstance(size, int) else None for size in output.shape)
            for output in session.get_outputs()
            if output.shape  # A scalar and an unknown rank look the same.
        },
    }


def _session(
    model: bytes | str, provider: str, plugin: str, settings: dict[str, str], config: dict[str, str]
) -> Any:
    options, providers = ort_runner.quiet_options(), None
    for entry in {"session.record_ep_graph_assignment_info": "1", **config}.items():
        options.add_session_config_entry(*entry)
    settings = {**_QUICKER.get(provider, {}), **settings}
    if (device := _plugin_device(provider, plugin)) is not None:
        options.add_provider_for_devices([device], settings)
    elif provider in (available := ort.get_available_providers()):
        providers = [(provider, settings)]
    else:
        raise wire.MissingRuntime(f"this build has only {', '.join(available)}")
    if provider == "CUDAExecutionProvider" and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # Finds the CUDA libraries that pip installed.
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    if provider not in session.get_providers():  # ONNX Runtime only warns, and takes the CPU.
        raise wire.MissingRuntime("its libraries or its device did not load")
    return session


@functools.cache
def _plugin_device(provider: str, plugin: str) -> Any:
    """Register a plugin and return its device, or None for a built-in provider."""
    if not plugin or provider in ort.get_available_providers():
        return None
    # This takes effect only on a machine with no GPU.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    library = importlib.import_module(plugin).get_library_path()
    ort.register_execution_provider_library(provider, library)
    for device in ort.get_ep_devices():
        if device.ep_name == provider:
            return device
    raise wire.MissingRuntime("there is no adapter")


if __name__ == "__main__":
    wire.serve(start, compile_model, ort_runner.run, ort_runner.unload)
