"""Grouped matrix products and token permutation."""

from itertools import pairwise

import torch

from tests.npu_emulator import demand
from tests.npu_emulator.kernels.registry import demand_floats, kernel

HALVES = (torch.float16, torch.bfloat16)


def _transposed(t):
    return not t.is_contiguous() and t.mT.is_contiguous()


def _groups(a, total):
    demand(a.group_list is not None and a.group_list.dtype == torch.int64, "group_list is int64")
    demand(a.group_list.dim() == 1 and len(a.group_list) <= 1024, "at most 1024 groups")
    spans = list(pairwise([0, *a.group_list.tolist()]))
    demand(all(i <= j for i, j in spans) and spans[-1][1] == total, "group_list rises to the total")
    return [slice(*span) for span in spans]


def _split_rows(x, weights, groups):
    demand(not _transposed(x), "x is not transposed")
    if len(weights) == 1:
        demand(weights[0].dim() == 3, "a single weight has 3 dimensions")
        weights = weights[0]
    else:
        demand(len(weights) <= 128, "a list holds at most 128 weights")
        demand(x.dtype != torch.float32, "fp32 takes a single weight")
        demand(len({(w.shape, _transposed(w)) for w in weights}) == 1, "weights are alike")
    demand(len(weights) == len(groups), "one weight a group")
    return torch.cat([x[g].double() @ w.double() for g, w in zip(groups, weights, strict=True)])


def _split_inner(x, weights, groups):
    demand(x.mT.is_contiguous(), "x is transposed")
    demand(len(weights) == 1 and weights[0].dim() == 2, "the weight is one matrix")
    demand(weights[0].is_contiguous(), "the weight is not transposed")
    out = torch.stack([x[:, g].double() @ weights[0][g].double() for g in groups])
    out[[g.start == g.stop for g in groups]] = torch.nan  # undocumented
    return out


@kernel("npu_grouped_matmul", options="group_list split_item group_type")
def grouped_matmul(a):
    demand(len(a.x) == 1 and a.x[0].dim() == 2, "the emulator models one matrix x")
    demand(a.split_item in (2, 3) and a.group_type in (0, 2), "one output, split along M or K")
    x = a.x[0]
    demand_floats(x, *a.weight)
    inner = [t.shape[-2 if _transposed(t) else -1] for t in (x, *a.weight)]
    demand(max(inner) < 65536, "the inner dimension is below 65536")
    if a.group_type == 0:
        return [_split_rows(x, a.weight, _groups(a, x.shape[0])).to(x.dtype)]
    return [_split_inner(x, a.weight, _groups(a, x.shape[1])).to(x.dtype)]


@kernel("npu_grouped_matmul_add_")
def grouped_matmul_add(a):
    demand_floats(a.x, a.weight, dtypes=HALVES)
    demand(a.input.dtype == torch.float32 and a.input.is_contiguous(), "the sum is contiguous fp32")
    demand(max(a.x.shape[1], a.weight.shape[1]) < 65536, "the last dimensions are below 65536")
    groups = _groups(a, len(a.x))
    demand(a.input.shape == (len(groups), a.x.shape[1], a.weight.shape[1]), "the sum is [g, M, N]")
    return a.input.add_(torch.stack([a.x[g].float().T @ a.weight[g].float() for g in groups]))


def _permuted(tokens, keys, top_k):
    """Each token's `top_k` copies sorted by `keys`, and the row of each copy."""
    demand_floats(tokens)
    demand(tokens.dim() == 2 and top_k <= 512, "tokens are [T, H], and top-k is at most 512")
    demand(len(keys) < 2**24 - 1 and keys.min() >= 0, "there are fewer than 2^24 copies")
    by_key = keys.argsort(stable=True)
    return tokens[by_key // top_k], by_key.argsort().int()


def _summed(rows, sorted_indices, tokens):
    demand_floats(rows)
    demand(sorted_indices.dtype == torch.int32, "sorted_indices is int32")
    every_row = torch.equal(sorted_indices.sort().values, torch.arange(len(rows)).int())
    demand(every_row, "sorted_indices names each row once")
    return rows[sorted_indices.view(tokens, -1)].double().sum(1).to(rows.dtype)


@kernel("npu_moe_token_permute")
def token_permute(a):
    demand(a.indices.dtype in (torch.int32, torch.int64), "indices are int32 or int64")
    demand(a.indices.dim() == 2 and len(a.indices) == len(a.tokens), "indices are [T, top-k]")
    return _permuted(a.tokens, a.indices.flatten(), a.indices.shape[1])


@kernel("npu_moe_token_permute_grad")
def token_permute_grad(a):
    return _summed(a.grad_permuted_tokens, a.sorted_indices, len(a.indices))


@kernel("npu_moe_token_permute_with_routing_map", options="probs num_out_tokens")
def permute_with_routing_map(a):
    demand(a.routing_map.dtype in (torch.bool, torch.int8), "the map is bool or int8")
    routed, top_k = a.routing_map.bool(), a.num_out_tokens // len(a.tokens)
    demand((routed.sum(1) == top_k).all(), "each row of the map has top-k entries")
    permuted, rows = _permuted(a.tokens, routed.nonzero()[:, 1], top_k)
    if a.probs is None:
        return permuted, None, rows
    demand_floats(a.tokens, a.probs)
    return permuted, a.probs.T[routed.T], rows


@kernel("npu_moe_token_permute_with_routing_map_grad")
def permute_with_routing_map_grad(a):
    tokens = _summed(a.permuted_token_out_grad, a.sorted_indices, a.tokens_num)
    if a.probs_grad is None:
        return tokens, None
    demand_floats(a.permuted_token_out_grad, a.probs_grad)
    probs = a.probs_grad.new_zeros(a.experts_num, a.tokens_num)
    return tokens, probs.masked_scatter_(a.routing_map.bool().T, a.probs_grad).T


# MindSpeed takes this way back.
@kernel("_npu_moe_token_unpermute_with_routing_map", options="routing_map")
def unpermute_with_routing_map(a):
    return (_summed(a.permuted_tokens, a.sorted_indices, a.restore_shape[0]),)


@kernel("npu_moe_token_unpermute_with_routing_map_grad")
def unpermute_with_routing_map_grad(a):
    grad = a.unpermuted_tokens_grad
    return (_permuted(grad, a.out_index, len(a.out_index) // len(grad))[0],)
