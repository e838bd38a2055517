"""Keep a resumed model's vocabulary padding, which Megatron derives from TP."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import index, replacing, tracker
from mindspeed_ext.patches.groups.state import say_once
from mindspeed_ext.patching import PatchSet

PATCHES = PatchSet()
_REASON = "Padding rows take part in the softmax, so another number of them changes the loss."


@PATCHES.wrap(
    "megatron.training.tokenizer.tokenizer._vocab_size_with_padding", reason=_REASON, until="0.17"
)
@PATCHES.wrap(
    "megatron.core.tokenizers.utils.build_tokenizer.vocab_size_with_padding",
    reason=_REASON,
    since="0.17",
)
def as_saved(original: Callable[..., int], tokens: int, *args: Any, **kwargs: Any) -> int:
    padded, saved = original(tokens, *args, **kwargs), _saved_rows()
    if saved is None or saved < tokens or saved == padded:
        return padded
    degree = settings.get().tensor_model_parallel_size
    if saved % degree == 0:
        return saved
    change = f"TP {degree} does not divide the checkpoint's {saved} vocabulary rows"
    say_once([f"{change}. They become {padded}, which shifts the loss."])
    return padded


def _saved_rows() -> int | None:
    flags = settings.get()
    if not getattr(flags, "load", None) or flags.finetune:
        return None
    replacing.recover([Path(flags.load)])
    iteration = flags.ckpt_step or tracker.read(flags.load)
    contents = index.read(tracker.folder(flags.load, iteration)) if iteration else None
    shapes = contents.shapes if contents else {}
    name = "embedding.word_embeddings.weight"
    rows = {
        shape[0] for key, shape in shapes.items() if key.endswith(name) and "optimizer." not in key
    }
    return rows.pop() if len(rows) == 1 else None
