"""An ONNX source on ONNX Runtime, or the nearest thing to it that will load."""

import contextlib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfit.errors import GraphError, RunnerError, UnsupportedError, VerificationError
from onnxfit.files.skeleton import Skeleton
from onnxfit.graph.clone import clone, with_graph
from onnxfit.graph.floats import NARROW, widen
from onnxfit.graph.ir_version import lowest_ir_version
from onnxfit.graph.names import name_of
from onnxfit.graph.schemas import schema_of
from onnxfit.graph.scopes import all_nodes, all_values
from onnxfit.options import listing
from onnxfit.passes.draws import fix_draws
from onnxfit.passes.legalize import misfits
from onnxfit.passes.legalize.opsets import move_to_opset
from onnxfit.passes.ort_cpu.integer.saturation import saturates_on, unsign_weights
from onnxfit.runtimes.ort import OnnxRuntime, OrtSession
from onnxfit.runtimes.session import Feed
from onnxfit.targets import load_profile
from onnxfit.verify.answers import as_type
from onnxfit.verify.reference import Expected
from onnxfit.verify.runnable import compute_recasts, cut_before, has_randomness

_TITLE = "the source"
_INVALID = ("INVALID_GRAPH", "InferenceError", "Type Error")
"""How ONNX Runtime says that no runtime would load a model."""
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")


def for_cpu(source: ir.Model) -> ir.Model:
    """Return a model as ONNX Runtime's CPU provider is likeliest to read it, in float32.

    It shares the source's graph if that needs no edit.
    """
    model = with_graph(source, source.graph)
    if any(value.dtype in NARROW for value in all_values(source.graph)):
        widen(model := clone(source))
    if model.opset_imports[""] > (newest := load_profile("cpu").max_opset):
        with contextlib.suppress(UnsupportedError):  # Then the runtime's refusal explains it.
            lowered = clone(model)
            move_to_opset(lowered, newest)
            model = lowered
    model.ir_version = lowest_ir_version(model)
    return model


class OnnxReference:
    """Loads the source at once, as the pipeline goes on to edit its graph."""

    def __init__(self, runtime: OnnxRuntime, model: ir.Model, stored: Skeleton | None) -> None:
        """``model`` is the repaired graph, and ``stored`` the file as it is, unless it was cut."""
        self._runtime, self._has_seeds = runtime, False
        self._is_quantized = any(node.op_type in _QUANTIZERS for node in all_nodes(model.graph))
        self._types = {name_of(value): value.dtype for value in model.graph.inputs}
        self._sessions: list[OrtSession] = []
        self.notes: list[str] = []
        self.unrunnable: frozenset[str] = frozenset()
        self.refusal: str | None = None
        if stored is not None:
            try:
                self._load(stored)
            except RunnerError as error:
                self.refusal = str(error)
        saturates = saturates_on(runtime, model)
        if stored is None or self.refusal or has_randomness(model) or saturates:
            copy = for_cpu(clone(model))
            if saturates:
                unsign_weights(copy)
            self._load_copy(copy)

    def run(self, steps: Sequence[Feed]) -> Expected:
        if not self._sessions:
            return Expected([{} for _ in steps])
        plain, *fused = ([self._run(session, feed) for feed in steps] for session in self._sessions)
        return Expected(plain, fused)

    def step(self, feed: Feed, carried: Mapping[str, str]) -> Feed:
        if not self._sessions:
            return {}
        return self._run(self._sessions[0], feed, {} if self._has_seeds else carried)

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        return True  # Nothing was translated.

    def versions(self) -> Mapping[str, str]:
        return {}

    def release(self) -> None:
        """Free the sessions, and with them the source's pages."""
        for session in self._sessions:
            session.close()

    def _run(
        self, session: OrtSession, feed: Feed, carried: Mapping[str, str] | None = None
    ) -> Feed:
        if self._has_seeds and not session.is_fresh:
            session.close()  # Only a fresh session starts its generators from their seeds.
        return session.run(
            {k: as_type(value, self._types[k]) for k, value in feed.items()}, carried
        )

    def _load(self, model: ir.Model | Skeleton) -> None:
        self.release()
        # Integer kernels round otherwise than the same graph node by node, and both are right.
        ways = (False, True) if self._is_quantized else (False,)
        self._sessions = [self._runtime.load(model, optimise=way, title=_TITLE) for way in ways]

    def _load_copy(self, model: ir.Model) -> None:
        fix_draws(model)
        self._has_seeds = has_randomness(model)
        self._types = {name_of(value): value.dtype for value in model.graph.inputs}
        compute_recasts(model, model.graph)
        try:
            self._load(model)
        except RunnerError as error:
            self._load_runnable_part(model, error)
        else:
            if self.refusal:
                self.notes.append(
                    "The source does not load on ONNX Runtime, so the reference is a repaired"
                    " float32 copy of it."
                )

    def _load_runnable_part(self, model: ir.Model, refusal: RunnerError) -> None:
        unknown = [name_of(n) for n in all_nodes(model.graph) if schema_of(model, n) is None]
        self.unrunnable = frozenset(
            [*unknown, *(m.node for m in misfits(model, load_profile("cpu")))]
        )
        lacking = {node.op_type for node in all_nodes(model.graph) if node.name in self.unrunnable}
        cut_before(model, self.unrunnable)
        self._sessions = []
        try:
            if model.graph.outputs:
                self._load(model)
        except RunnerError as error:
            if any(words in str(error) for words in _INVALID):
                raise GraphError({"": str(error)}) from None
            raise VerificationError(
                f"{refusal}\nWith no reference the result cannot be checked;"
                " --no-verify converts without checking."
            ) from None
        self.notes.append(
            f"Nothing here runs {listing(sorted(lacking))}; what follows is unchecked."
        )
