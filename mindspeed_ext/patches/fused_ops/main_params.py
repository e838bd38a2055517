"""Copies between a half-precision model and its fp32 main parameters, a stretch at a time."""

from itertools import chain
from typing import Any

from torch import Tensor

from mindspeed_ext.ops import flat
from mindspeed_ext.patches.fused_ops.main_grads import is_plain
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_SHARDED = "megatron.core.optimizer.distrib_optimizer.DistributedOptimizer"
_REPLICATED = "megatron.core.optimizer.optimizer.Float16OptimizerWithFloat16Params"
_REASON = "Stock launches a copy for each parameter."
#: Options under which the copies are more than casts.
_VARIANTS = ("use_precision_aware_optimizer", "fp8_param_gather", "fp4_param_gather")
_FSDP = ("use_custom_fsdp", "use_megatron_fsdp")


def _pairs(optimizer: Any) -> list[tuple[Any, Any]] | None:
    """Each of the model's parameters with its main one, or None where stock must do the work."""
    configs = optimizer.config, getattr(optimizer, "ddp_config", None)
    special = any(getattr(config, name, False) for config in configs for name in _VARIANTS + _FSDP)
    if special or optimizer.is_stub_optimizer or getattr(optimizer, "quantize_from_bf16_master", 0):
        return None
    if hasattr(optimizer, "model_float16_groups"):
        models = optimizer.model_float16_groups + optimizer.model_fp32_groups
        mains = optimizer.shard_fp32_from_float16_groups + optimizer.shard_fp32_groups
    else:
        models = optimizer.float16_groups + optimizer.fp32_from_fp32_groups
        mains = optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups
    pairs = list(zip(chain(*models), chain(*mains), strict=True))
    return pairs if all(is_plain(p) and hasattr(p, "main_grad") for p, _ in pairs) else None


def _own_part(optimizer: Any, param: Tensor, whole: Tensor) -> Tensor:
    """What this rank updates of `whole`, which has the shape of `param`."""
    if not hasattr(optimizer, "model_float16_groups"):
        return whole
    part = optimizer._get_model_param_range_map(param)["param"]
    return whole.view(-1)[part.start : part.end]


@PATCHES.wrap(
    f"{_SHARDED}._copy_model_grads_to_main_grads",
    f"{_REPLICATED}._copy_model_grads_to_main_grads",
    reason=_REASON,
)
def widen_grads(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    pairs = _pairs(optimizer)
    is_wide = all(param.main_grad.dtype == main.dtype for param, main in pairs or ())
    if not pairs or is_wide or args or kwargs:
        return original(optimizer, *args, **kwargs)
    grads = [_own_part(optimizer, param, param.main_grad) for param, _ in pairs]
    for (param, main), grad in zip(pairs, flat.widen(grads), strict=True):
        param.grad = None
        main.grad = grad


@PATCHES.wrap(f"{_REPLICATED}._copy_main_params_to_model_params", reason=_REASON)
def narrow_params(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    pairs = _pairs(optimizer)
    if pairs is None or args or kwargs:
        return original(optimizer, *args, **kwargs)
    params = [param for param, main in pairs if param is not main]
    mains = [main for param, main in pairs if param is not main]
    flat.lay_out_like(mains, [params])
    flat.copy(params, mains)


@PATCHES.wrap(f"{_SHARDED}._copy_main_params_to_model_params", reason=_REASON)
def narrow_shards(original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    pairs = _pairs(optimizer)
    if pairs is None or args or kwargs:
        return original(optimizer, *args, **kwargs)
    targets, sources = [], []
    for param, main in pairs:
        buffer, _, bucket = optimizer.model_param_gbuf_map[param]
        part = optimizer._get_model_param_range_map(param)["gbuf_world_in_bucket"]
        target = optimizer.buffers[buffer].buckets[bucket].param_data[part.start : part.end]
        if target.data_ptr() != main.data_ptr():  # An fp32 parameter is its own main one.
            targets.append(target)
            sources.append(main)
    flat.copy(targets, sources)
