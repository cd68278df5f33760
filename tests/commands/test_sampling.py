"""Decoders: their cache, their own text, and the models that feed them."""

import numpy as np
import pytest

import onnxfit
from onnxfit.commands import job, sampling
from tests import pipeline
from tests.pipeline import LANGUAGE_MODEL, WIDTH, save_model, save_pipeline
from tests.samples.trial import chosen
from tests.support import run

NO_CACHE = """(int64[batch,length] input_ids) => (float[batch,length,40] logits) {{
    words = Gather(table, input_ids)
    seen = {}
    logits = MatMul(seen, successor)
}}"""


def whole_text(steps):
    return np.concatenate([step["input_ids"] for step in steps], 1)


def counts_up(text):
    return bool((np.diff(text) % WIDTH == 1).all())


def test_a_decoder_is_paired_with_its_cache_and_writes_its_own_text(tmp_path):
    model = save_model(tmp_path, LANGUAGE_MODEL)
    (tmp_path / "generation_config.json").write_text('{"bos_token_id": 17}')
    samples, notes = chosen(model)
    assert [len(steps) for steps in samples] == [4, 4] and not notes
    assert all(counts_up(whole_text(steps)) for steps in samples)
    assert whole_text(samples[0])[0, 0] == 17 and len(set(whole_text(samples[1])[:, 0])) == 2


def test_the_users_tokens_stay_and_are_continued(tmp_path):
    (steps,), _ = chosen(save_model(tmp_path, LANGUAGE_MODEL), data={"input_ids": [[9, 2, 30]]})
    assert whole_text(steps).tolist() == [[9, 2, 30, 31, 32, 33]]


@pytest.mark.parametrize(
    ("seen", "is_decoder"),
    [("Identity(words)", True), ("CumSum<reverse=1>(words, one)", False)],
    ids=["left to right", "looking ahead"],
)
def test_without_a_cache_only_a_model_that_reads_left_to_right_writes(seen, is_decoder, tmp_path):
    result = onnxfit.convert(save_model(tmp_path, NO_CACHE.format(seen)))
    assert [label.endswith("its own text") for label in result.inputs.samples] == [is_decoder] * 2


def test_a_cache_that_does_not_fit_back_is_not_paired(tmp_path):
    model = save_model(tmp_path, LANGUAGE_MODEL)
    result = onnxfit.convert(model, precision="fp16", shape={"past": 5})
    assert result.evidence == "simulated" and not result.notes


def test_a_cache_that_the_source_refuses_runs_for_one_step(tmp_path):
    text = """(float[1,N,2] past) => (float[1,M,2] present) {
        doubled = Concat<axis=1>(past, past)
        present = Add(doubled, six)
    }""".replace("{", "<float[1,6,2] six = {1,2,3,4,5,6,7,8,9,10,11,12}> {", 1)
    samples, notes = chosen(save_model(tmp_path, text), data={"past": np.ones((1, 3, 2))})
    assert [len(steps) for steps in samples] == [1]
    samples, notes = chosen(tmp_path / "model.onnx", sample_shape={"N": 3})
    assert all(len(steps) == 1 and steps[0]["past"].any() for steps in samples)
    assert "refused its own cache" in notes


def test_text_reaches_each_decoder_through_the_models_before_it(tmp_path):
    save_pipeline(tmp_path, pipeline.DECODERS)
    data = {"input_ids": np.array([[4, 5, 6]]), "attention_mask": np.array([[1, 1, 0]])}
    (states,) = run(tmp_path / "encoder_model.onnx", data)
    (steps,), _ = chosen(tmp_path / "decoder_model_merged.onnx", data=data)
    np.testing.assert_allclose(steps[-1]["encoder_hidden_states"], states, rtol=1e-5)
    assert whole_text(steps).tolist() == [list(range(3, 18))]
    (steps,), _ = chosen(tmp_path / "decoder_with_past_model.onnx", data=data)
    past = steps[0]["past_key_values.0.key"]
    np.testing.assert_array_equal(past[0, 0], pipeline.WEIGHTS["table"][3:15])
    assert whole_text(steps).tolist() == [[15, 16, 17, 18]]


def test_a_damaged_neighbour_does_not_matter_to_a_model_alone(tmp_path):
    save_pipeline(tmp_path).joinpath("encoder_model.onnx").write_bytes(b"\x08")
    assert onnxfit.convert(tmp_path / "decoder_model_merged.onnx").ok


def test_own_text_comes_as_whole_feeds_of_any_size(tmp_path, monkeypatch):
    texts, open_standard = [], job.open_standard

    def spy(source, changes, workspace, *rest):
        standard = open_standard(source, changes, workspace, *rest)
        for seed in (1, 1, 2):
            texts.append(list(sampling.own_text(standard.harness, workspace, 70, 9, seed)))
        return standard

    monkeypatch.setattr(job, "open_standard", spy)
    onnxfit.convert(model := save_model(tmp_path, LANGUAGE_MODEL))
    first, again, other = (np.concatenate([f["input_ids"] for f in feeds]) for feeds in texts)
    assert first.shape == (70, 9) and counts_up(first)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert run(model, texts[0][-1])[0].shape == (2, 9, WIDTH)
