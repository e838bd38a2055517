"""The tied output layer of a last pipeline stage that also predicts further tokens."""

from typing import Any

from mindspeed_ext import settings
from mindspeed_ext.checkpoints import matching
from mindspeed_ext.checkpoints.sources import Kind
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches.checkpoints import formats, locating, unpickling
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()


@PATCHES.wrap(
    "megatron.core.models.common.language_module.language_module.LanguageModule"
    ".setup_embeddings_and_output_layer",
    reason="With MTP, tied embeddings and PP, the last stage has an output weight that it never "
    "uses and that `torch_dist` cannot save, and loses part of the embedding's gradient.",
)
def without_unused_weight(original: Call, model: Any, *args: Any, **kwargs: Any) -> Any:
    is_tied = model.post_process and model.share_embeddings_and_output_weights
    if is_tied and getattr(model, "mtp_process", False):
        # Or fused accumulation would take the output layer's gradient for the whole of it.
        model.embedding.word_embeddings.weight.zero_out_wgrad = True
        if model.output_layer.weight is not None and not _was_saved():
            model.output_layer.weight = None
    return original(model, *args, **kwargs)


def _was_saved() -> bool:
    """The `torch` format could hold it, and matches the optimizer's state by position."""
    flags = settings.get()
    if getattr(flags, "ckpt_format", None) != "torch":
        return False
    if (source := locating.foresee(flags)).kind is not Kind.MEGATRON:
        return False
    try:
        with unpickling.restricted():
            saved = formats.peek(formats.own_file(source.folder), "")
    except ConfigError:  # the load reports it, on all ranks
        return False
    return any(name.endswith(".output_layer.weight") for name in matching.shapes_by_name(saved))
