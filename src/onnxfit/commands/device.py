"""Starting the runtime that a job's target names, if this machine has it."""

from __future__ import annotations

from onnxfit.errors import MissingRuntimeError, UsageError
from onnxfit.importers.source import Workspace
from onnxfit.runtimes.devices import RUNNERS, Device, open_device
from onnxfit.targets import Profile


def find_device(
    profile: Profile, workspace: Workspace, notes: list[str], *, writes_ir: bool = False
) -> Device | None:
    """Start the target's own runtime. Unless it has IR to write, its absence only adds a note."""
    options = workspace.options
    if writes_ir and not (profile.runner and RUNNERS[profile.runner].writes_ir):
        raise UsageError("a .xml output is OpenVINO IR; add --target openvino or --target myriad")
    is_this_cpu = profile.is_verifier and options.target_python is None
    if not writes_ir and (not profile.runner or is_this_cpu or not options.verify):
        return None
    try:
        return open_device(profile, options, workspace.cleanup)
    except MissingRuntimeError as error:
        if writes_ir or options.target_python is not None:
            raise
        notes.append(f"Checked against the profile and the simulation only: {error}.")
        return None
