"""The command line's grammar."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn, get_args

from onnxfit.errors import UsageError
from onnxfit.options import EVIDENCE_ORDER, Layout, Limits, Precision, Weights
from onnxfit.version import __version__

MAPPINGS = ("shape", "sample_shape", "io", "state", "tolerance")
"""The options that are parsed as lists of pairs."""

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_EXIT_STATUS = (
    "Exit status: 0 done, 1 failed or a problem found, 2 wrong usage, 3 out of tolerance or too"
    " little evidence. Options marked * repeat."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee {self.prog} --help.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnxfit",
        description="Turn an ONNX, TFLite or TensorFlow model into an ONNX model that fits a"
        " runtime at a chosen precision, and check that it gives the same answers.",
        epilog="Most people need only: onnxfit convert model.onnx --precision fp16",
    )
    parser.add_argument("--version", action="version", version=f"onnxfit {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        return verbs.add_parser(
            name, help=summary, description=summary, usage=f"%(prog)s {usage}", epilog=_EXIT_STATUS
        )

    _convert(
        verb("convert", "Convert a model, and verify the result.", "SOURCE [-o OUTPUT] [options]")
    )
    _check(
        verb("check", "List why a model is refused or wrong.", "MODEL [--against SOURCE] [options]")
    )
    _record(
        verb(
            "record",
            "Run a Python program, and keep the inputs that it gives its models.",
            "-o SAMPLES -- COMMAND ...",
        )
    )
    _targets(
        verb("targets", "List, show or probe targets.", "[show NAME | probe NAME -o FILE.toml]")
    )
    return parser


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="an .onnx, .tflite, .keras, .h5 or .pb file, a SavedModel, a folder of models or a"
        " .task bundle",
    )
    add(
        "-o",
        "--output",
        help="a .onnx file, .xml for OpenVINO IR, or for a folder of models a folder"
        " (default: STEM_fp16.onnx beside the source)",
    )
    add(
        "--precision",
        choices=get_args(Precision),
        help="the float type to compute in (default: keep)",
    )
    add("--weights", choices=get_args(Weights), help="the fewest bits to store a weight in")
    add(
        "--max-size",
        type=_size,
        metavar="SIZE",
        help="with --weights: the most accurate result that is no larger, such as 100MB",
    )
    _target_options(parser)
    add = parser.add_argument_group("the result").add_argument
    _io_and_shape(add)
    add(
        "--layout",
        choices=get_args(Layout),
        help="the layout of images that go in or out (default: source)",
    )
    add(
        "--keep-fp32",
        action="append",
        metavar="GLOB",
        help="* keep these nodes or operator types in float32",
    )
    add(
        "--opset",
        type=int,
        metavar="N",
        help="the result's opset (default: the source's; 18 for imports)",
    )
    add(
        "--external-data",
        type=_external_data,
        metavar="auto|never|SIZE",
        help="when weights go in side files, or the size of each, such as 500MB"
        " (default: auto, past 2 GB)",
    )
    add = parser.add_argument_group("which part of the source").add_argument
    add(
        "--inputs", action="extend", type=_names, metavar="NAME,...", help="* start at these values"
    )
    add("--outputs", action="extend", type=_names, metavar="NAME,...", help="* end at these values")
    _source_options(add)
    add = _verification_options(parser)
    add("--require", choices=EVIDENCE_ORDER, help="the least evidence to accept (default: partial)")
    add = _report_options(parser)
    add(
        "--verbose",
        action="store_true",
        default=None,
        help="log each pass, its time and its effect",
    )
    add("--dump", metavar="FOLDER", help="write the graph after each pass that changes it")


def _check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="MODEL", help="an ONNX model, or a folder of them")
    parser.add_argument(
        "--against",
        metavar="SOURCE",
        help="the model that it was made from, to find the first value that diverges",
    )
    _target_options(parser)
    add = parser.add_argument_group("the model and its source").add_argument
    _io_and_shape(add)
    _source_options(add)
    _verification_options(parser)
    _report_options(parser)


def _record(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is the program's. The samples hold its inputs as they are."
    add = parser.add_argument
    add("-o", "--output", metavar="SAMPLES", required=True, help="a folder, for --data to read")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python app.py")


def _targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "probe"),
        help="print a profile, or write one by trying an installed runtime",
    )
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="a target, a profile's file, or for probe an ONNX Runtime execution provider",
    )
    parser.add_argument("-o", "--output", metavar="FILE.toml", help="where to write the profile")
    _runtime_options(parser.add_argument)


def _target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the target").add_argument
    add(
        "--target",
        help="generic, cpu, cuda, webgpu, tensorrt, qnn, openvino, opencv, myriad, a release such"
        " as cpu@1.16, or a profile's file (default: generic)",
    )
    _runtime_options(add)


def _runtime_options(add: Callable[..., Any]) -> None:
    add(
        "--target-python",
        metavar="PYTHON",
        help="the interpreter that has the target's runtime (default: this one)",
    )
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each load, compile or run (default: {Limits.seconds:g})",
    )
    add(
        "--max-memory",
        type=_size,
        metavar="SIZE",
        help="for each runtime, such as 4GB (default: 80%% of the machine's)",
    )


def _io_and_shape(add: Callable[..., Any]) -> None:
    add(
        "--io",
        action="append",
        type=_pair(str, "*"),
        metavar="[GLOB=]TYPE",
        help="* the type of inputs and outputs: source, float32 or narrow (default: source)",
    )
    add(
        "--shape",
        action="append",
        type=_pair(_shape),
        metavar="NAME=SIZES",
        help="* fix an input's shape (x=1,3,224,224) or a named dimension (batch=4)",
    )


def _source_options(add: Callable[..., Any]) -> None:
    add("--signature", metavar="NAME", help="the signature of a TFLite or TensorFlow source")
    add(
        "--trust-code",
        action="store_true",
        default=None,
        help="run code stored in a TensorFlow source, such as a Lambda layer",
    )


def _verification_options(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("verification").add_argument
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="* samples: arrays, CSV, JSON, text, sounds, images, a folder of them, or a recording"
        " (default: generated)",
    )
    add(
        "--image",
        metavar="RECIPE",
        help="how images become input, such as imagenet, range=-1,1 or 'range=0,1 bgr'",
    )
    add(
        "--sample-shape",
        action="append",
        type=_pair(_shape),
        metavar="NAME=SIZES",
        help="* as --shape, for generated inputs only",
    )
    add(
        "--state",
        action="append",
        type=_pair(str),
        metavar="OUTPUT=INPUT",
        help="* globs of outputs to feed back over several steps,"
        " such as 'present.*=past_key_values.*'",
    )
    add(
        "--tolerance",
        action="append",
        type=_pair(float, "*"),
        metavar="[GLOB=]X",
        help="* an output's largest relative error (default: 1e-2 fp16, 5e-2 bf16, 1e-4 float32)",
    )
    add(
        "--no-verify",
        dest="verify",
        action="store_false",
        help="run nothing; decide from the graph and its weights",
    )
    return add


def _report_options(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    add = parser.add_argument_group("the report").add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--report", metavar="FILE.html", help="also write the report as one HTML file")
    return add


def _pair(parse: Callable[[str], Any], default_key: str | None = None) -> Callable[[str], Any]:
    def pair(text: str) -> tuple[str, Any]:
        key, _, value = text.rpartition("=")
        if not (key := key.strip() or default_key or ""):
            raise argparse.ArgumentTypeError(f"{text!r} needs the form NAME=VALUE")
        try:
            return key, parse(value.strip())
        except ValueError:
            raise argparse.ArgumentTypeError(f"{value!r} is not a valid value") from None

    return pair


def _shape(text: str) -> list[int]:
    return [int(size) for size in re.split(r"[,x]", text.strip("[]() ")) if size.strip()]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 4GiB")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _external_data(text: str) -> str | int:
    return text if text in ("auto", "never") else _size(text)
