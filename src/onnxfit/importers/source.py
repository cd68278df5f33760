"""What an importer hands to the pipeline."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxfit.graph.clone import clone
from onnxfit.options import Options
from onnxfit.runtimes.ort import OnnxRuntime
from onnxfit.verify.reference import Reference

IMPORT_OPSET = 18


@dataclass(frozen=True)
class Repair:
    """One fault, and what was done about it."""

    node: str
    """A node's or a value's name, or empty for the whole model."""
    cause: str
    done: str


@dataclass(frozen=True)
class Workspace:
    """What lasts for one job."""

    options: Options
    scratch: Path
    """A private folder. Mapped tensors may point into it."""
    cleanup: ExitStack
    """Closed when the job ends, however it ends. Child processes go here."""
    runtime: OnnxRuntime
    """ONNX Runtime's CPU provider, in a child that starts when it is first used."""


@dataclass
class Source:
    """A model as one sorted, typed ONNX graph with the source's own inputs and outputs.

    ``--inputs``, ``--outputs`` and ``--signature`` are already applied; ``--shape``, ``--io``,
    ``--layout`` and ``--opset`` are not. Later steps edit ``model`` in place.
    """

    model: ir.Model
    format: str
    reference: Reference | None
    """None under ``--no-verify``."""
    state: Mapping[str, str] = field(default_factory=dict)
    """The importer's own state, from each output to its input."""
    quantization: Mapping[str, tuple[float, int]] = field(default_factory=dict)
    """The scale and zero point of each quantised input and output."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about the import, a sentence each."""
    paths: Collection[Path] = ()
    """The files that hold the source, where they are more than the one that was named."""
    repairs: Sequence[Repair] = ()
    """What was broken in the file, and is not in ``model``."""
    refusal: str | None = None
    """Why ONNX Runtime does not load the file as it is."""
    unrunnable: Collection[str] = ()
    """The nodes that nothing here runs, which the reference leaves out."""
    as_read: ir.Model | None = None
    """A copy of ``model`` that no pass edits. None under ``--no-verify``."""
    least_tolerance: float = 0.0
    """How far the source's own 16-bit rounding puts it from ``model``, which has none."""

    def hold_to(self, reference: Reference) -> None:
        """Take the reference, and keep the graph as it is now for results to be compared with."""
        self.reference, self.as_read = reference, clone(self.model)
