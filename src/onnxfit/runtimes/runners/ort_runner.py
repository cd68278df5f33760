"""ONNX Runtime: several sessions, each under a key."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire

SESSIONS: dict[int, Any] = {}
BFLOAT16 = 16


def version() -> str:
    return str(ort.__version__)


def load(key: int, model: bytes | str, root: str | None, optimise: bool) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if root is not None:
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", root
        )
    if not optimise:
        # Weights stay mapped, and the file's order casts each one only as it is needed.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_mem_pattern = False
    SESSIONS[key] = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(key: int, feed: dict[str, Any]) -> dict[str, Any]:
    session = SESSIONS[key]
    names = [port.name for port in session.get_outputs()]
    ports = (*session.get_inputs(), *session.get_outputs())
    if all(port.type != "tensor(bfloat16)" for port in ports):
        return dict(zip(names, session.run(None, feed)))
    values = session.run_with_ort_values(None, {k: _to_value(v) for k, v in feed.items()})
    return dict(zip(names, map(_to_array, values)))


def unload(key: int) -> None:
    SESSIONS.pop(key, None)


def _to_value(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Any:
    if value.element_type() != BFLOAT16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    widened = np.frombuffer(raw, np.uint16).astype(np.uint32) << 16
    return widened.view(np.float32).reshape(value.shape())


if __name__ == "__main__":
    wire.serve(version, load, run, unload)
