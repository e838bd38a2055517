"""Run each fused operator on the device, against its plain form in float64 on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_ext import device, ops
from mindspeed_ext.context_parallel import attention as cp
from mindspeed_ext.context_parallel.documents import positions
from mindspeed_ext.context_parallel.masks import MaskSpec
from mindspeed_ext.doctor import blocks, plain
from mindspeed_ext.doctor.findings import Finding, Level, describe
from mindspeed_ext.ops.cuda import compiled
from mindspeed_ext.process_groups.groups import ContextGroups, GroupInfo

#: The largest relative L2 error that passes.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 2e-2}

#: Results on the device, each with what it should be.
Pairs = list[tuple[Tensor, Tensor]]
Case = Callable[[torch.dtype], Pairs]
Fn = Callable[..., Tensor]

_SEQ, _BATCH, _HEADS, _SIZE, _VOCAB = 96, 2, 4, 64, 512
_QKV = [(_SEQ, _BATCH, heads, _SIZE) for heads in (_HEADS, 2, 2)]


def _place(value: Any, where: str, dtype: torch.dtype) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(dtype if value.is_floating_point() else value.dtype, copy=True).to(where)


def _compare(
    fused: Fn, formula: Fn, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, **options: Any
) -> Pairs:
    """The output and the gradients of both forms, from the same rounded inputs."""
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    options = {name: _place(value, "cpu", dtype) for name, value in options.items()}
    results, upstream = [], None
    for fn, place in (
        (fused, partial(_place, where=device.current().name, dtype=dtype)),
        (formula, partial(_place, where="cpu", dtype=torch.float64)),
    ):
        leaves = [place(tensor).requires_grad_() for tensor in inputs]
        out = fn(*leaves, **{name: place(value) for name, value in options.items()})
        upstream = torch.randn(out.shape).to(dtype) if upstream is None else upstream
        results.append([out, *torch.autograd.grad(out, leaves, place(upstream).to(out.dtype))])
    return list(zip(*results, strict=True))


def _dropout(dtype: torch.dtype) -> Pairs:
    """With equal scores and identity values, the output is the dropout mask, scaled."""
    where, rate = device.current().name, 0.25
    eye = _place(torch.eye(_SIZE).view(_SIZE, 1, 1, _SIZE), where, dtype)
    zeros, values = torch.zeros_like(eye), eye.clone().requires_grad_()
    out = ops.attention(zeros, zeros, values, scale=1.0, dropout_p=rate)
    (grad,) = torch.autograd.grad(out, values, eye)
    kept = (out != 0).cpu().double()
    if abs(1 - kept.mean() - rate) > 0.05:
        raise AssertionError(f"a dropout of {rate} dropped {1 - kept.mean():.2f} of the scores")
    expected = kept / _SIZE / (1 - rate)
    return [(out, expected), (grad, expected.transpose(0, 3))]


def _shared(kind: str, dtype: torch.dtype, **options: Any) -> Pairs:
    """Each rank holds its part of a causal sequence, and gets the gradients of that part."""
    world = GroupInfo(tuple(range(dist.get_world_size())), dist.get_rank(), dist.group.WORLD)
    alone = world.part(1)
    groups = ContextGroups(
        kind, world, *((world, alone) if kind == "a2a" else (alone, world)), alone
    )
    rows = positions((_SEQ,), range(world.index, world.index + 1), world.size)

    def fused(query: Tensor, key: Tensor, value: Tensor, causal: bool, **more: Any) -> Tensor:
        mine = rows.to(query.device)
        out = cp.attention(query[mine], key[mine], value[mine], groups, MaskSpec(causal), **more)
        return torch.zeros_like(query).index_copy(0, mine, out)

    pairs = _compare(fused, plain.attention, _QKV, dtype, scale=0.2, causal=True, **options)
    return [(got.cpu()[rows], expected[rows]) for got, expected in pairs]


def _route(tokens: Tensor, gains: Tensor, routing_map: Tensor) -> Tensor:
    permuted, order = ops.permute(tokens, routing_map, len(gains))
    return ops.unpermute(permuted * gains, order, len(tokens))


def _route_top_2(tokens: Tensor, probs: Tensor, routing_map: Tensor) -> Tensor:
    permuted, gains, order = ops.permute_top_k(tokens, probs, routing_map, 2)
    return ops.unpermute(permuted * gains[:, None], order, len(tokens))


def _accumulated(dtype: torch.dtype) -> Pairs:
    """Weight gradients, added into one fp32 buffer: two experts', and a plain layer's."""
    where, half = device.current().name, _SEQ // 2
    x, grad = (torch.randn(_SEQ, width).to(dtype) for width in (_SIZE, 128))
    start = torch.randn(3, 128, _SIZE)
    totals, on_device = start.to(where, copy=True), (grad.to(where), x.to(where))
    weights = [total.to(dtype, copy=True).requires_grad_() for total in totals[:2]]
    out = ops.grouped_linear(on_device[1], weights, [half] * 2, grad_buffers=[totals[0], totals[2]])
    out.backward(on_device[0])
    ops.add_weight_gradient(totals[1], *on_device)
    parts = slice(half), slice(None), slice(half, None)
    return [(totals, start + torch.stack([grad[n].double().T @ x[n].double() for n in parts]))]


def _grouped_linear(x: Tensor, *weights: Tensor, counts: list[int]) -> Tensor:
    return ops.grouped_linear(x, weights, counts)


def _split_loss(dtype: torch.dtype) -> Pairs:
    """Each rank holds a slice of the vocabulary, and gets the gradient of that slice."""
    ranks, rank = dist.get_world_size(), dist.get_rank()

    def fused(logits: Tensor, target: Tensor) -> Tensor:
        return ops.cross_entropy(logits.chunk(ranks, -1)[rank], target, group=dist.group.WORLD)

    target = torch.randint(_VOCAB, (_SEQ,))
    loss, grads = _compare(fused, plain.cross_entropy, [(_SEQ, _VOCAB)], dtype, target=target)
    got, expected = (grad.chunk(ranks, -1)[rank] for grad in grads)
    return [loss, (got, expected)]


def _adamw(dtype: torch.dtype) -> Pairs:
    start, grads, where = (
        torch.randn(_SEQ, _SIZE),
        torch.randn(3, _SEQ, _SIZE),
        device.current().name,
    )
    hyper = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.1}
    param, step = _place(start, where, dtype), torch.zeros(())
    mean, square = torch.zeros_like(param), torch.zeros_like(param)
    for grad in grads:
        ops.adamw([param], [_place(grad, where, dtype)], [mean], [square], [step], **hyper)
    return [(param, plain.adamw(start.double(), grads.double(), **hyper))]


def _attention_cases() -> dict[str, Case]:
    attend = partial(_compare, ops.attention, plain.attention, _QKV, scale=0.2)
    padding = (torch.arange(_SEQ) >= torch.tensor([[_SEQ], [50]]))[:, None, None]
    packed = [(_SEQ, heads, _SIZE) for heads in (_HEADS, 2, 2)]
    attend_packed = partial(_compare, ops.attention, plain.packed_attention, packed, scale=0.2)
    return {
        "attention, full": attend,
        "attention, causal": partial(attend, causal=True),
        "attention, window": partial(attend, causal=True, window=(8, 0)),
        "attention, padding": partial(attend, causal=True, mask=padding),
        "attention, packed": partial(attend_packed, causal=True, cu_seqlens_q=[0, 7, 60, _SEQ]),
        "attention, dropout": _dropout,
        "attention, blocks": partial(_compare, blocks.attention, plain.attention, _QKV, scale=0.2),
        "attention, packed blocks": partial(
            partial(_compare, blocks.packed_attention, plain.packed_attention, packed, scale=0.2),
            causal=False,
            cu_seqlens_q=[0, 8, 60, _SEQ],
        ),
        "attention, ring": partial(_shared, "p2p"),
        "attention, ring with a window": partial(_shared, "p2p", window=(30, 0)),
        "attention, Ulysses": partial(_shared, "a2a"),
    }


def _large_cases() -> dict[str, Case]:
    """A GPU has other kernels for long blocks, and compiles its own for large tensors."""
    rows = 1024
    width, angles = compiled.MIN_ELEMENTS // rows, torch.randn(rows, 1, 1, _SIZE)
    qkv = [(rows, *shape[1:]) for shape in _QKV]
    rope = partial(_compare, ops.rope, plain.rope, [(rows, 1, width // _SIZE, _SIZE)])
    loss = partial(_compare, ops.cross_entropy, plain.cross_entropy, [(rows, width)])
    return {
        "attention, long blocks": partial(
            _compare, blocks.attention, plain.attention, qkv, scale=0.2
        ),
        "swiglu, large": partial(_compare, ops.swiglu, plain.swiglu, [(rows, width)]),
        "rope, large": partial(rope, cos=angles.cos(), sin=angles.sin(), interleaved=False),
        "cross_entropy, large": partial(loss, target=torch.randint(width, (rows,))),
    }


def _cases() -> dict[str, Case]:
    """Shapes lie within the limits of torch_npu's operators, so that those are what runs."""
    hidden, counts = (_SEQ, _BATCH, _SIZE), [40, 0, 24, 32]
    angles = torch.randn(_SEQ, 1, 1, _SIZE)
    rope = partial(_compare, ops.rope, plain.rope, [(_SEQ, _BATCH, _HEADS, _SIZE)])
    rope = partial(rope, cos=angles.cos(), sin=angles.sin())
    experts = [(sum(counts), _SIZE), *[(128, _SIZE)] * len(counts)]
    top_2, routed = torch.rand(_SEQ, 8).argsort(1) < 2, [(_SEQ, _SIZE), (2 * _SEQ, 1)]
    loss = partial(_compare, ops.cross_entropy, plain.cross_entropy, [(_SEQ, _VOCAB)])
    return {
        **_attention_cases(),
        "rms_norm": partial(_compare, ops.rms_norm, plain.rms_norm, [hidden, (_SIZE,)], eps=0.1),
        "swiglu": partial(_compare, ops.swiglu, plain.swiglu, [hidden]),
        "rope": partial(rope, interleaved=False),
        "rope, interleaved": partial(rope, interleaved=True),
        "grouped_linear": partial(
            _compare, _grouped_linear, plain.grouped_linear, experts, counts=counts
        ),
        "weight gradients in fp32": _accumulated,
        "permute_top_k": partial(
            _compare, _route_top_2, plain.weighted, [routed[0], (_SEQ, 8)], routing_map=top_2
        ),
        "permute, unpermute": partial(_compare, _route, plain.route, routed, routing_map=top_2),
        "cross_entropy": partial(loss, target=torch.randint(_VOCAB, (_SEQ,))),
        "cross_entropy, split": _split_loss,
        **(_large_cases() if device.current().name == "cuda" else {}),
    }


def _error(got: Tensor, expected: Tensor) -> Tensor:
    if got.shape != expected.shape:
        raise AssertionError(f"a result has shape {list(got.shape)}, not {list(expected.shape)}")
    difference = got.detach().cpu().double() - expected.detach()
    return difference.norm() / (expected.detach().norm() or 1.0)


def _judge(name: str, case: Case, dtype: torch.dtype) -> Finding:
    subject = f"{name} ({str(dtype).removeprefix('torch.')})"
    try:
        error = torch.stack([_error(*pair) for pair in case(dtype)]).max().item()
    except Exception as failure:
        return Finding("problem", subject, describe(failure))
    level: Level = "ok" if error <= TOLERANCE[dtype] else "problem"
    return Finding(level, subject, f"relative error {error:.0e}, limit {TOLERANCE[dtype]:.0e}")


def check() -> Iterator[Finding]:
    """Run on every rank of a world."""
    torch.manual_seed(0)
    for name, case in _cases().items():
        for dtype in TOLERANCE:
            torch.manual_seed(1)  # ranks draw the same inputs, whatever the last case drew
            yield _judge(name, case, dtype)
    yield _judge("adamw", _adamw, torch.float32)
