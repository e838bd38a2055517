"""Recomputation trades memory for time, and must not change a gradient."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map_only

from mindspeed_ext.patches import changes
from mindspeed_ext.patching import Call, PatchSet

PATCHES = PatchSet()
_CHECKPOINTING = "megatron.core.activation_policy.recompute.checkpointing"
_RANDOM = "megatron.core.tensor_parallel.random"
_FROZEN = "Where no input needs a gradient, the recomputed weights get none."


def _starts_the_graph(inputs: tuple[Any, ...]) -> bool:
    needed = (torch.is_tensor(x) and x.requires_grad for x in inputs)
    return torch.is_grad_enabled() and not any(needed)


def _learns(module: torch.nn.Module) -> bool:
    """A router counts tokens for its bias only in a pass that records gradients."""
    weights = module.parameters()
    return any(p.requires_grad for p in weights) or getattr(module, "enable_expert_bias", False)


@PATCHES.wrap(
    f"{_RANDOM}.checkpoint",
    moved={changes.ACTIVATION_POLICY: f"{_CHECKPOINTING}.checkpoint"},
    reason=_FROZEN,
)
def checkpoint_after_frozen_layers(
    original: Call, function: Call, distribute: bool, *inputs: Any, **kwargs: Any
) -> Any:
    """An empty input keeps the call in the graph, unless all modules that it ran are frozen."""
    if not _starts_the_graph(inputs):
        return original(function, distribute, *inputs, **kwargs)

    def anchored(*inputs: Any) -> Any:
        outputs = function(*inputs[:-1])
        first = outputs if torch.is_tensor(outputs) else outputs[0]
        first.requires_grad_(first.requires_grad or torch.is_grad_enabled())  # Megatron needs one
        return outputs

    modules: list[torch.nn.Module] = []
    with register_module_forward_pre_hook(lambda module, _: modules.append(module)):
        anchor = torch.empty(0, requires_grad=True)
        outputs = original(anchored, distribute, *inputs, anchor, **kwargs)
    if modules and not any(map(_learns, modules)):
        return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
    return outputs


@PATCHES.wrap(
    f"{_RANDOM}.CheckpointWithoutOutput.checkpoint", reason=_FROZEN, until=changes.ACTIVATION_POLICY
)
def keep_output_after_frozen_layers(
    original: Call, checkpoint: Any, function: Call, *inputs: Any, **kwargs: Any
) -> Any:
    if not _starts_the_graph(inputs):
        return original(checkpoint, function, *inputs, **kwargs)
    checkpoint.discard_output_and_register_recompute = lambda hook_tensor: None
    return function(*inputs)


@PATCHES.wrap(
    f"{_RANDOM}.checkpoint",
    reason="Multi-token prediction hands it `PackedSeqParams`, which autograd cannot save.",
    since=changes.PACKED_MTP,
    until="0.19",
)
def checkpoint_tensors_only(
    original: Call, function: Call, distribute: bool, *inputs: Any, **kwargs: Any
) -> Any:
    others = {i: x for i, x in enumerate(inputs) if not torch.is_tensor(x)}

    def with_others(*saved: Any) -> Any:
        return function(*(others.get(i, x) for i, x in enumerate(saved)))

    tensors = (x if torch.is_tensor(x) else None for x in inputs)
    return original(with_others, distribute, *tensors, **kwargs)


@PATCHES.wrap(
    "megatron.core.transformer.transformer_block.TransformerBlock._checkpointed_forward",
    reason="With `--recompute-method block`, the other layers' routers count padding.",
    since=changes.ROUTER_PADDING_MASK,
    until="0.18",
)
def pass_padding_on(original: Call, block: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for layer in block.layers:
            stack.enter_context(given_padding(layer, kwargs.get("padding_mask")))
        return original(block, *args, **kwargs)


def given_padding(layer: torch.nn.Module, padding: Any) -> AbstractContextManager[Any]:
    """Inside, each call of the layer has this padding mask."""
    return layer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"padding_mask": padding}), with_kwargs=True
    )
