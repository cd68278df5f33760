"""Starting the runtime that a job's target names, if this machine has it."""

from dataclasses import replace

from onnxfit.errors import MissingRuntimeError, RunnerError, UsageError
from onnxfit.graph.names import name_of
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import schema_of
from onnxfit.importers.source import Workspace
from onnxfit.runtimes.devices import RUNNERS, Device, Refusal, open_device
from onnxfit.targets import Profile
from onnxfit.targets.profile import likeness

_MOST_REFUSALS = 12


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


def named(refusal: Refusal, device: Device | None) -> tuple[str, object]:
    """Return the name and the likeness of the node that a runtime refuses, if there is one."""
    if device is None or (found := device.refused_node(refusal)) is None:
        return "", None
    model, node = found
    return name_of(node), likeness(node, types_of(node, schema_of(model, node)))


def without_refused(profile: Profile, refusal: Refusal, device: Device | None) -> Profile:
    """Return a profile that lacks what the runtime has refused, so that it is lowered next time."""
    name, kind = named(refusal, device)
    if kind is None:
        raise refusal
    if kind in profile.refused or len(profile.refused) == _MOST_REFUSALS:
        raise RunnerError(f"{refusal} The node that it refuses is {name!r}.")
    return replace(profile, refused={**profile.refused, kind: str(refusal)})
