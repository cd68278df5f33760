"""The real runtimes behind the targets."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

from onnxfit.errors import MissingRuntimeError, RunnerError
from onnxfit.options import Options
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.devices.device import Device, Loaded
from onnxfit.targets.profile import CPU, Profile

__all__ = ["Device", "Loaded", "open_device"]

_WEBGPU = "WebGpuExecutionProvider"


@dataclass(frozen=True)
class _Recipe:
    runner: str
    title: str
    cure: str
    provider: str | None = None


def open_device(profile: Profile, options: Options, cleanup: ExitStack) -> Device:
    """Start the target's runtime, which lives until ``cleanup`` closes.

    Raises ``MissingRuntimeError``, with the reason and the cure, if it cannot work here.
    """
    recipe = _recipe(profile)
    if profile.runner == "myriad" and options.target_python is None:
        raise MissingRuntimeError(f"{recipe.title} needs a Python of its own; {recipe.cure}")
    with ExitStack() as started:
        # A runner that is killed cannot remove its own temporary files.
        folder = started.enter_context(tempfile.TemporaryDirectory(prefix="onnxfit-"))
        try:
            child = Child(
                recipe.runner,
                recipe.title,
                options.limits,
                python=options.target_python,
                environment={"TMPDIR": folder},
            )
            started.enter_context(child)
            device = Device(child, recipe.provider)
        except (MissingRuntimeError, RunnerError) as error:
            raise MissingRuntimeError(f"{str(error).rstrip('. ')}; {recipe.cure}") from None
        cleanup.enter_context(started.pop_all())
    return device


def _recipe(profile: Profile) -> _Recipe:
    match profile.runner:
        case "onnxruntime":
            provider = profile.provider or CPU
            return _Recipe(
                "ort_runner",
                f"ONNX Runtime's {provider}",
                "install a build of ONNX Runtime that has it, and its drivers,"
                " or name such an install with --target-python",
                provider=provider,
            )
        case "webgpu":
            return _Recipe(
                "ort_runner",
                "WebGPU",
                "it needs onnxfit's webgpu extra, and a GPU with float16 shaders"
                " or a recent lavapipe named by VK_ICD_FILENAMES",
                provider=_WEBGPU,
            )
        case "openvino":
            return _Recipe(
                "openvino_runner",
                "OpenVINO",
                "install onnxfit's openvino extra, or name an install with --target-python",
            )
        case "myriad":
            return _Recipe(
                "myriad_runner",
                "OpenVINO's MYRIAD plugin",
                "point --target-python at a Python 3.9 with openvino==2021.4.2,"
                " on a system with libusb-1.0",
            )
    raise MissingRuntimeError(f"the target {profile.name} has no runtime of its own")
