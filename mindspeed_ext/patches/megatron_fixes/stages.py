"""Pipeline stages that train different kinds of parameters must still join the same collectives."""

from typing import Any

import torch

from mindspeed_ext.patching import Call, PatchSet, bind
from mindspeed_ext.utils.collectives import from_all_ranks

PATCHES = PatchSet()


def _tied_weights(chunks: list[Any]) -> list[Any]:
    """This stage's copies of an embedding that another stage also holds."""
    return [p for x in chunks for p in x.parameters() if getattr(p, "shared_embedding", False)]


@PATCHES.wrap(
    "megatron.core.distributed.distributed_data_parallel.DistributedDataParallel.__init__",
    reason="With a frozen tied embedding, the last stage trains its copy and waits for the first.",
)
def freeze_copies_alike(original: Call, *args: Any, **kwargs: Any) -> None:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from megatron.core.parallel_state import get_embedding_group

    modules = bind(original, args, kwargs).arguments["module"].modules()
    for model in (module for module in modules if isinstance(module, LanguageModule)):
        for weight in _tied_weights([model]):
            group = model.embd_group if hasattr(model, "embd_group") else get_embedding_group()
            if group is not None and group.size() > 1:
                trains = torch.tensor([weight.requires_grad], dtype=torch.int).cuda()
                first = torch.distributed.get_global_rank(group, 0)
                torch.distributed.broadcast(trains, first, group=group)
                weight.requires_grad_(bool(trains))
    original(*args, **kwargs)


@PATCHES.wrap(
    "megatron.core.distributed.finalize_model_grads._allreduce_word_embedding_grads",
    reason="The gradients' all-reduce fails on a frozen tied embedding.",
    until="0.13",
)
def reduce_unless_frozen(original: Call, model: Any, *args: Any, **kwargs: Any) -> None:
    if all(weight.requires_grad for weight in _tied_weights(model)):
        original(model, *args, **kwargs)


@PATCHES.wrap(
    "megatron.core.optimizer._get_param_groups",
    reason="A stage without experts has no optimizer for them, and the others wait for its norm.",
    until="0.13",
)
def with_expert_group(original: Call, *args: Any, **kwargs: Any) -> list[Any]:
    from megatron.core.parallel_state import get_pipeline_model_parallel_group

    groups, stages = original(*args, **kwargs), get_pipeline_model_parallel_group()
    if isinstance(stages, list) or stages.size() == 1:  # a list, for encoder pipelines
        return groups
    own = [group | {"params": []} for group in groups if group["is_expert_parallel"]]
    everyones = from_all_ranks(own, stages)
    return groups if own else groups + max(everyones, key=len)
