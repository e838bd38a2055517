"""Run the CUDA backends: on the GPU if MINDSPEED_EXT_DEVICE is cuda, otherwise on CPU tensors.

Without a GPU, torch's meta kernel checks each call of a CUDA kernel and shapes its results, and a
formula fills them in. The formulas keep the kernels' oddities, as torch's `flash_api.cpp` has them.
"""

import os
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mindspeed_ext import ops
from mindspeed_ext.ops.cuda import limits

ON_GPU = os.environ["MINDSPEED_EXT_DEVICE"] == "cuda"
DEVICE = "cuda" if ON_GPU else "cpu"


def placed(op):
    """`op` for CPU tensors, computed on the device."""

    def run(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), (args, kwargs))
        return op(*args, **kwargs).cpu()

    return run


def _scores(q, k, scale, hidden):
    """[b, n, sq, skv], from [b, n, s, d]."""
    return (q.float() @ _shared(k, q).mT * scale).masked_fill(hidden, -torch.inf)


def _shared(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _attend(q, k, v, scale, hidden):
    scores = _scores(q, k, scale, hidden)
    lse = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
    return (scores - lse[..., None]).exp() @ _shared(v, q), lse


def _gradients(grad, q, k, v, out, lse, scale, hidden):
    probs, grad = (_scores(q, k, scale, hidden) - lse[..., None]).exp(), grad.float()
    d_scores = probs * (grad @ _shared(v, q).mT - (grad * out).sum(-1, keepdim=True)) * scale
    d_kv = d_scores.mT @ q.float(), probs.mT @ grad
    return d_scores @ _shared(k, q), *(d.unflatten(1, (k.shape[1], -1)).sum(2) for d in d_kv)


def _flash_sequences(tensors, bounds, longest, dropout_p, causal, options):
    """For each sequence: its rows, its keys, and what it hides."""
    q, k, v = tensors
    assert not (dropout_p or causal), "not modelled"
    assert q.dtype == k.dtype == v.dtype in limits.HALVES
    assert q.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0
    for x in tensors:
        assert x.stride(-1) == 1 and not any(n % 8 for n in (*x.stride()[:-1], x.storage_offset()))
    if bounds[0] is None:
        bounds, longest = ([0, q.shape[1]], [0, k.shape[1]]), (q.shape[1], k.shape[1])
    else:
        assert bounds[0].dtype == bounds[1].dtype == torch.int32 and longest[0] > 1
        bounds = [ends.tolist() for ends in bounds]
    window = options.get("window_size_left", -1), options.get("window_size_right", -1)
    window = [n if 0 <= n < longest[1] else None for n in window]
    left, right = (longest[1] if n is None else n for n in window)
    for (q0, q1), (k0, k1) in zip(*map(pairwise, bounds), strict=True):
        assert q1 - q0 <= longest[0] and k1 - k0 <= longest[1]
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]
        hidden = ((ahead < -left) | (ahead > right)) & (window != [None, None])
        yield slice(q0, q1), slice(k0, k1), hidden


def _by_head(x, rows):
    return (x[None] if x.dim() == 3 else x)[:, rows].transpose(1, 2)


def _flash_forward(results, q, k, v, bounds_q, bounds_kv, *rest, **options):
    sequences = _flash_sequences((q, k, v), (bounds_q, bounds_kv), rest[:2], *rest[2:4], options)
    if bounds_q is not None:  # The meta kernel of torch 2.7 has an older shape here.
        results[1] = torch.empty(q.shape[1], len(q))
    for rows, keys, hidden in sequences:
        inputs = _by_head(q, rows), _by_head(k, keys), _by_head(v, keys)
        out, results[1][..., rows] = _attend(*inputs, options["scale"], hidden)
        _by_head(results[0], rows).copy_(out)


def _flash_backward(results, grad, q, k, v, out, lse, *rest, **options):
    assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    assert lse.shape == q.transpose(-3, -2).shape[:-1]
    for rows, keys, hidden in _flash_sequences((q, k, v), rest[:2], rest[2:4], *rest[4:6], options):
        inputs = map(_by_head, (grad, q, k, v, out), (rows, rows, keys, keys, rows))
        grads = _gradients(*inputs, lse[..., rows], options["scale"], hidden)
        for result, part, d in zip(results, (rows, keys, keys), grads, strict=True):
            _by_head(result, part).copy_(d)


def _top_left(q, k, causal):
    return torch.full((q.shape[2], k.shape[2]), causal).triu(1)


def _cudnn_forward(results, q, k, v, bias, with_lse, dropout_p=0.0, causal=False, *, scale):
    assert with_lse and bias is None and not dropout_p
    out, lse = _attend(q, k, v, scale, _top_left(q, k, causal))
    results[0].copy_(out)
    results[1].copy_(lse.view_as(results[1]))


def _cudnn_backward(results, grad, q, k, v, out, lse, *rest, scale):
    assert lse.is_contiguous() and grad.stride() == out.stride()
    grads = _gradients(grad, q, k, v, out, lse.flatten(2), scale, _top_left(q, k, rest[-1]))
    torch._foreach_copy_(results, grads)


def _grouped_mm(results, left, right, ends):
    for n, rows in enumerate(slice(*pair) for pair in pairwise([0, *ends.tolist()])):
        if right.dim() == 3:
            results[0][rows] = left[rows].float() @ right[n].float()
        else:
            assert left.stride(0) == right.stride(1) == 1, "else groups must be aligned"
            results[0][n] = left[:, rows].float() @ right[rows].float()
            if rows.start == rows.stop:  # Nothing is promised for an empty group.
                results[0][n] = torch.nan


_FORMULAS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_grouped_mm": _grouped_mm,
}


def _empty_like(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _shaped(func, args, kwargs):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: _empty_like(x, "meta"), (args, kwargs))
    return tree_map_only(torch.Tensor, lambda x: _empty_like(x, "cpu"), func(*args, **kwargs))


class _Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__.removesuffix(".default"), kwargs or {}
        self.calls[name] += 1
        if ON_GPU:
            return func(*args, **kwargs)
        if name == "_fused_sdp_choice":
            return SDPBackend.CUDNN_ATTENTION.value
        if name == "addmm.dtype_out":
            _shaped(func, args, kwargs)
            return kwargs["out"].copy_(args[0] + args[1].float() @ args[2].float())
        if name not in _FORMULAS:
            return func(*args, **kwargs)
        shaped = _shaped(func, args, kwargs)
        results = [shaped] if torch.is_tensor(shaped) else list(shaped)
        _FORMULAS[name](results, *args, **kwargs)
        return shaped if torch.is_tensor(shaped) else tuple(results)


@contextmanager
def cuda_backend(capability=None):
    """On a GPU of that capability: by default the one at hand, or else an H100."""
    with pytest.MonkeyPatch.context() as patch, ops.use_body("cuda"):
        if capability or not ON_GPU:
            patch.setattr(limits, "capability", lambda device: capability or (9, 0))
        yield patch


@contextmanager
def counted(capability=None):
    """`cuda_backend`, with a count of the calls of each of torch's operators."""
    with cuda_backend(capability), _Kernels() as mode:
        yield mode.calls
