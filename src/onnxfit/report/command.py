"""The command line that does a job again."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxfit.options import Options


def describe_source(source: object) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source) if is_path else f"<{type(source).__name__} in memory>"


def command_line(verb: str, source: object, options: Options, **flags: object) -> str:
    """Quote a job for a POSIX shell. What was passed in memory is named in angle brackets."""
    path, defaults = describe_source(source), Options()
    arguments = ["onnxfit", verb, f"./{path}" if path.startswith("-") else path]
    given = {name: describe_source(value) for name, value in flags.items() if value is not None}
    for option in dataclasses.fields(options):
        value = getattr(options, option.name)
        if option.name != "progress" and value != getattr(defaults, option.name):
            given[option.name] = value
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            arguments.append(flag if value else f"--no-{name}")
            continue
        for word in _words(name, value):
            arguments += [f"{flag}={word}"] if word.startswith("-") else [flag, word]
    return shlex.join(arguments)


def _words(name: str, value: Any) -> Iterator[str]:
    if name == "data":
        yield from map(describe_source, value)
    elif isinstance(value, Mapping):
        for key, setting in value.items():
            many = isinstance(setting, Sequence) and not isinstance(setting, str)
            text = ",".join(map(str, setting)) if many else str(setting)
            yield text if key == "*" and name in ("io", "tolerance") else f"{key}={text}"
    elif isinstance(value, list | tuple):
        yield from map(str, value)
    else:
        yield str(value)
