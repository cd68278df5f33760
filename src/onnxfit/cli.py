"""The ``onnxfit`` command: a thin layer over the Python API."""

from __future__ import annotations

import gc
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnxfit import api
from onnxfit.arguments import MAPPINGS, build_parser
from onnxfit.errors import INTERRUPTED, OnnxfitError, UsageError, VerificationError
from onnxfit.options import FINISHING, Options
from onnxfit.report.result import SCHEMA_VERSION, Result
from onnxfit.report.terminal import summarise_check, summarise_conversion
from onnxfit.report.words import printable
from onnxfit.startup import collecting_seldom
from onnxfit.version import __version__

_STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


def program() -> int:
    """Run the command as a process of its own."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin at start-up.
    _on_signals(signal.default_int_handler)
    with collecting_seldom():
        status = main(sys.argv[1:], finishing=lambda: _on_signals(signal.SIG_IGN))
        _on_signals(signal.SIG_IGN)
        gc.freeze()  # The process is about to end, which frees all at once.
    return status


def _on_signals(handler: Callable[..., Any] | signal.Handlers) -> None:
    """Treat every polite request to stop alike, but for one that ``nohup`` has turned off."""
    for number in signal.Signals:
        if number.name in _STOPS and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def main(arguments: Sequence[str], finishing: Callable[[], None] = lambda: None) -> int:
    """Run the command, and return its exit status. From ``finishing`` on it should not stop."""

    def progress(stage: str) -> None:
        if stage == FINISHING:
            finishing()
        elif sys.stderr.isatty():
            _show_progress(stage)

    try:
        given = vars(build_parser().parse_args(arguments))
        given |= {name: dict(given[name]) for name in MAPPINGS if given.get(name)}
        given["progress"] = progress
        verb = given.pop("verb")
        return _targets(given) if verb == "targets" else _model(verb, given)
    except OnnxfitError as error:
        _complain(error, as_json="--json" in arguments)
        return error.exit_status
    except KeyboardInterrupt:
        _complain(OnnxfitError("interrupted"), as_json="--json" in arguments)
        return INTERRUPTED


def _model(verb: str, given: dict[str, Any]) -> int:
    as_json = given.pop("json")
    if verb == "convert":
        result, summarise = api.convert(**given), summarise_conversion
    else:
        result, summarise = api.check(given.pop("source"), **given), summarise_check
    _say(json.dumps(result.to_json(), indent=2) if as_json else summarise(result))
    return 0 if result.ok else 1


def _targets(given: dict[str, Any]) -> int:
    from onnxfit.files.atomic import write_text
    from onnxfit.targets import list_profiles, load_profile, render_profile

    action, name, output = (given.pop(key) for key in ("action", "name", "output"))
    if action is None:
        _say("\n".join(f"{each.name:10}{each.description}" for each in list_profiles()))
        return 0
    if name is None:
        raise UsageError(f"targets {action} needs a NAME; onnxfit targets lists them")
    if action == "show":
        profile = load_profile(name)
    else:
        from onnxfit.legalize.probe import probe

        profile = probe(name, Options.from_keywords(given))
    if output is None:
        _say("\n".join(map(printable, render_profile(profile).splitlines())))
    else:
        write_text(Path(output), render_profile(profile))
        _say(f"Wrote {printable(output)}")
    return 0


def _complain(error: OnnxfitError, *, as_json: bool) -> None:
    _clear_progress()
    print("onnxfit: " + "\n  ".join(map(printable, str(error).split("\n"))), file=sys.stderr)
    if as_json:
        result = error.result if isinstance(error, VerificationError) else None
        empty = {
            "schema_version": SCHEMA_VERSION,
            "ok": False,
            "evidence": "none",
            "files": [],
            "versions": {"onnxfit": __version__},
            "problems": [{"node": "", "cause": str(error), "fix": ""}],
        }
        report = result.to_json() if isinstance(result, Result) else empty
        _say(json.dumps({**report, "error": str(error)}, indent=2))


def _say(text: str) -> None:
    _clear_progress()
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader has gone, as `head` does. The job's status still holds.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _show_progress(stage: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    line = f"{printable(stage)}..." if stage else ""
    print(f"\r{line:{width}.{width}}\r", end="", file=sys.stderr, flush=True)


def _clear_progress() -> None:
    if sys.stderr.isatty():
        _show_progress("")
