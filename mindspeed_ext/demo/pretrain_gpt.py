"""Train a GPT with the loop of megatron-core 0.19 or 0.21. Takes Megatron's flags, and ours."""

import mindspeed_ext.megatron_adaptor  # noqa: F401

# isort: split
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.parallel_state import get_context_parallel_group
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args

from mindspeed_ext.patches import changes, release

if HAS_RUN_CONFIG := release.has(changes.RUN_CONFIG):
    from megatron.training.datasets.providers import build_gpt_datasets
    from megatron.training.losses import build_loss_func
else:
    from mindspeed_ext.demo import gpt_inputs

#: Flags that need more from an entry script than this one does.
NOT_HERE = (
    "sft",
    "use-varlen-dataset",
    "dataloader-inter-document-masking",
    "overlap-moe-expert-parallel-comm",
)


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Every rank reads the data itself, so that no batch needs broadcasting."""
    if not HAS_RUN_CONFIG:
        return gpt_inputs.build_datasets(sample_counts)
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **stage: True)


def forward_step(
    batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()}
    batch = get_batch_on_this_cp_rank(batch, False, get_context_parallel_group())
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    losses = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
    if not HAS_RUN_CONFIG:
        return losses, partial(gpt_inputs.loss_func, batch["loss_mask"])
    loss_func = build_loss_func(global_vars.get_run_config())
    return losses, partial(loss_func, batch["loss_mask"], model=model)


def main() -> None:
    args = parse_and_validate_args()
    for flag in NOT_HERE if HAS_RUN_CONFIG else NOT_HERE + gpt_inputs.NOT_HERE:
        if getattr(args, flag.replace("-", "_"), None):
            raise SystemExit(f"--{flag} needs the pretrain_gpt.py of a Megatron-LM checkout")
    model = argument_utils.gpt_config_from_args(args)
    if HAS_RUN_CONFIG:
        data = argument_utils.gpt_data_config_from_args(args)
        config = argument_utils.pretrain_cfg_container_from_args(args, model, data_cfg=data)
        global_vars.set_run_config(config)
    else:
        config = argument_utils.pretrain_cfg_container_from_args(args, model)
    vars(datasets)["is_distributed"] = True
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
