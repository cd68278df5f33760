"""The command line that does a job again."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxfit.options import Options

_BARE = re.compile(r"[\w./\\:-]+")
_ACTS_IN_DOUBLE_QUOTES = re.compile('[%!$`"\u201c-\u201e\r\n]')
_SINGLE_QUOTE = re.compile("['\u2018-\u201b]")  # PowerShell takes curly ones too.


def describe_source(source: object) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source) if is_path else f"<{type(source).__name__} in memory>"


def command_line(verb: str, source: object, options: Options, **flags: object) -> str:
    """Quote a job for this system's shell. What was passed in memory is named in angle brackets."""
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
    return join_for_windows(arguments) if os.name == "nt" else shlex.join(arguments)


def join_for_windows(words: Sequence[str]) -> str:
    """Quote for both cmd and PowerShell where a form exists, and else for PowerShell alone."""
    if any(map(_ACTS_IN_DOUBLE_QUOTES.search, words)):
        # cmd knows no single quotes, and refuses a whole line that begins with this operator.
        return "& " + " ".join("'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", w) + "'" for w in words)
    # A backslash before the closing quote would escape it.
    return " ".join(
        word if _BARE.fullmatch(word) else '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word) + '"'
        for word in words
    )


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
