"""Where the documents of a batch end."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext import settings
from mindspeed_ext.patches import changes, release
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
#: A batch may hold this [b, s] boolean tensor, True at each document's last token.
ENDS = "document_ends"
_DATASETS = "megatron.core.datasets.gpt_dataset"
_latest_ends: Tensor | None = None


def note_packing(args: Namespace) -> None:
    """Once, since `args.sft` does not stay set throughout validation."""
    arg = vars(args).get
    args.dataset_packs_sequences = bool(arg("sft") or arg("dataloader_inter_document_masking"))


def is_packed() -> bool:
    """Whether the dataset gives `cu_seqlens`, from which the script makes `PackedSeqParams`."""
    return getattr(settings.get(), "dataset_packs_sequences", False)


def resets_mask() -> bool:
    return bool(getattr(settings.get(), "reset_attention_mask", False)) and not is_packed()


def loses_packing() -> bool:
    """Whether Megatron's script gives some layers no `PackedSeqParams`."""
    arg = vars(settings.get()).get
    middle_stages = (arg("pipeline_model_parallel_size") or 1) > 1 and not release.has(
        changes.PACKED_MIDDLE_STAGES
    )
    return is_packed() and bool(middle_stages or arg("overlap_moe_expert_parallel_comm"))


def has_bounds() -> bool:
    return resets_mask() or loses_packing()


def bounds_of(batch: Any) -> list[int]:
    """Cumulative lengths over the samples of `batch`, end to end; empty if it does not say."""
    if not isinstance(batch, Mapping):
        return []
    if is_packed():
        rows = torch.atleast_2d(batch["cu_seqlens"]).cpu()
        starts = torch.arange(len(rows))[:, None] * batch["tokens"].shape[-1]
        return (rows + starts).unique().tolist()
    ends = batch[ENDS] if ENDS in batch else _end_tokens(batch)
    if ends is None:
        return []
    ends = ends.to("cpu", torch.bool, copy=True)
    ends[..., -1] = True
    return [0, *(ends.flatten().nonzero().flatten() + 1).tolist()]


def _end_tokens(batch: Mapping[str, Any]) -> Tensor | None:
    tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
    return None if tokenizer is None or "tokens" not in batch else batch["tokens"] == tokenizer.eod


@PATCHES.wrap(
    f"{_DATASETS}._get_ltor_masks_and_position_ids",
    reason="Only this function sees a sample's tokens before the padding token is overwritten.",
)
def note_ends(original: Call, *args: Any, **kwargs: Any) -> Any:
    global _latest_ends
    given = bind(original, args, kwargs).arguments
    _latest_ends = given["data"] == given["eod_token"]
    return original(*args, **kwargs)


@PATCHES.wrap(
    f"{_DATASETS}.GPTDataset.__getitem__",
    reason="Where the padding token also ends documents, it turns those ends into token 0.",
)
def keep_ends(original: Call, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """It goes by the dataset's config: a worker that was not forked has no settings."""
    sample, config = original(dataset, *args, **kwargs), dataset.config
    if config.reset_attention_mask and dataset._pad_token_id == config.tokenizer.eod:
        sample[ENDS] = _latest_ends
    return sample
