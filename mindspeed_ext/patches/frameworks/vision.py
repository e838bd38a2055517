"""Megatron's CLIP and LLaVA, on local layers."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from mindspeed_ext.device import usable
from mindspeed_ext.patches.frameworks import te_specs
from mindspeed_ext.patches.packing import packed_indices
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_VISION = "megatron.core.models.vision"
_LLAVA = "megatron.core.models.multimodal"


@PATCHES.wrap(
    f"{_VISION}.vit_layer_specs.get_vit_layer_with_local_spec",
    reason="An image's patches would attend only to those before them.",
    until="0.19",
)
def attend_to_all_patches(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.transformer.enums import AttnMaskType

    spec = original(*args, **kwargs)
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    return spec


def with_local_norms(original: Call, *args: Any, **kwargs: Any) -> None:
    from mindspeed_ext.patches.frameworks.te_layers import torch_norm

    call = bind(original, args, kwargs)
    for name in ("ln_pre_impl", "ln_post_impl"):
        given = call.arguments[name]
        if given is torch.nn.LayerNorm or getattr(given, "__name__", "") == "TENorm":
            call.arguments[name] = torch_norm.WrappedTorchNorm
    original(*call.args, **call.kwargs)


def vit_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec

    spec = get_vit_layer_with_local_spec(*args, **kwargs)
    te_specs.rename(spec.submodules, grouped=False)
    return spec


def decoder_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    return get_gpt_layer_with_transformer_engine_spec(**bind(original, args, kwargs).arguments)


@PATCHES.wrap(
    f"{_LLAVA}.llava_spec.decoder_model_with_local_default_spec", reason="LLaVA drops QK norms."
)
def local_decoder_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    spec = original(*args, **kwargs)
    if bind(original, args, kwargs).arguments["qk_layernorm"]:
        attention = spec.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = spec.submodules.input_layernorm
    return spec


class _LocalAttention:
    """Equal to that class, which cannot be imported this early."""

    def __eq__(self, other: object) -> bool:
        from megatron.core.transformer.dot_product_attention import DotProductAttention

        return other is DotProductAttention


if not usable("transformer_engine"):
    PATCHES.wrap(
        f"{_VISION}.clip_vit_model.CLIPViTModel.__init__",
        f"{_VISION}.radio.RADIOViTModel.__init__",
        reason="ViTs build torch's LayerNorm with the arguments of Transformer Engine's.",
    )(with_local_norms)
    _wrap = partial(PATCHES.wrap, reason=te_specs.REASON)
    _wrap(f"{_VISION}.vit_layer_specs.get_vit_layer_with_transformer_engine_spec")(vit_spec)
    _wrap(f"{_LLAVA}.llava_spec.decoder_model_with_transformer_engine_default_spec")(decoder_spec)
    for _name, _value in {
        "HAVE_TE": True,
        "HAVE_TEX": True,
        "TEDotProductAttention": _LocalAttention(),
        "is_te_min_version": lambda *args, **kwargs: True,
        "tex": SimpleNamespace(thd_get_partitioned_indices=packed_indices),
    }.items():
        PATCHES.replace(
            f"{_LLAVA}.llava_model.{_name}",
            reason="LLaVA allows sequence and context parallelism only with Transformer Engine.",
            create=True,
            aliases=False,
        )(_value)
