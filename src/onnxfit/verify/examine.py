"""Every way in which a model can be run for a target, and what their verdicts add up to."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.floats import narrow_compute_type
from onnxfit.graph.scopes import fed_inputs
from onnxfit.graph.shapes import static_shape
from onnxfit.options import Evidence, listing
from onnxfit.runtimes.devices import Device, Loaded
from onnxfit.runtimes.session import Session
from onnxfit.targets import Profile
from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.judge import Verdict, judge

CPU = "CPUExecutionProvider"
_LARGEST_OPTIMISED = 64 << 20
"""Optimising copies every weight, and widens the narrow ones, so a larger file runs as written."""


@dataclass(frozen=True)
class Stored:
    """A model on disk."""

    model: ir.Model
    """Read back from the ONNX file."""
    onnx_files: Sequence[Path]
    for_device: Path
    """The ONNX file again, or the IR that was made from it."""


@dataclass
class Examination:
    verdicts: list[Verdict] = field(default_factory=list)
    evidence: Evidence = "simulated"
    notes: list[str] = field(default_factory=list)
    fallback_nodes: Sequence[str] = ()

    @property
    def worst(self) -> Verdict:
        return max(self.verdicts, key=lambda verdict: verdict.excess)


@dataclass(frozen=True)
class Examiner:
    """Runs models as a target would, as far as this machine can."""

    bench: Bench
    profile: Profile
    device: Device | None
    scratch: Path

    def examine(self, stored: Stored) -> Examination:
        """Judge a file in every way. A runtime that refuses it raises ``RunnerError``."""
        found, model = Examination(), stored.model
        found.verdicts = [self.judge(subject) for subject in self.on_this_cpu(stored)]
        ran_as_target = self.profile.provider == CPU or (
            self.profile.runner is None
            and self.profile.accepts_unlisted
            and not self._rounds(model)
        )
        if ran_as_target:
            found.evidence = "ran"
        if self.device is not None and not self.bench.unrunnable:
            self._on_device(self.device, stored, found)
        idle = [k for k, f in found.verdicts[0].findings.items() if not f.moved]
        if idle and not self._is_one_real_sample():
            found.notes.append(f"{listing(idle)} never moved, so matching it proves little.")
        compared = found.verdicts[0].findings.keys() | self.bench.state.keys()
        left_out = any(port.name not in compared for port in self.bench.baseline.graph.outputs)
        if self.bench.unrunnable or left_out or (idle and not self._is_one_real_sample()):
            found.evidence = "partial"
        return found

    def judge(self, subject: Subject) -> Verdict:
        return judge(self.bench, subject, rounds=self._rounds(subject.model) or subject.is_device)

    def on_this_cpu(self, stored: Stored) -> Iterator[Subject]:
        """Yield the simulation if anything is rounded, and the file itself if the CPU takes it."""
        model = stored.model
        if self._rounds(model):
            yield self.bench.simulated(model, rounds_float32=self.profile.rounds_float32)
        if narrow_compute_type(model) != ir.DataType.BFLOAT16 or self.profile.provider == CPU:
            plain = self.bench.on_cpu(model, "the result")
            optimise = sum(file.stat().st_size for file in stored.onnx_files) <= _LARGEST_OPTIMISED
            load = partial(self.bench.runtime.load, optimise=optimise, title="the result")
            load_copy = load if optimise else plain.load
            yield Subject("ONNX Runtime", model, load_copy, partial(load, stored.onnx_files[0]))

    def _rounds(self, model: ir.Model) -> bool:
        return self.profile.rounds_float32 or narrow_compute_type(model) is not None

    def _is_one_real_sample(self) -> bool:
        """One sample cannot show movement, and needs not: the user chose it."""
        first, *others = self.bench.samples
        takes_inputs = bool(fed_inputs(self.bench.baseline.graph))
        return not takes_inputs or not (others or first.generated)

    def _on_device(self, device: Device, stored: Stored, found: Examination) -> None:
        with device.load(stored.for_device) as loaded:
            found.notes += loaded.notes
            found.fallback_nodes = loaded.fallback_nodes
            if not loaded.runs:
                self._compare_shapes(device, loaded)
                found.evidence = "compiled"
                return

            @contextmanager
            def load_copy(model: ir.Model) -> Iterator[Session]:
                with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                    path, *_ = write_onnx(model, Path(folder, "model.onnx"))
                    with device.load(path) as session:
                        yield session

            @contextmanager
            def already_loaded() -> Iterator[Session]:
                yield loaded

            subject = Subject(device.title, stored.model, load_copy, already_loaded, is_device=True)
            verdict = self.judge(subject)
        found.verdicts.append(Verdict(subject.running(stored.model), verdict.findings))
        found.evidence = "ran"

    def _compare_shapes(self, device: Device, loaded: Loaded) -> None:
        """A compiler can accept a model and misread it, which shows in the shapes that it finds."""
        expected = self.bench.answers[self.bench.samples[0]].steps[0]
        for port in self.bench.baseline.graph.outputs:
            compiled, wanted = loaded.output_shapes.get(port.name or ""), static_shape(port)
            if port.name in expected and port.name is not None:
                wanted = wanted and tuple(expected[port.name].shape)
            if compiled is not None and wanted and tuple(compiled) != wanted:
                raise RunnerError(
                    f"{device.title} compiled {port.name!r} with the shape {list(compiled)},"
                    f" where the source gives {list(wanted)}"
                )
