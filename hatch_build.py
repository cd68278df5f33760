"""Depend on the build of ONNX Runtime that is installed already, if there is one.

onnxruntime, onnxruntime-gpu and the others all install into one folder, and no metadata can say
"any of these". A plain dependency would write the CPU build over the user's.
"""

import subprocess
import sys
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface

LIST_BUILDS = (
    "from importlib.metadata import packages_distributions as owners;"
    "print(*owners().get('onnxruntime', []))"
)


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        # With no version: another release of a build may need other drivers.
        runtime = other_builds() or [self.config["onnxruntime"]]
        metadata["dependencies"] = [*self.config["dependencies"], *runtime]


def other_builds() -> list[str]:
    # -E, because pip hides the installed packages from a build through the environment.
    command = [installing_python(), "-E", "-P", "-c", LIST_BUILDS]
    return sorted(set(subprocess.check_output(command, text=True).split()) - {"onnxruntime"})


def installing_python() -> str:
    """Return the Python that runs pip. uv builds where that cannot be known."""
    prefix = Path(sys.prefix)
    if not prefix.name.startswith("pip-build-env-"):
        return sys.executable
    # Under its "venv-isolation", pip builds in an environment that records what made it.
    settings = (prefix / "pyvenv.cfg").read_text("utf-8")
    return settings.partition("\ncommand = ")[2].partition(" -m venv")[0]
