"""GPT's datasets and loss for megatron-core 0.19, which leaves both to the entry script."""

from typing import Any

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import get_args, get_tokenizer
from megatron.training.utils import get_blend_and_blend_per_split

#: Flags that need more than this module does.
NOT_HERE = (
    "check-for-spiky-loss",
    "fim-data",
    "hybrid-context-parallel",
    "logits-load-dir",
    "per-dataset-sequences-path",
)
#: Arguments that are fields of the datasets' config under the same name.
_FIELDS = """
    allow_ambiguous_pad_tokens context_parallel_size data_parallel_size eod_mask_loss
    full_validation mid_level_dataset_surplus mmap_bin_files multiple_validation_sets
    num_dataset_builder_threads object_storage_cache_path reset_attention_mask reset_position_ids
    split
"""


def build_datasets(sample_counts: list[int]) -> Any:
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        **{name: getattr(args, name) for name in _FIELDS.split()},
        blend=blend,
        blend_per_split=blend_per_split,
        create_attention_mask=args.create_attention_mask_in_dataloader,
        defer_npy_index_mmap=args.dataloader_defer_npy_index_mmap,
        fast_cache_load=args.dataloader_fast_cache_load,
        path_to_cache=args.data_cache_path,
        random_seed=args.seed,
        sequence_length=args.seq_length,
        sequence_parallel_size=args.tensor_model_parallel_size * args.sequence_parallel,
        tokenizer=get_tokenizer(),
    )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sample_counts, lambda: True, config).build()


def loss_func(mask: torch.Tensor, losses: torch.Tensor) -> tuple[Any, ...]:
    """The sum over the counted tokens, their number, and what the log shows."""
    total, tokens = (losses.float() * mask).sum(), mask.sum().int()
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            total, lambda loss: not loss.isfinite(), "found NaN or Inf in the loss", fatal=True
        )
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}
