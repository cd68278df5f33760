"""ONNX Runtime's own list of its kernels. Run as a script, this prints the list as JSON."""

from __future__ import annotations

import json
import os
import sys
from typing import Any


def available_providers() -> list[str]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return list(onnxruntime.get_available_providers())


def list_kernels(provider: str) -> list[dict[str, Any]]:
    if provider not in available_providers():
        return []
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    return [
        {
            "domain": kernel.domain,
            "op": kernel.op_name,
            "versions": kernel.version_range,
            "types": kernel.type_constraints,
        }
        for kernel in get_all_opkernel_def()
        if kernel.provider == provider
    ]


if __name__ == "__main__":
    json.dump(list_kernels(sys.argv[1]), sys.stdout)
