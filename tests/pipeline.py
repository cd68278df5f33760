"""A small encoder and decoder, laid out as Optimum exports them, and a program that runs them."""

import json

import numpy as np

from tests.support import normal, save

WORDS = ["<s>", "<unk>", *(f"w{number}" for number in range(38))]
WIDTH = 40

ENCODER = """(int64[batch,length] input_ids, int64[batch,length] attention_mask)
    => (float[batch,length,40] last_hidden_state) {
    words = Gather(table, input_ids)
    weights = Cast<to=1>(attention_mask)
    column = Unsqueeze(weights, two)
    mixed = MatMul(words, mix)
    last_hidden_state = Mul(mixed, column)
}"""
_PAST = 'float[batch,1,past,40] "past_key_values.0.key"'
_ENCODED = "float[batch,source,40] encoder_hidden_states"
# The next token is the last one plus 1, by a wide margin; the rest moves the logits a little.
_DECODER = """(int64[batch,length] input_ids{inputs})
    => (float[batch,length,40] logits, float[batch,1,total,40] "present.0.key") {{
    words = Gather(table, input_ids)
    new = Unsqueeze(words, one)
    "present.0.key" = {present}
    memory = ReduceMean<keepdims=0>("present.0.key", two)
    context = {context}
    hint = Mul(context, little)
    scores = MatMul(words, successor)
    logits = Add(scores, hint)
}}"""
_APPEND = 'Concat<axis=2>("past_key_values.0.key", new)'
_ATTEND = "ReduceMean(encoder_hidden_states, one)"
DECODERS = {
    "decoder_model": _DECODER.format(
        inputs=f", {_ENCODED}", present="Identity(new)", context=_ATTEND
    ),
    "decoder_model_merged": _DECODER.format(
        inputs=f", {_ENCODED}, {_PAST}", present=_APPEND, context=_ATTEND
    ),
    "decoder_with_past_model": _DECODER.format(
        inputs=f", {_PAST}", present=_APPEND, context="Identity(memory)"
    ),
}
LANGUAGE_MODEL = DECODERS["decoder_with_past_model"]
WEIGHTS = {
    "table": np.eye(WIDTH, dtype=np.float32) + normal(WIDTH, WIDTH, std=0.01),
    "mix": normal(WIDTH, WIDTH),
    "successor": 30 * np.roll(np.eye(WIDTH, dtype=np.float32), 1, 1),
    "little": np.float32(0.5),
    "one": np.array([1]),
    "two": np.array([2]),
}

PROGRAM = """
import sys
import numpy as np
import onnxruntime as ort

encoder = ort.InferenceSession(sys.argv[1] + "/encoder_model.onnx")
decoder = ort.InferenceSession(sys.argv[1] + "/decoder_model_merged.onnx")
for text in ([5, 9, 2], [7] * 20):
    ids = np.array([text])
    (states,) = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    written, cache = text[:1], np.zeros((1, 1, 0, 40), np.float32)
    for _ in range(30):
        feed = {"input_ids": [written[-1:]], "encoder_hidden_states": states}
        logits, cache = decoder.run(None, {**feed, "past_key_values.0.key": cache})
        written.append(int(logits[0, -1].argmax()))
    print(written)
"""


def save_model(folder, text, name="model.onnx"):
    folder.mkdir(parents=True, exist_ok=True)
    return save(folder, text, {k: v for k, v in WEIGHTS.items() if k in text}, name)


def save_tokenizer(folder):
    model = {
        "type": "WordLevel",
        "vocab": {w: n for n, w in enumerate(WORDS)},
        "unk_token": "<unk>",
    }
    tokenizer = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def save_pipeline(folder, decoders=("decoder_model_merged",)):
    save_model(folder, ENCODER, "encoder_model.onnx")
    for name in decoders:
        save_model(folder, DECODERS[name], f"{name}.onnx")
    (folder / "config.json").write_text('{"decoder_start_token_id": 3}')
    save_tokenizer(folder)
    return folder
