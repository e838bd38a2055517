"""The jobs that both sides of the comparison run, and the memory that both may use."""

import random

from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.costs import Machine
from mindspeed_ext.plan.auto.prediction import STEPS, Problem

#: How often a sample has so many images: text alone, a picture, a tiled page, a short video.
IMAGES = {0: 30, 1: 35, 2: 15, 4: 10, 8: 6, 16: 4}


def _shape(layers: int, hidden: int, ffn: int, heads: int, tokens: int, **more: bool) -> dict:
    names = "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "seq_length"
    return dict(zip(names, (layers, hidden, ffn, heads, tokens), strict=True)) | more


#: Eight devices of 64 GB in bf16. The encoders have 0.3, 1.8 and 5.9 billion parameters, and an
#: image becomes 256 of the 4,096 tokens of a language model with 6.7 billion.
LARGE = {
    "machine": Machine(memory=64 * 2**30),
    "world_size": 8,
    "global_batch_size": 64,
    "gpt": _shape(32, 4096, 11008, 32, 4096, swiglu=True),
    "vocab_size": 32000,
    "output_mb": 2,
    "encoders": {
        "light": _shape(24, 1024, 4096, 16, 576),
        "medium": _shape(48, 1664, 8192, 16, 1024),
        "heavy": _shape(48, 3200, 12800, 32, 1024),
    },
}
#: Two cores in fp32. An image costs about the same part of a text as above: 1, 7 and 22%.
SMALL = {
    "machine": Machine(memory=2**30, width=4),
    "world_size": 2,
    "global_batch_size": 16,
    "gpt": _shape(4, 256, 688, 4, 256, swiglu=True),
    "vocab_size": 1024,
    "encoders": {
        "light": _shape(1, 256, 688, 4, 12, swiglu=True),
        "medium": _shape(2, 256, 688, 4, 44, swiglu=True),
        "heavy": _shape(4, 256, 688, 4, 64, swiglu=True),
    },
}


def images(scale: dict) -> tuple[int, ...]:
    """Of each sample of each step."""
    count = STEPS * scale["global_batch_size"]
    return tuple(random.Random(0).choices(list(IMAGES), list(IMAGES.values()), k=count))


def problem(scale: dict, weight: str) -> Problem:
    cost = {"units": images(scale)} | {key: scale[key] for key in scale.keys() & {"output_mb"}}
    words = {"vocab_size": scale["vocab_size"]}
    models = (
        SubModel("vit", 1, 0, args=scale["encoders"][weight], cost=cost),
        SubModel("gpt", 1, 1, inputs=("vit",), args=scale["gpt"], cost=words),
    )
    free = {model.name: frozenset[str]() for model in models}
    sizes = scale["world_size"], scale["global_batch_size"]
    return Problem(Config("", models), free, *sizes, scale["machine"], per_token_loss=True)
