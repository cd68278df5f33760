"""Each suite yields the rows of one table. A ratio above 1 is in onnxfit's favour."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks import latency
from benchmarks.measure import Command, Cost, race, watch
from benchmarks.synthetic import NODES_PER_LAYER, transformer
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.graph.scopes import all_nodes

Row = dict[str, str | float]
GROUP = "group"
"""A column that is not shown. Each of its values gets a mean and a worst of its own."""

_ONNXFIT = (sys.executable, "-m", "onnxfit")
_API = "import sys, onnxfit; onnxfit.convert(*sys.argv[1:3], precision='fp16', data=sys.argv[3:])"
_FLOAT16_PEER = """
import sys, onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
_PROGRAM = """
import contextlib, sys, numpy, onnxruntime
model, sample, *samples = sys.argv[1:]
with __import__("onnxfit").record(*samples) if samples else contextlib.nullcontext():
    session, feed = onnxruntime.InferenceSession(model), dict(numpy.load(sample))
    for step in range(200):
        session.run(None, {k: numpy.roll(v, step) if v.size > 8 else v for k, v in feed.items()})
"""
_SIMPLIFIERS = ("onnxslim", "onnxsim")
_TARGETS = ("generic", "cpu", "cuda", "webgpu", "openvino", "tensorrt", "qnn", "opencv")
_LARGE_BYTES = 100e6
_FEW_FILES = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.execv(sys.argv[1], sys.argv[1:])
"""
_SHORTEST_TIMED = 1e-4


@dataclass(frozen=True)
class Setup:
    models: Mapping[str, list[Path]]
    scratch: Path
    peer_python: str
    rounds: int

    def output(self, name: str) -> Path:
        return self.scratch / "outputs" / f"{name}.onnx"

    def convert(self, source: Path, name: str, *flags: str | Path) -> Command:
        return [*_ONNXFIT, "convert", source, "-o", self.output(name), *flags]

    def race(self, commands: Mapping[str, Command]) -> dict[str, Cost]:
        return race(commands, self.rounds, self.tidy)

    def tidy(self) -> None:
        """Replacing a large file takes time of its own, so each run starts with none."""
        shutil.rmtree(self.scratch / "outputs", ignore_errors=True)
        (self.scratch / "outputs").mkdir()


def float16(setup: Setup) -> Iterator[Row]:
    """ONNX to float16, search included, against ONNX Runtime's converter, which checks nothing."""
    for source in sorted(setup.models["onnx"], key=lambda path: -path.stat().st_size):
        sample, data, size = _sample(source), _data(source), source.stat().st_size
        commands: dict[str, Command] = {
            "peer": [setup.peer_python, "-c", _FLOAT16_PEER, source, setup.output("peer")],
            "command": setup.convert(source, "a", "--precision", "fp16", *data),
            "API": [sys.executable, "-c", _API, source, setup.output("a"), *sample],
            "--no-verify": setup.convert(source, "a", "--precision", "fp16", "--no-verify"),
        }
        costs = setup.race(commands)
        peer, ours = costs.pop("peer"), costs.pop("command")
        yield {
            "model": f"{source.stem}, {size / 1e6:.0f} MB",
            GROUP: f"{'above' if size > _LARGE_BYTES else 'up to'} {_LARGE_BYTES / 1e6:.0f} MB",
            "peer's seconds": f"{peer.seconds:.2f}",
            **_costs(ours, peer),
            **{f"{name}, as fast": peer.seconds / cost.seconds for name, cost in costs.items()},
        }


def simplify(setup: Setup) -> Iterator[Row]:
    """Simplifying, verified, against onnxslim and onnxsim with their defaults: time and nodes."""
    for source in setup.models["onnx"]:
        results = {name: setup.scratch / f"{name}.onnx" for name in ("ours", *_SIMPLIFIERS)}
        commands = {
            name: [setup.peer_python, "-m", name, source, results[name]] for name in _SIMPLIFIERS
        }
        commands["ours"] = [*_ONNXFIT, "convert", source, "-o", results["ours"], *_data(source)]
        costs = setup.race(commands)
        nodes = {name: _count_nodes(results[name]) for name in costs}
        row: Row = {"model": source.stem, "nodes": f"{_count_nodes(source)} to {nodes['ours']}"}
        for name in (each for each in _SIMPLIFIERS if each in costs):
            row[f"as fast as {name}"] = costs[name].seconds / costs["ours"].seconds
            row[f"{name}'s nodes"] = nodes[name] / nodes["ours"]
        yield row
        for path in results.values():
            path.unlink(missing_ok=True)


def targets(setup: Setup) -> Iterator[Row]:
    """Float16 for each target, as fast as for the generic one. An installed runtime is run too."""
    for source in setup.models["onnx"]:
        flags = ["--precision", "fp16", *_data(source)]
        commands = {name: setup.convert(source, "a", "--target", name, *flags) for name in _TARGETS}
        for name, array in (pair for path in _sample(source) for pair in np.load(path).items()):
            if array.ndim:  # It takes only static shapes.
                commands["qnn"] = [*commands["qnn"], "--shape", f"{name}={_spelt(array.shape)}"]
        costs = setup.race(commands)
        generic = costs.pop("generic").seconds
        row: Row = {"model": source.stem, "generic's seconds": f"{generic:.2f}"}
        yield row | {name: generic / cost.seconds for name, cost in costs.items()}


def folder(setup: Setup) -> Iterator[Row]:
    """The ONNX models as one folder, against one command for each, on generated samples."""
    (together := setup.scratch / "together").mkdir()
    sources = [Path(shutil.copy(source, together)) for source in setup.models["onnx"]]
    commands = {path.name: setup.convert(path, "a", "--precision", "fp16") for path in sources}
    whole = ["convert", together, "-o", setup.output("a").with_suffix(""), "--precision", "fp16"]
    costs = setup.race({**commands, "": [*_ONNXFIT, *whole]})
    seconds = costs.pop("").seconds
    yield {
        "models": str(len(sources)),
        "seconds": f"{seconds:.1f}",
        "as fast": sum(cost.seconds for cost in costs.values()) / seconds,
    }
    shutil.rmtree(together)


def record(setup: Setup) -> Iterator[Row]:
    """A program that runs a model 200 times on other inputs, as fast as when it is not recorded."""
    for source in filter(_sample, setup.models["onnx"]):
        program = [sys.executable, "-c", _PROGRAM, source, *_sample(source)]
        samples = setup.output("samples").with_suffix("")
        command = [*_ONNXFIT, "record", "-o", samples, "--", *program]
        costs = setup.race({"plain": program, "command": command, "API": [*program, samples]})
        plain = costs.pop("plain").seconds
        row: Row = {"model": source.stem, "seconds": f"{plain:.2f}"}
        yield row | {name: plain / cost.seconds for name, cost in costs.items()}


def tflite(setup: Setup) -> Iterator[Row]:
    """TFLite, verified, against tf2onnx's unverified conversion; and how fast the results run."""
    for source in setup.models["tflite"]:
        yield from _beside_tf2onnx(setup, source, "--tflite")


def tensorflow(setup: Setup) -> Iterator[Row]:
    """SavedModels, likewise."""
    for source in setup.models["tensorflow"]:
        yield from _beside_tf2onnx(setup, source, "--saved-model")


def storage(setup: Setup) -> Iterator[Row]:
    """The latency of --target cpu --precision fp16, for each model with a sample beside it."""
    for source in setup.models["onnx"]:
        if (sample := source.with_suffix(".npz")).exists():
            watch(
                setup.convert(
                    source, "a", "--target", "cpu", "--precision", "fp16", "--data", sample
                )
            )
            paths = {"source": source, "half": setup.output("a")}
            best = latency.fastest(
                {k: latency.on_onnx_runtime(p, sample) for k, p in paths.items()}
            )
            yield {"model": source.stem, "speed / float32": best["source"] / best["half"]}


def growth(setup: Setup) -> Iterator[Row]:
    """Ten times the nodes, the weights or the samples, verified."""
    place, layers = setup.scratch / "growth", 5000 // NODES_PER_LAYER
    for count in (20, 200):
        (place / str(count)).mkdir(parents=True, exist_ok=True)
        for seed in range(count):
            x = np.random.default_rng(seed).standard_normal((1, 256, 256), np.float32)
            np.savez(place / str(count) / f"{seed}.npz", x=x)
    small = transformer(place / "small.onnx", 256, 4)
    pairs: dict[str, list[tuple[Path | str, ...]]] = {
        # So deep a model is far from 1%, and it is the work of one pass that is measured here.
        "nodes, 5,000 to 50,000": [
            (transformer(place / f"n{n}.onnx", 16, layers * n), "--tolerance", "1") for n in (1, 10)
        ],
        "weights, 150 MB to 1.5 GB": [
            (transformer(place / f"w{w}.onnx", w, 12),) for w in (512, 1619)
        ],
        "samples, 20 to 200": [(small, "--data", place / str(count)) for count in (20, 200)],
    }
    for name, pair in pairs.items():
        commands = [
            setup.convert(Path(source), "a", "--precision", "fp16", *flags)
            for source, *flags in pair
        ]
        less, more = setup.race(dict(zip("ab", commands, strict=True))).values()
        yield {
            "ten times the": name,
            "seconds": f"{less.seconds:.1f} to {more.seconds:.1f}",
            "time grows": f"{more.seconds / less.seconds:.1f}x",
            "private MB": f"{less.private_bytes / 1e6:.0f} to {more.private_bytes / 1e6:.0f}",
        }
    shutil.rmtree(place)


def size(setup: Setup) -> Iterator[Row]:
    """A 10 GB model, a data file for each weight, verified with at most 256 files open."""
    (place := setup.scratch / "large").mkdir()
    source = transformer(place / "model.onnx", 2048, 50, external_data=1)
    limit = (sys.executable, "-c", _FEW_FILES) if os.name == "posix" else ()
    cost = watch([*limit, *setup.convert(source, "a", "--precision", "fp16")])
    stored = sum(path.stat().st_size for path in place.iterdir())
    yield {
        "GB": f"{stored / 1e9:.1f}",
        "seconds": f"{cost.seconds:.0f}",
        "private MB": f"{cost.private_bytes / 1e6:.0f}",
    }
    shutil.rmtree(place)


SUITES: dict[str, Callable[[Setup], Iterator[Row]]] = {
    suite.__name__: suite
    for suite in (
        *(float16, simplify, tflite, tensorflow, storage),
        *(targets, folder, record, growth, size),
    )
}


def _sample(source: Path) -> list[Path]:
    return [path] if (path := source.with_suffix(".npz")).exists() else []


def _data(source: Path) -> list[str | Path]:
    return ["--data", *sample] if (sample := _sample(source)) else []


def _spelt(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


def _count_nodes(path: Path) -> int:
    """Those in bodies count, and Constant nodes do not: an initializer does the same."""
    return sum(node.op_type != "Constant" for node in all_nodes(read_onnx(path).model.graph))


def _costs(cost: Cost, peer: Cost | None) -> Row:
    row: Row = {"seconds": f"{cost.seconds:.2f}", "MB": f"{cost.resident_bytes / 1e6:.0f}"}
    if peer is not None:
        row |= {
            "as fast": peer.seconds / cost.seconds,
            "by CPU time": peer.cpu_seconds / cost.cpu_seconds,
            "as small": peer.resident_bytes / cost.resident_bytes,
        }
    return row


def _beside_tf2onnx(setup: Setup, source: Path, flag: str) -> Iterator[Row]:
    ours, theirs = setup.scratch / "ours.onnx", setup.scratch / "theirs.onnx"
    theirs.unlink(missing_ok=True)
    peer = [
        setup.peer_python,
        "-m",
        "tf2onnx.convert",
        flag,
        source,
        "--output",
        theirs,
        "--opset",
        "18",
    ]
    costs = setup.race(
        {"ours": [*_ONNXFIT, "convert", source, "-o", ours, "--target", "cpu"], "theirs": peer}
    )
    if "ours" not in costs:
        yield {"model": f"{source.stem} (not verified)"}
        return
    row, best = {"model": source.stem} | _costs(costs["ours"], costs.get("theirs")), {}
    # LiteRT aborts on some models.
    with contextlib.suppress(BrokenExecutor), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        best = pool.submit(_latencies, source, ours, theirs).result()
    if "ours" in best and min(best.values()) >= _SHORTEST_TIMED:
        row |= {f"runs / {name}": best[name] / best["ours"] for name in best if name != "ours"}
    yield row


def _latencies(source: Path, ours: Path, theirs: Path) -> dict[str, float]:
    calls = {}
    loaders = {
        "ours": (latency.on_onnx_runtime, ours),
        "tf2onnx": (latency.on_onnx_runtime, theirs),
    }
    if source.suffix == ".tflite":
        loaders["LiteRT"] = (latency.on_litert, source)
    for name, (load, path) in loaders.items():
        with contextlib.suppress(Exception):  # Each runtime has its own errors; a gap shows it.
            calls[name] = load(path)
    return latency.fastest(calls)
