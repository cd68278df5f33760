"""Set up a checkout in .venv and use it. Needs only Python 3.11 or later, with pip.

python dev.py demo          install onnxfit, and convert a small example
python dev.py test [ARGS]   run the tests; ARGS go to pytest
python dev.py lint          run ruff, mypy and import-linter

ONNXFIT_EXTRAS=tensorflow,openvino,webgpu,transformers installs those too, so that their tests run.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str) -> None:
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=ROOT):
        sys.exit(status)


def install(*extras: str) -> None:
    if not PROGRAMS.exists():
        venv.create(ENVIRONMENT, with_pip=True)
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
