"""The real runtimes behind the targets."""

import tempfile
from contextlib import ExitStack

from onnxfit.errors import MissingRuntimeError, RunnerError
from onnxfit.options import Options
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.devices.device import RUNNERS, Device, Loaded, Refusal
from onnxfit.targets.profile import Profile

__all__ = ["RUNNERS", "Device", "Loaded", "Refusal", "open_device"]


def open_device(profile: Profile, options: Options, cleanup: ExitStack) -> Device:
    """Start the target's runtime, which lives until ``cleanup`` closes.

    Raises ``MissingRuntimeError``, with the reason and the cure, if it cannot work here.
    """
    if not profile.runner:
        raise MissingRuntimeError(f"the target {profile.name} has no runtime of its own")
    runner, python = RUNNERS[profile.runner], options.target_python
    title = profile.runtime or runner.title.format(profile.provider)
    cure = runner.cure.format(profile.plugin.replace("_", "-") or "a build of ONNX Runtime with it")
    with ExitStack() as started:
        # A runner that is killed cannot remove its own temporary files.
        scratch = {"TMPDIR": started.enter_context(tempfile.TemporaryDirectory(prefix="onnxfit-"))}
        try:
            child = Child(runner.script, title, options.limits, python=python, environment=scratch)
            device = Device(started.enter_context(child), profile)
        except (MissingRuntimeError, RunnerError) as error:
            raise MissingRuntimeError(f"{str(error).rstrip('. ')}; {cure}") from None
        cleanup.enter_context(started.pop_all())
    return device
