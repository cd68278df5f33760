"""Simplifying a model, and holding it to what it gave before."""

import numpy as np

from onnxfit.graph.scopes import all_nodes, all_values, fed_inputs
from onnxfit.graph.shapes import dims
from tests.passes.running import simplify
from tests.support import as_proto, assert_valid, normal, op_counts, parse, run


def feed_for(model, size=3):
    """Give each dynamic axis another size, so that mixing two up shows."""
    feed = {}
    for seed, value in enumerate(fed_inputs(model.graph)):
        shape = [given or size + axis for axis, given in enumerate(dims(value))]
        feed[value.name] = normal(*shape, seed=seed).astype(value.dtype.numpy())
    return feed


def ports(model):
    return [(v.name, v.type, str(v.shape)) for v in (*model.graph.inputs, *model.graph.outputs)]


def check_simplify(model, feeds, **options):
    source, declared = as_proto(model), ports(model)
    simplify(model, **options)
    assert_valid(model)
    assert [port[:2] for port in ports(model)] == [port[:2] for port in declared]
    for names in (all_nodes(model.graph), list(all_values(model.graph))):
        assert len({item.name for item in names}) == len(names)
    for feed in feeds:
        for actual, expected in zip(run(model, feed), run(source, feed), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            scale = np.abs(np.nan_to_num(expected.astype(np.float64))).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * scale)


def simplified(text, weights=None, opset=18, feeds=None, **options):
    """Parse, simplify and check a model."""
    model = parse(text, weights, opset)
    check_simplify(model, feeds or [feed_for(model), feed_for(model, 4)], **options)
    return model


def left(text, weights=None, opset=18, feeds=None, **options):
    """Return how many of each operator are left."""
    return dict(op_counts(simplified(text, weights, opset, feeds, **options)))
