"""Every way in which a model can be run for a target, and what their verdicts add up to."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.files.limits import PROTOBUF_BYTES
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.files.skeleton import Skeleton
from onnxfit.graph.floats import narrow_compute_type
from onnxfit.graph.normalize import normalize
from onnxfit.graph.scopes import fed_inputs
from onnxfit.graph.shapes import static_shape
from onnxfit.options import Evidence, listing
from onnxfit.runtimes.background import in_background
from onnxfit.runtimes.devices import Device, Loaded
from onnxfit.runtimes.session import Session
from onnxfit.targets import Profile
from onnxfit.targets.profile import CPU
from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.findings import Verdict
from onnxfit.verify.judge import judge

_LARGEST_OPTIMISED = 64 << 20
"""Optimising copies every weight, and widens the narrow ones, so a larger file runs as written."""


@dataclass(frozen=True)
class Stored:
    """A model on disk."""

    model: ir.Model
    """Read back from the ONNX file."""
    skeleton: Skeleton
    """The same file, as it is stored."""
    size: int
    for_device: Path
    """The ONNX file again, or the IR that was made from it."""

    @classmethod
    def read(cls, path: Path, for_device: Path) -> Stored:
        file = read_onnx(path)
        normalize(file.model)
        return cls(
            file.model, file.skeleton, sum(each.stat().st_size for each in file.paths), for_device
        )


@dataclass
class Examination:
    verdicts: list[Verdict] = field(default_factory=list)
    evidence: Evidence = "simulated"
    notes: list[str] = field(default_factory=list)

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
        found.verdicts = self._on_this_cpu(stored)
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
        proves_little = bool(idle) and not self._is_one_real_sample()
        if proves_little:
            found.notes.append(f"{listing(idle)} never moved, so matching it proves little.")
        compared = found.verdicts[0].findings.keys() | self.bench.state.keys()
        left_out = any(port.name not in compared for port in self.bench.baseline.graph.outputs)
        if self.bench.unrunnable or left_out or proves_little:
            found.evidence = "partial"
        return found

    def judge(self, subject: Subject) -> Verdict:
        return judge(self.bench, subject, rounds=self._rounds(subject.model) or subject.is_device)

    def _on_this_cpu(self, stored: Stored) -> list[Verdict]:
        """Judge the simulation if anything is rounded, and the file itself if the CPU takes it."""
        model, verdicts = stored.model, []
        is_bfloat16 = narrow_compute_type(model) == ir.DataType.BFLOAT16
        runs_here = not is_bfloat16 or self.profile.provider == CPU
        # The file runs while its simulation is being built.
        as_it_is = in_background(lambda: [self._as_it_is(stored)] if runs_here else [])
        if self._rounds(model):
            rounds_float32 = self.profile.rounds_float32
            verdicts.append(self.judge(self.bench.simulated(model, rounds_float32=rounds_float32)))
        return verdicts + as_it_is()

    def _as_it_is(self, stored: Stored) -> Verdict:
        runtime, optimise = self.bench.runtime, stored.size <= _LARGEST_OPTIMISED
        if not optimise and stored.size <= PROTOBUF_BYTES:
            runtime.try_fusions(stored.skeleton, "the result")
        load = partial(runtime.load, optimise=optimise, title="the result")
        load_copy = load if optimise else self.bench.on_cpu(stored.model, "the result").load
        return self.judge(
            Subject("ONNX Runtime", stored.model, load_copy, partial(load, stored.skeleton))
        )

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
