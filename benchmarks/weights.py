"""--weights beside ONNX Runtime's quantisers: python -m benchmarks.weights FOLDER.

The folder gets Optimum's exports of public models. Every error is measured here, on inputs that no
converter saw. A ratio above 1 is in onnxfit's favour.
"""

import argparse
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
import skimage
import soundfile
from scipy.signal import resample_poly
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

from benchmarks.__main__ import table
from benchmarks.measure import watch

EXPORTS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct",),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "--library-name", "transformers"),
    "resnet50": ("microsoft/resnet-50",),
    "whisper": ("openai/whisper-tiny",),
}
TEXTS = [pydoc_data.topics.topics[name] for name in ("types", "execmodel", "import", "lambda")]
PICTURES = ("astronaut", "coffee", "rocket", "chelsea")

_INT8 = """
import sys
from onnxruntime.quantization import QuantType, quantize_dynamic
quantize_dynamic(*sys.argv[1:3], weight_type=QuantType[sys.argv[3]])
"""
_INT4 = """
import sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
quantiser = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), block_size=32, is_symmetric=False)
quantiser.process()
half = OnnxModel(convert_float_to_float16(quantiser.model.model, keep_io_types=True))
half.topological_sort()
onnx.save(half.model, sys.argv[2])
"""

Feed = dict[str, np.ndarray]
Row = dict[str, str | float]


def exported(folder: Path, model: str, file: str = "model.onnx") -> Path:
    if not (folder / model).exists():
        export = [sys.executable, "-m", "optimum.exporters.onnx", "-m", *EXPORTS[model]]
        subprocess.run([*export, folder / model], check=True)
    return folder / model / file


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(path, options)


def run(model: ort.InferenceSession, given: Feed) -> np.ndarray:
    """Return the first output. A cache is empty."""
    feed = {
        each.name: given[each.name]
        if each.name in given
        else np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
        for each in model.get_inputs()
    }
    return model.run([model.get_outputs()[0].name], feed)[0]


def texts(folder: Path, model: str, length: int) -> list[Feed]:
    tokenizer = Tokenizer.from_file(str(exported(folder, model, "tokenizer.json")))
    tokenizer.no_padding()
    rows = (np.array([tokenizer.encode(text).ids[:length]]) for text in TEXTS)
    return [
        {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        for ids in rows
    ]


def pictures() -> list[Feed]:
    small = (skimage.transform.resize(getattr(skimage.data, k)(), (224, 224)) for k in PICTURES)
    scaled = ((each - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225) for each in small)
    return [{"pixel_values": each.transpose(2, 0, 1)[None].astype(np.float32)} for each in scaled]


def speech(sounds: list[Path]) -> list[Feed]:
    waves = (resample_poly(wave, 16000, rate) for wave, rate in map(soundfile.read, sounds))
    extract = WhisperFeatureExtractor()
    return [dict(extract(wave, sampling_rate=16000, return_tensors="np")) for wave in waves]


def transcribed(decoder: ort.InferenceSession, states: np.ndarray) -> Feed:
    ids = np.array([[50258, 50259, 50359, 50363]])  # The start of an English transcript.
    for _ in range(20):
        logits = run(decoder, {"input_ids": ids, "encoder_hidden_states": states})
        ids = np.concatenate([ids, logits[:, -1:].argmax(-1)], 1)
    return {"input_ids": ids, "encoder_hidden_states": states}


def convert(source: Path, output: Path, *flags: str) -> str:
    cost = watch([sys.executable, "-m", "onnxfit", "convert", source, "-o", output, *flags])
    return f"{cost.seconds:.0f} s, {cost.private_bytes / 1e9:.1f} GB"


def int8(folder: Path, sounds: list[Path], scratch: Path) -> Iterator[Row]:
    jobs = {
        "MiniLM": (exported(folder, "minilm"), texts(folder, "minilm", 128)),
        "ResNet-50": (exported(folder, "resnet50"), pictures()),
    }
    if sounds:
        encoder, decoder = (
            exported(folder, "whisper", f"{name}_model.onnx") for name in ("encoder", "decoder")
        )
        heard, reader = speech(sounds), session(decoder)
        written = [transcribed(reader, run(session(encoder), feed)) for feed in heard]
        jobs |= {"Whisper's encoder": (encoder, heard), "Whisper's decoder": (decoder, written)}
    ours, theirs = scratch / "ours.onnx", scratch / "theirs.onnx"
    for name, (source, feeds) in jobs.items():
        cost = convert(source, ours, "--weights", "int8")
        watch([sys.executable, "-c", _INT8, source, theirs, "QInt8"])
        wanted, *results = (
            [run(s, f) for f in feeds] for s in map(session, (source, ours, theirs))
        )
        own, peer = (
            np.array(
                [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(r, wanted, strict=True)]
            )
            for r in results
        )
        yield {
            "model": name,
            "size": f"{ours.stat().st_size / source.stat().st_size:.1%}",
            "our error": f"{own.mean():.3f}",
            "quantize_dynamic's": f"{peer.mean():.3f}",
            "mean": float(peer.mean() / own.mean()),
            "worst input": float((peer / own).min()),
            "converting": cost,
        }


def int4(folder: Path, scratch: Path) -> Iterator[Row]:
    source, feeds = exported(folder, "smollm2"), texts(folder, "smollm2", 192)
    ours, theirs = scratch / "ours.onnx", scratch / "theirs.onnx"
    cost = watch([sys.executable, "-c", _INT4, source, theirs])
    flags = "--precision", "fp16", "--weights", "int4"

    def log_odds(model: ort.InferenceSession) -> np.ndarray:
        logits = np.concatenate([run(model, feed)[0] for feed in feeds])
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    def score(tool: str, path: Path, converting: str) -> Row:
        got, start = log_odds(model := session(path)), time.process_time()
        for _ in range(50):
            run(model, {name: array[:, :1] for name, array in feeds[0].items()})
        return {
            "tool": tool,
            "a token": f"{(time.process_time() - start) * 20:.0f} ms",
            "size": f"{path.stat().st_size / 1e6:.0f} MB",
            "divergence": f"{(np.exp(wanted) * (wanted - got)).sum(-1).mean():.3f}",
            "top-1": f"{np.mean(wanted.argmax(-1) == got.argmax(-1)):.0%}",
            "converting": converting,
        }

    wanted, budget = log_odds(session(source)), str(int(0.8 * theirs.stat().st_size))
    yield score("ONNX Runtime", theirs, f"{cost.seconds:.0f} s, {cost.private_bytes / 1e9:.1f} GB")
    yield score("onnxfit at 80%", ours, convert(source, ours, *flags, "--max-size", budget))
    yield score("onnxfit", ours, convert(source, ours, *flags))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.weights", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--speech", type=Path, nargs="*", default=[], help="mono files, for Whisper"
    )
    parser.add_argument("--only", choices=("int8", "int4"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only != "int4":
            print(table(list(int8(arguments.folder, arguments.speech, Path(scratch)))), flush=True)
        if arguments.only != "int8":
            print(table(list(int4(arguments.folder, Path(scratch)))))


if __name__ == "__main__":
    main()
