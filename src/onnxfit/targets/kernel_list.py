"""What an installed ONNX Runtime says of itself. Run as a script, this prints it as JSON.

It needs only that runtime, from release 1.16 on.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

_IDENTITY = bytes.fromhex(
    "3a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a020801"
)
"""The graph of a model that copies one float, without its IR version and its opset."""


def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def list_kernels(provider: str) -> list[dict[str, Any]]:
    ort = runtime()
    if provider not in (available := ort.get_available_providers()):
        return []
    if "CUDAExecutionProvider" in available and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # Listing loads every provider, and pip's CUDA is not on the path.
    return [
        {
            "domain": kernel.domain,
            "op": kernel.op_name,
            "versions": kernel.version_range,
            "types": kernel.type_constraints,
        }
        for kernel in ort.capi._pybind_state.get_all_opkernel_def()
        if kernel.provider == provider
    ]


def _loads(ir_version: int, opset: int) -> bool:
    model = bytes([0x08, ir_version]) + _IDENTITY + bytes([0x42, 2, 0x10, opset])
    try:
        runtime().InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception:  # noqa: BLE001 - each release has its own types.
        return False
    return True


if __name__ == "__main__":
    runtime().disable_telemetry_events()  # Older releases do not read the variable.
    facts = {
        "version": runtime().__version__,
        "max_ir_version": next(version for version in range(30, 3, -1) if _loads(version, 13)),
        "max_opset": next(opset for opset in range(60, 6, -1) if _loads(7, opset)),
    }
    # On lines of their own, after what a wrapper printed. Listing may crash.
    print(f"\n{json.dumps({**facts, 'kernels': []})}", flush=True)
    print(f"\n{json.dumps({**facts, 'kernels': list_kernels(sys.argv[-1])})}")
