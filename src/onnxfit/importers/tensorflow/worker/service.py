"""The calls that the parent makes, in order: ``load``, ``select``, ``convert``, then ``run``."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from . import keras_files, programs
from .converter import to_flatbuffer
from .freeze import Freezer, Unconvertible
from .parts import Part, assume_scalars, dropout_settings
from .programs import Program, Tensors
from .reference import Reference
from .safety import is_unsafe, may_be_unsafe
from .scopes import definition
from .tracing import trace
from .widen import widen

# These keep their contents outside the graph, where the converter would lose them.
_FOREIGN = re.compile(r".*HashTable.*|LookupTable.*|.*Queue.*|Iterator.*")


class Service:
    _program: Program
    _part: Part
    _reference: Reference | None

    def __init__(self) -> None:
        self._versions = {"tensorflow": tf.__version__}

    def unsafe(self, operators: Sequence[str]) -> list[str]:
        return list(filter(may_be_unsafe, operators))

    def load(self, kind: str, **source: Any) -> dict[str, Any]:
        """Load a source, and return its signatures and the names of its nodes."""
        if kind == "keras":
            with keras_files.loaded(**source) as (model, version):
                self._versions.update(version)
                self._program = programs.from_trace(**trace(model))
        elif kind == "trace":
            self._program = programs.from_trace(**source)
        else:
            read = programs.from_saved_model if kind == "saved" else programs.from_frozen_graph
            self._program = read(Path(source["path"]), source["text"])
        program = self._program
        return {
            "signatures": program.signatures,
            "nodes": list(program.nodes),
            "versions": self._versions,
        }

    def select(self, inputs: Tensors, outputs: Tensors, whole: bool) -> dict[str, list[str]]:
        """Choose the part to convert, and return what stands in its way."""
        part = self._part = Part(self._program, inputs, outputs, whole)
        self._reference = None
        nodes = part.every_node()
        operators = sorted({node.op for node in nodes} - part.functions.keys())
        return {
            "inputs": list(part.inputs),
            "unfed": [node.name for node in part.nodes if node.op == "Placeholder"],
            "unsafe": sorted({node.op for node in nodes if is_unsafe(node)}),
            "unknown": [op for op in operators if definition(op) is None],
            "foreign": [op for op in operators if _FOREIGN.fullmatch(op)],
        }

    def convert(self, path: str, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        """Write the part as TFLite, with its state after its own inputs and outputs."""
        try:
            return self._convert(Path(path), shapes)
        except Unconvertible as error:
            return {"refusal": str(error)}
        except programs.DamagedWeights as error:
            return {"damage": str(error)}

    def _convert(self, path: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        scope = self._part.scope(shapes)
        names = dict(zip(scope.inputs, self._part.inputs, strict=False))
        unranked = [tensor for tensor in names if scope.shape(tensor).rank is None]
        freezer = Freezer(self._program.library, self._program.read)
        freezer.freeze(scope)
        if unknown := assume_scalars(scope):
            return {"unranked": [names[tensor] for tensor in unknown]}
        defaults = {
            names[tensor]: np.array(value, tf.as_dtype(scope.dtype(tensor)).as_numpy_dtype)
            for tensor, value in dropout_settings(scope).items()
            if scope.shape(tensor).rank == 0
        }
        narrow = widen(scope)
        path.write_bytes(to_flatbuffer(scope, self._program.graph.versions.producer))
        return {
            "state": list(freezer.state),
            "scalars": [names[tensor] for tensor in unranked],
            "defaults": defaults,
            "narrow": narrow,
        }

    def run(self, steps: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        if not hasattr(self, "_part"):  # This process has taken the place of one that died.
            raise RuntimeError("it crashed on an earlier sample")
        self._reference = self._reference or Reference(self._part)
        return self._reference.run(steps)
