"""Code paths that assume Transformer Engine although nothing asked for it."""

import warnings
from typing import Any

from mindspeed_ext.device import usable
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()

if not usable("transformer_engine"):
    # Megatron says so a dozen times on every rank, of fallbacks that the fused operators replace.
    warnings.filterwarnings("ignore", "(Transformer Engine and )?Apex (is|are) not installed")
    warnings.filterwarnings("ignore", "absl.logging is not installed")  # nor is it needed
    PATCHES.replace(
        "megatron.core.transformer.moe.moe_utils.te_general_gemm",
        reason="The router reads this name, which only Transformer Engine defines.",
        since="0.16",
        until="0.17",
        create=True,
    )(None)
    PATCHES.replace(
        "megatron.core.utils.is_te_min_version",
        reason="Loading a checkpoint checks Transformer Engine's version, and fails without it.",
        until="0.19",
    )(lambda *args, **kwargs: False)
    PATCHES.replace(
        "megatron.core.tensor_parallel.inference_layers.is_inference_column_parallel_linear",
        reason="MTP checks a layer's type, which raises without Transformer Engine.",
        since="0.20",
    )(lambda *args, **kwargs: False)


@PATCHES.wrap(
    "megatron.core.fp8_utils.quantize_param_shard",
    reason="The distributed optimizer calls it with no FP8 parameters, and it raises.",
    until="0.13",
)
def only_with_parameters(
    original: Call, model_params: list[Any], *args: Any, **kwargs: Any
) -> None:
    if model_params:
        original(model_params, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.tensor_parallel.random.CheckpointWithoutOutput.__init__",
    reason="`fp8=False` is taken for true, and so recomputing a norm needs Transformer Engine.",
    since="0.16",
    until="0.20",
)
def without_fp8(
    original: Call, checkpoint: Any, fp8: Any = None, *args: Any, **kwargs: Any
) -> None:
    original(checkpoint, fp8 or None, *args, **kwargs)
