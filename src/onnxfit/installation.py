"""Whether the installed ONNX Runtime will do. It may be any build, of any age."""

import re
from importlib.util import find_spec
from pathlib import Path

from onnxfit.errors import MissingRuntimeError

OLDEST_ONNXRUNTIME = (1, 24)
COMMON_IR_VERSION = 11
"""The newest that every release since then reads."""

_RELEASE = re.compile(rb"""^__version__ = ["'](\d+)\.(\d+)""", re.MULTILINE)


def onnxruntime_release() -> tuple[int, int] | None:
    """Read it from the source: importing is slow, and the builds' metadata outlives their files."""
    spec = find_spec("onnxruntime")
    found = spec and spec.origin and _RELEASE.search(Path(spec.origin).read_bytes())
    return (int(found[1]), int(found[2])) if found else None


def require_onnxruntime() -> None:
    if (release := onnxruntime_release()) is None:
        raise MissingRuntimeError(
            "ONNX Runtime is not installed, or removing one build has removed another's files:"
            " pip install --force-reinstall --no-deps onnxruntime, or the build that you use"
        )
    if release < OLDEST_ONNXRUNTIME:
        has, needs = (".".join(map(str, each)) for each in (release, OLDEST_ONNXRUNTIME))
        raise MissingRuntimeError(
            f"onnxfit needs ONNX Runtime {needs} or later, and this environment has {has}."
            " Upgrade it, or install onnxfit apart (uv tool install .) and name this environment's"
            " Python with --target-python"
        )
