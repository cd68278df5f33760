"""LiteRT as the reference for an imported model, or for as much of one as it can run."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from onnxfit.errors import RunnerError, VerificationError
from onnxfit.importers.source import Workspace
from onnxfit.importers.tflite.ops.detection import clear_unwritten
from onnxfit.importers.tflite.part import Part, called_operators
from onnxfit.importers.tflite.reference.faults import why_miscomputed
from onnxfit.importers.tflite.reference.layers import LayerCheck, shares_state
from onnxfit.importers.tflite.schema.model import Model, Operator, Tensor
from onnxfit.importers.tflite.translation import Translation, translate_part
from onnxfit.options import listing
from onnxfit.runtimes.litert import LiteRt, Tensors, Unrunnable
from onnxfit.runtimes.session import Feed
from onnxfit.verify.reference import Expected


class LiteRtReference:
    """The first of LiteRT's kernel sets that runs the model, which is what applications get.

    Operators that none of them runs are cut out, and the import stands in for those. LiteRT then
    answers for the outputs that do not depend on them, and for every other layer.
    """

    def __init__(
        self,
        litert: LiteRt,
        model: Model,
        part: Part,
        is_stateful: bool,
        workspace: Workspace,
        notes: list[str],
    ) -> None:
        """What LiteRT cannot answer for is added to ``notes``, once that is known."""
        self._litert, self._model, self._part, self._is_stateful = litert, model, part, is_stateful
        self._workspace, self.notes = workspace, notes
        self._subgraph = model.subgraphs[part.subgraph]
        self._index = {tensor: at for at, tensor in enumerate(self._subgraph.tensors)}
        self._reasons = {op: why for op in part.operators if (why := why_miscomputed(model, op))}
        self._has_run = False
        self._exposing = lru_cache(1)(self._translate)  # Each run asks for the same tensors.
        self._missing: list[Operator] | None = None
        """The operators that were cut out. None until LiteRT fails on the whole."""
        if not part.is_all_of(model):
            self._cut(part.operators)
        self._explain(self._reasons)

    def run(self, steps: Sequence[Feed]) -> Expected:
        try:
            return self._run(steps)
        except Unrunnable as error:
            if self._has_run:  # So it is this sample that LiteRT does not survive.
                raise RunnerError(str(error)) from None
            if self._missing is not None or not self._cut_out_unrunnable(steps):
                raise
        return self._run(steps)

    def check_layers(self, steps: Sequence[Feed]) -> bool:
        runtime = self._workspace.runtime
        layers = LayerCheck(self._model, self._part, self._litert, runtime, self._reasons)
        return layers.run(self._fed(steps))

    def versions(self) -> Mapping[str, str]:
        return {"ai-edge-litert": self._litert.version()}

    def _run(self, steps: Sequence[Feed]) -> Expected:
        doubtful = self._behind(self._reasons)
        outputs = {n: self._index[t] for n, t in self._part.outputs.items() if t not in doubtful}
        runs = self._litert.runs(self._fed(steps), [*outputs.values()], stateful=self._is_stateful)
        for tensors in (results := next(runs)):
            clear_unwritten(self._part.operators, self._index, tensors)
        self._has_run = True
        return Expected([{name: step[at] for name, at in outputs.items()} for step in results])

    def _fed(self, steps: Sequence[Feed]) -> list[Tensors]:
        missing = set(self._missing or ())
        kept = [operator for operator in self._part.operators if operator not in missing]
        return self._values(steps, self._entering(kept) if missing else [])

    def _values(self, steps: Sequence[Feed], inner: Sequence[Tensor]) -> list[Tensors]:
        """Return the model's inputs at each step, and what the import makes of some tensors."""
        part = self._part
        fed = [{self._index[t]: step[name] for name, t in part.inputs.items()} for step in steps]
        if inner:
            wanted, made = self._exposing(*inner)
            with self._workspace.runtime.load(made.model, title="the import") as session:
                for known, outputs in zip(fed, made.play(session, steps), strict=True):
                    known.update((self._index[t], outputs[name]) for name, t in wanted.items())
        return fed

    def _translate(self, *inner: Tensor) -> tuple[dict[str, Tensor], Translation]:
        part, wanted = self._part, {f"tensor {self._index[tensor]}": tensor for tensor in inner}
        exposed = Part(part.subgraph, part.inputs, wanted, part.operators)
        return wanted, translate_part(self._model, exposed)

    def _entering(self, kept: Sequence[Operator]) -> list[Tensor]:
        """Return the results of the other operators that these read."""
        own = set(kept)
        made = {t for op in self._part.operators if op not in own for t in op.outputs}
        return list(dict.fromkeys(t for op in kept for t in op.inputs if t and t in made))

    def _cut(self, kept: Sequence[Operator]) -> None:
        own, entering = set(kept), self._entering(kept)
        results = {tensor for operator in kept for tensor in operator.outputs}
        leaving = [
            t for op in self._part.operators if op not in own for t in op.inputs if t in results
        ]
        lost = {tensor for op in self._part.operators for tensor in op.outputs} - results
        outputs = [tensor for tensor in self._part.outputs.values() if tensor not in lost]
        called = [index for op in called_operators(self._model, kept) for index in op.subgraphs]
        self._litert.cut(
            self._workspace.scratch / "part.tflite",
            subgraphs=[self._part.subgraph, *called],
            inputs=[self._index[tensor] for tensor in (*self._part.inputs.values(), *entering)],
            outputs=[
                self._index[tensor] for tensor in dict.fromkeys([*outputs, *leaving]) if tensor
            ],
            operators=[
                at for at, operator in enumerate(self._subgraph.operators) if operator in own
            ],
        )

    def _cut_out_unrunnable(self, steps: Sequence[Feed]) -> bool:
        """Try each kind of operator alone, on the import's values. Say whether any is left."""
        kinds: dict[object, list[Operator]] = {}
        for operator in self._part.operators:
            is_tied = shares_state(operator) and not any(
                t and t.is_variable for t in operator.inputs
            )
            types = (tensor and tensor.type for tensor in operator.inputs[:2])
            kinds.setdefault(is_tied or (operator.name, *types), []).append(operator)
        entering = {kind: self._entering(operators) for kind, operators in kinds.items()}
        try:
            values = self._values(steps, [*{t: None for each in entering.values() for t in each}])
        except VerificationError as error:  # Neither runs this sample, so another may do.
            raise RunnerError(str(error.__context__)) from None
        self._missing = missing = list[Operator]()
        for kind, operators in kinds.items():
            indices = [self._index[t] for t in (*self._part.inputs.values(), *entering[kind])]
            self._cut(operators)
            try:
                next(
                    self._litert.runs(
                        [{i: v[i] for i in indices} for v in values], [], stateful=True
                    )
                )
            except Unrunnable, RunnerError:
                missing += operators
        self._cut([operator for operator in self._part.operators if operator not in set(missing)])
        why = f"LiteRT cannot run {listing(sorted({operator.title for operator in missing}), 40)}"
        self._explain(found := dict.fromkeys(missing, why))
        self._reasons |= found
        return len(missing) < len(self._part.operators)

    def _behind(self, operators: Collection[Operator]) -> set[Tensor | None]:
        found = set[Tensor | None]()
        for operator in self._part.operators:
            if operator in operators or not found.isdisjoint(operator.inputs):
                found.update(operator.outputs)
        return found

    def _explain(self, reasons: Mapping[Operator, str]) -> None:
        for why in dict.fromkeys(reasons.values()):
            operators = {operator for operator, own in reasons.items() if own == why}
            behind = self._behind(operators)
            if outputs := [name for name, t in self._part.outputs.items() if t in behind]:
                self.notes.append(
                    f"{why}, so {len(operators)} of {len(self._part.operators)} operators had no"
                    f" reference. Behind them, {listing(outputs)} could be checked only by layers."
                )
