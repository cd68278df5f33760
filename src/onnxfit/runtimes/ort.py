"""ONNX Runtime's CPU provider, which runs references, observations and simulations."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from onnxfit.errors import RunnerError
from onnxfit.options import Limits
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import ClosingSession, Feed

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from onnxfit.files.onnx_writer import WeightStore
    from onnxfit.files.skeleton import Skeleton

_LONGEST_WHOLE = 8000
"""A graph of more nodes runs in stages."""


class OnnxRuntime:
    """One child process that holds any number of sessions.

    This module imports nothing heavy, so that the child can start while the parent loads onnx.
    """

    def __init__(self, limits: Limits, scratch: Path) -> None:
        self._limits, self._scratch = limits, scratch
        self._child: Child | None = None
        self._weights: WeightStore | None = None
        self._keys = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.close()

    def start(self) -> Child:
        """Start the child, unless it is running."""
        if self._child is None:
            self._child = Child("ort_runner", "ONNX Runtime", self._limits)
        return self._child

    def version(self) -> str:
        return str(self.start().call("version", "starting"))

    def load(
        self, model: ir.Model | Skeleton, *, optimise: bool = False, title: str = "the model"
    ) -> ClosingSession:
        """Load a model as it is now. Unless ``optimise``, it runs as written, on mapped weights."""
        from onnxfit.files.onnx_writer import WeightStore
        from onnxfit.files.skeleton import Skeleton

        if not isinstance(model, Skeleton):
            self._weights = self._weights or WeightStore(self._scratch)
            model = self._weights.skeleton(model)
        root = str(model.root)

        def load_whole(proto: onnx.ModelProto) -> OrtSession:
            encoded = proto.SerializeToString()
            return OrtSession(self.start(), next(self._keys), encoded, root, optimise, title)

        if len(model.proto.graph.node) <= _LONGEST_WHOLE:
            return load_whole(model.proto)
        from onnxfit.runtimes.stages import Stages

        return Stages(model.proto, load_whole)

    def try_fusions(self, model: Skeleton, title: str) -> None:
        """Raise if the graph optimiser refuses a model. Its weights are left alone."""
        if len(model.proto.graph.node) <= _LONGEST_WHOLE:
            encoded, stage = model.proto.SerializeToString(), f"optimising {title}"
            self.start().call("try_fusions", stage, model=encoded, root=str(model.root))


class OrtSession(ClosingSession):
    """A loaded model. A run after it was closed loads it again."""

    def __init__(
        self,
        child: Child,
        key: int,
        model: bytes,
        root: str,
        optimise: bool,
        title: str,
    ) -> None:
        self._child, self._key, self._title = child, key, title
        self._arguments = {"model": model, "root": root, "optimise": optimise}
        self._loaded_in: int | None = None
        self.output_types: Mapping[str, str] = {}
        self._load()

    def run(self, feed: Feed) -> Feed:
        """Return every output by name. bfloat16 ones come as float32."""
        if self._loaded_in != self._child.life:
            self._load()
        outputs: Feed = self._child.call("run", f"running {self._title}", key=self._key, feed=feed)
        return outputs

    def close(self) -> None:
        if self._loaded_in is not None and self._loaded_in == self._child.life:
            # A child that died, as by Ctrl-C, holds nothing, and must not hide why the job ends.
            with contextlib.suppress(RunnerError):
                self._child.call("unload", f"unloading {self._title}", key=self._key)
        self._loaded_in = None

    def _load(self) -> None:
        stage = f"loading {self._title}"
        self.output_types = self._child.call("load", stage, key=self._key, **self._arguments)
        self._loaded_in = self._child.life
