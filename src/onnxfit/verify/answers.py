"""The samples with the source's answers to them, kept on disk so that any number of them fit."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.names import name_of
from onnxfit.runtimes.runners import wire
from onnxfit.runtimes.session import Feed, Session
from onnxfit.samples import Sample
from onnxfit.samples.state import next_feed
from onnxfit.verify.reference import Expected, Reference, Stepping


class Answers:
    """Asks the source once for each sample."""

    def __init__(
        self, reference: Reference, state: Mapping[str, str], hidden: Collection[str], folder: Path
    ) -> None:
        """``hidden`` names the state inputs that an importer added, which the source lacks."""
        self._reference, self._hidden, self._folder = reference, hidden, folder
        self._fed_back = {out: into for out, into in state.items() if into not in hidden}
        self._files: dict[Sample, Path] = {}
        self._borrowed: dict[Sample, Sequence[str]] = {}
        self.largest_axes: dict[tuple[str, int], int] = {}
        """The most that an axis of an input held, in any step that the source took."""

    def ask(self, sample: Sample) -> None:
        if self._fed_back:
            self[sample] = self._step_by_step(sample)
        else:
            self[sample] = self._run(self._shown(sample))

    def run_once(self, feed: Feed, carried: Mapping[str, str]) -> Feed:
        """Run the source for one step, as ``Stepping`` does, and keep no answer."""
        if isinstance(self._reference, Stepping):
            return self._reference.step(feed, carried)
        return self._reference.run([feed]).steps[0]

    def check_layers(self, sample: Sample) -> bool:
        steps = self._shown(sample)
        return self._reference.check_layers(steps[:1] if self._fed_back else steps)

    def blank(self) -> Answers:
        """Return a place for other answers to the same samples."""
        return Answers(self._reference, {}, (), self._folder)

    def __setitem__(self, sample: Sample, expected: Expected) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            wire.send(file.file, vars(expected))
        self._files[sample], self._borrowed[sample] = Path(file.name), expected.borrowed

    def borrowed(self, sample: Sample) -> Sequence[str]:
        return self._borrowed[sample]

    def __getitem__(self, sample: Sample) -> Expected:
        with self._files[sample].open("rb") as file:
            return Expected(**wire.receive(file))

    def _run(self, feeds: Sequence[Feed]) -> Expected:
        expected, largest = self._reference.run(feeds), self.largest_axes
        for name, array in (pair for feed in feeds for pair in feed.items()):
            for axis, size in enumerate(getattr(array, "shape", ())):
                largest[name, axis] = max(largest.get((name, axis), 0), size)
        return expected

    def _shown(self, sample: Sample) -> list[Feed]:
        return [{k: v for k, v in feed.items() if k not in self._hidden} for feed in sample.steps()]

    def _step_by_step(self, sample: Sample) -> Expected:
        steps = self._shown(sample)
        feeds: list[Feed] = []
        outputs: list[Feed] = []
        for at, step in enumerate(steps):
            if at and sample.follow:
                sample.follow(at, step, outputs[-1])
                step = self._shown(sample)[at]
            feeds.append(next_feed(step, feeds[-1], outputs[-1], self._fed_back) if feeds else step)
            # Hidden state cannot be handed back, so such a source replays the steps so far.
            expected = self._run(feeds if self._hidden else feeds[-1:])
            outputs.append(expected.steps[-1])
        return Expected(outputs)


def play(
    session: Session, inputs: Sequence[ir.Value], steps: Iterator[Feed], state: Mapping[str, str]
) -> Iterator[Feed]:
    """Yield a model's outputs at each step, feeding it its own state in its inputs' types."""
    types = {name_of(value): value.dtype for value in inputs}
    feed: Feed = {}
    outputs: Feed = {}
    for index, step in enumerate(steps):
        feed = next_feed(step, feed, outputs, state) if index else step
        outputs = session.run({k: as_type(v, types[k]) for k, v in feed.items() if k in types})
        yield outputs


def as_type(value: Any, dtype: ir.DataType | None) -> Any:
    """Round floats to an input's float type."""
    if isinstance(value, list):
        return [as_type(each, dtype) for each in value]
    if dtype is None or not dtype.is_floating_point() or not isinstance(value, np.ndarray):
        return value
    with np.errstate(over="ignore"):
        return value.astype(dtype.numpy(), copy=False)
