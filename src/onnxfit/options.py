"""The options of a job, shared by the command and the Python API. Imports nothing heavy."""

import os
import reprlib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from onnxfit.errors import UsageError

Precision = Literal["keep", "fp16", "bf16", "fp32"]
Weights = Literal["int8", "int4"]
IoType = Literal["source", "float32", "narrow"]
Layout = Literal["source", "nchw"]
Evidence = Literal["none", "partial", "simulated", "compiled", "ran"]
EVIDENCE_ORDER: tuple[Evidence, ...] = get_args(Evidence)

PathLike = str | os.PathLike[str]
Shapes = Mapping[str, int | Sequence[int]]
"""An input's name to its shape, or a dimension's name to its size."""
Data = PathLike | Mapping[str, Any]

FINISHING = "finishing"
"""The last stage of progress, in which the files take their names."""


@dataclass(frozen=True)
class Limits:
    """What one call into a foreign runtime may take. No memory limit means most of the machine."""

    seconds: float = 900.0
    memory_bytes: int | None = None


class Keywords(TypedDict, total=False):
    """The keyword arguments of ``convert`` and ``check``, named after the command's flags."""

    precision: Precision | None
    weights: Weights | None
    max_size: int | None
    target: PathLike
    target_python: PathLike | None
    shape: Shapes
    io: IoType | Mapping[str, IoType]
    layout: Layout
    keep_fp32: str | Sequence[str]
    opset: int | None
    inputs: str | Sequence[str]
    outputs: str | Sequence[str]
    signature: str | None
    external_data: Literal["auto", "never"] | int
    data: Data | Sequence[Data]
    image: str | None
    sample_shape: Shapes
    state: Mapping[str, str]
    tolerance: float | Mapping[str, float]
    require: Evidence | None
    verify: bool
    trust_code: bool
    timeout: float
    max_memory: int | None
    report: PathLike | None
    verbose: bool
    dump: PathLike | None
    progress: Callable[[str], None]


def _silent(_stage: str) -> None:
    """Report progress to nobody."""


@dataclass(frozen=True)
class Options:
    """Checked options, each in one form. In a mapping of globs the last match wins."""

    precision: Precision | None = None
    weights: Weights | None = None
    max_size: int | None = None
    target: PathLike = "generic"
    target_python: PathLike | None = None
    shape: Shapes = field(default_factory=dict)
    io: Mapping[str, IoType] = field(default_factory=dict)
    layout: Layout = "source"
    keep_fp32: Sequence[str] = ()
    opset: int | None = None
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    signature: str | None = None
    external_data: Literal["auto", "never"] | int = "auto"
    data: Sequence[Data] = ()
    image: str | None = None
    sample_shape: Shapes = field(default_factory=dict)
    state: Mapping[str, str] = field(default_factory=dict)
    tolerance: Mapping[str, float] = field(default_factory=dict)
    require: Evidence | None = None
    verify: bool = True
    trust_code: bool = False
    timeout: float = Limits.seconds
    max_memory: int | None = None
    report: PathLike | None = None
    verbose: bool = False
    dump: PathLike | None = None
    progress: Callable[[str], None] = _silent

    @property
    def limits(self) -> Limits:
        return Limits(self.timeout, self.max_memory)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        """Accept the short forms of ``Keywords``, and reject what cannot be meant."""
        given = {name: value for name, value in keywords.items() if value is not None}
        if unknown := sorted(given.keys() - Keywords.__annotations__.keys()):
            raise UsageError(f"unknown option: {', '.join(unknown)}")
        for name in given.keys() & {"io", "tolerance"}:
            if not isinstance(given[name], Mapping):
                given[name] = {"*": given[name]}
        for name in given.keys() & {"keep_fp32", "inputs", "outputs", "data"}:
            value = given[name]
            is_sample = name == "data" and hasattr(value, "__array__")
            is_one = is_sample or isinstance(value, str | bytes | Mapping)
            given[name] = tuple(value) if isinstance(value, Iterable) and not is_one else (value,)
        for name, value in given.items():
            _check_form(name, value)
        options = cls(**given)
        options._validate()
        return options

    def _validate(self) -> None:
        _one_of("--precision", [self.precision or "keep"], get_args(Precision))
        _one_of("--weights", [self.weights or "int8"], get_args(Weights))
        if self.max_size is not None:
            _positive("--max-size", [self.max_size])
            if not self.weights:
                raise UsageError("--max-size goes with --weights int8 or int4")
        _one_of("--io", self.io.values(), get_args(IoType))
        _one_of("--layout", [self.layout], get_args(Layout))
        _one_of("--require", [self.require or "none"], EVIDENCE_ORDER)
        if isinstance(self.external_data, str):
            _one_of("--external-data", [self.external_data], ("auto", "never"))
        else:
            _positive("--external-data", [self.external_data])
        _positive("--tolerance", self.tolerance.values())
        _positive("--timeout", [self.timeout])
        if self.max_memory is not None:
            _positive("--max-memory", [self.max_memory])
        if not self.verify and self.require not in (None, "none"):
            raise UsageError(
                f"--no-verify runs nothing, so it cannot meet --require {self.require}"
            )


def as_path(name: str, value: object) -> Path:
    """Return an argument as a path, or raise an error that names it."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{name} takes a path, not {reprlib.repr(value)}")
    return Path(text)


def _check_form(name: str, value: Any) -> None:
    """Refuse a keyword's value if it is of a type that the command line could not have given."""

    def all_are(kind: type, items: Iterable[object]) -> bool:
        return all(isinstance(item, kind) for item in items)

    def is_shape(sizes: Any) -> bool:
        sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
        return all_are(Integral, sizes if isinstance(sizes, Collection) else [sizes])

    is_by_name = isinstance(value, Mapping) and all_are(str, value)
    match name:
        case "target":
            form, fits = "one name or path", isinstance(value, str | os.PathLike)
        case "precision" | "weights" | "layout" | "require" | "signature" | "image":
            form, fits = "a string", isinstance(value, str)
        case "keep_fp32" | "inputs" | "outputs":
            form, fits = "a string or a list of them", all_are(str, value)
        case "shape" | "sample_shape":
            form = "a dict from names to whole numbers, such as {'x': (1, 3), 'batch': 4}"
            fits = is_by_name and all(map(is_shape, value.values()))
        case "state" | "io":
            form, fits = "strings by glob", is_by_name and all_are(str, value.values())
        case "tolerance":
            form, fits = "numbers by glob", is_by_name
        case "opset":
            form, fits = "a whole number", isinstance(value, Integral)
        case "verify" | "trust_code" | "verbose":  # Any text would count as True, even "no".
            form, fits = "True or False", isinstance(value, Hashable) and value in (True, False)
        case "progress":
            form, fits = "a function", callable(value)
        case _:
            form, fits = "", True
    if not fits:
        raise UsageError(f"{name} takes {form}, not {reprlib.repr(value)}")
    if name in ("target", "target_python", "report", "dump"):
        as_path(name, value)


def _one_of(flag: str, values: Iterable[str], choices: Sequence[str]) -> None:
    for value in values:
        if value not in choices:
            raise UsageError(f"{flag} is one of {', '.join(choices)}, not {value!r}")


def _positive(flag: str, values: Iterable[float]) -> None:
    for value in values:
        if not (isinstance(value, int | float) and 0 < value < float("inf")):
            raise UsageError(f"{flag} takes a positive number, not {value!r}")


def listing(names: Collection[str], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    shown = ", ".join(list(names)[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


class SharedGlob(str):
    """A glob for all the models of a folder, which has to match in only one of them."""

    has_matched = False


def matches_elsewhere(glob: str, found: Collection[str]) -> bool:
    """Say whether a glob may match in another model. Such a one remembers if it matched here."""
    if isinstance(glob, SharedGlob):
        glob.has_matched |= bool(found)
    return isinstance(glob, SharedGlob)


def matching(flag: str, glob: str, names: Collection[str]) -> list[str]:
    """Return the names that a glob matches. An exact name wins, since names may hold brackets."""
    found = [glob] if glob in names else [name for name in names if fnmatchcase(name, glob)]
    if not (matches_elsewhere(glob, found) or found):
        raise UsageError(f"{flag} {glob!r} matches nothing; the model has {listing(names)}")
    return found


def by_name[T](flag: str, settings: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Resolve a mapping of globs to one of names."""
    return {name: value for glob, value in settings.items() for name in matching(flag, glob, names)}
