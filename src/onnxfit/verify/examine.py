"""Every way in which a model can be run for a target, and what their verdicts add up to."""

import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfit.errors import RunnerError
from onnxfit.files.limits import PROTOBUF_BYTES
from onnxfit.files.onnx_reader import read_onnx
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.files.skeleton import Skeleton
from onnxfit.graph.floats import narrow_compute_type
from onnxfit.graph.groups import is_grouped
from onnxfit.graph.kinds import PRODUCTS
from onnxfit.graph.normalize import normalize
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import infer_shapes, static_shape
from onnxfit.options import Evidence, listing
from onnxfit.runtimes.background import in_background
from onnxfit.runtimes.devices import Device, Loaded, Refusal
from onnxfit.runtimes.session import Session
from onnxfit.samples import Sample
from onnxfit.targets import Profile
from onnxfit.verify.findings import Verdict
from onnxfit.verify.harness import Harness, Subject
from onnxfit.verify.judge import judge, judge_loosely, judge_trial
from onnxfit.verify.margin import worst_strain
from onnxfit.verify.reference import TOLERANCES
from onnxfit.verify.simulate import simulate
from onnxfit.verify.standard import Standard
from onnxfit.verify.tf32 import float32_products, round_to_tf32

_LARGEST_OPTIMISED = 64 << 20
"""Optimising copies every weight, and widens the narrow ones, so a larger file runs as written."""
_DEAR_ON_A_DEVICE = 64 << 20
"""A device steers a search best, but each of its trials writes and compiles a file."""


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
    """The thorough one comes first."""
    evidence: Evidence = "simulated"
    device_share: float | None = None
    """Of the nodes, how many the target's provider ran itself."""
    notes: list[str] = field(default_factory=list)
    finish: Callable[[], Examination] | None = None
    """If it ended early, what returns the whole of it. Until then it is only fit to steer by."""

    def finished(self) -> Examination:
        return self.finish() if self.finish else self

    @property
    def worst(self) -> Verdict:
        return max(self.verdicts, key=lambda verdict: verdict.excess)


@dataclass(frozen=True)
class Examiner:
    """Runs models as a target would, as far as this machine can."""

    standard: Standard
    profile: Profile
    device: Device | None
    scratch: Path

    @property
    def harness(self) -> Harness:
        return self.standard.harness

    def examine(self, stored: Stored) -> Examination:
        """Judge a file in every way. A runtime that refuses it raises ``RunnerError``."""
        return self._complete(stored, self._on_this_cpu(stored))

    def begin(self, stored: Stored) -> Examination:
        """Examine a first draft, but end at a simulation that shows that it needs a search."""
        if self.standard.noise is not None or not self._rounds(stored.model):
            return self.examine(stored)
        file = in_background(partial(self._file, stored))
        sums = self.profile.narrow_sums and bool(self.device) and stored.size > _DEAR_ON_A_DEVICE
        with _blaming_first(file):
            first = judge(self.harness, self._simulation(stored.model, sums_narrow=sums))

        def finish() -> Examination:
            return self._complete(
                stored, self._both_ways(stored.model, file, None if sums else first)
            )

        if worst_strain([first]) <= 1:
            return finish()
        if (subject := file()) and subject.load_file:
            with subject.load_file():  # The next draft takes the file's place.
                pass
        return Examination([first], finish=finish)

    def _complete(self, stored: Stored, on_this_cpu: list[Verdict]) -> Examination:
        found = Examination(on_this_cpu)
        stands_in = self.profile.is_any_runtime and not self._rounds(stored.model)
        if self.profile.is_verifier or stands_in:
            found.evidence = "ran"
        if self.device is not None and not self.harness.unrunnable:
            self._on_device(self.device, stored, found)
        if self.profile.uses_tf32 and found.worst.excess <= 1:
            self._under_tf32(stored, found)
        self._weigh_gaps(found)
        return found

    def planning_from(self, baseline: ir.Model) -> Examiner:
        """Return an examiner with the same answers, for results of another float32 model."""
        standard = self.standard
        harness, tight = (replace(h, baseline=baseline) for h in (standard.harness, standard.tight))
        return replace(self, standard=replace(standard, harness=harness, tight=tight))

    def judge_again(self, verdict: Verdict, model: ir.Model, unseen: Collection[Sample]) -> Verdict:
        """Try a search's model, which is only in memory, in the way of an earlier verdict."""
        subject = verdict.subject.running(model)
        return (
            self._directly(subject) if verdict.is_loose else judge_trial(verdict, subject, unseen)
        )

    def judge_float32(self, model: ir.Model) -> Verdict:
        tight = self.standard.tight
        return judge(tight, replace(tight.on_cpu(model), is_thorough=True))

    def _on_this_cpu(self, stored: Stored) -> list[Verdict]:
        return self._both_ways(stored.model, partial(self._file, stored), None)

    def _both_ways(
        self, model: ir.Model, file: Callable[[], Subject | None], simulated: Verdict | None
    ) -> list[Verdict]:
        """Judge the simulation if anything is rounded, and the file itself if the CPU takes it."""
        noise, rounds, verdicts = self.standard.noise, self._rounds(model), []
        plain = self._simulation(model) if rounds else self.harness.on_cpu(model, "ONNX Runtime")
        if noise is not None:
            title = f"{plain.title}, without the rounding of activations"
            tight = replace(plain, title=title, is_thorough=True)
            verdicts.append(judge(self.standard.tight, tight))
            noise.is_patient = verdicts[0].excess <= 1

        def as_it_is() -> list[Verdict]:
            return [self._directly(subject)] if (subject := file()) else []

        # The file runs beside its simulation, unless both draw on the noise.
        wait = as_it_is if noise else in_background(as_it_is)
        if rounds:
            with _blaming_first(wait):
                verdicts.append(simulated or self._directly(plain))
        return verdicts + wait()

    def _simulation(self, model: ir.Model, *, sums_narrow: bool = False) -> Subject:
        rounds_float32 = self._rounds_float32(model)
        subject = self.harness.simulated(model, rounds_float32=rounds_float32, sums=sums_narrow)
        return replace(subject, is_thorough=True)

    def _directly(self, subject: Subject) -> Verdict:
        noise = self.standard.noise
        return (
            judge_loosely(self.harness, subject, noise) if noise else judge(self.harness, subject)
        )

    def _file(self, stored: Stored) -> Subject | None:
        """Load the file as it is, unless the CPU is known not to take it."""
        harness, model = self.harness, stored.model
        if not self._loads_here(model):
            return None
        runtime, optimise = harness.runtime, stored.size <= _LARGEST_OPTIMISED
        if not optimise and stored.size <= PROTOBUF_BYTES:
            runtime.try_fusions(stored.skeleton, "the result")
        load = partial(runtime.load, optimise=optimise, title="the result")
        load_copy = load if optimise else harness.on_cpu(model, "the result").load
        subject = Subject("ONNX Runtime", model, load_copy, is_thorough=not self._rounds(model))
        is_for_this_cpu = self.profile.is_verifier or self.profile.is_any_runtime
        if harness.edits_models or (harness.make_exact and not is_for_this_cpu):
            return subject
        session = load(stored.skeleton)
        return replace(subject, load_file=lambda: session)

    def _loads_here(self, model: ir.Model) -> bool:
        """The CPU has no bfloat16 kernels, unless the model was planned for it."""
        return self.profile.is_verifier or narrow_compute_type(model) != ir.DataType.BFLOAT16

    def _rounds(self, model: ir.Model) -> bool:
        return self._rounds_float32(model) or narrow_compute_type(model) is not None

    def _rounds_float32(self, model: ir.Model) -> bool:
        """In a quantised model, float32 stands for what the device computes in integers."""
        products = (node for node in model.graph if node.op_type in PRODUCTS)
        return self.profile.rounds_float32 and not any(map(is_grouped, products))

    def _weigh_gaps(self, found: Examination) -> None:
        """Lower the evidence by what was not compared."""
        standard, findings = self.standard, found.verdicts[0].findings
        idle = [k for k, each in findings.items() if not each.moved or k in standard.unproven]
        if idle:
            found.notes.append(
                f"{listing(idle)} never moved: the source gives only NaN, no rows or one constant"
                " answer, and matching that proves nothing."
            )
        if borrowed := standard.borrowed:
            found.notes.append(
                f"{listing(borrowed)} could be compared only with the import, since the source's"
                " runtime draws other random numbers there, or cannot compute it."
            )
        outputs = {output.name for output in self.harness.baseline.graph.outputs}
        left_out = outputs - findings.keys() - self.harness.state.keys()
        if not any(f.is_compared and k not in standard.unproven for k, f in findings.items()):
            found.evidence = "none"
        elif self.harness.unrunnable or left_out or idle or borrowed:
            found.evidence = "partial"

    def _on_device(self, device: Device, stored: Stored, found: Examination) -> None:
        example = next(iter(self.harness.samples[0].steps()))
        with device.load(stored.for_device, example) as loaded:
            found.notes += loaded.notes
            found.device_share = loaded.device_share
            if not loaded.runs:
                self._compare_shapes(device, loaded)
                found.evidence = "compiled"
                return

            @contextmanager
            def load_copy(model: ir.Model, with_defaults: bool = False) -> Iterator[Session]:
                infer_shapes(model)  # Some runtimes want a shape for each output that was added.
                with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                    path, *_ = write_onnx(model, Path(folder, "model.onnx"))
                    with device.load(path, example, with_defaults=with_defaults) as session:
                        yield session

            @contextmanager
            def already_loaded() -> Iterator[Session]:
                yield loaded

            subject = Subject(device.title, stored.model, load_copy, already_loaded, is_device=True)
            verdict = self._directly(subject)
        found.verdicts += self._unrounded_on_device(subject)
        if device.defaults_differ and verdict.excess <= 1:
            as_default = partial(device.load, stored.for_device, example, with_defaults=True)
            unhinted = replace(
                subject, load=partial(load_copy, with_defaults=True), load_file=as_default
            )
            self._note_defaults(f"With {device.title}'s default settings the", unhinted, found)
        found.verdicts.append(replace(verdict, subject=subject.running(stored.model)))
        if loaded.does_the_work:
            found.evidence = "ran"
        else:
            found.notes.append(f"{device.title} left the model's work to the CPU.")

    def _unrounded_on_device(self, subject: Subject) -> list[Verdict]:
        """Where quantisers are spelt out in floats, a device's mistake can hide in their noise."""
        has_integers = any("Linear" in node.op_type for node in all_nodes(subject.model.graph))
        if self.standard.noise is None or has_integers:
            return []
        tight = self.standard.tight
        tolerance = max(tight.default_tolerance, TOLERANCES["float16"])  # Its sums are its own.
        title = f"{subject.title}, without the rounding of activations"
        try:
            return [
                judge(replace(tight, default_tolerance=tolerance), replace(subject, title=title))
            ]
        except Refusal:  # It lacks an operator that only this copy has.
            return []

    def _under_tf32(self, stored: Stored, found: Examination) -> None:
        model = stored.model
        # A large model that is float32 throughout is not worth a run to learn that TF32 moves it.
        if (products := float32_products(model)) and (
            self._rounds(model) or stored.size <= _LARGEST_OPTIMISED
        ):

            def transform(copy: ir.Model) -> None:
                simulate(copy)
                round_to_tf32(copy, products)

            subject = replace(self.harness.simulated(model), transform=transform)
            self._note_defaults("With TF32, its default, the simulated", subject, found)

    def _note_defaults(self, opening: str, subject: Subject, found: Examination) -> None:
        """No file can turn these settings off, so say what they would cost."""
        verdict = self._directly(subject)
        error = max((finding.measure.error for finding in verdict.findings.values()), default=0.0)
        where = "within" if verdict.excess <= 1 else "out of"
        found.notes.append(f"{opening} error is {error:.1e}, which is {where} tolerance.")

    def _compare_shapes(self, device: Device, loaded: Loaded) -> None:
        """A compiler can accept a model and misread it, which shows in the shapes that it finds."""
        expected = self.harness.answers[self.harness.samples[0]].steps[0]
        for output in self.harness.baseline.graph.outputs:
            compiled, wanted = loaded.output_shapes.get(output.name or ""), static_shape(output)
            if output.name in expected and output.name is not None:
                wanted = wanted and tuple(expected[output.name].shape)
            if compiled is not None and wanted and tuple(compiled) != wanted:
                raise RunnerError(
                    f"{device.title} compiled {output.name!r} with the shape {list(compiled)},"
                    f" where the source gives {list(wanted)}"
                )


@contextmanager
def _blaming_first(wait: Callable[[], object]) -> Iterator[None]:
    """If the file crashed the runtime that it shares with its simulation, that is the cause."""
    try:
        yield
    except RunnerError:
        wait()
        raise
