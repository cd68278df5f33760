"""Which outputs are fed back to which inputs."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnxfit.errors import UsageError
from onnxfit.graph.names import name_of
from onnxfit.graph.shapes import dims
from onnxfit.options import listing, matches_elsewhere
from onnxfit.runtimes.session import Feed

_PAST = re.compile(r"past(?:_key_values?)?((?:[._/\d].*)?)")
_PRESENT = re.compile(r"presents?(?:_key_values?)?((?:[._/\d].*)?)")


def pair_state(model: ir.Model, globs: Mapping[str, str]) -> dict[str, str]:
    """Resolve ``--state`` to the input that each output is fed to, and refuse what cannot be."""
    outputs, inputs = _by_name(model)
    pairs = resolve_state(model, globs)
    feeders: dict[str, str] = {}
    for source, target in pairs.items():
        if (other := feeders.setdefault(target, source)) != source:
            raise UsageError(f"--state feeds both {other!r} and {source!r} to {target!r}")
        given, wanted = outputs[source].dtype, inputs[target].dtype
        if given and wanted and given != wanted:
            raise UsageError(
                f"--state feeds {source!r}, which is {given.name.lower()}, to {target!r}, "
                f"which is {wanted.name.lower()}"
            )
    return pairs


def resolve_state(model: ir.Model, globs: Mapping[str, str]) -> dict[str, str]:
    """Resolve ``OUTPUT_GLOB=INPUT_GLOB`` to names: a pair's wildcards stand for the same text."""
    outputs, inputs = _by_name(model)
    pairs: dict[str, str] = {}
    for output_glob, input_glob in globs.items():
        sources = _captures(output_glob, outputs, "output")
        targets = _captures(input_glob, inputs, "input")
        found = {name: targets[text] for text, name in sources.items() if text in targets}
        if not (matches_elsewhere(output_glob, found) or found):
            raise UsageError(
                f"--state {output_glob}={input_glob} pairs nothing: the wildcards must stand for "
                f"the same text in an output ({listing(sources.values())}) and an input "
                f"({listing(targets.values())})"
            )
        pairs |= found
    return pairs


def cache_pairs(model: ir.Model) -> dict[str, str]:
    """Pair a key-value cache by its usual names: ``present.0.key`` to ``past_key_values.0.key``."""
    outputs, inputs = _by_name(model)
    past = {match[1]: name for name in inputs if (match := _PAST.fullmatch(name))}
    present = {match[1]: name for name in outputs if (match := _PRESENT.fullmatch(name))}
    return {name: past[rest] for rest, name in present.items() if rest in past}


def cache_outputs(model: ir.Model) -> list[str]:
    """Name the outputs that are a key-value cache, whether or not this model reads one."""
    return [name for name in _by_name(model)[0] if _PRESENT.fullmatch(name)]


def usable_cache(model: ir.Model) -> dict[str, str]:
    """Return the pairs of a key-value cache, if each output can be fed back as it is."""
    outputs, inputs = _by_name(model)

    def takes(output: ir.Value, value: ir.Value) -> bool:
        given, wanted = dims(output), dims(value) or []
        if output.dtype != value.dtype:
            return False
        if None not in wanted[1:]:  # It cannot grow, so the output has to be known not to.
            return given == wanted
        pairs = zip(given or wanted, wanted, strict=False)
        return len(given or wanted) == len(wanted) and all(None in p or p[0] == p[1] for p in pairs)

    pairs = cache_pairs(model)
    return pairs if all(takes(outputs[o], inputs[i]) for o, i in pairs.items()) else {}


def next_feed(step: Feed, last_feed: Feed, last_outputs: Feed, state: Mapping[str, str]) -> Feed:
    """Return a step's inputs together with the state that the step before it left."""
    feed = dict(step)
    for output, into in state.items():
        # A merged decoder gives an empty tensor for the part of its cache that has not changed.
        left = last_outputs.get(output)
        feed[into] = left if left is not None and np.size(left) else last_feed[into]
    return feed


def _by_name(model: ir.Model) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    graph = model.graph
    return {name_of(v): v for v in graph.outputs}, {name_of(v): v for v in graph.inputs}


def _captures(glob: str, names: Collection[str], kind: str) -> dict[tuple[str, ...], str]:
    """Return the names that a glob matches, by what its wildcards stand for."""
    if glob in names:
        return {(): glob}
    pattern = re.compile(re.escape(glob).replace(r"\*", "(.*)").replace(r"\?", "(.)"))
    found = {match.groups(): name for name in names if (match := pattern.fullmatch(name))}
    if not (matches_elsewhere(glob, ()) or found):
        raise UsageError(f"--state {glob!r} matches no {kind}; the model has {listing(names)}")
    return found
