"""Running the passes on a source, and finding those that move its answers."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfit.errors import RunnerError, UsageError
from onnxfit.files.destination import is_ours, marked
from onnxfit.files.onnx_writer import write_onnx
from onnxfit.graph.clone import clone
from onnxfit.graph.floats import NARROW
from onnxfit.importers.source import Source
from onnxfit.options import Options
from onnxfit.passes.interface import Interface, set_interface
from onnxfit.passes.manager import Context, Pass
from onnxfit.passes.prepare import prepare
from onnxfit.targets import Profile


@dataclass(frozen=True)
class Prepared:
    """The float32 model that types are planned on."""

    model: ir.Model
    interface: Interface
    notes: list[str]


class _Culprit(Exception):
    def __init__(self, step: Pass) -> None:
        self.step = step


@dataclass(frozen=True)
class Preparation:
    source: Source
    options: Options
    profile: Profile
    dtype: ir.DataType | None

    @property
    def narrow(self) -> ir.DataType | None:
        return self.dtype if self.dtype in NARROW else None

    def run(self) -> Prepared:
        """Edit the source's own graph."""
        return self._prepare(self.source.model, (), self._dumper())

    def without(self, skipped: Collection[str]) -> Prepared:
        return self._prepare(self._fresh(), skipped, None)

    def culprits(self, is_right: Callable[[ir.Model], bool]) -> list[Pass]:
        """Judge the graph after each pass, and return those to do without.

        The last one is not optional if nothing helps.
        """

        def judge(step: Pass, model: ir.Model) -> None:
            try:
                if is_right(model):
                    return
            except RunnerError:
                if not step.is_optional or not was_right:  # A later pass may make it load.
                    return
            raise _Culprit(step)

        try:
            start = self._fresh()
            self._set_interface(start)
            if not (was_right := is_right(start)):
                return []  # The fault is older than any pass.
        except RunnerError:
            was_right = False
        found: list[Pass] = []
        while not found or found[-1].is_optional:
            try:
                self._prepare(self._fresh(), [step.name for step in found], judge)
            except _Culprit as culprit:
                found.append(culprit.step)
            else:
                break
        return found

    def _fresh(self) -> ir.Model:
        assert self.source.as_read is not None
        return clone(self.source.as_read)

    def _set_interface(self, model: ir.Model) -> Interface:
        source = self.source
        return set_interface(model, self.options, self.dtype, source.quantization, source.state)

    def _prepare(
        self,
        model: ir.Model,
        skipped: Collection[str],
        watch: Callable[[Pass, ir.Model], None] | None,
    ) -> Prepared:
        interface = self._set_interface(model)
        context = Context(self.profile, self.options, self.dtype, skipped, watch=watch)
        prepare(model, context)
        return Prepared(model, interface, [*interface.notes, *context.notes])

    def _dumper(self) -> Callable[[Pass, ir.Model], None] | None:
        if self.options.dump is None:
            return None
        folder, numbers = Path(self.options.dump), itertools.count()
        folder.mkdir(parents=True, exist_ok=True)

        def dump(name: str, model: ir.Model) -> None:
            path = folder / f"{next(numbers):02}-{name}.onnx"
            if not is_ours(path) and (taken := next(folder.glob(f"{path.name}*"), None)):
                raise UsageError(f"{taken} is not from onnxfit; name another folder for --dump")
            write_onnx(marked(model), path)

        dump("read", self.source.model)
        return lambda step, model: dump(step.name, model)
