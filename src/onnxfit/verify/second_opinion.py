"""Judging outputs by what enters their selections and saturated activations.

The float32 model leads. The subject follows, and is handed the leader's choices, so that a near tie
cannot show in its outputs and all that comes after a selection is still compared.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfit.graph.edit import remove_unused, replace_value
from onnxfit.graph.floats import FLOATS, tensor_type
from onnxfit.graph.names import name_of
from onnxfit.runtimes.session import Feed
from onnxfit.verify.bench import Bench, Subject
from onnxfit.verify.compare import UNRELATED, Measure, measure
from onnxfit.verify.findings import Finding, Movement, against_source, allowing_ties
from onnxfit.verify.reference import Expected
from onnxfit.verify.samples import Sample
from onnxfit.verify.stand_ins import expose
from onnxfit.verify.witnesses import ELEMENTWISE_CHOICES, Witnesses, choices

_MOST_TIES, _FEW_TIES = 0.1, 4
"""Of the choices that a threshold makes, the share and the number that can pass for near ties."""


def second_opinion(
    bench: Bench,
    subject: Subject,
    direct: Mapping[str, Finding],
    selections: Sequence[ir.Node],
    behind_selection: Mapping[str, Witnesses],
    activations: Mapping[str, ir.Node],
) -> dict[str, Finding]:
    """Return findings for the outputs named in ``behind_selection`` and ``activations``."""
    watched = [*selections, *activations.values()]
    # Like is compared with like: fused integer kernels round otherwise than the nodes one by one.
    is_plain = subject.is_device or subject.transform is not None
    on_cpu = bench.on_cpu(bench.baseline) if is_plain else subject.running(bench.baseline)
    leader, follower = bench.copy_of(on_cpu), bench.copy_of(subject)
    entering = _expose_inputs(leader, watched)
    _expose_inputs(follower, watched)
    picks, thresholds = _hand_over_choices(leader, follower, selections)
    selected = behind_selection if picks else {}
    to_selections = [port for node in selections for port in entering.get(name_of(node), [])]
    witnesses = {name: list(to_selections) for name in selected}
    for name, node in activations.items():
        witnesses.setdefault(name, []).extend(entering.get(name_of(node), []))
    findings = {
        name: Finding(
            direct[name].tolerance,
            judged_by="what enters its " + ("activation" if name in activations else "selection"),
            moved=direct[name].moved,
        )
        for name in witnesses
    }
    movement = Movement()

    def compare(sample: Sample, expected: Expected, step: int, led: Feed, followed: Feed) -> None:
        for name, finding in findings.items():
            for port in filter(followed.__contains__, witnesses[name]):
                finding.add(measure(followed[port], led[port]), sample)
                finding.moved |= movement.moved(port, led[port])
            if name not in selected:
                continue
            finding.add(Measure(measure(followed[name], led[name]).error), sample)
            for pick, own in thresholds.items():
                finding.add(_beyond_ties(followed[own], led[pick]), sample)
            # The leader itself has to match the source.
            wanted, tolerance = expected.steps[step][name], finding.tolerance
            if against_source(bench, name, led[name], wanted, expected).excess(tolerance) > 1:
                finding.add(allowing_ties(led[name], [wanted], selected[name], tolerance), sample)

    with bench.open(on_cpu, leader) as first, bench.open(subject, follower) as second:
        for sample in bench.samples:
            steps, expected = sample.steps(), bench.answers[sample]
            leads = list(first.play(steps))
            feeds = [
                feed | {k: led[k] for k in picks} for feed, led in zip(steps, leads, strict=True)
            ]
            for step, followed in enumerate(second.play(feeds)):
                compare(sample, expected, step, leads[step], followed)
    return findings


def _beyond_ties(own: Any, led: Any) -> Measure:
    """Values can match as a whole while a threshold among the small ones falls quite otherwise."""
    if np.shape(own) != np.shape(led):
        return UNRELATED
    differing = int(np.count_nonzero(own != led))
    is_ties = differing <= max(_FEW_TIES, _MOST_TIES * np.size(led))
    return Measure() if is_ties else Measure(differing / np.size(led))


def _expose_inputs(model: ir.Model, nodes: Sequence[ir.Node]) -> dict[str, list[str]]:
    """Make outputs of the float inputs of a model's own copies of some nodes."""
    copies = {node.name: node for node in model.graph}
    ports: dict[str, list[str]] = {}
    for node in (node for node in dict.fromkeys(nodes) if node.name in copies):
        pairs = enumerate(zip(node.inputs, copies[node.name].inputs, strict=False))
        ports[name_of(node)] = [
            name_of(expose(model, own, f"{node.name} (witness {index})"))
            for index, (value, own) in pairs
            if own is not None and tensor_type(value) in FLOATS
        ]
    return ports


def _hand_over_choices(
    leader: ir.Model, follower: ir.Model, selections: Sequence[ir.Node]
) -> tuple[list[str], dict[str, str]]:
    """Make each choice an output of one model and an input of the other.

    Return those ports, and for each threshold's the output with the follower's own choice.
    """
    leading, following = ({node.name: node for node in m.graph} for m in (leader, follower))
    picks, thresholds = [], {}
    for node in (leading[node.name] for node in selections if node.name in leading):
        for index in choices(node):
            picks.append(pick := f"{node.name} (choice {index})")
            expose(leader, node.outputs[index], pick)
            own = following[node.name].outputs[index]
            follower.graph.inputs.append(given := ir.Value(name=pick, type=own.type))
            replace_value(follower, own, given)
            if node.op_type in ELEMENTWISE_CHOICES:
                thresholds[pick] = name_of(expose(follower, own, f"{node.name} (own choice)"))
    remove_unused(follower)
    return picks, thresholds
