"""`--reset-attention-mask`: the documents' bounds go down to attention in place of a mask.

They are a 1-D integer tensor on the host, so recomputation keeps them as it would keep the mask.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mindspeed_ext.errors import ConfigError
from mindspeed_ext.patches import changes
from mindspeed_ext.patches.attention import ATTENTION
from mindspeed_ext.patches.documents import batches, relay
from mindspeed_ext.patches.packing import document_bounds, end_to_end, side_by_side
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()
_CORE = "megatron.core"
_REASON = "A block's layers need the documents' bounds, since the loader builds no mask."


def _is_decoder(block: Any) -> bool:
    """A vision encoder's block, for one, sees no text."""
    kinds = (getattr(module, "attn_mask_type", None) for module in block.modules())
    return any(kind is not None and kind.name != "no_mask" for kind in kinds)


@PATCHES.wrap(
    f"{_CORE}.transformer.transformer_block.TransformerBlock.forward",
    f"{_CORE}.transformer.multi_token_prediction.MultiTokenPredictionBlock.forward",
    reason=_REASON,
)
@PATCHES.wrap(
    f"{_CORE}.ssm.mamba_block.MambaStack.forward",
    moved={changes.HYBRID_STACK: f"{_CORE}.models.hybrid.hybrid_block.HybridStack.forward"},
    reason=_REASON,
    since="0.16",
)
@PATCHES.wrap(
    f"{_CORE}.models.gpt.gpt_model.GPTModel.build_schedule_plan", reason=_REASON, since="0.14"
)
def pass_bounds_as_mask(original: Call, block: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, (block, *args), kwargs)
    others = "attention_mask", "packed_seq_params", "inference_context", "inference_params"
    if all(call.arguments.get(name) is None for name in others) and _is_decoder(block):
        if not (bounds := relay.bounds.get()):
            raise ConfigError(
                "--reset-attention-mask cannot tell where documents end: run the model from "
                f"Megatron's schedule on batches that hold 'tokens' or '{batches.ENDS}', "
                "or give it an attention_mask on every pipeline stage"
            )
        call.arguments["attention_mask"] = torch.tensor(bounds, device="cpu")
    return original(*call.args, **call.kwargs)


@PATCHES.wrap(
    f"{ATTENTION}.forward", reason="Stock attention takes one document at a time.", order=-1
)
def attend_per_document(original: Call, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    call = bind(original, (module, *args), kwargs)
    given, names = call.arguments, ("query", "key", "value")
    query = given["query"]
    if (bounds := document_bounds(given["attention_mask"], query)) is None:
        return original(module, *args, **kwargs)
    lengths, outs = [end - start for start, end in pairwise(bounds)], []
    for inputs in zip(*(end_to_end(given[n])[:, None].split(lengths) for n in names), strict=True):
        size = len(inputs[0])
        later = torch.ones(1, 1, size, size, dtype=torch.bool, device=query.device).triu_(1)
        given.update(zip(names, inputs, strict=True), attention_mask=later)
        outs.append(original(*call.args, **call.kwargs))
    return side_by_side(torch.cat(outs)[:, 0], query.shape[1]).contiguous()
