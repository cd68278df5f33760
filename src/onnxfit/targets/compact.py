"""Saying in few kernels what a runtime takes at each version of an operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxfit.graph.schemas import Schema, find_schema
from onnxfit.targets.profile import (
    MAIN,
    NEWEST_OPSET,
    OLDEST_OPSET,
    Kernel,
    element_names,
    main_parameter,
    open_slots,
)

Types = Mapping[str, frozenset[str]]
"""Element types by type parameter."""


@dataclass(frozen=True)
class Version:
    """The opsets over which an operator has one schema, or none."""

    since: int
    until: int | None
    schema: Schema | None


def versions_of(domain: str, op_type: str) -> list[Version]:
    """Return an operator's versions, newest first. The last covers the opsets before its first."""
    found: list[Version] = []
    until = None
    while until is None or until >= (1 if domain else OLDEST_OPSET):
        schema = find_schema(domain, op_type, until or NEWEST_OPSET)
        found.append(Version(schema.since if schema else 1, until, schema))
        until = found[-1].since - 1
    return found


def compact(accepted: Sequence[tuple[Version, Sequence[Types]]]) -> list[Kernel]:
    """Join kernels across types and versions, leaving out what the schemas say anyway."""
    runs: list[list[Kernel]] = []
    for version, choices in accepted:
        wanted = _reduced(version.schema, choices)
        newer = [kernel.types for kernel in runs[-1]] if runs else []
        if version.schema and newer and _reduced(version.schema, newer) == wanted:
            runs[-1] = [replace(kernel, since=version.since) for kernel in runs[-1]]
        else:
            runs.append([Kernel(types, version.since, version.until) for types in wanted])
    kernels = [kernel for run in reversed(runs) for kernel in run]
    oldest = min((version.since for version, _ in accepted if version.schema), default=1)
    if any(kernel.since < oldest for kernel in kernels):
        return kernels
    return [replace(kernel, since=1) if kernel.since == oldest else kernel for kernel in kernels]


def _reduced(schema: Schema | None, choices: Sequence[Types]) -> list[Types]:
    if schema is None:
        return list(choices)
    main = main_parameter(schema)
    allowed = {
        MAIN if name == main else name: names
        for name, slot in open_slots(schema).items()
        if (names := element_names(slot.allowed))
    }
    full = [
        {
            name: names & choice.get(name, choice.get(name or main, names))
            for name, names in allowed.items()
        }
        for choice in choices
    ]
    full = [choice for choice in full if all(choice.values())]
    for name in allowed or [MAIN]:
        joined: dict[object, dict[str, frozenset[str]]] = {}
        for choice in full:
            first = joined.setdefault(tuple(v for k, v in choice.items() if k != name), choice)
            if allowed:
                first[name] |= choice[name]
        full = list(joined.values())
    reduced = [{k: names for k, names in choice.items() if names != allowed[k]} for choice in full]
    return sorted(reduced, key=lambda choice: [sorted(names) for names in choice.values()])
