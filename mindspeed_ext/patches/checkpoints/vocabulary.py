"""Keep a resumed model's vocabulary padding, which Megatron derives from TP."""

from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import index
from mindspeed_ext.checkpoints.sources import Kind
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.checkpoints import locating
from mindspeed_ext.patching import Call, PatchSet
from mindspeed_ext.utils.log import say_once

PATCHES = PatchSet()
_BUILDER = "megatron.core.tokenizers.utils.build_tokenizer"


@PATCHES.wrap(
    "megatron.training.tokenizer.tokenizer._vocab_size_with_padding",
    moved={changes.CORE_TOKENIZERS: f"{_BUILDER}.vocab_size_with_padding"},
    reason="Padding rows take part in the softmax, so another number of them changes the loss.",
)
def pad_vocab_as_saved(original: Call, tokens: int, *args: Any, **kwargs: Any) -> int:
    padded, saved = original(tokens, *args, **kwargs), _saved_rows()
    if saved is None or saved < tokens or saved == padded:
        return padded
    degree = settings.get().tensor_model_parallel_size
    if saved % degree == 0:
        return saved
    change = f"TP {degree} does not divide the checkpoint's {saved} vocabulary rows"
    say_once(f"{change}. They become {padded}, which shifts the loss.")
    return padded


def _saved_rows() -> int | None:
    flags = settings.get()
    source = locating.foresee(flags) if getattr(flags, "load", None) else None
    if not (source and source.kind is Kind.MEGATRON and not source.weights_only):
        return None
    try:
        contents = index.read(source.folder)
    except ConfigError:  # the load reports it, on all ranks
        return None
    shapes = contents.shapes if contents else {}
    name = "embedding.word_embeddings.weight"
    rows = {
        shape[0] for key, shape in shapes.items() if key.endswith(name) and "optimizer." not in key
    }
    return rows.pop() if len(rows) == 1 else None
