"""No harmful fault is written or passed, wherever it comes in, and no right model is refused."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

import onnxfit
from onnxfit.commands import convert, drafts, preparation
from tests.support import relative_error, run
from tests.verify.faults import FAULTS, HEADS, applies, classifier, pictures

PRECISIONS = {"float32": None, "fp16": "fp16", "bf16": "bf16", "int8": None}
STAGES = ("import", "passes", "plan", "file")
SAMPLE, UNSEEN = pictures(4, seed=1), pictures(256, seed=2)

# Every fault meets every precision and head. The stages take turns, differently for each.
CASES = [
    (fault, precision, head, STAGES[(f + p + h) % len(STAGES)])
    for (f, fault), (p, precision), (h, head) in itertools.product(
        *map(enumerate, (FAULTS, PRECISIONS, HEADS))
    )
    if applies(fault, head)
]


def harm(model, source):
    (got,), (wanted,) = run(model, UNSEEN), run(source, UNSEEN)
    error = relative_error(got, wanted) if wanted.dtype.kind == "f" else np.mean(got != wanted)
    return np.nan_to_num(error, nan=1.0)


def broken(model, fault):
    FAULTS[fault](copy := ir.from_proto(model))
    return ir.to_proto(copy)


def inject(monkeypatch, stage, fault):
    module, name, model_of = {
        "import": (convert, "read_source", lambda result, _: result.model),
        "passes": (preparation, "prepare", lambda _, arguments: arguments[0]),
        "plan": (drafts, "apply_plan", lambda result, _: result),
    }[stage]
    right, spoilt = getattr(module, name), []

    def wrong(*arguments, **keywords):
        result = right(*arguments, **keywords)
        if (model := model_of(result, arguments)) not in spoilt:
            spoilt.append(model)
            FAULTS[fault](model)
        return result

    monkeypatch.setattr(module, name, wrong)


@pytest.mark.parametrize(("fault", "precision", "head", "stage"), CASES)
def test_a_harmful_fault_is_neither_written_nor_passed(monkeypatch, fault, precision, head, stage):
    source = classifier(head, quantized=precision == "int8")
    assert harm(broken(source, fault), source) > 0.05
    options = {"precision": PRECISIONS[precision], "data": SAMPLE}
    if stage == "file":
        result = onnxfit.convert(source, verify=False, precision=options["precision"])
        assert not onnxfit.check(broken(result.model, fault), source, data=SAMPLE).ok
    else:
        inject(monkeypatch, stage, fault)
        with pytest.raises(onnxfit.VerificationError, match="out of tolerance"):
            onnxfit.convert(source, **options)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("data", [SAMPLE, None], ids=["given", "generated"])
def test_a_right_model_is_written_and_passed(precision, head, data):
    source = classifier(head, quantized=precision == "int8")
    result = onnxfit.convert(source, precision=PRECISIONS[precision], data=data)
    assert result.evidence in ("simulated", "ran")
    found = onnxfit.check(result.model, source, data=data)
    assert (found.ok, found.evidence) == (True, result.evidence)
