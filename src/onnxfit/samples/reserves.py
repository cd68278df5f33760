"""Further samples: for outputs that the first did not move, and to test a margin on."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from onnxfit.errors import InputError, RunnerError, VerificationError
from onnxfit.graph.tensors import Array
from onnxfit.options import Options
from onnxfit.runtimes.session import Feed
from onnxfit.samples.edges import Edges, variants
from onnxfit.samples.gather import Attempt, gather_samples
from onnxfit.samples.generated.roles import Kind
from onnxfit.samples.generated.values import as_type
from onnxfit.samples.inputs import InputSpec, read_inputs
from onnxfit.samples.sample import Sample


@dataclass(frozen=True)
class Reserves:
    """Yields a few samples at a time, all of which the source accepts."""

    model: ir.Model
    options: Options
    state: Mapping[str, str]
    attempt: Attempt
    samples: Sequence[Sample]

    def likely(self) -> Iterator[list[Sample]]:
        if not any(sample.generated for sample in self.samples):
            with contextlib.suppress(VerificationError, InputError):
                options = replace(self.options, data=())
                yield gather_samples(self.model, options, self.state, self.attempt)
        for times in (16, 256) if self.samples[0].generated else ():
            longer = Edges(self.model, self.inputs, self.samples[0]).longer(times)
            yield from ([sample] for sample in longer if self._runs(sample))
        # A rate or a probability at one of its ends switches a random draw off.
        if knobs := [p for p in self._fed if p.dtype.is_floating_point() and not p.axes]:
            for end in (1, 0):
                yield from self._changed(f"scalars at {end}", partial(_turned, knobs, end))

    def wild(self) -> Iterator[list[Sample]]:
        """What an input seemed to mean may be what holds the output still."""
        specs = [p for p in self._fed if p.role.kind not in (Kind.SETTING, Kind.FLAG, Kind.TEXT)]
        for size in (2, 100):
            yield from self._changed(f"noise of {size}", partial(_noise, specs, size))

    def edges(self, is_usable: Callable[[Sample], bool], *, narrows: bool) -> list[Sample]:
        """Return the edge inputs that the source takes. Most matter only to 16 bits."""
        edges = Edges(self.model, self.inputs, self.samples[0])
        kinds = [*edges.of_size(), *(edges.of_value() if narrows else ())]
        usable = ((s for s in tries if self._runs(s) and is_usable(s)) for tries in kinds)
        return [first for each in usable if (first := next(each, None))]

    def variants(self, count: int) -> list[Sample]:
        return list(filter(self._runs, variants(self.inputs, self.samples, count)))

    @cached_property
    def inputs(self) -> list[InputSpec]:
        return read_inputs(self.model, self.options, self.state)

    @property
    def _fed(self) -> list[InputSpec]:
        return [s for s in self.inputs if not (s.has_default or s.is_sequence or s.is_state)]

    def _runs(self, sample: Sample) -> bool:
        try:
            self.attempt(sample)
        except RunnerError:
            return False
        except VerificationError as error:
            # Another runtime takes inputs that ONNX Runtime does not, as GRU does an empty batch.
            if isinstance(error.__context__, RunnerError):
                return False
            raise
        return True

    def _changed(
        self, label: str, change: Callable[[Sample], list[Feed]]
    ) -> Iterator[list[Sample]]:
        more = [Sample(f"{s.label}, {label}", partial(change, s)) for s in self.samples[:2]]
        if all(map(self._runs, more)):
            yield more


def _turned(knobs: Sequence[InputSpec], end: int, base: Sample) -> list[Feed]:
    return [step | {spec.name: as_type(end, spec) for spec in knobs} for step in base.steps()]


def _noise(specs: Sequence[InputSpec], size: int, base: Sample) -> list[Feed]:
    rng = np.random.default_rng(list(base.label.encode(errors="replace")))

    def values(spec: InputSpec, shape: Sequence[int]) -> Array:
        noise = size * rng.standard_normal(shape)
        return as_type(noise > 0 if spec.dtype == ir.DataType.BOOL else noise, spec)

    return [s | {p.name: values(p, np.shape(s[p.name])) for p in specs} for s in base.steps()]
