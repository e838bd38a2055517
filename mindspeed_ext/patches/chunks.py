"""Build GPTModel's chunks, and find their tensors in the unsharded model, on any release."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.gpt import GPTModel, gpt_layer_specs

from mindspeed_ext.patches import changes, release


def accepted(fn: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of `arguments` that this release's `fn` has."""
    parameters = inspect.signature(fn).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def stages(config: Any) -> Iterator[int | None]:
    """Visit each virtual stage, which megatron-core 0.12 reads from global state."""
    if config.virtual_pipeline_model_parallel_size is None:
        yield None
    elif accepted(GPTModel, vp_stage=0):
        yield from range(config.virtual_pipeline_model_parallel_size)
    else:
        before = parallel_state.get_virtual_pipeline_model_parallel_rank()
        try:
            for stage in range(config.virtual_pipeline_model_parallel_size):
                parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
                yield stage
        finally:
            parallel_state.set_virtual_pipeline_model_parallel_rank(before)


def gpt_chunks(config: Any, transformer_engine: bool = False, /, **arguments: Any) -> list[Any]:
    """This rank's GPTModel for each virtual stage. `arguments` are GPTModel's."""
    first = parallel_state.get_pipeline_model_parallel_rank() == 0
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    last_stage = (config.virtual_pipeline_model_parallel_size or 1) - 1
    chunks = []
    for stage in stages(config):
        at_stage = accepted(GPTModel, vp_stage=stage)
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, transformer_engine, config.normalization, **at_stage
        )
        if getattr(config, "moe_shared_expert_gate", False) and not release.has(
            changes.SHARED_EXPERT_GATE
        ):
            _gate_shared_experts(spec)
        ends = {
            "pre_process": first and not stage,
            "post_process": last and (stage or 0) == last_stage,
        }
        mtp = None
        if config.mtp_num_layers and ends["post_process"]:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(
                config, spec, transformer_engine, **at_stage
            )
        chunks.append(GPTModel(config, spec, mtp_block_spec=mtp, **ends, **at_stage, **arguments))
    return chunks


def awaits_gather(chunk: Any) -> bool:
    """Whether a wrapper brings other ranks' updates to this chunk only in its next forward pass."""
    hooks = (getattr(hook, "__qualname__", "") for hook in chunk._forward_pre_hooks.values())
    return any("_make_forward_pre_hook" in name for name in hooks) or is_fully_sharded(chunk)


def is_fully_sharded(chunk: Any) -> bool:
    return any(hasattr(parameter, "__fsdp_param__") for parameter in chunk.parameters())


def _gate_shared_experts(block_spec: Any) -> None:
    for layer in block_spec.layer_specs:
        if shared := getattr(layer.submodules.mlp.submodules, "shared_experts", None):
            shared.params["gate"] = True


def sharded_states(chunks: list[Any]) -> Iterator[dict[str, Any]]:
    """Each chunk's sharded state dict."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for _, chunk in zip(stages(chunks[0].config), chunks, strict=True):
        yield chunk.sharded_state_dict(metadata={"dp_cp_group": group})


def shards(chunks: list[Any]) -> Iterator[Any]:
    """Each ShardedTensor of the chunks. Leading axes, if any, count layers and then experts."""
    for state in sharded_states(chunks):
        apply_factories(state)
        yield from (shard for shard in nested_values(state) if isinstance(shard, ShardedTensor))
