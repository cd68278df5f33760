"""Passes as data, and the one loop that runs them."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import onnx_ir as ir

from onnxfit.errors import OnnxfitError
from onnxfit.graph.scopes import all_nodes
from onnxfit.graph.shapes import inferred_outputs
from onnxfit.options import Options
from onnxfit.passes.rewrite import Rule, apply_rules
from onnxfit.passes.simplify.sweep import sweep
from onnxfit.targets import Profile

_log = logging.getLogger(__name__)


class Form(IntEnum):
    """What holds of a graph between passes. Each form includes those before it."""

    TYPED = 1
    """Sorted, uniquely named and typed, with no local functions and no Constant nodes."""
    FOLDED = 2
    """Shapes are inferred and constants folded, with no repeats and no nodes that do nothing."""


@dataclass
class Context:
    """What passes may ask, and where they say what they did."""

    profile: Profile
    options: Options = field(default_factory=Options)
    dtype: ir.DataType | None = None
    """The float type that the model will be planned for."""
    skipped: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    watch: Callable[[Pass, ir.Model], None] | None = None
    """Called after each pass that changed the graph."""


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[ir.Model, Context], object]
    """Edits the model in place, and returns something true if it changed anything."""
    needs: Form = Form.TYPED
    leaves: Form = Form.TYPED
    """The most that still holds if it changed the graph."""
    rounds: int = 1
    """It runs again while it finds work, up to this often."""
    is_optional: bool = True
    """Whether a model can do without it."""
    note: str = ""
    """For the summary, under its list's heading."""
    then: PassList | None = None
    """What has to follow if it changed the graph."""


@dataclass(frozen=True)
class PassList:
    steps: Sequence[Pass]
    starts_from: Form = Form.TYPED
    heading: str = ""


def edit(function: Callable[[ir.Model], object]) -> Callable[[ir.Model, Context], object]:
    """Make a pass of a function that asks nothing but the model."""
    return lambda model, _: function(model)


def rules(
    by_operator: Mapping[str, Rule], *, backwards: bool = False
) -> Callable[[ir.Model, Context], object]:
    """Make a pass that offers each node to the rule for its operator."""
    return lambda model, _: apply_rules(model, by_operator, backwards=backwards)


FOLD = Pass("fold", edit(sweep), leaves=Form.FOLDED)
"""It runs whenever a pass needs a folded graph, and the last change did not leave one."""


def run_passes(steps: Sequence[Pass | PassList], model: ir.Model, context: Context) -> None:
    for step in steps:
        if isinstance(step, PassList):
            _run_list(step, model, context)
        else:
            _run(step, model, context)


def _run_list(passes: PassList, model: ir.Model, context: Context) -> None:
    form, notes = passes.starts_from, []
    with inferred_outputs(model.graph):
        for step in passes.steps:
            for _ in range(step.rounds):
                if form < step.needs:
                    _run(FOLD, model, context)
                    form = FOLD.leaves
                if not _run(step, model, context):
                    break
                form = min(form, step.leaves)
                notes.append(step.note)
    if any(notes):
        context.notes.append(f"{passes.heading}: {'; '.join(filter(None, notes))}.")


def _run(step: Pass, model: ir.Model, context: Context) -> bool:
    if step.name in context.skipped:
        return False
    start = time.perf_counter()
    try:
        has_changed = bool(step.run(model, context)) or step is FOLD
    except Exception as error:
        if not isinstance(error, OnnxfitError):
            error.add_note(f"in the pass {step.name}")
        raise
    if _log.isEnabledFor(logging.INFO):
        milliseconds, nodes = 1000 * (time.perf_counter() - start), len(all_nodes(model.graph))
        effect = "" if has_changed else ", unchanged"
        _log.info("%-26s %7.1f ms %7d nodes%s", step.name, milliseconds, nodes, effect)
    if has_changed and context.watch:
        context.watch(step, model)
    if has_changed and step.then:
        _run_list(step.then, model, context)
    return has_changed
