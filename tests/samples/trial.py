"""Gathering samples for a small model, with ONNX Runtime as the source."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime.capi.onnxruntime_pybind11_state as ort_errors

from onnxfit.commands.sampling import choose_samples, open_job
from onnxfit.errors import RunnerError
from onnxfit.importers import read_source
from onnxfit.importers.source import Workspace
from onnxfit.options import Options
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.samples import gather_samples, pair_state, probe_samples
from tests.support import parse, proto, run

REFUSALS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)


@dataclass
class Trial:
    """Gathers on creation, and keeps what each attempt gave."""

    text: str
    weights: dict = field(default_factory=dict)
    opset: int = 18
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        arguments = (self.text, self.weights, self.opset, {"com.microsoft": 1})
        self.model, self.source = parse(*arguments), proto(*arguments)
        self.checked = Options.from_keywords(self.options)
        self.state = pair_state(self.model, self.checked.state)
        self.attempts, self.outputs = 0, {}
        self.samples = gather_samples(self.model, self.checked, self.state, self.attempt)
        assert list(self.outputs) == self.samples

    def attempt(self, sample):
        self.attempts += 1
        names, memory, results = [port.name for port in self.source.graph.output], {}, []
        for feed in sample.steps():
            try:
                results.append(dict(zip(names, run(self.source, memory | feed), strict=True)))
            except REFUSALS as error:
                raise RunnerError(str(error)) from None
            memory = {into: results[-1][out] for out, into in self.state.items()}
        assert sample not in self.outputs
        self.outputs[sample] = results

    @property
    def refused(self):
        return self.attempts - len(self.samples)

    def values(self, name):
        """Return one input of each sample's first step."""
        return [sample.steps()[0][name] for sample in self.samples]

    def shapes(self, name):
        return [value.shape for value in self.values(name)]

    def is_finite(self):
        steps = [step for results in self.outputs.values() for step in results]
        return all(np.isfinite(value).all() for step in steps for value in step.values())

    def probes(self):
        """Return each probe's feed by its label, having run it."""
        found = probe_samples(self.model, self.samples, self.checked, self.state)
        for probe in found:
            run(self.source, *probe.steps())
        return {probe.label: probe.steps()[0] for probe in found}


def trial(text, weights=None, opset=18, **options):
    return Trial(text, weights or {}, opset, options)


def i64(*numbers):
    return np.array(numbers, np.int64)


def chosen(model, **options):
    """Return the samples and the notes that a job on this file would have, each as its feeds."""
    with ExitStack() as cleanup:
        checked = Options.from_keywords(options)
        scratch = Path(cleanup.enter_context(TemporaryDirectory()))
        runtime = cleanup.enter_context(OnnxRuntime(checked.limits, scratch))
        job = open_job(Workspace(checked, scratch, cleanup, runtime), [model])
        source = read_source(model, job)
        samples = choose_samples(source, {}, job).samples
        return [sample.steps() for sample in samples], " ".join(source.notes)


def first_steps(model, name, **options):
    return [steps[0][name] for steps in chosen(model, **options)[0]]
