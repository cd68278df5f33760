"""What a job found. A result claims only what happened."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxfit.options import Evidence

if TYPE_CHECKING:
    import onnx

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class OutputRecord:
    """How far one output was from the source's, at its worst, in one way of running."""

    name: str
    run: str
    error: float
    """Relative L2; for integers, the share of elements that differ."""
    centred_error: float
    channel_error: float
    top1_agreement: float | None
    tolerance: float
    ok: bool
    judged_by: str
    moved: bool
    """Whether anything that varies was compared for it."""
    measure: str = "error"
    """The check that failed, or came nearest to failing."""
    measured: float = 0.0
    allowed: float = 0.0
    choices_differing: float | None = None
    """The largest share of labels, ranks, boxes or thresholds before it that fell otherwise."""
    is_state: bool = False
    """Whether it is a cache or other state, which is fed back."""
    sample: str = ""
    """The input on which ``measure`` was taken."""
    tokens: int = 0
    """For a decoder's logits, the positions that the next two are means over."""
    token_agreement: float | None = None
    divergence: float | None = None
    """Kullback-Leibler, of the next token's distribution from the source's, in nats."""


@dataclass(frozen=True)
class NodeRecord:
    """A node that computes with floats."""

    name: str
    op_type: str
    dtype: str
    reason: str
    """Why it is float32, or how it was rescaled."""
    peak: float | None = None
    """The largest magnitude of its result on the samples."""
    rms: float | None = None
    error: float | None = None
    """The relative error of its result; measured only for an HTML report."""
    rule: str = ""
    """The stable name of the reason."""
    bound: float | None = None
    """The largest magnitude that its result can have on any input, if there is one."""


@dataclass(frozen=True)
class WeightRecord:
    """A weight that ``--weights`` weighed up."""

    name: str
    format: str
    """``int4``, ``int8`` or ``float``."""
    elements: int
    rule: str
    reason: str
    error: float | None = None
    """The relative error that its rounding gives its own layer's results."""


@dataclass(frozen=True)
class Inputs:
    """What the model was run on."""

    origin: str = "none"
    """``user``, ``generated`` or ``none``."""
    samples: Sequence[str] = ()
    probes: Sequence[str] = ()
    """Other scales, on which only the ranges were measured."""
    branches_never_run: Sequence[str] = ()
    edges: Sequence[str] = ()
    """Inputs unlike the samples, such as silence, on which the error was measured too."""
    held_out: Sequence[str] = ()
    """Variants of the samples that no search steered by."""


@dataclass(frozen=True)
class Problem:
    """Something that makes a model fail or go wrong on its target."""

    node: str
    """A node's or a value's name, or empty for the whole model."""
    cause: str
    fix: str


@dataclass(frozen=True)
class Result:
    """The outcome of ``convert`` or ``check``."""

    ok: bool
    evidence: Evidence
    source: str
    target: str
    precision: str
    command: str
    """The command line that does this job again."""
    versions: Mapping[str, str]
    opset: int | None = None
    files: Sequence[Path] = ()
    """The model, then its data files."""
    source_bytes: int | None = None
    result_bytes: int | None = None
    narrow_share: float | None = None
    """The share of the multiply-accumulates that is 16-bit; None if there are none."""
    proved_share: float | None = None
    """The share of the 16-bit ones that no input can make overflow. It says nothing of accuracy."""
    device_share: float | None = None
    """The share of the nodes that the target's provider ran, where the CPU could take the rest."""
    outputs: Sequence[OutputRecord] = ()
    inputs: Inputs = Inputs()
    nodes: Sequence[NodeRecord] = field(default=(), repr=False)
    weights: Sequence[WeightRecord] = field(default=(), repr=False)
    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    model: onnx.ModelProto | None = field(default=None, repr=False)
    """The result itself, when the source was in memory and no output was named."""

    @property
    def path(self) -> Path | None:
        """The model that was written."""
        return self.files[0] if self.files else None

    def to_json(self) -> dict[str, Any]:
        """Return plain values for ``json.dumps``. A number that is not finite becomes None."""
        plain: dict[str, Any] = _plain(dataclasses.replace(self, model=None))
        del plain["model"]
        return {"schema_version": SCHEMA_VERSION, **plain}


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return _plain(vars(item))
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(each) for each in item]
    if isinstance(item, float) and not math.isfinite(item):
        return None
    return str(item) if isinstance(item, Path) else item
