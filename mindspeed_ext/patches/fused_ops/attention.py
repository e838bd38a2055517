"""Local attention through `ops.attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from mindspeed_ext import ops
from mindspeed_ext.errors import ConfigError
from mindspeed_ext.ops.memo import once_per_tensor
from mindspeed_ext.patches.attention import ATTENTION, dropout_rng, is_causal, options, unsupported
from mindspeed_ext.patches.packing import attend_packed, document_bounds, end_to_end, side_by_side
from mindspeed_ext.patching import Call, PatchSet, bind

PATCHES = PatchSet()


@once_per_tensor
def _is_triangle(mask: Tensor) -> bool:
    """Whether a square mask hides exactly the keys after each query."""
    varies_along_a_diagonal = (mask[..., 1:, 1:] ^ mask[..., :-1, :-1]).any()
    return not (varies_along_a_diagonal | mask[..., 0].any() | ~mask[..., 0, 1:].all())


def _masking(module: Any, mask: Tensor | None, query: Tensor, key: Tensor) -> dict[str, Any]:
    """What stock hides: the given mask and the window, or with neither, what the type says."""
    if mask is None:
        return {"causal": is_causal(module, packed=False)}
    square = len(query) == len(key) and mask.shape[-2:] == (len(query), len(key))
    return {"causal": True} if square and _is_triangle(mask) else {"mask": mask}


@PATCHES.wrap(
    f"{ATTENTION}.forward",
    reason="Stock stores every attention score and refuses packed sequences.",
)
def forward(original: Call, module: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(original, (module, *args), kwargs).arguments
    query, key, value, packing = (given[n] for n in ("query", "key", "value", "packed_seq_params"))
    if lacking := unsupported(module, given):
        if packing is not None:
            raise ConfigError(f"attention over packed sequences does not support {lacking}")
        return original(module, *args, **kwargs)

    attend: Callable[..., Tensor] = partial(ops.attention, **options(module))
    with dropout_rng(module):
        if packing is not None:
            causal = is_causal(module, packed=True)
            out = attend_packed(partial(attend, causal=causal), query, key, value, packing)
        elif bounds := document_bounds(given["attention_mask"], query):
            out = attend(*map(end_to_end, (query, key, value)), causal=True, cu_seqlens_q=bounds)
            out = side_by_side(out, query.shape[1])
        else:
            out = attend(query, key, value, **_masking(module, given["attention_mask"], query, key))
    return out.flatten(-2).contiguous()
