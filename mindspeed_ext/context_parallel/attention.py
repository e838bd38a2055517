"""Attention over a sequence that several ranks share.

Ranks first trade tokens for heads within a Ulysses group, and then pass keys round a ring of
windows. Ring, Ulysses, hybrid and double-ring attention differ only in those sizes.
"""

from torch import Tensor

from mindspeed_ext.context_parallel import ring, ulysses
from mindspeed_ext.context_parallel.documents import Documents
from mindspeed_ext.context_parallel.masks import MaskSpec
from mindspeed_ext.context_parallel.tiles import Window
from mindspeed_ext.ops.checks import require
from mindspeed_ext.ops.masks import FULL
from mindspeed_ext.process_groups.divisibility import require_divisible
from mindspeed_ext.process_groups.groups import ContextGroups


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    groups: ContextGroups,
    mask_spec: MaskSpec,
    *,
    scale: float,
    window: Window | None = None,
    documents: tuple[Documents, Documents] | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`ops.attention` for this rank's [s, b, heads, d], cut from the sequence as Megatron cuts it.

    `documents` describes packed queries and keys, which have a batch of 1. Padding gives zeros.
    """
    size, degree = groups.whole.size, groups.ulysses.size
    of_query, of_key = documents or (Documents.single(len(x) * size) for x in (query, key))
    left, right = window or FULL
    window = left, 0 if mask_spec.causal else right
    of_query.require_cut(size)
    of_key.require_cut(size)
    require_divisible("attention heads a rank", query.shape[2], {"Ulysses degree": degree})
    require(
        len(of_query.slots) == len(of_key.slots) and (window == FULL or of_query == of_key),
        "context parallelism needs as many keys as queries in each sequence under a causal mask "
        "or a window, so it cannot use a key-value cache",
        query=query,
        key=key,
    )
    call = ring.RingCall(groups, (of_query, of_key), window, mask_spec.mask, scale, dropout_p)
    if degree == 1:
        return ring.attend(query, key, value, call)
    if of_query.slots == of_key.slots:
        query, key, value = ulysses.to_heads((query, key, value), groups, of_query)
    else:
        (query,) = ulysses.to_heads((query,), groups, of_query)
        key, value = ulysses.to_heads((key, value), groups, of_key)
    return ulysses.to_tokens(ring.attend(query, key, value, call), groups, of_query)
