"""Text, sound and images through a folder's own processors. No code in that folder is run."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxfit.runtimes.runners import wire
else:
    import wire


@functools.cache
def _load(kind: str, folder: str) -> Any:
    import transformers

    loader = getattr(transformers, kind)
    return loader.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _arrays(features: Any) -> dict[str, Any]:
    return {name: np.asarray(value) for name, value in features.items()}


def tokenize(folder: str, texts: list[str], most: int, is_padded: bool) -> list[dict[str, Any]]:
    tokenizer = _load("AutoTokenizer", folder)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    settings = {
        "max_length": most if is_padded else min(most, tokenizer.model_max_length),
        "padding": "max_length" if is_padded else False,
        "truncation": True,
        "return_attention_mask": True,
        "return_token_type_ids": True,
    }
    return [_arrays(tokenizer([text], **settings)) for text in texts]


def hear(folder: str, sound: Any, rate: int) -> dict[str, Any]:
    import soxr

    extractor = _load("AutoFeatureExtractor", folder)
    sound = soxr.resample(sound, rate, extractor.sampling_rate)
    return _arrays(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np"))


def see(folder: str, pixels: Any) -> dict[str, Any]:
    from PIL import Image

    processor = _load("AutoImageProcessor", folder)
    return _arrays(processor(Image.fromarray(pixels)))


if __name__ == "__main__":
    wire.serve(tokenize, hear, see)
