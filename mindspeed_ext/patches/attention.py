"""What the features that replace Megatron's local attention need to know of it."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from mindspeed_ext.device import usable
from mindspeed_ext.patches.packing import is_bounds

ATTENTION = "megatron.core.transformer.dot_product_attention.DotProductAttention"


def is_local(values: Any) -> bool:
    """Whether arguments or a config lead to local attention, rather than Transformer Engine's."""
    return getattr(values, "transformer_impl", "") == "local" or not usable("transformer_engine")


def is_causal(module: Any, packed: bool) -> bool:
    """For a call without a mask. As in stock, a window's own right bound overrules the type."""
    if packed:
        return "causal" in module.attn_mask_type.name
    return module.attn_mask_type.name == "causal" and (_window(module) or (-1, -1))[1] < 0


def _window(module: Any) -> tuple[int, int] | None:
    return getattr(module.scale_mask_softmax, "window_size", None)


def unsupported(module: Any, given: dict[str, Any]) -> str | None:
    """The first thing that this call needs and the operator lacks."""
    mask, packing = given["attention_mask"], given["packed_seq_params"]
    needs = {
        "logit softcapping": getattr(module, "softcap", None) is not None,
        "a softmax offset": getattr(module, "softmax_offset", None) is not None,
        "an attention bias": given["attention_bias"] is not None,
        "attention dropout of 1": module.attention_dropout.p == 1,
        "dynamic context parallelism": (getattr(packing, "local_cp_size", None) or 1) > 1,
        "a format other than thd": packing is not None and packing.qkv_format != "thd",
        "a mask that is not boolean or differs between heads": packing is None
        and mask is not None
        and not is_bounds(mask)
        and (mask.dtype != torch.bool or mask.shape[-3:-2].numel() > 1),
    }
    return next((need for need, needed in needs.items() if needed), None)


def options(module: Any) -> dict[str, Any]:
    """The operator's arguments that the module fixes."""
    dropout = module.attention_dropout
    return {
        # Query-key layer scaling divides by the layer's number, and the softmax multiplies it back.
        "scale": module.softmax_scale * (module.scale_mask_softmax.scale or 1),
        "window": _window(module),
        "dropout_p": dropout.p if dropout.training else 0.0,
    }


def dropout_rng(module: Any) -> AbstractContextManager[Any]:
    """As in stock, ranks that hold different heads of the same tokens drop differently."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    forks = options(module)["dropout_p"] > 0 and not module.config.sequence_parallel
    return get_cuda_rng_tracker().fork() if forks else nullcontext()


def drop_dataloader_mask(args: Namespace) -> None:
    """Stop the data loader from building an s x s mask a sample, if it would only say "causal"."""
    window = getattr(args, "window_size", None)
    if not (args.spec or (window and window[1] > 0)):
        args.create_attention_mask_in_dataloader = False
