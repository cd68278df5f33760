"""ONNX Runtime's CPU provider, which runs references, observations and simulations."""

import contextlib
import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from onnxfit.errors import RunnerError
from onnxfit.installation import COMMON_IR_VERSION
from onnxfit.options import Limits
from onnxfit.runtimes.background import in_background
from onnxfit.runtimes.child import Child
from onnxfit.runtimes.session import ClosingSession, Feed
from onnxfit.startup import KEEPING_FREED_MEMORY, switching_often

if TYPE_CHECKING:
    import onnx
    import onnx_ir as ir

    from onnxfit.files.onnx_writer import Narrowing, WeightStore
    from onnxfit.files.skeleton import Skeleton

SUMMARY = "summary of the small values"
_KEYS = itertools.count()
_RUNS_AT_ONCE = 2
"""Many operators use one core only, and each further run takes its own memory."""
_CAST = """<ir_version: 8, opset_import: ["": 17]>
narrow (float[n] x) => (float16[n] y) { y = Cast<to = 10>(x) }"""
_MOST_THREADS = 512
"""For all the stages of a model, each of which has threads of its own."""


class OnnxRuntime:
    """One child process that holds any number of sessions.

    This module imports nothing heavy, so that the child can start while the parent loads onnx.
    """

    def __init__(self, limits: Limits, scratch: Path) -> None:
        self._limits, self._scratch = limits, scratch
        self._child: Child | None = None
        self._cleanup = contextlib.ExitStack()
        self._weights: WeightStore | None = None
        self._lock, self._turns = threading.Lock(), threading.Semaphore(_RUNS_AT_ONCE)

    def __enter__(self) -> Self:
        self._cleanup.enter_context(switching_often())
        return self

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.close()
        self._cleanup.close()

    def start(self) -> Child:
        """Start the child, unless it is running."""
        if self._child is None:
            self._child = Child(
                "ort_runner", "ONNX Runtime", self._limits, environment=KEEPING_FREED_MEMORY
            )
        return self._child

    def version(self) -> str:
        return str(self.start().call("version", "starting"))

    def load(
        self,
        model: ir.Model | Skeleton,
        *,
        optimise: bool = False,
        title: str = "the model",
        summarised: Sequence[str] = (),
    ) -> OrtSession:
        """Load a model as it is now. Unless ``optimise``, it runs as written, on mapped weights.

        Each ``summarised`` value gets a row in the output ``SUMMARY``: its least and greatest
        element, the sum of its squares, and its size. It is kept until its stage ends.
        """
        from onnxfit.files.onnx_writer import WeightStore
        from onnxfit.files.skeleton import Skeleton

        if not isinstance(model, Skeleton):
            with self._lock:
                self._weights = self._weights or WeightStore(self._scratch)
            model = self._weights.skeleton(model)
            model.proto.ir_version = min(model.proto.ir_version, COMMON_IR_VERSION)
        return OrtSession(self.start(), self._turns, model, optimise, title, summarised)

    def narrow(self, path: Path, jobs: Sequence[Narrowing]) -> None:
        """Write weights into a file as float16."""
        import onnx

        cast = onnx.parser.parse_model(_CAST).SerializeToString()
        call = partial(self.start().call, "narrow", "narrowing weights", cast=cast, path=str(path))
        jobs = sorted(jobs, key=lambda job: job[2])
        shares = (jobs[index::_RUNS_AT_ONCE] for index in range(_RUNS_AT_ONCE))
        waits = [in_background(partial(call, jobs=share)) for share in shares]
        for failure in filter(None, [wait() for wait in waits]):
            raise OSError(*failure)

    def try_fusions(self, model: Skeleton, title: str) -> None:
        """Raise if the graph optimiser refuses a model. Its weights are left alone."""
        from onnxfit.runtimes.stages import count_stages

        if count_stages(model.proto) == 1:
            encoded, stage = model.proto.SerializeToString(), f"optimising {title}"
            self.start().call("try_fusions", stage, model=encoded, root=str(model.root))


class OrtSession(ClosingSession):
    """A loaded model. A run after it was closed loads it again."""

    def __init__(
        self,
        child: Child,
        turns: threading.Semaphore,
        model: Skeleton,
        optimise: bool,
        title: str,
        summarised: Sequence[str],
    ) -> None:
        from onnxfit.runtimes.stages import count_stages, split

        self._child, self._title, self._summarised = child, title, list(summarised)
        threads = max(_MOST_THREADS // count_stages(model.proto, summarised), 1)
        self._settings = {"root": str(model.root), "optimise": optimise, "most_threads": threads}
        self._outputs = [output.name for output in model.proto.graph.output]
        self._turns, self._lock = turns, threading.Lock()
        self._parts: list[bytes] = []
        self._keys: list[int] = []
        self._loaded_in: int | None = None
        self.is_fresh = True
        """Whether it has not run since it was loaded."""

        def add(part: onnx.ModelProto) -> Mapping[str, str]:
            self._parts.append(part.SerializeToString())
            return self._load(self._parts[-1])

        self._stages = split(model.proto, summarised, add)

    def run(self, feed: Feed, carried: Mapping[str, str] | None = None) -> Feed:
        """Return every output by name. bfloat16 ones come as float32.

        The ``carried`` ones stay in the child instead, as those inputs of the next such run.
        """
        with self._lock:
            if self._loaded_in != self._child.life or len(self._keys) < len(self._parts):
                self.close()
                for part in self._parts:
                    self._load(part)
            self.is_fresh, keys = False, list(self._keys)
        with self._turns:
            outputs, summary = self._child.call(
                "run_stages",
                f"running {self._title}",
                stages=[(key, *stage) for key, stage in zip(keys, self._stages, strict=True)],
                feed=feed,
                outputs=self._outputs,
                summarised=self._summarised,
                carried=dict(carried or {}),
            )
        return {**outputs, SUMMARY: summary} if self._summarised else dict(outputs)

    def close(self) -> None:
        keys, life = self._keys, self._loaded_in
        self._keys, self._loaded_in, self.is_fresh = [], None, True

        def unload() -> None:
            # A child that died, as by Ctrl-C, holds nothing, and must not hide why the job ends.
            with contextlib.suppress(RunnerError):
                if life == self._child.life:
                    self._child.call("unload_stages", f"unloading {self._title}", keys=keys)

        if keys and os.name == "nt":  # There a mapped file can be neither removed nor renamed.
            unload()
        elif keys:
            in_background(unload)

    def _load(self, part: bytes) -> Mapping[str, str]:
        key, stage = next(_KEYS), f"loading {self._title}"
        types: Mapping[str, str] = self._child.call(
            "load", stage, key=key, model=part, **self._settings
        )
        self._keys.append(key)
        self._loaded_in = self._child.life
        return types
