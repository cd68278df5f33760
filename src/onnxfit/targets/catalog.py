"""Finding a target's profile, by its name or its file."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxfit.errors import InputError, UsageError
from onnxfit.options import PathLike
from onnxfit.targets.document import parse_profile
from onnxfit.targets.installed import InstalledKernels
from onnxfit.targets.profile import Profile

BUILT_IN = ("generic", "cpu", "cuda", "webgpu", "openvino", "myriad")

_PROFILES = Path(__file__).with_name("profiles")
_MOST_BYTES = 4_000_000


def load_profile(target: PathLike) -> Profile:
    """Return a built-in profile by its name, or read one from a file."""
    if isinstance(target, str) and target.lower() in BUILT_IN:
        return _built_in(target.lower())
    path = Path(target)
    if not path.suffix and not path.exists():
        raise UsageError(
            f"unknown target {str(target)!r}; name one of {', '.join(BUILT_IN)},"
            " or a profile's file"
        )
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is not a profile: it has more than {_MOST_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a profile: TOML is text, saved as UTF-8") from None
    return parse_profile(text, str(path))


def list_profiles() -> list[Profile]:
    """Return the built-in profiles."""
    return [_built_in(name) for name in BUILT_IN]


@cache
def _built_in(name: str) -> Profile:
    text = (_PROFILES / f"{name}.toml").read_text("utf-8")
    profile = parse_profile(text, name, check_operators=False)
    if profile.provider and not profile.plugin:
        return replace(profile, operators=InstalledKernels(profile.provider, profile.operators))
    return profile
