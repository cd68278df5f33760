"""A model that runs forwards on one feed, and then backwards from random noise on its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfit.graph.builder import Builder
from onnxfit.graph.clone import clone
from onnxfit.graph.constants import constant_tensor
from onnxfit.graph.edit import remove_unused
from onnxfit.graph.floats import FLOAT, tensor_type
from onnxfit.graph.kinds import MEASURERS, ROUNDERS
from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import defined_values, read_values, subgraphs
from onnxfit.graph.tensors import Array
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.simplify.branches import inline
from onnxfit.precision.sensitivity.gradients import (
    GRADIENT_OPSET,
    gradient,
    guessed_gradient,
    noise,
    squares,
)
from onnxfit.runtimes.session import Feed
from onnxfit.samples import Sample
from onnxfit.samples.state import next_feed
from onnxfit.verify.harness import Harness
from onnxfit.verify.instrument import expose

_FLAT = MEASURERS | ROUNDERS | {"Sign", "Hardmax", "RandomNormalLike", "RandomUniformLike"}


class Seed(NamedTuple):
    """How one value's relative error counts."""

    weight: float
    is_centred: bool = False


class Backward:
    """Builds the gradients, node by node from the last, for a caller to take readings from."""

    def __init__(self, harness: Harness, sample: Sample) -> None:
        self._harness, self._subject = harness, harness.on_cpu(harness.baseline, "the gradients")
        self.model = harness.copy_of(self._subject)
        self._feed = self._follow_branches(sample)
        if self.model.opset_imports[""] < GRADIENT_OPSET:
            move_to_opset(self.model, GRADIENT_OPSET)
        self.model.ir_version = max(self.model.ir_version, 8)
        self.builder = Builder(self.model, prefix="backward", infer=False)
        self._parts: dict[ir.Value, list[ir.Value]] = {}
        self._nodes = list(self.model.graph)

    def seed(self, seeds: Mapping[str, Seed]) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Yield each of these values with its first gradient."""
        b = self.builder
        for value in [v for v in defined_values(self.model.graph) if v.name in seeds]:
            weight, is_centred = seeds[name_of(value)]
            is_finite = b.Less(b.Abs(value), 1e30)
            size, direction = (
                b.Where(is_finite, v, np.float32(0)) for v in (value, noise(b, value))
            )
            if is_centred:
                size, direction = (b.Sub(v, b.ReduceMean(v, axes=[-1])) for v in (size, direction))
            first = b.Mul(
                direction, b.Div(np.float32(weight), b.Sqrt(b.Add(squares(b, size), 1e-30)))
            )
            self._parts.setdefault(value, []).append(first)
            yield value, first

    def steps(self) -> Iterator[tuple[ir.Node, ir.Value, dict[int, ir.Value]]]:
        """Yield each node with its result's gradient, and those of its computed inputs."""
        b = self.builder
        for node in reversed(self._nodes):
            parts = [self._parts.pop(value, []) for value in node.outputs]
            if not any(parts) or node.op_type in _FLAT:
                continue
            given = [None if not p else p[0] if len(p) == 1 else b.Sum(*p) for p in parts]
            for value in dict.fromkeys(read_values(node)) if subgraphs(node) else ():
                if _is_computed(value) and value not in node.inputs:
                    self._parts.setdefault(value, []).append(
                        guessed_gradient(b, node, value, given)
                    )
            found = {
                index: gradient(b, node, index, given)
                for index, value in enumerate(node.inputs)
                if _is_computed(value)
            }
            for index, each in found.items():
                if (source := node.inputs[index]) is not None:
                    self._parts.setdefault(source, []).append(each)
            yield node, next(filter(None, given)), found

    def run(self, readings: ir.Value, times: int) -> Array:
        """Return the mean of a vector over several runs, each of which draws other noise."""
        graph = self.model.graph
        graph.outputs.clear()
        graph.outputs.append(readings)
        remove_unused(self.model)
        # A random model is otherwise loaded anew for each run, to repeat its draws.
        with replace(self._harness, is_random=False).open(self._subject, self.model) as player:
            runs = [next(player.play([self._feed]))[name_of(readings)] for _ in range(times)]
        return np.asarray(np.nan_to_num(np.array(runs, float), posinf=1e30).mean(0))

    def _follow_branches(self, sample: Sample) -> Feed:
        """Put each If's taken branch in its place. Return the last step's feed, with its state."""
        harness, steps = self._harness, sample.steps()
        feed = steps[0]
        if len(steps) > 1:
            with harness.open(self._subject) as player:
                for step, outputs in zip(steps[1:], player.play(steps), strict=False):
                    feed = next_feed(step, feed, outputs, harness.state)
        while choices := [node for node in self.model.graph if node.op_type == "If"]:
            own, asked = list(self.model.graph.outputs), enumerate(choices)
            flags = [
                expose(self.model, node.inputs[0], f"branch {at}")
                for at, node in asked
                if node.inputs[0]
            ]
            with harness.open(self._subject, clone(self.model)) as player:
                taken = next(player.play([feed]))
            self.model.graph.outputs.clear()
            self.model.graph.outputs.extend(own)
            for node, flag in zip(choices, flags, strict=True):
                key = "then_branch" if taken[name_of(flag)].all() else "else_branch"
                inline(self.model, node, node.attributes[key].value)
            remove_unused(self.model)
        return feed


def _is_computed(value: ir.Value | None) -> bool:
    return tensor_type(value) == FLOAT and constant_tensor(value) is None
