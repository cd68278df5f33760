"""The inputs and outputs that ``--signature``, ``--inputs`` and ``--outputs`` choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxfit.errors import UnsupportedError, UsageError
from onnxfit.importers.tflite.part import signature_name
from onnxfit.options import Options, listing, matching

Tensors = dict[str, str]
"""TensorFlow's tensors, each as ``node:index``, by their ONNX names."""

_MOST_LOOSE_ENDS = 8
"""A frozen graph with more ends than this holds more than a model, such as its training."""


@dataclass(frozen=True)
class Selection:
    inputs: Tensors
    outputs: Tensors
    offered: Tensors
    """The source's own inputs."""
    whole: bool
    """Whether inputs stay even if no output reads them."""


def choose_tensors(
    signatures: Mapping[str, tuple[Tensors, Tensors]], nodes: Sequence[str], options: Options
) -> Selection:
    """A frozen graph has one signature with no name, which is its loose ends."""
    named = [name for name in signatures if name]
    signature = signature_name(named, options.signature) or ""
    offered, ends = signatures.get(signature, ({}, {}))
    inputs = _chosen("--inputs", options.inputs, offered, nodes)
    outputs = _chosen("--outputs", options.outputs, ends, nodes)
    if not outputs:
        raise UsageError(
            "the model does not say what its outputs are; name them with --outputs, and its inputs"
            f" with --inputs. Its last nodes are {listing(nodes[::-1])}"
        )
    if not (signature or options.outputs) and len(outputs) > _MOST_LOOSE_ENDS:
        raise UsageError(f"choose the model's outputs with --outputs: {listing(outputs, 40)}")
    if composite := [name for name, tensor in {**inputs, **outputs}.items() if not tensor]:
        raise UnsupportedError(
            f"ONNX has no sparse or ragged inputs and outputs, such as {listing(composite)};"
            " export a signature with dense tensors"
        )
    # TensorFlow lets an input and an output share a name, and ONNX does not.
    outputs = {f"{name}_out" if name in inputs else name: t for name, t in outputs.items()}
    whole = bool(options.inputs or (signature and not options.outputs))
    return Selection(inputs, outputs, offered, whole)


def _chosen(flag: str, globs: Sequence[str], own: Tensors, nodes: Sequence[str]) -> Tensors:
    """Match the model's own first, and then any tensor, with or without its ``:0``."""
    if not globs:
        return own
    tensors = {**own, **{node: f"{node}:0" for node in nodes}, **own}
    chosen: dict[str, str] = {}
    for glob in globs:
        node, _, index = glob.rpartition(":")
        if glob not in own and node in nodes and index.isdecimal():
            chosen.setdefault(glob, glob if int(index) else node)
            continue
        found = matching(flag, glob, tensors)
        for name in [name for name in found if name in own] or found:
            chosen.setdefault(tensors[name], name)
    return {name: tensor for tensor, name in chosen.items()}
