"""Each suite yields the rows of one table. A ratio above 1 is in onnxfit's favour."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import latency
from benchmarks.measure import Command, Cost, race, watch
from benchmarks.synthetic import NODES_PER_LAYER, transformer

Row = dict[str, str | float]

_ONNXFIT = (sys.executable, "-m", "onnxfit")
_API = "import sys, onnxfit; onnxfit.convert(*sys.argv[1:3], precision='fp16', data=sys.argv[3:])"
_PEER = """
import sys, onnx
from {} import convert_float_to_float16
onnx.save(convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True), sys.argv[2])
"""
_FLOAT16_PEERS = {
    "onnxruntime": "onnxruntime.transformers.float16",
    "onnxconverter-common": "onnxconverter_common.float16",
}
_FEW_FILES = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.execv(sys.argv[1], sys.argv[1:])
"""
_SHORTEST_TIMED = 1e-4


@dataclass(frozen=True)
class Bench:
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


def float16(bench: Bench) -> Iterator[Row]:
    """ONNX to float16: whole processes, against ONNX Runtime's converter, which checks nothing."""
    for source in bench.models["onnx"]:
        sample = [path] if (path := source.with_suffix(".npz")).exists() else []
        data = ["--data", *sample] if sample else []
        half = bench.scratch / "half.onnx"
        watch([*_ONNXFIT, "convert", source, "-o", half, "--precision", "fp16", *data])
        commands: dict[str, Command] = {
            name: [bench.peer_python, "-c", _PEER.format(module), source, bench.output("peer")]
            for name, module in _FLOAT16_PEERS.items()
        }
        commands["onnxfit --no-verify"] = bench.convert(
            source, "a", "--precision", "fp16", "--no-verify"
        )
        commands["onnxfit"] = bench.convert(source, "a", "--precision", "fp16", *data)
        commands["onnxfit.convert()"] = [
            sys.executable,
            "-c",
            _API,
            source,
            bench.output("a"),
            *sample,
        ]
        commands["onnxfit check --against"] = [*_ONNXFIT, "check", half, "--against", source, *data]
        costs = bench.race(commands)
        for name, cost in costs.items():
            row: Row = {
                "model": f"{source.stem}, {source.stat().st_size / 1e6:.0f} MB",
                "tool": name,
            }
            yield row | _costs(cost, costs.get("onnxruntime"))


def tflite(bench: Bench) -> Iterator[Row]:
    """TFLite, verified, against tf2onnx's unverified conversion; and how fast the results run."""
    for source in bench.models["tflite"]:
        yield from _beside_tf2onnx(bench, source, "--tflite")


def tensorflow(bench: Bench) -> Iterator[Row]:
    """SavedModels, likewise."""
    for source in bench.models["tensorflow"]:
        yield from _beside_tf2onnx(bench, source, "--saved-model")


def storage(bench: Bench) -> Iterator[Row]:
    """The latency of --target cpu --precision fp16, for each model with a sample beside it."""
    for source in bench.models["onnx"]:
        if (sample := source.with_suffix(".npz")).exists():
            watch(
                bench.convert(
                    source, "a", "--target", "cpu", "--precision", "fp16", "--data", sample
                )
            )
            paths = {"source": source, "half": bench.output("a")}
            best = latency.fastest(
                {k: latency.on_onnx_runtime(p, sample) for k, p in paths.items()}
            )
            yield {"model": source.stem, "speed / float32": best["source"] / best["half"]}


def growth(bench: Bench) -> Iterator[Row]:
    """Ten times the nodes, the weights or the samples, verified."""
    folder, layers = bench.scratch / "growth", 5000 // NODES_PER_LAYER
    for count in (20, 200):
        (folder / str(count)).mkdir(parents=True, exist_ok=True)
        for seed in range(count):
            x = np.random.default_rng(seed).standard_normal((1, 256, 256), np.float32)
            np.savez(folder / str(count) / f"{seed}.npz", x=x)
    small = transformer(folder / "small.onnx", 256, 4)
    pairs: dict[str, list[tuple[Path | str, ...]]] = {
        # So deep a model is far from 1%, and it is the work of one pass that is measured here.
        "nodes, 5,000 to 50,000": [
            (transformer(folder / f"n{n}.onnx", 16, layers * n), "--tolerance", "1")
            for n in (1, 10)
        ],
        "weights, 150 MB to 1.5 GB": [
            (transformer(folder / f"w{w}.onnx", w, 12),) for w in (512, 1619)
        ],
        "samples, 20 to 200": [(small, "--data", folder / str(count)) for count in (20, 200)],
    }
    for name, pair in pairs.items():
        commands = [
            bench.convert(Path(source), "a", "--precision", "fp16", *flags)
            for source, *flags in pair
        ]
        less, more = bench.race(dict(zip("ab", commands, strict=True))).values()
        yield {
            "ten times the": name,
            "seconds": f"{less.seconds:.1f} to {more.seconds:.1f}",
            "time grows": f"{more.seconds / less.seconds:.1f}x",
            "private MB": f"{less.private_bytes / 1e6:.0f} to {more.private_bytes / 1e6:.0f}",
        }
    shutil.rmtree(folder)


def size(bench: Bench) -> Iterator[Row]:
    """A 10 GB model, a data file for each weight, verified with at most 256 files open."""
    (folder := bench.scratch / "large").mkdir()
    source = transformer(folder / "model.onnx", 2048, 50, external_data=1)
    limit = (sys.executable, "-c", _FEW_FILES) if os.name == "posix" else ()
    cost = watch([*limit, *bench.convert(source, "a", "--precision", "fp16")])
    stored = sum(path.stat().st_size for path in folder.iterdir())
    yield {
        "GB": f"{stored / 1e9:.1f}",
        "seconds": f"{cost.seconds:.0f}",
        "private MB": f"{cost.private_bytes / 1e6:.0f}",
    }
    shutil.rmtree(folder)


SUITES: dict[str, Callable[[Bench], Iterator[Row]]] = {
    suite.__name__: suite for suite in (float16, tflite, tensorflow, storage, growth, size)
}


def _costs(cost: Cost, peer: Cost | None) -> Row:
    row: Row = {"seconds": f"{cost.seconds:.2f}", "MB": f"{cost.resident_bytes / 1e6:.0f}"}
    if peer is not None:
        row |= {
            "as fast": peer.seconds / cost.seconds,
            "as small": peer.resident_bytes / cost.resident_bytes,
        }
    return row


def _beside_tf2onnx(bench: Bench, source: Path, flag: str) -> Iterator[Row]:
    ours, theirs = bench.scratch / "ours.onnx", bench.scratch / "theirs.onnx"
    theirs.unlink(missing_ok=True)
    peer = [
        bench.peer_python,
        "-m",
        "tf2onnx.convert",
        flag,
        source,
        "--output",
        theirs,
        "--opset",
        "18",
    ]
    costs = bench.race(
        {"ours": [*_ONNXFIT, "convert", source, "-o", ours, "--target", "cpu"], "theirs": peer}
    )
    if "ours" not in costs:
        yield {"model": f"{source.stem} (not verified)"}
        return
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
    best, row = (
        latency.fastest(calls),
        {"model": source.stem} | _costs(costs["ours"], costs.get("theirs")),
    )
    if "ours" in best and min(best.values()) >= _SHORTEST_TIMED:
        row |= {f"runs / {name}": best[name] / best["ours"] for name in best if name != "ours"}
    yield row
