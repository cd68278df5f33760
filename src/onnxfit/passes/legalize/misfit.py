"""What is wrong with a node, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfit.errors import UnsupportedError
from onnxfit.graph.node_types import types_of
from onnxfit.graph.schemas import schema_of
from onnxfit.options import listing
from onnxfit.targets.profile import element_name, open_slots


@dataclass(frozen=True)
class Misfit:
    """A node, an input, an output or the whole model, which the target does not take as it is."""

    node: str
    """A node's or a value's name, or empty for the whole model."""
    cause: str
    fix: str = ""
    harmless: bool = False
    """The node runs on the CPU instead, and converting would not change that."""


def refusal(headline: str, misfits: Sequence[Misfit]) -> UnsupportedError:
    """Make one error of many misfits, with a line for each cause."""
    groups: dict[tuple[str, str], list[str]] = {}
    for misfit in misfits:
        groups.setdefault((misfit.cause, misfit.fix), []).append(misfit.node)
    lines = [f"{headline}:"]
    for (cause, fix), names in groups.items():
        lines.append(f"  {listing(names, len(names))}: {cause}" + (f"; {fix}" if fix else ""))
    return UnsupportedError("\n".join(lines))


def spell_types(model: ir.Model, node: ir.Node) -> str:
    """Name the types that a node was free to choose, as in ``float16, int64``."""
    schema = schema_of(model, node)
    free = open_slots(schema) if schema else {}
    kinds = [kind for name, kind in types_of(node, schema).items() if name in free]
    return ", ".join(dict.fromkeys(element_name(kind) or kind for kind in kinds))
