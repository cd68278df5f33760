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
CPU = "CPUExecutionProvider"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def version() -> str:
    return str(ort.__version__)


def load(key: int, model: bytes, root: str, optimise: bool) -> dict[str, str]:
    options = quiet_options()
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
    options = quiet_options()
    options.add_session_config_entry(DATA_FOLDER, root)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(model, options, [CPU], disabled_optimizers=["ConstantFolding"])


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


def quiet_options() -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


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
    wire.serve(version, load, try_fusions, run, unload)
