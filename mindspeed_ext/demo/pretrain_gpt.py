"""Train a GPT with the training loop of megatron-core 0.21. Takes Megatron's flags, and ours."""

import mindspeed_ext.megatron_adaptor  # noqa: F401

# isort: split
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_run_config, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import build_loss_func


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    """Every rank reads the data itself, so that no batch needs broadcasting."""
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **stage: True)


def forward_step(
    batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()}
    mask = batch.get("attention_mask")
    losses = model(batch["tokens"], batch["position_ids"], mask, labels=batch["labels"])
    return losses, partial(build_loss_func(get_run_config()), batch["loss_mask"], model=model)


def main() -> None:
    args = parse_and_validate_args()
    if args.sft or args.use_varlen_dataset or args.dataloader_inter_document_masking:
        raise SystemExit("this script does not pack sequences; use Megatron's pretrain_gpt.py")
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    set_run_config(config)
    vars(datasets)["is_distributed"] = True
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
