"""`npu_fusion_attention` and its gradient, in the SBH and TND layouts."""

from itertools import pairwise

import torch

from tests.npu_emulator import demand
from tests.npu_emulator.kernels.registry import demand_floats, kernel

SHARED = (
    "atten_mask keep_prob pre_tockens next_tockens actual_seq_qlen actual_seq_kvlen sparse_mode"
)


def _head_size(a):
    return a.query.shape[2] // (a.head_num if a.input_layout == "SBH" else 1)


def _sequences(a, tensor, ends):
    """Views of `tensor`, [heads, length, size] for each sequence."""
    if a.input_layout == "SBH":
        return tensor.unflatten(2, (-1, _head_size(a))).permute(1, 2, 0, 3).unbind()
    return [tensor[i:j].transpose(0, 1) for i, j in pairwise([0, *ends])]


def _check(a):
    demand_floats(a.query, a.key, a.value)
    demand(a.input_layout in ("SBH", "TND"), "the emulator models the SBH and TND layouts")
    demand(a.query.dim() == a.key.dim() == 3, "inputs have 3 dimensions in this layout")
    demand(a.key.shape == a.value.shape, "key and value have one shape")
    demand(a.head_num <= 256 and _head_size(a) <= 768, "at most 256 heads of size 768")
    demand(0 < a.keep_prob <= 1, "keep_prob lies in (0, 1]")
    if a.input_layout == "TND":
        demand(a.query.shape[1] == a.head_num, "head_num is N")
        for ends, tensor in ((a.actual_seq_qlen, a.query), (a.actual_seq_kvlen, a.key)):
            demand(ends and len(ends) <= 1024, "TND takes 1 to 1024 cumulative lengths")
            demand(ends[0] > 0 and ends[-1] == len(tensor), "lengths end at T, with no leading 0")
    if a.atten_mask is None:
        demand(a.sparse_mode == 0, "without a mask, attention is full whatever the mode")
        return
    demand(a.atten_mask.dtype in (torch.bool, torch.uint8), "the mask is bool or uint8")
    demand(a.sparse_mode in (1, 2, 3, 4), "the emulator models masks in modes 1 to 4")
    if a.sparse_mode > 1:
        i = torch.arange(2048)
        demand(torch.equal(a.atten_mask.bool(), i > i[:, None]), "the mask is 2048 triangular")
    else:
        (sq, b, _), skv = a.query.shape, len(a.key)
        shapes = [(*lead, sq, skv) for lead in ((), (1, 1), (b, 1), (b, a.head_num))]
        demand(a.input_layout == "SBH" and a.atten_mask.shape in shapes, "the mask has full size")


def _hidden(a, index, sq, skv):
    ahead = torch.arange(skv) - torch.arange(sq)[:, None]
    if a.atten_mask is None:
        return torch.zeros(sq, skv, dtype=torch.bool)
    if a.sparse_mode == 1:
        return a.atten_mask.bool().expand(a.query.shape[1], a.head_num, sq, skv)[index]
    if a.sparse_mode == 2:
        return ahead > 0
    ahead = ahead - (skv - sq)
    if a.sparse_mode == 3:
        return ahead > 0
    return (ahead > a.next_tockens) | (-ahead > a.pre_tockens)


def _each_sequence(a, scale, seed):
    """Each sequence's q, k, v with equal heads, its masked scores and its dropout factors."""
    random = torch.Generator().manual_seed(seed)
    queries = _sequences(a, a.query.double(), a.actual_seq_qlen)
    keys, values = (_sequences(a, t.double(), a.actual_seq_kvlen) for t in (a.key, a.value))
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        demand(len(q) % len(k) == 0, "key heads divide query heads")
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        hidden = _hidden(a, index, q.shape[1], k.shape[1])
        demand(not hidden.all(-1).any(), "every query sees a key")
        scores = (scale * q @ k.mT).masked_fill(hidden, -torch.inf)
        kept = torch.rand(scores.shape, generator=random) < a.keep_prob
        yield q, k, v, scores, kept.double() / a.keep_prob


def _statistic(a, rows):
    """Per-sequence [N, S, 1] values in the operator's form: head-major, and repeated 8 times."""
    data = torch.cat([row.flatten() for row in rows]).float()[:, None].repeat(1, 8)
    if a.input_layout == "SBH":
        return data.view(a.query.shape[1], a.head_num, -1, 8)
    return data.view(-1, a.head_num, 8)


def _assemble(a, like, ends, parts):
    out = torch.empty(like.shape, dtype=like.dtype)
    for view, part in zip(_sequences(a, out, ends), parts, strict=True):
        view.copy_(part.unflatten(0, (len(view), -1)).sum(1))
    return out


@kernel("npu_fusion_attention", options=f"{SHARED} scale")
def fusion_attention(a):
    _check(a)
    seed = int(torch.randint(2**31, ())) if a.keep_prob < 1 else 0
    outs, peaks, sums = [], [], []
    for _, _, v, scores, dropout in _each_sequence(a, a.scale, seed):
        outs.append((scores.softmax(-1) * dropout) @ v)
        peaks.append(scores.amax(-1, keepdim=True).float())
        sums.append((scores - peaks[-1]).exp().sum(-1, keepdim=True))
    out = _assemble(a, a.query, a.actual_seq_qlen, outs)
    return out, _statistic(a, peaks), _statistic(a, sums), out.new_empty(0), seed, 0, 0


@kernel(
    "npu_fusion_attention_grad",
    options=f"{SHARED} scale_value softmax_max softmax_sum attention_in seed offset numels",
)
def fusion_attention_grad(a):
    _check(a)
    demand_floats(a.query, a.dy, a.attention_in)
    shape = (
        (a.query.shape[1], a.head_num, len(a.query))
        if a.input_layout == "SBH"
        else a.query.shape[:2]
    )
    for statistic in (a.softmax_max, a.softmax_sum):
        demand(statistic.shape == (*shape, 8), "statistics are [B, N, S, 8] or [T, N, 8]")
        demand(statistic.dtype == torch.float32, "statistics are fp32")
        demand((statistic == statistic[..., :1]).all(), "each statistic is repeated 8 times")
    dys = _sequences(a, a.dy.double(), a.actual_seq_qlen)
    sizes = [dy[..., 0].numel() for dy in dys]
    peaks, sums = (t[..., 0].flatten().split(sizes) for t in (a.softmax_max, a.softmax_sum))
    dq, dk, dv = [], [], []
    outs = _sequences(a, a.attention_in.double(), a.actual_seq_qlen)
    parts = zip(_each_sequence(a, a.scale_value, a.seed), dys, outs, peaks, sums, strict=True)
    for (q, k, v, scores, dropout), dy, out, peak, total in parts:
        probs = (scores - peak.view(len(q), -1, 1)).exp() / total.view(len(q), -1, 1)
        dprobs = (dy @ v.mT) * dropout
        dscores = probs * (dprobs - (dy * out).sum(-1, keepdim=True)) * a.scale_value
        dq.append(dscores @ k)
        dk.append(dscores.mT @ q)
        dv.append((probs * dropout).mT @ dy)
    return (
        _assemble(a, a.query, a.actual_seq_qlen, dq),
        _assemble(a, a.key, a.actual_seq_kvlen, dk),
        _assemble(a, a.value, a.actual_seq_kvlen, dv),
    )
