"""What an encoder hands to its decoder, and a decoder's first step to the model of the rest."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfit.graph.names import name_of
from onnxfit.graph.scopes import fed_inputs
from onnxfit.graph.shapes import dims
from onnxfit.runtimes.session import Feed
from onnxfit.samples.given.conform import Given
from onnxfit.samples.hints import Hint
from onnxfit.samples.inputs import fits

_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"
_ALIASES = {"encoder_outputs": _STATES, "encoder_output": _STATES, "encoder_out": _STATES}


def may_feed(before: ir.Model, model: ir.Model) -> bool:
    """Say from the names alone whether it is worth running one model for the other."""
    handed = {_STATES, *(_as_input(name_of(value)) for value in before.graph.outputs)}
    return any(_ALIASES.get(name, name) in handed for name in map(name_of, model.graph.inputs))


def _as_input(output: str) -> str:
    return re.sub("^present", "past_key_values", output)


def handed_on(feed: Feed, outputs: Feed) -> Feed:
    """Name one run's values as the next model's inputs usually are."""
    arrays = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray)}
    if (logits := arrays.pop("logits", None)) is None or logits.ndim != 3:
        states = arrays.get("last_hidden_state", next(iter(arrays.values()), None))
        named = {_STATES: states, _MASK: feed.get("attention_mask")}
        return {name: array for name, array in named.items() if array is not None} | arrays
    handed = {_as_input(name): array for name, array in arrays.items()}
    handed |= {name: array for name, array in feed.items() if name.startswith("encoder")}
    return handed | {"input_ids": logits[:, -1:].argmax(-1)}


def takes_over(model: ir.Model, handed: Sequence[Given]) -> list[Given]:
    """Return the part of each handover that a model takes."""
    inputs = {name_of(spec): spec for spec in fed_inputs(model.graph)}
    origins = {name: _ALIASES.get(name, name) for name in inputs}
    if "decoder_input_ids" in inputs and _MASK not in inputs:  # Then the plain name is not its own.
        origins["attention_mask"] = _MASK

    def load(given: Given) -> Feed:
        arrays = given.load()
        return {
            name: array.astype(spec.dtype.numpy(), copy=False)
            for name, spec in inputs.items()
            if (array := arrays.get(origins[name])) is not None and spec.dtype is not None
            if (declared := dims(spec)) is None or fits(declared, array.shape)
        }

    taken = [replace(g, names=frozenset(load(g)), load=partial(load, g)) for g in handed]
    return [given for given in taken if any(not Hint.MASK.fits(name) for name in given.names)]
