"""What the name of an input, an output or an axis suggests, where the graph leaves it open."""

import re
from enum import Enum, unique


@unique
class Hint(Enum):
    """A pattern that may stand anywhere in a name, in either case."""

    # Of inputs.
    MASK = "mask"
    MASK_OF_PADDING = "key_padding"
    POSITIONS = "pos(ition|_id|$)"
    SEGMENTS = "type|segment"
    LENGTHS = "len(s|gths?)?($|[_:])"
    SAMPLE_RATE = "^sr$|rate"
    SIZE = "size|shape|height|width"
    AUDIO = "audio|wav|pcm|speech|sound|input_values"
    EMBEDDINGS = "embed"
    DECODER = "decoder"
    # Of inputs and axes.
    ENCODER = "encoder"
    PAST = "past"
    # Of axes.
    BATCH_AXIS = "batch"
    LENGTH_AXIS = "seq|len|time|frame|token|sample"
    # Of outputs.
    LOGITS = "logit"

    def fits(self, name: str | None) -> bool:
        return re.search(self.value, name or "", re.IGNORECASE) is not None
