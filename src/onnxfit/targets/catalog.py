"""Finding a target's profile, by its name or its file."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxfit.errors import InputError, UsageError
from onnxfit.installation import onnxruntime_release
from onnxfit.options import PathLike
from onnxfit.targets.document import parse_profile
from onnxfit.targets.installed import InstalledKernels, ask_child
from onnxfit.targets.profile import Profile

BUILT_IN = (
    *("generic", "cpu", "cuda", "tensorrt", "webgpu"),
    *("openvino", "myriad", "qnn", "opencv"),
)

_PROFILES = Path(__file__).with_name("profiles")
_MOST_BYTES = 4_000_000


def load_profile(target: PathLike, python: PathLike | None = None) -> Profile:
    """Return a built-in profile by its name, or read one from a file.

    A built-in provider of ONNX Runtime has the kernels of the installation that ``python`` names.
    """
    path = Path(target)
    if isinstance(target, str) and (name := _known(target.lower())):
        return _built_in(name) if python is None else _as_installed(name, python)
    family, at, _ = str(target).lower().partition("@")
    if at and family in BUILT_IN and not path.exists():
        known = ", ".join(releases(family)) or "none"
        raise UsageError(f"unknown target {str(target)!r}; the releases of {family} are: {known}")
    if not path.suffix and not path.exists():
        raise UsageError(
            f"unknown target {str(target)!r}; name one of {', '.join(BUILT_IN)},"
            " or a profile's file"
        )
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is not a profile: it has more than {_MOST_BYTES:,} bytes")
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise InputError(f"cannot read the profile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a profile: TOML is text, saved as UTF-8") from None
    return parse_profile(text, str(path), bases=_base)


def list_profiles() -> list[Profile]:
    """Return the built-in profiles."""
    return [_built_in(name) for name in BUILT_IN]


def releases(family: str) -> list[str]:
    """Return what may follow a target's name and an ``@``."""
    return sorted(path.stem.partition("@")[2] for path in _PROFILES.glob(f"*/{family}@*.toml"))


def _known(name: str) -> str | None:
    """Return a built-in profile's name. ``cpu@1.16.3`` is ``cpu@1.16``."""
    family, at, wanted = name.partition("@")
    if family not in BUILT_IN or not at:
        return name if name in BUILT_IN else None
    fitting = (each for each in releases(family) if f"{wanted}.".startswith(f"{each}."))
    return next((f"{family}@{each}" for each in fitting), None)


def _base(name: str) -> Profile | None:
    return _built_in(known) if (known := _known(name.lower())) else None


@cache
def _built_in(name: str) -> Profile:
    path = _PROFILES / ("releases" if "@" in name else "") / f"{name}.toml"
    profile = parse_profile(path.read_text("utf-8"), name, bases=_base, check_operators=False)
    if not _follows_installation(profile):
        return profile
    installed = ".".join(map(str, onnxruntime_release() or ()))
    release = _base(f"{name}@{installed}") or profile
    return replace(
        profile,
        passes=release.passes,
        workarounds=release.workarounds,
        four_bit_kernels=release.four_bit_kernels,
        max_opset=release.max_opset,
        operators=InstalledKernels(profile.provider, release.operators),
    )


def _follows_installation(profile: Profile) -> bool:
    return bool(profile.provider) and not profile.plugin and not profile.release


def _as_installed(name: str, python: PathLike) -> Profile:
    profile = _built_in(name)
    facts = ask_child(profile.provider, python) if _follows_installation(profile) else None
    if facts is None:
        return profile  # Starting that runtime will say what is wrong with it.
    release = _base(f"{name}@{facts['version']}") or profile
    return replace(
        profile,
        is_verifier=False,
        passes=release.passes,
        workarounds=release.workarounds,
        four_bit_kernels=release.four_bit_kernels,
        max_opset=min(facts["max_opset"], profile.max_opset),
        max_ir_version=facts["max_ir_version"],
        operators=InstalledKernels(profile.provider, release.operators, facts["kernels"]),
    )
