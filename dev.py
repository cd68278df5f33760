"""Set up a checkout in .venv and use it. Needs only Python, with pip.

python dev.py demo          install onnxfit, and convert a small example
python dev.py test [ARGS]   run the tests; ARGS go to pytest
python dev.py lint          run ruff, mypy and import-linter

ONNXFIT_EXTRAS=tensorflow,openvino,webgpu,transformers installs those too, so that their tests run.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = "Scripts" if os.name == "nt" else "bin"
# The newest for which ONNX Runtime, LiteRT and TensorFlow have wheels.
PYTHON = (ROOT / ".python-version").read_text().strip()


def run(program: str, *arguments: str, environment: Path = ENVIRONMENT) -> None:
    if status := subprocess.call([environment / PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(status)


def make_environment() -> None:
    if sys.version.startswith(f"{PYTHON}."):
        venv.create(ENVIRONMENT, clear=True, with_pip=True)
        return
    with tempfile.TemporaryDirectory() as folder:  # uv finds that Python, or else fetches it.
        venv.create(folder, with_pip=True)
        run("pip", "install", "--quiet", "-c", "requirements.lock", "uv", environment=Path(folder))
        run("uv", "venv", "--clear", "--seed", "--python", PYTHON, environment=Path(folder))


def install(*extras: str) -> None:
    settings = ENVIRONMENT / "pyvenv.cfg"
    if not (settings.exists() and f" = {PYTHON}" in settings.read_text("utf-8")):
        make_environment()
    wanted = ",".join(filter(None, [*extras, os.environ.get("ONNXFIT_EXTRAS")]))
    project = f".[{wanted}]" if wanted else "."
    print(f"Installing {project} into {ENVIRONMENT}", flush=True)
    run("pip", "install", "--quiet", "--constraint", "requirements.lock", "-e", project)


def main() -> None:
    match sys.argv[1:]:
        case ["demo"]:
            install()
            run("python", "examples/make_model.py", "build/example.onnx")
            run("onnxfit", "convert", "build/example.onnx", "--precision", "fp16")
        case ["test", *arguments]:
            install("dev")
            run("pytest", *(arguments or ["-q", "-n", "auto", "--maxprocesses", "4"]))
        case ["lint"]:
            install("dev")
            run("ruff", "check")
            run("ruff", "format", "--check")
            run("mypy")
            run("lint-imports")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
