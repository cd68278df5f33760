"""A model that runs forwards on one feed, and then backwards from random noise on its outputs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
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
from onnxfit.verify.harness import Harness, Subject
from onnxfit.verify.instrument import expose

_FLAT = MEASURERS | ROUNDERS | {"Sign", "Hardmax", "RandomNormalLike", "RandomUniformLike"}


class Seed(NamedTuple):
    """How one value's relative error counts."""

    weight: float
    is_centred: bool = False
    is_distribution: bool = False
    """Whether it holds logits, whose error counts as the divergence that it causes."""


class Backward:
    """Builds the gradients, node by node from the last, for a caller to take readings from."""

    def __init__(self, harness: Harness, given: Sample | Sequence[Feed]) -> None:
        """Of a sample it takes the last step."""
        self._harness, self._subject = harness, harness.on_cpu(harness.baseline, "the gradients")
        self.model = harness.copy_of(self._subject)
        feeds = [self._last_feed(given)] if isinstance(given, Sample) else given
        self._feeds = follow_branches(harness, self._subject, self.model, feeds)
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
            weight, is_centred, is_distribution = seeds[name_of(value)]
            is_finite = b.Less(b.Abs(value), 1e30)
            size, direction = (
                b.Where(is_finite, v, np.float32(0)) for v in (value, noise(b, value))
            )
            if is_centred:
                size, direction = (b.Sub(v, b.ReduceMean(v, axes=[-1])) for v in (size, direction))
            first = b.Mul(
                direction, b.Div(np.float32(weight), b.Sqrt(b.Add(squares(b, size), 1e-30)))
            )
            if is_distribution:  # Noise whose covariance is the divergence's curvature.
                odds = b.Softmax(value, axis=-1)
                drawn = b.Mul(b.Sqrt(odds), direction)
                first = b.Sub(drawn, b.Mul(odds, b.ReduceSum(drawn, axes=[-1])))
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
        graph, feeds = self.model.graph, itertools.islice(itertools.cycle(self._feeds), times)
        graph.outputs.clear()
        graph.outputs.append(readings)
        remove_unused(self.model)
        # Its noise has to differ from run to run, so it is not loaded anew to repeat the draws.
        with replace(self._harness, fix_draws=None).open(self._subject, self.model) as player:
            runs = [next(player.play([feed]))[name_of(readings)] for feed in feeds]
        return np.asarray(np.nan_to_num(np.array(runs, float), posinf=1e30).mean(0))

    def _last_feed(self, sample: Sample) -> Feed:
        """Return it with the state that the steps before it leave."""
        harness, steps = self._harness, sample.steps()
        feed = steps[0]
        if len(steps) > 1:
            with harness.open(self._subject) as player:
                for step, outputs in zip(steps[1:], player.play(steps), strict=False):
                    feed = next_feed(step, feed, outputs, harness.state)
        return feed


def follow_branches(
    harness: Harness, subject: Subject, model: ir.Model, feeds: Sequence[Feed]
) -> Sequence[Feed]:
    """Put the branches that the first feed takes in their Ifs' places. Return the feeds that do."""
    while choices := [node for node in model.graph if node.op_type == "If"]:
        own = list(model.graph.outputs)
        model.graph.outputs.clear()
        flags = [
            name_of(expose(model, node.inputs[0], f"branch {at}"))
            for at, node in enumerate(choices)
            if node.inputs[0]
        ]
        remove_unused(asking := clone(model))
        with harness.open(subject, asking) as player:
            runs = (next(player.play([feed])) for feed in feeds)
            taken = [[bool(run[flag].all()) for flag in flags] for run in runs]
        feeds = [feed for feed, path in zip(feeds, taken, strict=True) if path == taken[0]]
        model.graph.outputs.clear()
        model.graph.outputs.extend(own)
        for node, is_true in zip(choices, taken[0], strict=True):
            inline(model, node, node.attributes["then_branch" if is_true else "else_branch"].value)
        remove_unused(model)
    return feeds


def _is_computed(value: ir.Value | None) -> bool:
    return tensor_type(value) == FLOAT and constant_tensor(value) is None
