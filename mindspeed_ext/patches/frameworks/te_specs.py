"""Transformer Engine's layer specs, without it: local layers under its parameter names.

The bridges that frameworks load Hugging Face weights with know only those names.
"""

import dataclasses
import functools
from typing import Any

from mindspeed_ext.device import usable
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_SPECS = "megatron.core.models.gpt.gpt_layer_specs"
REASON = "Builds local layers, under Transformer Engine's parameter names."
_NEED_TE = ("multi_latent_attention", "use_kitchen", "use_kitchen_attention")


def _parts(spec: Any) -> Any:
    """A spec is a `ModuleSpec`, or in later releases a partial of the module's class."""
    return spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules


def _with_class(spec: Any, cls: type) -> Any:
    if isinstance(spec, functools.partial):
        return functools.partial(cls, *spec.args, **spec.keywords)
    return dataclasses.replace(spec, module=cls)


def rename(layer: Any, grouped: bool) -> None:
    """Change the submodules of a local layer spec."""
    from megatron.core.transformer.identity_op import IdentityOp

    from mindspeed_ext.patches.frameworks import te_layers

    layer.input_layernorm, layer.sharded_state_dict_keys_map = IdentityOp, {}
    _parts(layer.self_attention).linear_qkv = te_layers.LayerNormColumnParallelLinear
    mlp = _parts(layer.mlp)
    if not hasattr(mlp, "experts"):
        layer.pre_mlp_layernorm = IdentityOp
        mlp.linear_fc1 = te_layers.LayerNormColumnParallelLinear
    elif grouped:
        mlp.experts = _with_class(mlp.experts, te_layers.GroupedMLP)


def layer_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.models.gpt import gpt_layer_specs

    given = bind(original, args, kwargs).arguments
    if refused := [name for name in _NEED_TE if given.get(name)]:
        raise ConfigError(f"a layer spec with {refused[0]} needs transformer_engine on CUDA")
    kept = {name: given[name] for name in ("num_experts", "qk_layernorm", "qk_l2_norm")}
    # Where apex is installed, only with "RMSNorm" does the spec take a class that has both norms.
    spec = gpt_layer_specs.get_gpt_layer_local_spec(
        **kept, moe_grouped_gemm=False, normalization="RMSNorm"
    )
    rename(spec.submodules, given["moe_grouped_gemm"])
    return spec


def layer_submodules(original: Call, *args: Any, **kwargs: Any) -> Any:
    return layer_spec(original, *args, **kwargs).submodules


def block_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given, config = call.arguments, call.arguments["config"]
    if not given["use_transformer_engine"]:
        return original(*args, **kwargs)
    given.update(use_transformer_engine=False, normalization=config.normalization)
    block = original(*call.args, **call.kwargs)
    for spec in {id(spec): spec for spec in block.layer_specs}.values():
        rename(spec.submodules, config.moe_grouped_gemm)
    return block


def mtp_spec(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["use_transformer_engine"] = False
    return original(*call.args, **call.kwargs)


def ungrouped(original: Call, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    call.arguments["moe_grouped_gemm"] = False
    return original(**call.arguments)


if not usable("transformer_engine"):
    _LAYER = f"{_SPECS}.get_gpt_layer_with_transformer_engine"
    PATCHES.wrap(f"{_LAYER}_spec", reason=REASON)(layer_spec)
    PATCHES.wrap(f"{_LAYER}_submodules", reason=REASON, since="0.17")(layer_submodules)
    PATCHES.wrap(f"{_SPECS}.get_gpt_decoder_block_spec", reason=REASON)(block_spec)
    PATCHES.wrap(f"{_SPECS}.get_gpt_mtp_block_spec", reason="Builds local layers.")(mtp_spec)
if not usable("grouped_gemm"):
    PATCHES.wrap(
        f"{_SPECS}.get_gpt_layer_local_spec",
        reason="Megatron's grouped experts need the grouped_gemm package; ours are grouped anyway.",
        until="0.17",
        order=-1,
    )(ungrouped)
