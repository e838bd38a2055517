"""Token permutation and the experts' matrix products."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mindspeed_ext.ops import portable
from mindspeed_ext.ops.grouped import GroupedKernels, GroupedLinear
from mindspeed_ext.ops.npu.limits import fusable

_MAX_GROUPS = 1024
_MAX_LISTED_WEIGHTS = 128
_INNER_LIMIT = 65536
_SPLIT_ROWS, _SPLIT_INNER = 0, 2

_MAX_TOP_K = 512
_INDEX_LIMIT = 2**24 - 1
_PERMUTE_DTYPES = (torch.bfloat16,)

# For each order that the fused `permute` returned: the rows that hold each token, [t, top-k].
_rows_of_tokens = WeakTensorKeyDictionary()


class _GroupedMatmul(GroupedKernels):
    """All experts in one `npu_grouped_matmul`, which has no autograd formula of its own."""

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.ends = torch.tensor(list(accumulate(counts)), dtype=torch.int64, device=device)

    def _product(self, x: Tensor, matrices: list[Tensor], split: int) -> Tensor:
        return torch.ops.npu.npu_grouped_matmul(
            [x], matrices, group_list=self.ends, split_item=3, group_type=split, group_list_type=0
        )[0]

    def forward(self, x: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        transposed = [weight.mT for weight in _operands(weights)]
        return self._product(x.contiguous(), transposed, _SPLIT_ROWS)

    def input_grad(self, grad: Tensor, weights: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        return self._product(grad, _operands(weights), _SPLIT_ROWS)

    def weight_grads(self, grad: Tensor, x: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        grads = self._product(grad.mT, [x.contiguous()], _SPLIT_INNER).unbind()
        # What the operator writes for an empty group is not documented.
        return [g if count else g.zero_() for g, count in zip(grads, counts, strict=True)]


def _operands(weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights as a list, which costs no copy, or stacked where the operator demands it."""
    if len(weights) > _MAX_LISTED_WEIGHTS or weights[0].dtype == torch.float32:
        return [torch.stack(list(weights))]
    return [weight.contiguous() for weight in weights]


def grouped_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    counts: Sequence[int],
    *,
    grad_buffers: Sequence[Tensor] | None = None,
) -> Tensor:
    fits = 1 < len(weights) <= _MAX_GROUPS and max(weights[0].shape) < _INNER_LIMIT
    if not (fits and fusable(x, *weights)):
        return portable.grouped_linear(x, weights, counts, grad_buffers=grad_buffers)
    return GroupedLinear.apply(_GroupedMatmul(counts, x.device), x, counts, grad_buffers, *weights)


def _top_k(routing_map: Tensor, num_out_tokens: int | None) -> int:
    """How many experts every token has, or 0 if the operator cannot take this routing."""
    if num_out_tokens is not None and num_out_tokens % len(routing_map):
        return 0
    # Dropped tokens and other ranks' experts make the counts differ, which only the map shows.
    fewest, most = torch.stack(routing_map.sum(dim=1, dtype=torch.float32).aminmax()).tolist()
    rows = most * len(routing_map)
    fits = fewest == most <= _MAX_TOP_K and rows < _INDEX_LIMIT and num_out_tokens in (None, rows)
    return int(most) if fits else 0


def permute(
    tokens: Tensor, routing_map: Tensor, num_out_tokens: int | None = None
) -> tuple[Tensor, Tensor]:
    routed = routing_map.bool()
    top_k = _top_k(routed, num_out_tokens) if fusable(tokens, dtypes=_PERMUTE_DTYPES) else 0
    if not top_k:
        return portable.permute(tokens, routing_map, num_out_tokens)
    experts = routed.float().topk(top_k, dim=1).indices
    permuted, rows = torch.ops.npu.npu_moe_token_permute(tokens, experts)
    sources = torch.arange(len(rows), device=rows.device) // top_k
    order = torch.empty_like(sources).scatter_(0, rows.long(), sources)
    _rows_of_tokens[order] = rows.view(-1, top_k)
    return permuted, order


def unpermute(permuted: Tensor, order: Tensor, num_tokens: int) -> Tensor:
    rows = _rows_of_tokens.get(order)
    if rows is None or len(rows) != num_tokens or not fusable(permuted, dtypes=_PERMUTE_DTYPES):
        return portable.unpermute(permuted, order, num_tokens)
    # The operator learns top-k only from the shape of the weights.
    return torch.ops.npu.npu_moe_token_unpermute(
        permuted, rows.view(-1), permuted.new_ones(rows.shape)
    )
