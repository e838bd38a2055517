"""Grouped matrix products and token permutation."""

from itertools import pairwise

import torch

from tests.ops.npu.reference.registry import demand, demand_floats, derivative, kernel, npu

BF16 = (torch.bfloat16,)  # all that the older wheel documents for permutation
PERMUTATION = {
    f"npu_moe_token_{op}{end}" for op in ("permute", "unpermute") for end in ("", "_grad")
}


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
    demand(len(a.x) == 1 and a.x[0].dim() == 2, "the reference models one matrix x")
    demand(a.split_item in (2, 3) and a.group_type in (0, 2), "one output, split along M or K")
    x = a.x[0]
    demand_floats(x, *a.weight)
    inner = [t.shape[-2 if _transposed(t) else -1] for t in (x, *a.weight)]
    demand(max(inner) < 65536, "the inner dimension is below 65536")
    if a.group_type == 0:
        return [_split_rows(x, a.weight, _groups(a, x.shape[0])).to(x.dtype)]
    return [_split_inner(x, a.weight, _groups(a, x.shape[1])).to(x.dtype)]


@kernel("npu_moe_token_permute")
def token_permute(a):
    demand_floats(a.tokens, dtypes=BF16)
    demand(a.indices.dtype == torch.int64, "indices are int64")
    demand(a.tokens.dim() == a.indices.dim() == 2, "inputs have 2 dimensions")
    demand(len(a.tokens) == len(a.indices) and a.indices.shape[1] <= 512, "top-k is at most 512")
    demand(a.indices.min() >= 0, "indices are not negative")
    by_expert = a.indices.flatten().argsort(stable=True)
    return a.tokens[by_expert // a.indices.shape[1]], by_expert.argsort().int()


@kernel("npu_moe_token_permute_grad")
def token_permute_grad(a):
    demand_floats(a.tokens, a.grad_permuted_tokens, dtypes=BF16)
    rows = a.grad_permuted_tokens[a.sorted_indices.view(a.indices.shape)]
    return rows.double().sum(1).to(a.tokens.dtype)


@derivative("npu_moe_token_permute")
def _(a, outputs, grad):
    return [npu.npu_moe_token_permute_grad(a.tokens, grad, a.indices, outputs[1])]


def _weights(a):
    return torch.ones(len(a.sorted_indices), 1) if a.probs is None else a.probs


@kernel("npu_moe_token_unpermute", options="probs")
def token_unpermute(a):
    demand_floats(a.permuted_tokens, *[] if a.probs is None else [a.probs], dtypes=BF16)
    demand(a.sorted_indices.dtype == torch.int32, "sorted_indices is int32")
    every_row = list(range(len(a.permuted_tokens)))
    demand(sorted(a.sorted_indices.tolist()) == every_row, "sorted_indices names each row once")
    weights = _weights(a)
    demand(weights.numel() == len(every_row) and weights.shape[1] <= 512, "probs is [T, top-k]")
    rows = a.permuted_tokens[a.sorted_indices.view(weights.shape)].double()
    return (rows * weights[..., None]).sum(1).to(a.permuted_tokens.dtype)


@kernel("npu_moe_token_unpermute_grad", options="probs")
def token_unpermute_grad(a):
    demand_floats(a.permuted_tokens, a.grad_unpermuted_tokens, dtypes=BF16)
    weights, grad = _weights(a), a.grad_unpermuted_tokens[:, None].double()
    where = a.sorted_indices.view(weights.shape)
    rows = torch.empty_like(a.permuted_tokens)
    rows[where] = (grad * weights[..., None]).to(rows.dtype)
    return rows, (grad * a.permuted_tokens[where]).sum(2).to(weights.dtype)


@derivative("npu_moe_token_unpermute")
def _(a, outputs, grad):
    return npu.npu_moe_token_unpermute_grad(a.permuted_tokens, grad, a.sorted_indices, a.probs)[:1]
