"""The parent's calls, in order: ``load``, ``select``, ``export``, then ``run`` or ``trace``."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from .control_flow import unfold
from .dilations import restore_dilations
from .export import Exporter
from .freeze import freeze, tidy
from .loading import keras_files, programs
from .loading.programs import Program, Tensors
from .loading.tracing import trace
from .parts import Part, assume_shapes, dropout_settings
from .reference import Feeds, Reference
from .safety import is_unsafe, may_be_unsafe
from .scopes import Unconvertible, definition
from .widen import widen

_READERS = {
    "saved": programs.from_saved_model,
    "frozen": programs.from_frozen_graph,
    "checkpoint": programs.from_checkpoint,
}


class Service:
    _program: Program
    _part: Part
    _reference: Reference | None
    _stands_for: Mapping[str, str]
    _trace: list[dict[str, Any]]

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
            self._program = _READERS[kind](Path(source["path"]), source["text"])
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
        }

    def export(self, **arguments: Any) -> dict[str, Any]:
        """Return the part as records, with its state after its own inputs and outputs."""
        try:
            return self._export(**arguments)
        except Unconvertible as error:
            return {"refusal": str(error)}
        except programs.DamagedWeights as error:
            return {"damage": str(error)}

    def _export(
        self, weights: str, shapes: Mapping[str, Sequence[int]], supported: Collection[str]
    ) -> dict[str, Any]:
        scope, read = self._part.scope(shapes), self._program.read
        names = dict(zip(scope.inputs, self._part.inputs, strict=False))
        unranked = [tensor for tensor in names if scope.shape(tensor).rank is None]
        unfold(scope, self._program.library)
        state = freeze(scope, read)
        assume_shapes(scope)
        if unknown := [names[tensor] for tensor in unranked if scope.shape(tensor).rank is None]:
            return {"unranked": unknown}
        assumed = {names[tensor]: scope.shape(tensor).as_list() for tensor in unranked}
        defaults = {
            names[tensor]: np.array(value, tf.as_dtype(scope.dtype(tensor)).as_numpy_dtype)
            for tensor, value in dropout_settings(scope).items()
            if tensor in names and scope.shape(tensor).rank == 0
        }
        for inner in scope.nested():
            restore_dilations(inner)
            tidy(inner)
        narrow, self._stands_for = widen(scope), scope.stands_for
        with Path(weights).open("wb") as file:
            graph = Exporter(read, supported, file).graph(scope)
        facts = {"state": list(state), "assumed": assumed, "defaults": defaults, "narrow": narrow}
        return {"graph": graph, "facts": {**facts, "has_cudnn": self._part.has_cudnn}}

    def run(self, steps: Feeds) -> list[dict[str, Any]]:
        self._reference = self._reference or Reference(self._living_part())
        return self._reference.run(steps)

    def trace(
        self, steps: Feeds, tensors: Sequence[str], free: Sequence[str], pin: float
    ) -> dict[str, int]:
        """Keep those of the exported tensors that the source has, and return their bytes."""
        reference = Reference(self._living_part(), free, pin)
        own = {tensor: self._stands_for.get(tensor, tensor) for tensor in tensors}
        self._trace = reference.run(steps, {k: v for k, v in own.items() if reference.has(v)})
        return {name: sum(step[name].nbytes for step in self._trace) for name in self._trace[0]}

    def traced(self, tensors: Sequence[str], is_last: bool) -> list[dict[str, Any]]:
        found = [{name: step[name] for name in tensors} for step in self._trace]
        self._trace = [] if is_last else self._trace
        return found

    def _living_part(self) -> Part:
        if not hasattr(self, "_part"):  # This process has taken the place of one that died.
            raise RuntimeError("it crashed on an earlier sample")
        return self._part
