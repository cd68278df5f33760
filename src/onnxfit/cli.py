"""The ``onnxfit`` command: a thin layer over the Python API."""

import errno
import gc
import json
import os
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from onnxfit import api, startup
from onnxfit.arguments import MAPPINGS, build_parser
from onnxfit.errors import INTERRUPTED, OnnxfitError, OutputError, UsageError, VerificationError
from onnxfit.installation import require_onnxruntime
from onnxfit.options import FINISHING, Options
from onnxfit.report.result import SCHEMA_VERSION, Result
from onnxfit.report.terminal import summarise_check, summarise_conversion
from onnxfit.report.together import FolderResult, summarise_folder
from onnxfit.report.words import count, printable, size
from onnxfit.version import __version__

_STOPS = ("SIGINT", "SIGTERM", "SIGHUP")


def program() -> int:
    """Run the command as a process of its own."""
    if sys.argv[1:2] != ["record"]:  # The user's program gets the user's environment.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin at start-up.
    _on_signals(signal.default_int_handler)
    startup.owns_process = True
    with startup.collecting_seldom():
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
        elif _has_terminal() and "--verbose" not in arguments:
            _show_progress(stage)

    as_json = "--json" in arguments and arguments[0] != "record"
    try:
        given = vars(build_parser().parse_args(arguments))
        given |= {name: dict(given[name]) for name in MAPPINGS if given.get(name)}
        given["progress"] = progress
        verb = given.pop("verb")
        if verb == "record":
            return _record(given["output"], given["command"])
        return _targets(given) if verb == "targets" else _model(verb, given)
    except OnnxfitError as error:
        _complain(error, as_json=as_json)
        return error.exit_status
    except KeyboardInterrupt:
        _complain(OnnxfitError("interrupted"), as_json=as_json)
        return INTERRUPTED


def _model(verb: str, given: dict[str, Any]) -> int:
    as_json = given.pop("json")
    if verb == "convert":
        result, summarise = api.convert(**given), summarise_conversion
    else:
        result, summarise = api.check(given.pop("source"), **given), summarise_check
    if as_json:
        _tell(json.dumps(result.to_json(), indent=2))
    else:
        _tell(summarise_folder(result) if isinstance(result, FolderResult) else summarise(result))
    return 0 if result.ok else 1


def _record(samples: str, command: list[str]) -> int:
    """Standard output is the program's, so the account goes to standard error."""
    from onnxfit.commands.record import record_command

    if not (command := command[1:] if command[:1] == ["--"] else command):
        raise UsageError("record needs a command, as in onnxfit record -o samples -- python app.py")
    try:
        status, recorded = record_command(samples, command)
    except OSError as error:
        raise OutputError(f"cannot record in {samples}: {error.strerror or error}") from None
    lines = [
        f"{folder.name}: {count(len(files), 'sample')},"
        f" {size(sum(file.stat().st_size for file in files))}"
        for folder, files in recorded.items()
    ]
    if lines:
        heading = f"recorded the inputs of {count(len(lines), 'model')} in {samples}"
        ending = "These files hold your data as the program fed it. Give the folder to --data."
        _warn("\n".join([heading, *lines, ending]))
    else:
        _warn(
            "nothing was recorded: no Python process ran a model on ONNX Runtime or LiteRT\n"
            "A Python started with -I, -E or -S is not seen; use `with onnxfit.record(...)` there."
        )
    return status


def _targets(given: dict[str, Any]) -> int:
    from onnxfit.files.atomic import write_text
    from onnxfit.targets import list_profiles, load_profile, render_profile

    action, name, output = (given.pop(key) for key in ("action", "name", "output"))
    if output is not None and (action is None or Path(output).suffix.lower() != ".toml"):
        raise UsageError(f"-o names a .toml file for targets show or probe, not {output}")
    if action is None:
        _say("\n".join(f"{each.name:10}{each.description}" for each in list_profiles()))
        return 0
    if name is None:
        raise UsageError(f"targets {action} needs a NAME; onnxfit targets lists them")
    require_onnxruntime()
    if action == "show":
        profile = load_profile(name)
    else:
        from onnxfit.commands.probe import probe

        profile = probe(name, Options.from_keywords(given))
    if output is None:
        _say("\n".join(map(printable, render_profile(profile).splitlines())))
    else:
        write_text(Path(output), render_profile(profile))
        _tell(f"Wrote {printable(output)}")
    return 0


def _complain(error: OnnxfitError, *, as_json: bool) -> None:
    _warn(str(error))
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
        _tell(json.dumps({**report, "error": str(error)}, indent=2))


def _say(text: str) -> None:
    """Print what the command is for, and fail if that cannot be done."""
    _clear_progress()
    try:
        _print(text, sys.stdout)
    except OSError as error:
        # The reader may have gone, as `head` does. Windows calls that an invalid argument.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            raise OutputError(f"cannot write to standard output: {error.strerror}") from None


def _tell(text: str) -> None:
    """Print an account of a job. The job is over by now, so its status holds whatever happens."""
    try:
        _say(text)
    except OutputError as error:
        _warn(f"{error}; the exit status is still that of the job")


def _warn(message: str) -> None:
    _clear_progress()
    with suppress(OSError):
        _print("onnxfit: " + "\n  ".join(map(printable, message.split("\n"))), sys.stderr)


def _print(text: str, stream: TextIO | None, end: str = "\n") -> None:
    if stream is None:  # It was closed before the command began.
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write((text + end).encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python would flush it again as it exits, and change the status when that fails.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _show_progress(stage: str) -> None:
    width = shutil.get_terminal_size().columns - 1
    line = f"{printable(stage)}..." if stage else ""
    with suppress(OSError):
        _print(f"\r{line:{width}.{width}}\r", sys.stderr, end="")


def _clear_progress() -> None:
    if _has_terminal():
        _show_progress("")
