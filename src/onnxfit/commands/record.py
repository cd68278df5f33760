"""Recording the inputs of a program's models, from outside it or from within."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxfit.errors import OutputError, UsageError
from onnxfit.files.atomic import draft_folder, temporary_folder
from onnxfit.options import PathLike, as_path
from onnxfit.recording import injected
from onnxfit.recording.hooks import Hooks
from onnxfit.recording.recorder import Recorder, finish
from onnxfit.startup import find_program

Recorded = Mapping[Path, Sequence[Path]]
"""The files of the calls that were kept, by their model's folder."""

_SIGNALLED = 128


@contextmanager
def record(samples: PathLike) -> Iterator[None]:
    """Keep a few of the inputs that this process gives ONNX Runtime and LiteRT in the block.

    The files hold those inputs as they are. ``data=samples`` gives each model its own.
    """
    root, run = _begin(samples)
    hooks = Hooks(recorder := Recorder(root, run))
    hooks.install()
    try:
        yield
    finally:
        hooks.remove()
        recorder.safely(finish, root, run)


def record_command(samples: PathLike, command: Sequence[str]) -> tuple[int, Recorded]:
    """Run a command with every Python that it starts recording; return its status too."""
    root, run = _begin(samples)
    with temporary_folder(Path(tempfile.gettempdir())) as folder:
        script = Path(injected.__file__)
        shutil.copytree(script.parent, folder / injected.PACKAGE)
        shutil.copyfile(script, folder / "sitecustomize.py")
        (folder / injected.SETTINGS).write_text(json.dumps([str(root), run]), "ascii")
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        status = _run(command, {**os.environ, "PYTHONPATH": path})
    return status, finish(root, run)


def _begin(samples: PathLike) -> tuple[Path, str]:
    """Find out now, and not after the program has run, that nothing can be written."""
    root = as_path("samples", samples).absolute()
    if root.exists() and not root.is_dir():
        raise OutputError(f"{samples} is a file; name a folder for the samples")
    with draft_folder(root / "trial"):
        return root, f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        program = subprocess.Popen(
            [find_program(command[0]), *command[1:]], env=environment, close_fds=False
        )
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT:  # A terminal sends that one to the program too.
            program.send_signal(number)

    with ExitStack() as handlers, program:
        for number in signal.Signals:
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP"):
                with suppress(ValueError):  # Only the main thread has signals.
                    handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        status = program.wait()
    return status if status >= 0 else _SIGNALLED - status
