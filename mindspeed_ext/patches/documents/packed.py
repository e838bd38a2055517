"""Datasets that pack sequences themselves: the stages and ranks that Megatron leaves out."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch

from mindspeed_ext import device, settings
from mindspeed_ext.ops.transfer import upload
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.documents import batches, relay
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_GPT = "megatron.core.models.gpt.gpt_model.GPTModel"


@PATCHES.wrap(
    f"{_GPT}.forward",
    reason="The script gives middle pipeline stages no `PackedSeqParams`.",
    since=changes.PACKED_BATCHES,
    until=changes.PACKED_MIDDLE_STAGES,
    when=batches.loses_packing,
)
@PATCHES.wrap(
    f"{_GPT}.build_schedule_plan",
    reason="The script gives the plan no `PackedSeqParams`.",
    since=changes.PACKED_BATCHES,
    when=batches.loses_packing,
)
def with_packing(original: Call, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    call, bounds = bind(original, args, kwargs), relay.bounds.get()
    if bounds and call.arguments["packed_seq_params"] is None:
        cu_seqlens = upload(bounds, device.current().name, torch.int32)
        longest = max(end - start for start, end in pairwise(bounds))
        call.arguments["packed_seq_params"] = PackedSeqParams(
            "thd", cu_seqlens, cu_seqlens, max_seqlen_q=longest, max_seqlen_kv=longest
        )
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    "megatron.training.utils.get_batch_on_this_tp_rank",
    reason="The first TP rank broadcasts `max_seqlen`, which the others do not receive.",
    since=changes.PACKED_BATCHES,
    until=changes.PACKED_MIDDLE_STAGES,
    when=lambda: batches.is_packed() and not getattr(settings.get(), "hybrid_context_parallel", 0),
)
def own_max_seqlen(original: Call, *args: Any, **kwargs: Any) -> Any:
    def without(data: Any) -> Any:
        yield {name: value for name, value in next(data).items() if name != "max_seqlen"}

    call = bind(original, args, kwargs)
    call.arguments["data_iterator"] = without(call.arguments["data_iterator"])
    batch = original(*call.args, **call.kwargs)
    if batch["cu_seqlens"] is not None:
        batch["max_seqlen"] = batch["cu_seqlens"].diff().amax(1)
    return batch


@PATCHES.wrap(
    "megatron.core.datasets.blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder.__init__",
    reason="Under inter-document masking middle stages read a dataset that they never build.",
    since="0.19",
)
def build_on_every_stage(original: Call, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    is_built = call.arguments["is_built_on_rank"]
    knows_packing = "is_packed_sequence" in getattr(is_built, "keywords", ())
    if knows_packing and getattr(call.arguments["config"], "inter_document_masking", False):
        call.arguments["is_built_on_rank"] = partial(is_built, is_packed_sequence=True)
    original(*call.args, **call.kwargs)
