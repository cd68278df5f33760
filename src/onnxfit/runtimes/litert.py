"""LiteRT, which runs TFLite sources. It aborts on some models, and each kernel set on others."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from onnxfit.errors import RunnerError, VerificationError
from onnxfit.options import Limits
from onnxfit.runtimes.child import Child

Tensors = dict[int, Any]
"""Arrays by their tensor's index in the main subgraph."""

KERNEL_SETS = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF")
"""Fastest first: XNNPACK, which is what applications get; the optimised; the reference."""


class Unrunnable(VerificationError):
    """No kernel set loads the model, or survives it. No other sample would help."""


class LiteRt:
    """One model in a child process, which starts at once."""

    def __init__(self, path: Path, limits: Limits) -> None:
        self._source = self._path = str(path)
        self._child = Child("litert_runner", "LiteRT", limits)
        self._refusals: dict[str, RunnerError | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def version(self) -> str:
        return str(self._child.call("version", "starting"))

    def cut(self, to: Path, **part: list[int]) -> None:
        """From now on run only a part of a subgraph, through a copy of the model."""
        self._child.call("cut", "cutting the source", path=self._source, to=str(to), **part)
        self._path, self._refusals = str(to), {}

    def runs(
        self, steps: Sequence[Tensors], outputs: list[int], *, stateful: bool
    ) -> Iterator[list[Tensors]]:
        """Yield the outputs at each step from each kernel set in turn, running them on demand."""
        return self._each("run", steps=list(steps), outputs=outputs, reuse=not stateful)

    def traces(self, steps: Sequence[Tensors], tensors: list[int]) -> Iterator[dict[int, int]]:
        """Run each kernel set in turn, keeping inner tensors for ``traced``; yield their bytes."""
        return self._each("trace", steps=list(steps), tensors=tensors)

    def traced(self, tensors: list[int], *, is_last: bool) -> list[Tensors]:
        """Return some tensors of the latest trace at each step. The last call frees it."""
        return list(self._child.call("traced", "reading", tensors=tensors, is_last=is_last))

    def _each(self, function: str, **arguments: Any) -> Iterator[Any]:
        failures, fatal = [], 0
        for kernels in KERNEL_SETS:
            model = {"path": self._path, "kernels": kernels}
            try:
                if kernels not in self._refusals:
                    self._load(model)
                if refusal := self._refusals[kernels]:
                    raise refusal
                result = self._child.call(function, "running the source", **model, **arguments)
            except RunnerError as error:
                failures.append(error)
                fatal += bool(self._refusals[kernels]) or not self._child.life
            else:
                yield result
        if len(failures) == len(KERNEL_SETS):
            reason = textwrap.shorten(str(failures[0]), 240)  # It repeats itself for each tensor.
            raise (Unrunnable if fatal == len(failures) else RunnerError)(
                f"none of LiteRT's kernel sets can run the source, so there is nothing to compare"
                f" with; --no-verify converts it unchecked. {reason}"
            )

    def _load(self, model: dict[str, str]) -> None:
        """Remember a refusal, since no other sample will change it."""
        self._refusals[model["kernels"]] = None
        try:
            self._child.call("load", "loading the source", **model)
        except RunnerError as error:
            self._refusals[model["kernels"]] = error
